"""A real field with the user's own action."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from fieldflow.core.code import Code
from fieldflow.core.ensemble import Space
from fieldflow.core.estimate import Withheld
from fieldflow.core.function import BatchFunction
from fieldflow.core.observables import Derived, Edge, Observables
from fieldflow.core.system import Kernels, System
from fieldflow.core.target import Target, value_and_gradient
from fieldflow.estimation.chunks import SERIES, Chunk
from fieldflow.kernels.local import LocalKernel, uniform_like
from fieldflow.lattice.correlations import with_correlations
from fieldflow.lattice.discovery import ProbedAction, require_normalisable
from fieldflow.lattice.field import ScalarField, in_both_states
from fieldflow.lattice.kernels import JumpingHMC
from fieldflow.lattice.observables import field_observables
from fieldflow.lattice.theory import Formulas, Shape, UsersTheory

VIRIAL = "action.virial"


class Lattice(UsersTheory, ScalarField):
    """Any `action`, as a torch function from fields (batch, *shape) to S, (batch,).

    >>> free = Lattice(shape=(4, 4), action=lambda phi: phi.square().sum((1, 2)))
    >>> free.log_prob(torch.ones(1, 16)).item()
    -16.0
    """

    kind: Literal["lattice"] = "lattice"
    shape: Shape
    function: Code = Field(alias="action")

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        self.require_size(self.volume)
        return self

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def space(self) -> Space:
        return Space(self.shape)

    @cached_property
    def action(self) -> ProbedAction:
        return ProbedAction(self._evaluate, self.shape)

    def prepare(self) -> None:
        _ = self.action.symmetries, self.action.free_spectrum
        super().prepare()

    def build(self) -> System:
        system = super().build()
        return replace(system, ensemble=replace(system.ensemble, traceable=False))

    def measured(self) -> Observables:
        def terms(points: Tensor) -> dict[str, Tensor]:
            return {"magnetization": points.mean(1).double(), VIRIAL: self._virial(points)}

        usual = field_observables(self.volume, 1, terms, Derived(float, (VIRIAL,)))
        return with_correlations(usual, self.shape, max(self.shape), lambda: self.action.equal_axes)

    def renewed(self) -> Formulas:
        def virial(chunk: Chunk) -> np.ndarray:
            return self.on_configurations(lambda fields: self._virial(fields.flatten(1)), chunk)

        return {**super().renewed(), SERIES + VIRIAL: virial}

    def local_moves(self) -> Kernels:
        def own(device: torch.device) -> dict[str, LocalKernel]:
            coordinates = self.preconditioner()
            return {"flipping": JumpingHMC(self.log_prob, coordinates=coordinates, jump=_flipped)}

        return Kernels(self.preconditioner, own, usual=lambda device: "flipping")

    def images(self, points: Tensor) -> dict[str, Tensor]:
        fields = self.space.configurations(points)
        return {name: move(fields).flatten(1) for name, move in self.action.symmetries.items()}

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        """Each well and its mirror image take turns."""
        sizes = torch.tensor(list(dict.fromkeys(map(abs, self.action.wells))), dtype=torch.float64)
        return in_both_states(
            self.about_wells(sizes[torch.arange(count) // 2 % len(sizes)], generator)
        )

    def edge(self, side: int) -> Edge:
        if not self.has_run:
            raise Withheld(
                "the check on so rare a state needs your action, and reading a run does not run "
                "it. Take the run's own results, or first call prepare() on its system"
            )
        return super().edge(side)

    def describe(self) -> dict[str, str]:
        rows = {
            "system": f"a real field, {' x '.join(map(str, self.shape))} ({self.volume} sites)",
            "action": self.action_label,
            "states": "plus (m > 0), minus (m < 0)",
        }
        if not self.has_run:
            return rows
        action = self.action
        return rows | {
            "symmetries": ", ".join(action.symmetries) or "none found",
            "boundaries": ", ".join(action.grid.boundaries),
            "uniform wells": ", ".join(f"{well:.2g}" for well in sorted(action.wells)),
            "time": f"along axis {' and '.join(map(str, action.equal_axes))}",
        }

    def check_action(self, action: BatchFunction) -> None:
        require_normalisable(action, self.shape)

    def _evaluate(self, fields: Tensor) -> Tensor:
        return self.users_action(fields)

    def _virial(self, points: Tensor) -> Tensor:
        return -(points * value_and_gradient(self.log_prob, points)[1]).mean(1).double()


def _flipped(points: Tensor, generator: torch.Generator) -> Tensor:
    """Half of them, since flipping all would make m alternate."""
    return points * (uniform_like(points[:, :1], generator) - 0.5).sign()
