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

VIRIAL, IS_PERIODIC = "action.virial", "action.is_periodic_in_time"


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
        _ = self.action.symmetries, self.action.free_spectrum, self.action.staggered_wells
        super().prepare()

    def build(self) -> System:
        system = super().build()
        return replace(system, ensemble=replace(system.ensemble, traceable=False))

    def measured(self) -> Observables:
        def terms(points: Tensor) -> dict[str, Tensor]:
            m = points.mean(1).double()
            is_periodic = torch.full_like(m, self._is_periodic_in_time)
            return {"magnetization": m, VIRIAL: self._virial(points), IS_PERIODIC: is_periodic}

        usual = field_observables(self.volume, 1, terms, Derived(float, (VIRIAL,)))
        full = with_correlations(usual, self.shape, [self._time_axis])
        added = {
            n: _if_periodic(own) for n, own in full.optional.items() if n not in usual.optional
        }
        assumptions = {
            name: tuple(one._replace(zero=_if_periodic(one.zero)) for one in own)
            for name, own in full.assumptions.items()
        }
        return replace(full, optional={**usual.optional, **added}, assumptions=assumptions)

    def renewed(self) -> Formulas:
        def virial(chunk: Chunk) -> np.ndarray:
            return self.on_configurations(lambda fields: self._virial(fields.flatten(1)), chunk)

        def is_periodic(chunk: Chunk) -> np.ndarray:
            return np.full_like(chunk[SERIES + IS_PERIODIC], self._is_periodic_in_time)

        return {**super().renewed(), SERIES + VIRIAL: virial, SERIES + IS_PERIODIC: is_periodic}

    @property
    def _time_axis(self) -> int:
        return self.shape.index(max(self.shape))

    @property
    def _is_periodic_in_time(self) -> bool:
        return self.action.is_periodic_along(self._time_axis)

    def local_moves(self) -> Kernels:
        def own(device: torch.device) -> dict[str, LocalKernel]:
            coordinates = self.preconditioner()
            return {"flipping": JumpingHMC(self.log_prob, coordinates=coordinates, jump=_flipped)}

        return Kernels(self.preconditioner, own, usual=lambda device: "flipping")

    def images(self, points: Tensor) -> dict[str, Tensor]:
        fields = self.space.configurations(points)
        return {name: move(fields).flatten(1) for name, move in self.action.symmetries.items()}

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        """Each well and its mirror image take turns. Any staggered ones get half of the points."""
        sizes = torch.tensor(list(dict.fromkeys(map(abs, self.action.wells))), dtype=torch.float64)
        points = self.about_wells(sizes[torch.arange(count) // 2 % len(sizes)], generator)
        if staggered := self.action.staggered_wells:
            turn = torch.arange(count // 2) % len(staggered)
            noise = self.about_wells(sizes.new_zeros(len(turn)), generator)
            points[count - len(turn) :] = noise + torch.stack(staggered)[turn].flatten(1).to(noise)
        return in_both_states(points)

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
            "correlators": f"along axis {self._time_axis}" if self._is_periodic_in_time else "none",
        }

    def check_action(self, action: BatchFunction) -> None:
        require_normalisable(action, self.shape)

    def _evaluate(self, fields: Tensor) -> Tensor:
        return self.users_action(fields)

    def _virial(self, points: Tensor) -> Tensor:
        return -(points * value_and_gradient(self.log_prob, points)[1]).mean(1).double()


def _if_periodic(estimate: Derived) -> Derived:
    """The draws record that, so that reading them does not need the action."""

    def guarded(is_periodic: float, *means: float) -> float:
        if is_periodic < 0.5:
            raise Withheld(
                "a shift along the first of the longest axes changes the action, so it has no "
                "correlator in time. Measure one as an observable of your own"
            )
        return estimate.function(*means)

    return Derived(guarded, (IS_PERIODIC, *estimate.observables))


def _flipped(points: Tensor, generator: torch.Generator) -> Tensor:
    """Half of them, since flipping all would make m alternate."""
    return points * (uniform_like(points[:, :1], generator) - 0.5).sign()
