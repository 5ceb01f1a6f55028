"""The one action behind every lattice system."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldflow.lattice.grid import Grid

Couplings = tuple[float, ...]
TERMS = ("magnetization", "action.links", "action.squares", "action.fourth_powers")


@dataclass(frozen=True)
class Action:
    """S = stiffness/2 sum_links (phi' - phi)^2 + sum_sites U(phi), with
    U = constant - field phi + quadratic phi^2 + quartic phi^4.
    """

    grid: Grid
    stiffness: float
    quadratic: float
    quartic: float
    field: float
    constant: float = 0.0

    def __call__(self, configurations: Tensor) -> Tensor:
        phi = configurations.movedim(0, -1).contiguous()
        squares = phi.square()
        density = squares * (self.quadratic + self.quartic * squares)
        if self.field:
            density = density.sub(phi, alpha=self.field)
        links, edge = self.grid.squared_links(phi)
        density = density.add(links, alpha=0.5 * self.stiffness).flatten(end_dim=-2)
        total = density.sum(0, dtype=torch.float64) + 0.5 * self.stiffness * edge
        return total + self.constant * len(density)

    def terms(self, points: Tensor) -> dict[str, Tensor]:
        """The means over sites in which the action is linear, named as in TERMS."""
        phi = points.T.contiguous().view(*self.grid.shape, -1)
        (links, edge), squares = self.grid.squared_links(phi), phi.square()
        parts = (phi, links, squares, squares.square())
        sums = [part.flatten(end_dim=-2).sum(0).double() for part in parts]
        sums[1] += edge
        return {name: total / self.grid.volume for name, total in zip(TERMS, sums, strict=True)}

    def density(self, m: Any, links: Any, squares: Any, fourth_powers: Any) -> Any:
        """S / V from the terms."""
        polynomial = self.quadratic * squares + self.quartic * fourth_powers - self.field * m
        return 0.5 * self.stiffness * links + polynomial + self.constant

    def virial(self, m: float, links: float, squares: float, fourth_powers: float) -> float:
        """phi dS/dphi from the terms. Its mean is 1: the Schwinger-Dyson identity."""
        return self.density(m, 2 * links, 2 * squares, 4 * fourth_powers) - self.constant

    @property
    def couplings(self) -> tuple[float, ...]:
        """Stiffness, quadratic, quartic and field, for compiled loops."""
        return tuple(map(float, (self.stiffness, self.quadratic, self.quartic, self.field)))

    @cached_property
    def kinetic(self) -> Tensor:
        """The links' contribution to each mode's precision."""
        return self.stiffness * self.grid.basis().laplacian()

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

        natural = abs(self.quadratic) + self.quartic**0.5
        natural += (self.quartic * self.field**2) ** (1 / 3)
        return float(min(natural * np.logspace(-8, 2, 101), key=free_energy))

    @property
    def free_spectrum(self) -> Tensor:
        """Each mode's standard deviation in that free field."""
        return (self.kinetic + self.mass_squared).rsqrt()
