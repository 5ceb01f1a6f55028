"""A field with the built-in action, for which there are compiled kernels."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from fieldflow.core.ensemble import Space
from fieldflow.core.observables import Derived, Observables
from fieldflow.core.system import Kernels
from fieldflow.core.target import Target
from fieldflow.estimation.chunks import SERIES, Chunk
from fieldflow.kernels.local import LocalKernel
from fieldflow.lattice.action import TERMS, Action
from fieldflow.lattice.field import ScalarField, in_both_states
from fieldflow.lattice.kernels import Cluster, FieldHMC, FieldMALA
from fieldflow.lattice.observables import field_observables

LARGEST_COEFFICIENT = 1e12
CLUSTER_UPDATES = 40


class PolynomialField(ScalarField):
    @abstractmethod
    def build_action(self) -> Action:
        """The action. A ValueError says why these couplings have none."""

    @cached_property
    def action(self) -> Action:
        return self.build_action()

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        self.require_size(self.volume)
        largest = max(map(abs, self.action.couplings))
        if not 1 / LARGEST_COEFFICIENT <= largest <= LARGEST_COEFFICIENT:
            raise ValueError(
                f"the action's largest coefficient is {largest:g}, outside the limits "
                f"{1 / LARGEST_COEFFICIENT:g} to {LARGEST_COEFFICIENT:g}. Rescale the field"
            )
        if self.walls is True and self.action.components > 1:
            raise ValueError("walls: a field with several components has none")
        return self

    @property
    def volume(self) -> int:
        return self.action.grid.volume

    @property
    def space(self) -> Space:
        shape, components = self.action.grid.shape, self.action.components
        return Space(shape if components == 1 else (*shape, components))

    @property
    def rare_sides(self) -> tuple[int, ...]:
        return () if self.action.is_even else (-1 if self.action.field > 0 else 1,)

    @property
    def needs(self) -> str:
        return SERIES + TERMS[0]

    def action_density(self, chunk: Chunk) -> np.ndarray:
        return self.action.density(*(chunk[SERIES + name] for name in TERMS))

    def measured(self) -> Observables:
        action = self.action
        virial = Derived(action.virial, TERMS)
        usual = field_observables(self.volume, action.components, action.terms, virial)
        return replace(usual, have_light_tails=True)

    def local_moves(self) -> Kernels:
        return Kernels(self.preconditioner, self._kernels, crossing="cluster")

    def images(self, points: Tensor) -> dict[str, Tensor]:
        return {self._symmetry: -points} if self.action.is_even else {}

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        wells = torch.full((count,), self.action.wells[0], dtype=torch.float64)
        kernel = replace(self._cluster(target), updates=CLUSTER_UPDATES)
        points, _ = kernel.moved(self.about_wells(wells, generator), 1, generator)
        return in_both_states(points) if self.action.components == 1 else points

    def describe(self) -> dict[str, str]:
        rows = {self._symmetry: "exact" if self.action.is_even else "broken by the field"}
        return rows | (
            {"states": "plus (m > 0), minus (m < 0)"} if self.system.states.names else {}
        )

    @property
    def _symmetry(self) -> str:
        return "Z2 symmetry" if (count := self.action.components) == 1 else f"O({count}) symmetry"

    def _kernels(self, device: torch.device) -> dict[str, LocalKernel]:
        action, target = self.action, self.system.log_prob
        kernels: dict[str, LocalKernel] = {"cluster": self._cluster(target)}
        is_plain = action.components == 1 and set(action.grid.boundaries) <= {"periodic", "fixed"}
        if device.type == "cpu" and is_plain:
            kernels["plain_hmc"] = FieldHMC(target, action=action)
            kernels["plain_mala"] = FieldMALA(target, action=action)
        return kernels

    def _cluster(self, target: Target) -> Cluster:
        """Its first step suits one site's spread, given its neighbours."""
        precision = self.action.kinetic.mean().item() + self.action.mass_squared
        return Cluster(target, 3 / precision**0.5, action=self.action)
