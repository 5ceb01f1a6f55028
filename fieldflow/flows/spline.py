"""Monotone rational-quadratic splines (Durkan et al. 2019), with no data-dependent indexing."""

from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.indexing import take


class Spline(NamedTuple):
    """Knots (z, x) and the slopes dx/dz there, each (..., knots), for inputs of shape (...).

    Beyond its end knots the spline goes on in straight lines.
    """

    z: Tensor
    x: Tensor
    slope: Tensor

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """x(z) and log dx/dz."""
        piece = self._piece(z, self.z)
        t = ((z - piece.z) / piece.width).clamp(0, 1)
        x, slope = piece.at(t)
        beyond = z - z.clamp(self.z[..., 0], self.z[..., -1])
        return x + slope * beyond, slope.log()

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """z(x) and log dz/dx."""
        piece = self._piece(x, self.x)
        t = piece.solve(((x - piece.x) / piece.height).clamp(0, 1))
        _, slope = piece.at(t)
        beyond = x - x.clamp(self.x[..., 0], self.x[..., -1])
        return piece.z + t * piece.width + beyond / slope, -slope.log()

    def _piece(self, value: Tensor, knots: Tensor) -> "_Piece":
        left = (value[..., None] >= knots[..., 1:-1]).sum(-1)
        (z0, z1), (x0, x1), (d0, d1) = (_ends(table, left) for table in self)
        secant = (x1 - x0) / (z1 - z0)
        return _Piece(z0, z1 - z0, x0, x1 - x0, d0 / secant, d1 / secant)


def _ends(table: Tensor, left: Tensor) -> tuple[Tensor, ...]:
    """table[..., left] and table[..., left + 1], where the table may be shared among inputs."""
    rows = torch.arange(0, table.numel(), table.shape[-1], device=left.device)
    index = rows.view(table.shape[:-1]) + torch.stack([left, left + 1])
    return take(table.flatten(), index.flatten()).view_as(index).unbind()


class _Piece(NamedTuple):
    """One bin, with t from 0 to 1 across it and its end slopes in units of the secant."""

    z: Tensor
    width: Tensor
    x: Tensor
    height: Tensor
    left: Tensor
    right: Tensor

    def at(self, t: Tensor) -> tuple[Tensor, Tensor]:
        rest = 1 - t
        below, above = t * (t + self.left * rest), rest * (rest + self.right * t)
        total = below + above
        slope = (self.right * t * t + 2 * t * rest + self.left * rest * rest) / total.square()
        return self.x + self.height * below / total, slope * self.height / self.width

    def solve(self, rise: Tensor) -> Tensor:
        """The t at which the bin has covered that fraction of its height."""
        rest = 1 - rise
        linear = self.left * rest - self.right * rise
        root = (linear.square() + 4 * rise * rest).sqrt()
        # Of the two forms of the quadratic's root, take the one that does not cancel.
        both = root + torch.where(linear < 0, -linear, linear)
        return torch.where(linear < 0, both / (both + 2 * rest), 2 * rise / (both + 2 * rise))
