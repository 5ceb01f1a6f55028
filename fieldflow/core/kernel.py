"""Markov kernels, which move many chains at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

SETTLING_MOVES = 60


class Visits(NamedTuple):
    """Where the chains were after some steps. Each field is flat, in the order (step, chain)."""

    points: Tensor
    log_prob: Tensor
    acceptance: Tensor
    log_weight: Tensor | None = None
    """log p - log q at the points, for a kernel that has a flow."""
    flow_log_weight: Tensor | None = None
    """The same at as many draws of that flow. The two together give log Z."""
    energy: Tensor | None = None
    temperature: Tensor | None = None
    """These two are for a kernel whose chains are at several temperatures."""

    @staticmethod
    def join(blocks: Sequence["Visits"]) -> "Visits":
        fields: Any = zip(*blocks, strict=True)
        return Visits._make(None if parts[0] is None else joined(parts) for parts in fields)


class Kernel(ABC):
    """An immutable rule for moving chains, which leaves its target invariant.

    A kernel defines `start` and `step`. Its state is a named tuple of tensors with one row for each
    chain. The other methods are built on those two, and are overridden only to be quicker.
    """

    saved: ClassVar[Mapping[str, str]] = {}
    """What tuning changes, for checkpoints."""
    stride = 1
    """How many steps make one move, which should go about as far as a trajectory of HMC."""
    draws_per_step = 1
    batches_at_once = 1
    """How many batches of draws one `run` should be asked for."""

    @abstractmethod
    def start(self, points: Tensor) -> Any:
        """The state of chains at these points, (chains, dim)."""

    @abstractmethod
    def step(self, state: Any, generator: torch.Generator) -> tuple[Any, Tensor]:
        """The next state, and each chain's probability of acceptance."""

    def located(self, state: Any) -> tuple[Tensor, Tensor]:
        """The chains' points and their log p."""
        return state[0], state[1]

    def placed(self, state: Any, points: Tensor) -> Any:
        """The state once the chains have been put at these points."""
        return self.start(points)

    def adapted(self, acceptance: Tensor, fraction: float) -> Self:
        """A better tuned kernel, from a step after that fraction of the warm-up."""
        return self

    def is_warm(self, state: Any) -> bool:
        """False asks for a longer warm-up."""
        return True

    def run(
        self, state: Any, steps: int, generator: torch.Generator
    ) -> Iterator[tuple[Any, Visits]]:
        """That many steps in one or more blocks, each with the state at its end."""
        rows = []
        for _ in range(steps):
            state, acceptance = self.step(state, generator)
            rows.append(Visits(*self.located(state), acceptance.float()))
        yield state, Visits.join(rows)

    @torch.no_grad()
    def moved(
        self, points: Tensor, moves: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The points after that many moves, and their log p."""
        state = self.start(points)
        for _ in range(moves * self.stride):
            state, _ = self.step(state, generator)
        return self.located(state)

    def trace(self, points: Tensor, moves: int, generator: torch.Generator) -> Tensor:
        """The points after each of that many moves, (move, chain, dim)."""
        return torch.stack([points := self.moved(points, 1, generator)[0] for _ in range(moves)])

    def tuned(
        self, state: Any, fractions: Sequence[float], generator: torch.Generator
    ) -> tuple[Self, Any]:
        """The kernel and the state after a step at each of these fractions of the warm-up."""
        kernel = self
        for fraction in fractions:
            state, acceptance = kernel.step(state, generator)
            kernel = kernel.adapted(acceptance, fraction)
        return kernel, state

    def warmed_up(self, state: Any, steps: int, generator: torch.Generator) -> tuple[Self, Any]:
        """The same for a whole warm-up of that many steps."""
        return self.tuned(state, [step / steps for step in range(steps)], generator)

    @torch.no_grad()
    def settled(self, points: Tensor, generator: torch.Generator) -> tuple[Self, Tensor]:
        """The tuned kernel, and the points once they have come to rest."""
        kernel, state = self.warmed_up(self.start(points), SETTLING_MOVES * self.stride, generator)
        return kernel, self.located(state)[0]


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate along the batch. Most layers keep the batch innermost in memory, so it stays."""
    if len(parts) == 1:
        return parts[0]
    if parts[-1].is_contiguous():
        return torch.cat(list(parts))
    return torch.cat([part.t() for part in parts], -1).t()
