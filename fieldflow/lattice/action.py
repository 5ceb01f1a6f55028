"""What flows and walkers need to know of a field's action, and the built-in one."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.runtime import suits_loops
from fieldflow.core.target import with_gradient
from fieldflow.lattice.grid import Grid

TERMS = ("magnetization", "action.links", "action.squares", "action.fourth_powers")


class FieldAction:
    """A function from configurations to S, with its symmetries and the free field closest to it."""

    grid: Grid
    components: int
    is_even: bool
    """Whether it is unchanged when the field changes sign, or rotates if it has components."""
    is_uniform: bool
    """Whether all the sites are alike."""
    is_isotropic: bool
    """Whether all the axes are alike, but for their lengths and boundaries."""
    kinetic: Tensor
    """The links' contribution to each mode's precision."""
    mass_squared: float
    wells: tuple[float, ...]
    """The uniform fields at which it has a minimum, the lowest first."""

    def __call__(self, configurations: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def free_spectrum(self) -> Tensor:
        """Each mode's standard deviation in the free field."""
        return (self.kinetic + self.mass_squared).rsqrt()

    @property
    def geometry(self) -> dict[str, Any]:
        """The keywords of its flow's layers."""
        return {
            "boundaries": self.grid.boundaries,
            "components": self.components,
            "isotropic": self.is_isotropic,
        }


@dataclass(frozen=True)
class Action(FieldAction):
    """S = stiffness/2 sum_links (phi' - phi)^2 + sum_sites U(phi), with
    U = constant - field phi + quadratic phi^2 + quartic phi^4.

    With several components, squares are squared lengths, and the field acts on the first.
    """

    grid: Grid
    stiffness: float
    quadratic: float
    quartic: float
    field: float
    constant: float = 0.0
    components: int = 1

    is_isotropic = True

    def __call__(self, configurations: Tensor) -> Tensor:
        points = configurations.flatten(1)
        if suits_loops(points):
            wants_gradient = points.requires_grad and torch.is_grad_enabled()
            sums, gradient = self._by_loops(points, wants_gradient)
            total = self._coefficients @ sums + self.constant * self.grid.volume
            return with_gradient(total, points.T, gradient) if wants_gradient else total
        first, links, ends, squares = self._by_site(points)
        density = squares * (self.quadratic + self.quartic * squares)
        if self.field:
            density = density.sub(first, alpha=self.field)
        density = density.add(links, alpha=0.5 * self.stiffness).flatten(end_dim=-2)
        total = density.sum(0, dtype=torch.float64) + 0.5 * self.stiffness * ends
        return total + self.constant * len(density)

    def terms(self, points: Tensor) -> dict[str, Tensor]:
        """The means over sites in which the action is linear, named as in TERMS."""
        if suits_loops(points) and not points.requires_grad:
            sums = list(self._by_loops(points, False)[0])
        else:
            first, links, ends, squares = self._by_site(points)
            parts = (first, links, squares, squares.square())
            sums = [part.flatten(end_dim=-2).sum(0).double() for part in parts]
            sums[1] += ends
        return {name: total / self.grid.volume for name, total in zip(TERMS, sums, strict=True)}

    def density(self, m: Any, links: Any, squares: Any, fourth_powers: Any) -> Any:
        """S / V from the terms."""
        polynomial = self.quadratic * squares + self.quartic * fourth_powers - self.field * m
        return 0.5 * self.stiffness * links + polynomial + self.constant

    def virial(self, m: float, links: float, squares: float, fourth_powers: float) -> float:
        """phi dS/dphi of a component, from the terms. Its mean is 1 (Schwinger and Dyson)."""
        total = self.density(m, 2 * links, 2 * squares, 4 * fourth_powers) - self.constant
        return total / self.components

    @property
    def couplings(self) -> tuple[float, ...]:
        """Stiffness, quadratic, quartic and field, for compiled loops."""
        return tuple(map(float, (self.stiffness, self.quadratic, self.quartic, self.field)))

    @property
    def is_even(self) -> bool:  # type: ignore[override]
        return not self.field

    @property
    def is_uniform(self) -> bool:  # type: ignore[override]
        return not self.grid.has_ends

    @cached_property
    def kinetic(self) -> Tensor:  # type: ignore[override]
        return self.stiffness * self.grid.basis().laplacian()

    @property
    def wells(self) -> tuple[float, ...]:  # type: ignore[override]
        lowest = self._well()[0]
        return (lowest, -lowest) if self.quadratic < 0 else (lowest,)

    @cached_property
    def mass_squared(self) -> float:  # type: ignore[override]
        """By the Hartree approximation, which minimises a bound on the free energy."""
        kinetic = self.kinetic.numpy()

        def free_energy(mass_squared: float) -> float:
            precision = kinetic + mass_squared
            gaussian = 0.5 * self.components * np.mean(kinetic / precision + np.log(precision))
            return gaussian + self._well(float(np.mean(1 / precision)))[1]

        natural = abs(self.quadratic) + self.quartic**0.5
        natural += (self.quartic * self.field**2) ** (1 / 3)
        return float(min(natural * np.logspace(-8, 2, 101), key=free_energy))

    def _well(self, variance: float = 0.0) -> tuple[float, float]:
        """The place and height of the lowest minimum of U, averaged over Gaussian noise."""
        smearing = (self.components + 2) * self.quartic * variance
        height = self.components * variance * (self.quadratic + smearing)
        coefficients = [height, -self.field, self.quadratic + 2 * smearing, 0, self.quartic]
        potential = np.polynomial.Polynomial(coefficients)
        place = min(potential.deriv().trim().roots().real, key=potential, default=0.0)
        return float(place), float(potential(place))

    def _by_loops(self, points: Tensor, wants_gradient: bool) -> tuple[Tensor, Tensor]:
        from fieldflow.lattice.compiled.action import sums_and_gradient

        points = points.reshape(len(points), self.grid.volume * self.components)  # or refuse
        return sums_and_gradient(points, self.grid.links, self.couplings, wants_gradient)

    @cached_property
    def _coefficients(self) -> Tensor:
        """Of the terms, in the action."""
        return replace(self, constant=0.0).density(*torch.eye(len(TERMS), dtype=torch.float64))

    def _by_site(self, points: Tensor) -> tuple[Tensor, Tensor, Any, Tensor]:
        """The first component, the grid's squared links and ends, and phi^2."""
        phi = points.T.contiguous().view(*self.grid.shape, -1)
        (links, ends), squares = self.grid.squared_links(phi), phi.square()
        if self.components == 1:
            return phi, links, ends, squares

        def summed(values: Any) -> Any:
            is_zero = isinstance(values, float)
            return values if is_zero else values.unflatten(-1, (self.components, -1)).sum(-2)

        return phi[..., : len(points)], summed(links), summed(ends), summed(squares)
