"""A gauge-invariant density on the links: a charge, plaquettes that add up to it, and a gauge.

A point passes through three forms, each of 2 V numbers. The first V are: normal variables for the
charge and for every mode of the plaquettes but their mean; then one free angle and V - 1
plaquettes; then links. The other V are normal variables, and become free angles.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy  # which loads each submodule on its first use
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.special import erfinv, ndtr, ndtri

from fieldflow.core.circle import wrap
from fieldflow.core.flow import Bijection, Part
from fieldflow.core.indexing import take
from fieldflow.lattice.gauge.links import free_angles, links_from, plaquettes
from fieldflow.lattice.layers.basis import Basis

REACH, BINS = 8.0, 512  # of the table, in standard deviations of the latent
SHAPES = 6  # functions by which training can change it
LEAST_SHARE = 0.025  # of the charges +1 and -1, over that of 0, so that a rare charge is drawn
LOG_ROOT_TURN = 0.5 * math.log(math.tau)


def to_angle(normal: Tensor) -> tuple[Tensor, Tensor]:
    """The map that makes a normal variable a uniform angle, and its log slope."""
    return math.pi * torch.erf(normal * 0.5**0.5), LOG_ROOT_TURN - 0.5 * normal.square()


def to_normal(angle: Tensor) -> tuple[Tensor, Tensor]:
    largest = 1 - torch.finfo(angle.dtype).eps
    normal = math.sqrt(2) * erfinv((angle / math.pi).clamp(-largest, largest))
    return normal, 0.5 * normal.square() - LOG_ROOT_TURN


class Quantiles(Part):
    """The odd map from a normal variable to one plaquette's angle.

    It is a table whose slope is linear between even knots, and then `to_angle`.
    """

    def __init__(self, trained: bool) -> None:
        super().__init__()
        knots = torch.linspace(-REACH, REACH, BINS + 1, dtype=torch.float64)
        bumps = (-0.5 * (knots.abs()[:, None] - torch.arange(SHAPES)) ** 2).exp()
        self.bumps = nn.Buffer(
            bumps + (-0.5 * (knots.abs()[:, None] + torch.arange(SHAPES)) ** 2).exp(),
            persistent=False,
        )
        self.log_slopes = nn.Buffer(torch.zeros(BINS + 1, dtype=torch.float64))
        self.weights = nn.Parameter(torch.zeros(SHAPES), requires_grad=trained)

    def match(self, beta: float) -> None:
        """Give the angle the density exp(beta cos), by integrating that from the far end."""
        y = np.sinh(np.linspace(0, 8, 2**15)) * (1.5 * REACH / np.sinh(8))
        angle = math.pi * scipy.special.erf(y / math.sqrt(2))
        log_density = -2 * beta * np.sin(angle / 2) ** 2 - y**2 / 2
        log_pieces = np.logaddexp(log_density[1:], log_density[:-1]) + np.log(np.diff(y) / 2)
        log_tail = np.logaddexp.accumulate(log_pieces[::-1])[::-1]
        log_total = log_tail[0] + math.log(2)
        latent = -scipy.special.ndtri_exp(log_tail - log_total)
        log_slope = -(latent**2) / 2 - LOG_ROOT_TURN - (log_density[:-1] - log_total)
        knots = np.abs(np.linspace(-REACH, REACH, BINS + 1))
        self.log_slopes.copy_(torch.from_numpy(np.interp(knots, latent, log_slope)))

    def table(self) -> tuple[Tensor, Tensor, Tensor]:
        """The value, the slope and its rise in each bin."""
        slopes = (self.log_slopes + self.bumps @ self.weights.to(self.bumps)).exp()
        areas = ((slopes[1:] + slopes[:-1]) * (REACH / BINS))[BINS // 2 :].cumsum(0)
        return torch.cat([-areas.flip(0), pad(areas[:-1], (1, 0))]), slopes[:-1], slopes.diff()

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """The angle and the slope."""
        width = 2 * REACH / BINS
        index = (latent.detach() / width + BINS / 2).nan_to_num().clamp(0, BINS - 1).int()
        value, slope, rise = (_at(column, index) for column in self.table())
        past = latent - (index - BINS // 2).to(latent.dtype) * width
        within = past.clamp(0, width)
        gain = rise * within / width
        angle, log_slope = to_angle(value + (slope + gain) * past - 0.5 * gain * within)
        return angle, (slope + gain) * log_slope.exp()

    def inverse(self, angle: Tensor) -> tuple[Tensor, Tensor]:
        """The latent, and the slope of `forward` there."""
        width, table = 2 * REACH / BINS, self.table()
        normal, log_slope = to_normal(angle)
        index = torch.bucketize(normal.detach().contiguous(), table[0][1:].detach(), out_int32=True)
        value, slope, rise = (_at(column, index) for column in table)
        above = normal - value
        within = above.clamp(min=0).minimum(width * (slope + rise / 2))
        here = (slope.square() + 2 * rise * within / width).sqrt()
        past = 2 * within / (slope + here) + (above - within) / here
        return past + (index - BINS // 2).to(angle.dtype) * width, here * (-log_slope).exp()


def _at(column: Tensor, index: Tensor) -> Tensor:
    return take(column, index.flatten()).view_as(index)


class Charges(Part):
    """Splits one normal variable into a charge, by a discrete Gaussian, and a uniform angle."""

    def __init__(self, volume: int, trained: bool) -> None:
        super().__init__()
        self.most = (volume - 1) // 2
        self.charges = nn.Buffer(torch.arange(-self.most, self.most + 1), persistent=False)
        self.log_width = nn.Parameter(torch.zeros(()), requires_grad=trained)
        self.centre = nn.Parameter(torch.zeros(()), requires_grad=trained)

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The charge, the angle and the log slope. The weights learn from `inverse` alone."""
        log_shares, uniform = self._log_shares().detach(), ndtr(latent.double())
        ends = log_shares.exp().cumsum(0)
        index = torch.bucketize(uniform.detach().clamp(1e-15, 1 - 1e-15) * ends[-1], ends[:-1])
        rest = (take(ends, index) - uniform) / take(log_shares, index).exp()
        angle = math.tau * (0.5 - rest.clamp(0, 1)).to(latent.dtype)
        return index - self.most, angle, to_angle(latent.double())[1] - take(log_shares, index)

    def inverse(self, charge: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
        log_shares, index = self._log_shares(), (charge + self.most).clamp(0, 2 * self.most)
        log_share = take(log_shares, index)
        uniform = take(log_shares.exp().cumsum(0), index) - log_share.exp() * (
            0.5 - angle / math.tau
        )
        latent = ndtri(uniform.clamp(1e-15, 1 - 1e-15)).to(angle.dtype)
        return latent, log_share - to_angle(latent.double())[1]

    def _log_shares(self) -> Tensor:
        distance = self.charges - self.centre.double()
        logits = -0.5 * (distance / self.log_width.double().exp()).square()
        lifted = logits.maximum(logits.max() + math.log(LEAST_SHARE))
        is_next = (self.charges - self.centre.detach().round()).abs() == 1
        return torch.where(is_next, lifted, logits).log_softmax(0)


class Plaquettes(Bijection):
    """Makes plaquettes whose sum is 2 pi times the charge, with a Gaussian copula.

    The modes give a Gaussian field with no mean, which `Quantiles` takes to angles. Newton's method
    finds the mean that gives their sum. With a flat spectrum this is nearly exact for any action
    that is a sum over single plaquettes. If it is `trained`, the spectrum, the quantiles and the
    shares of the charges are learned.
    """

    def __init__(self, shape: Sequence[int], trained: bool) -> None:
        super().__init__(shape=list(shape), trained=trained)
        self.volume, self.basis = math.prod(shape), Basis(shape, isotropic=False)
        self.quantiles, self.charges = Quantiles(trained), Charges(self.volume, trained)
        self.quantiles.rate_factor = min(1.0, 2 / self.volume**0.5)  # every plaquette feels them
        self.orbit = nn.Buffer(self.basis.orbits()[1:] - 1, persistent=False)
        self.log_scale = nn.Parameter(torch.zeros(len(self.orbit.unique())), requires_grad=trained)
        self.spread = nn.Buffer(torch.ones(()))
        # The first guess is good to about 1 / sqrt(V), and each iteration squares the error.
        self.iterations = 2 if self.volume >= 256 else 4 if self.volume >= 36 else 10

    def match(self, beta: float, fluxes: Tensor | None = None) -> Self:
        """Start from Wilson's action, or with the spectrum of these plaquettes (points, V)."""
        self.quantiles.match(beta)
        latent = ndtri((torch.arange(4096, dtype=torch.float64) + 0.5) / 4096)
        self.spread.copy_(self.quantiles(latent)[0].detach().std())
        width = self.spread * self.volume**0.5 / math.tau
        if fluxes is not None:
            modes = self.basis.inverse(self.quantiles.inverse(fluxes)[0].detach())[0][:, 1:]
            power = self.orbit.bincount(modes.square().mean(0)) / self.orbit.bincount()
            self.log_scale.data.copy_(power.log() / 2)
            self.charges.centre.data.copy_(fluxes.sum(1).mean() / math.tau)
            width = width * power[0].sqrt()  # the mean is like the softest mode
        self.charges.log_width.data.copy_(width.log())
        return self

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        charge, free, log_det = self.charges(z[:, 0])
        log_scale = take(self.log_scale, self.orbit)
        field = self.basis.transform(
            pad(z.T[1 : self.volume] * log_scale.exp()[:, None], (0, 0, 1, 0))
        )
        flux = math.tau * charge.double()
        mean = (flux / (self.volume * self.spread)).to(z.dtype)
        for _ in range(self.iterations):
            angles, slopes = self.quantiles(field + mean)
            excess = (angles.sum(0) - flux) / slopes.sum(0).clamp(min=1e-30)
            mean = mean - excess.clamp(-1, 1).to(z.dtype)
        angles, slopes = self.quantiles(field + mean)
        x = torch.cat([free[None], angles[:-1], z.T[self.volume :]])
        return x.T, log_det + self._log_det(slopes, log_scale)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        known = x.T[1 : self.volume]
        total = known.sum(0, dtype=torch.float64)
        angles = torch.cat([known, wrap(-total).to(x.dtype)[None]])
        first, log_det = self.charges.inverse((total.detach() / math.tau).round().long(), x[:, 0])
        field, slopes = self.quantiles.inverse(angles)
        log_scale = take(self.log_scale, self.orbit)
        modes = self.basis.transform(field, inverse=True)[1:] / log_scale.exp()[:, None]
        z = torch.cat([first[None], modes, x.T[self.volume :]])
        return z.T, log_det - self._log_det(slopes, log_scale)

    def _log_det(self, slopes: Tensor, log_scale: Tensor) -> Tensor:
        """That of all the plaquettes, less that of their sum with respect to the zero mode."""
        of_sum = slopes.sum(0).log() - 0.5 * math.log(self.volume)
        return (
            slopes.log().sum(0, dtype=torch.float64) - of_sum + log_scale.sum(dtype=torch.float64)
        )


class Links(Bijection):
    """From plaquettes to links, in a gauge that is drawn uniformly."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape=list(shape))
        self.shape, self.volume = tuple(shape), math.prod(shape)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        z = z.contiguous()
        free, log_slope = to_angle(z[:, self.volume :])
        fluxes = pad(z[:, 1 : self.volume], (0, 1)).unflatten(1, self.shape)
        links = links_from(fluxes, torch.cat([free, z[:, :1]], 1))
        return links.flatten(1), log_slope.sum(1, dtype=torch.float64)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        links = x.unflatten(1, (2, *self.shape))
        free, fluxes = wrap(free_angles(links)), wrap(plaquettes(links)).flatten(1)
        normal, log_slope = to_normal(free[:, :-1])
        z = torch.cat([free[:, -1:], fluxes[:, :-1], normal], 1)
        return z, log_slope.sum(1, dtype=torch.float64)
