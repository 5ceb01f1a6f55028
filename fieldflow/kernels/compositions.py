"""Kernels that are made of other kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fieldflow.core.flow import Bijection
from fieldflow.core.kernel import Kernel, Visits
from fieldflow.core.snapshots import names
from fieldflow.kernels.local import LocalKernel, State


@dataclass(frozen=True)
class PulledBack(Kernel):
    """Takes local steps in other coordinates z, and gives the points T(z).

    The inner kernel's target must be the `pullback` of the system's through T. With a fixed linear
    T this is preconditioning, and with a flow it is NeuTra.
    """

    inner: LocalKernel
    coordinates: Bijection
    stride: int = 1

    saved: ClassVar = names(kernel="inner")

    @property
    def batches_at_once(self) -> int:  # type: ignore[override]
        return self.inner.batches_at_once

    def start(self, points: Tensor) -> State:
        return self.inner.start(self.coordinates.inverse(points)[0])

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        return self.inner.step(state, generator)

    def located(self, state: State) -> tuple[Tensor, Tensor]:
        points, log_det = self.coordinates(state.position)
        return points, state.log_prob - log_det

    def adapted(self, acceptance: Tensor, fraction: float) -> Self:
        return replace(self, inner=self.inner.adapted(acceptance, fraction))

    def run(
        self, state: State, steps: int, generator: torch.Generator
    ) -> Iterator[tuple[State, Visits]]:
        """A whole block of steps is mapped to points at once, which is far quicker."""
        for end, latent in self.inner.run(state, steps, generator):
            yield end, self.mapped(latent, generator)

    def mapped(self, latent: Visits, generator: torch.Generator) -> Visits:
        return Visits(*self.located(State(latent.points, latent.log_prob)), latent.acceptance)


@dataclass(frozen=True)
class Cycle(Kernel):
    """One step is some steps of the `first` kernel, each a draw, and then moves of the `second`."""

    first: Kernel
    draws_per_step: int = field()
    second: Kernel
    moves: int

    saved: ClassVar = names(local="second")

    def start(self, points: Tensor) -> Any:
        return self.first.start(points)

    def step(self, state: Any, generator: torch.Generator) -> tuple[Any, Tensor]:
        ((state, visits),) = self.run(state, 1, generator)
        return state, visits.acceptance.view(self.draws_per_step, -1)[-1]

    def run(
        self, state: Any, steps: int, generator: torch.Generator
    ) -> Iterator[tuple[Any, Visits]]:
        for _ in range(steps):
            ((state, visits),) = self.first.run(state, self.draws_per_step, generator)
            if self.moves:
                # The first kernel's state goes stale, as the flow's density does: start it afresh.
                points = self.first.located(state)[0]
                state = self.first.start_scored(*self.second.moved(points, self.moves, generator))
            yield state, visits
