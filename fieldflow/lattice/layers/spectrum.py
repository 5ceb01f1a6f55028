"""Layers that let a field's spectrum depend on its softest mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fieldflow.core.flow import Bijection
from fieldflow.core.indexing import take
from fieldflow.lattice.layers.basis import Basis, as_points, by_site
from fieldflow.lattice.layers.bend import lengths


class Profile(Bijection):
    """Gives a well its shape: x_k = exp(s_k) z_k + a_k z_0 + b_k for every mode k > 0.

    The offsets b break Z2, and stay zero unless `tilted`. Above the `soft` modes the weights count
    for less, as 1 / k: those modes are nearly free, and noise in so many weights would spoil them.
    """

    def __init__(self, dim: int, soft: int, tilted: bool) -> None:
        super().__init__(dim=dim, soft=soft, tilted=tilted)
        self.gain = nn.Buffer((soft / torch.arange(1, dim)).clamp(max=1), persistent=False)
        self.log_scale = nn.Parameter(torch.zeros(dim - 1))
        self.shear = nn.Parameter(torch.zeros(dim - 1))
        self.offset = nn.Parameter(torch.zeros(dim - 1), requires_grad=tilted)

    def match(self, modes: Tensor) -> "Profile":
        """Start from a regression of these modes, (points, dim), on the softest."""
        regressors = torch.cat(
            [modes[:, :1], torch.full_like(modes[:, :1], self.offset.requires_grad)], 1
        )
        fit = torch.linalg.pinv(regressors) @ modes[:, 1:]
        scale = (modes[:, 1:] - regressors @ fit).square().mean(0).sqrt()
        for weight, value in zip(self.parameters(), (scale.log(), *fit), strict=True):
            weight.data.copy_(value / self.gain)
        return self

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, log_det = self._terms(z)
        return z * scale + shift, log_det

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, log_det = self._terms(x)
        return (x - shift) / scale, -log_det

    def _terms(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = self.gain * torch.stack([self.log_scale, self.shear, self.offset])
        log_scale, shear, offset = pad(weights, (1, 0))
        log_det = log_scale.sum(dtype=torch.float64).expand(len(z))
        return log_scale.exp(), torch.addcmul(offset, z[:, :1], shear), log_det


class Spread(Bijection):
    """Lets a lattice's spectrum depend on its zero mode: x_k = exp(s_k(z_0)) z_k, k > 0.

    The field is stiffer where it is more ordered. s is even in z_0 unless `tilted`.
    """

    def __init__(self, shape: Sequence[int], tilted: bool, **geometry: Any) -> None:
        super().__init__(shape=list(shape), tilted=tilted, **geometry)
        self.tilted = tilted
        self.orbit = nn.Buffer(_orbits_above_zero(shape, geometry), persistent=False)
        self.weight = nn.Parameter(torch.zeros(len(self.orbit.unique()), 3 if tilted else 2))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        log_scale = self._log_scale(z[:, 0])
        return (z.T * log_scale.exp()).T, log_scale.sum(0)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_scale = -self._log_scale(x[:, 0])
        return (x.T * log_scale.exp()).T, log_scale.sum(0)

    def _log_scale(self, zero_mode: Tensor) -> Tensor:
        square = zero_mode.square()
        features = torch.stack([square, square / 4, zero_mode][: 3 if self.tilted else 2]).tanh()
        return pad(take(self.weight, self.orbit), (0, 0, 1, 0)) @ features


class VectorSpread(Bijection):
    """`Spread` for a vector field, with another scale for the part of a mode that lies along z_0.

    Where the field is ordered, it is stiff along its mean and soft across it.
    """

    def __init__(self, shape: Sequence[int], **geometry: Any) -> None:
        super().__init__(shape=list(shape), **geometry)
        self.components = geometry["components"]
        self.orbit = nn.Buffer(_orbits_above_zero(shape, geometry), persistent=False)
        self.weight = nn.Parameter(torch.zeros(len(self.orbit.unique()), 2, 2))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self._scaled(z, 1)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._scaled(x, -1)

    def _scaled(self, points: Tensor, sign: int) -> tuple[Tensor, Tensor]:
        modes = by_site(points, self.components)
        length = lengths(modes[0])
        direction, square = modes[0] / length, length.square() / self.components
        weight = pad(take(sign * self.weight, self.orbit), (0, 0, 0, 0, 1, 0))
        log_scale, log_excess = (weight @ torch.cat([square, square / 4]).tanh()).split(1, 1)
        along = (modes * direction).sum(1, keepdim=True) * log_excess.expm1()
        scaled = torch.addcmul(modes, along, direction) * log_scale.exp()
        return as_points(scaled), log_excess.add(log_scale, alpha=self.components).sum((0, 1))


def _orbits_above_zero(shape: Sequence[int], geometry: dict[str, Any]) -> Tensor:
    return Basis(shape, **geometry).orbits()[1:].unique(return_inverse=True)[1]
