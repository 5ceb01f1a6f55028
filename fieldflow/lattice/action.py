"""The one action behind every lattice system."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fieldflow.flows.basis import Basis, coordinates, site_index

TERMS = ("magnetization", "action.links", "action.squares", "action.fourth_powers")
LONGEST_RUN = 32  # what a compiled loop keeps for one then stays in the fastest cache


@dataclass(frozen=True)
class Action:
    """S = stiffness/2 sum_links (phi' - phi)^2 + sum_sites U(phi), with
    U = constant - field phi + quadratic phi^2 + quartic phi^4.

    A lattice that is not periodic is a chain with phi = 0 beyond both ends. Differences along
    links stay accurate in float32, where products of neighbours would cancel.
    """

    shape: tuple[int, ...]
    periodic: bool
    stiffness: float
    quadratic: float
    quartic: float
    field: float
    constant: float = 0.0

    def __call__(self, points: Tensor) -> Tensor:
        """The action of flat fields (batch, sites), summed in float64."""
        phi = points.T.contiguous().view(*self.shape, -1)
        squares = phi.square()
        density = squares * (self.quadratic + self.quartic * squares)
        if self.field:
            density = density.sub(phi, alpha=self.field)
        links, edge = self._links(phi)
        density = density.add(links, alpha=0.5 * self.stiffness).flatten(end_dim=-2)
        total = density.sum(0, dtype=torch.float64) + 0.5 * self.stiffness * edge
        return total + self.constant * len(density)

    def terms(self, points: Tensor) -> dict[str, Tensor]:
        """The means over sites in which the action is linear, named as in TERMS."""
        phi = points.T.contiguous().view(*self.shape, -1)
        (links, edge), squares = self._links(phi), phi.square()
        parts = (phi, links, squares, squares.square())
        sums = [part.flatten(end_dim=-2).sum(0).double() for part in parts]
        sums[1] += edge
        return {name: total / self.volume for name, total in zip(TERMS, sums, strict=True)}

    def density(self, m: Any, links: Any, squares: Any, fourth_powers: Any) -> Any:
        """S / V from the terms."""
        polynomial = self.quadratic * squares + self.quartic * fourth_powers - self.field * m
        return 0.5 * self.stiffness * links + polynomial + self.constant

    def virial(self, m: float, links: float, squares: float, fourth_powers: float) -> float:
        """phi dS/dphi from the terms. Its mean is 1: the Schwinger-Dyson identity."""
        return self.density(m, 2 * links, 2 * squares, 4 * fourth_powers) - self.constant

    def _links(self, phi: Tensor) -> tuple[Any, Any]:
        """The squared differences behind each site, and that beyond the end of a chain."""
        if not self.periodic:
            return pad(phi, (0, 0, 1, 0)).diff(dim=0).square(), phi[-1].square()
        first, *others = (phi.roll(1, axis) - phi for axis in range(len(self.shape)))
        return reduce(lambda total, gap: total.addcmul(gap, gap), others, first.square()), 0.0

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def couplings(self) -> tuple[float, ...]:
        """Stiffness, quadratic, quartic and field, for compiled loops."""
        return tuple(map(float, (self.stiffness, self.quadratic, self.quartic, self.field)))

    @cached_property
    def neighbours(self) -> np.ndarray:
        """(sites, links): forwards along each axis, then backwards. One more site is the wall.

        A periodic side of one site is left out: its link adds nothing to the action.
        """
        shape, axes = self.shape, [not self.periodic or side > 1 for side in self.shape]
        steps = torch.eye(len(shape), dtype=torch.int64)[axes]
        ends = coordinates(shape)[:, None] + torch.cat([steps, -steps])
        inside = ((ends >= 0) & (ends < torch.tensor(shape))).all(2) | self.periodic
        return torch.where(inside, site_index(ends, shape), len(ends)).numpy().astype(np.uint32)

    @cached_property
    def runs(self) -> np.ndarray:
        """Rows of sites whose neighbours are rows too: the first, the length, its neighbours.

        The wall follows a chain's last site, so only its first is a run by itself.
        """
        table, sites = self.neighbours.astype(np.int64), np.arange(self.volume)
        breaks = (table != np.roll(table, 1, 0) + 1).any(1) | (sites % LONGEST_RUN == 0)
        firsts = sites[breaks]
        return np.column_stack([firsts, np.diff(firsts, append=self.volume), table[firsts]])

    def basis(self) -> Basis:
        return Basis(self.shape, self.periodic)

    @cached_property
    def kinetic(self) -> Tensor:
        """The links' contribution to each mode's precision."""
        return self.stiffness * self.basis().laplacian()

    def well(self, variance: float = 0.0) -> tuple[float, float]:
        """The place and height of the lowest minimum of U, averaged over Gaussian noise."""
        quadratic = self.quadratic + 6 * self.quartic * variance
        height = self.quadratic * variance + 3 * self.quartic * variance**2
        potential = np.polynomial.Polynomial([height, -self.field, quadratic, 0, self.quartic])
        place = min(potential.deriv().trim().roots().real, key=potential)
        return float(place), float(potential(place))

    @cached_property
    def mass_squared(self) -> float:
        """The mass of the free field that is closest to this one (the Hartree approximation)."""
        kinetic = self.kinetic.numpy()

        def free_energy(mass_squared: float) -> float:
            precision = kinetic + mass_squared
            gaussian = 0.5 * np.mean(kinetic / precision + np.log(precision))
            return gaussian + self.well(float(np.mean(1 / precision)))[1]

        natural = (
            abs(self.quadratic) + self.quartic**0.5 + (self.quartic * self.field**2) ** (1 / 3)
        )
        return float(min(natural * np.logspace(-8, 2, 101), key=free_energy))

    @property
    def free_spectrum(self) -> Tensor:
        """Each mode's standard deviation in that free field."""
        return (self.kinetic + self.mass_squared).rsqrt()
