"""The analytic flow of Neal's funnel."""

import math

import torch
from torch import Tensor

from fieldflow.core.flow import Bijection


class FunnelMap(Bijection):
    """x_1 = width z_1, and x_i = exp(x_1 / 2) z_i / sqrt(beta) for the others."""

    def __init__(self, width: float, beta: float) -> None:
        super().__init__(width=width, beta=beta)
        self.width, self.beta = width, beta

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        log_scales = self._log_scales(self.width * z[:, :1], z.shape[1])
        return z * log_scales.exp(), log_scales.sum(1)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_scales = self._log_scales(x[:, :1], x.shape[1])
        return x / log_scales.exp(), -log_scales.sum(1)

    def _log_scales(self, first: Tensor, dim: int) -> Tensor:
        others = (first - math.log(self.beta)).expand(-1, dim - 1) / 2
        return torch.cat([torch.full_like(first, math.log(self.width)), others], 1)
