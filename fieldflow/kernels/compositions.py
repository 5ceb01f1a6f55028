"""Kernels that are made of other kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from fieldflow.core.flow import Bijection
from fieldflow.core.kernel import Kernel, Visits
from fieldflow.core.snapshots import names
from fieldflow.kernels.independence import Independence
from fieldflow.kernels.local import LocalKernel, State
from fieldflow.kernels.proposals import Weighted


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
    """One step is some `jumps` to draws of a flow, each recorded, and then some `local` moves."""

    jumps: Independence
    draws_per_step: int = field()
    local: Kernel
    moves: int

    saved: ClassVar = names("local")

    def start(self, points: Tensor) -> Weighted:
        return self.jumps.start(points)

    def step(self, state: Weighted, generator: torch.Generator) -> tuple[Weighted, Tensor]:
        ((state, visits),) = self.run(state, 1, generator)
        return state, visits.acceptance.view(self.draws_per_step, -1)[-1]

    def tuned(
        self, state: Weighted, fractions: Sequence[float], generator: torch.Generator
    ) -> tuple[Self, Weighted]:
        """The local kernel came tuned, so this only moves the chains."""
        ((state, _),) = self.run(state, len(fractions), generator)
        return self, state

    def run(
        self, state: Weighted, steps: int, generator: torch.Generator
    ) -> Iterator[tuple[Weighted, Visits]]:
        """The flow draws for all the steps at once, since a small batch costs almost as much."""
        each = self.draws_per_step * len(state.points) * self.jumps.fresh_draws
        offered, blocks = self.jumps.proposals.draw(steps * each, generator), []
        for first in range(0, steps * each, each):
            own = offered.take(slice(first, first + each))
            state, visits = self.jumps.choosing_from(own, state, generator)
            blocks.append(visits)
            if self.moves:
                moved = self.local.moved(state.points, self.moves, generator)
                state = self.jumps.start_scored(*moved)
        yield state, Visits.join(blocks)
