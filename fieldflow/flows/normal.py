"""Gaussian latent distributions."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from fieldflow.core.flow import Base

# The odds must cross several units in a few hundred steps at the other weights' learning rate.
ODDS_GAIN = 5.0


def standard_log_prob(z: Tensor) -> Tensor:
    return -0.5 * (z.square().sum(1, dtype=torch.float64) + z.shape[1] * math.log(2 * math.pi))


class StandardNormal(Base):
    def __init__(self, dim: int) -> None:
        super().__init__(dim=dim)
        self.dim, self.zero = dim, nn.Buffer(torch.zeros(()))

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        return self.zero.new_empty(count, self.dim).normal_(generator=generator)

    def log_prob(self, z: Tensor) -> Tensor:
        return standard_log_prob(z)


class TwoSidedNormal(Base):
    """A standard normal whose halves z_0 > 0 and z_0 < 0 become the two wells.

    When `tilted`, the halves have learned weights. Otherwise it is exactly N(0, I).
    """

    def __init__(self, dim: int, tilted: bool) -> None:
        super().__init__(dim=dim, tilted=tilted)
        self.dim = dim
        self.tilt = nn.Parameter(torch.zeros(()), requires_grad=tilted)

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        z = torch.empty_like(self.tilt.expand(count, self.dim)).normal_(generator=generator)
        uniform = z.new_empty(count, dtype=torch.float64).uniform_(generator=generator)
        z[:, 0] = z[:, 0].copysign(torch.sigmoid(ODDS_GAIN * self.tilt.detach().double()) - uniform)
        return z

    def log_prob(self, z: Tensor) -> Tensor:
        side = torch.ones_like(z[:, 0]).copysign(z[:, 0].detach())
        return standard_log_prob(z) + math.log(2) + logsigmoid(ODDS_GAIN * self.tilt * side)
