"""Local moves on a system's own points, made in its preconditioned coordinates."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Bijection, Composite
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.core.target import Target, pullback
from fieldflow.kernels.hmc import HMC
from fieldflow.kernels.kernel import Kernel
from fieldflow.kernels.random_walk import RandomWalk
from fieldflow.kernels.tuning import warm_up

SETTLING_STEPS = 60
FILL_EVERY_MODE = 64
RANDOM_STEPS_PER_TRAJECTORY = 16


@dataclass(frozen=True)
class LocalMoves:
    """A kernel on the target pulled back through a preconditioner."""

    kernel: Kernel
    preconditioner: Bijection
    stride: int = 1
    """Steps of the kernel in each move."""

    saved: ClassVar = ("kernel",)

    @torch.no_grad()
    def move(self, points: Tensor, steps: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The points after that many steps, and their log p."""
        state = self.kernel.start(self.preconditioner.inverse(points)[0])
        for _ in range(steps * self.stride):
            state, _ = self.kernel.step(state, generator)
        points, log_det = self.preconditioner(state.position)
        return points, state.log_prob - log_det

    def trace(self, points: Tensor, moves: int, generator: torch.Generator) -> Tensor:
        """The points after each of that many moves, (move, walker, dim)."""
        return torch.stack([points := self.move(points, 1, generator)[0] for _ in range(moves)])

    @torch.no_grad()
    def warmed_up(self, points: Tensor, generator: torch.Generator) -> tuple[Tensor, "LocalMoves"]:
        """The points after a warm-up, and these moves with the step size that it found."""
        state = self.kernel.start(self.preconditioner.inverse(points)[0])
        kernel, state = warm_up(self.kernel, state, SETTLING_STEPS * self.stride, generator)
        return self.preconditioner(state.position)[0], replace(self, kernel=kernel)


class Settled(NamedTuple):
    """Walkers at rest, and their tuned moves."""

    points: Tensor
    moves: LocalMoves
    entered: Tensor
    """For each named state, whether a walker started or came to rest in it."""


def settling_kernel(target: Target, differentiable: bool) -> tuple[Kernel, int]:
    """HMC if it can be had, and how many of the kernel's steps stand in for one trajectory."""
    return (HMC(target), 1) if differentiable else (RandomWalk(target), RANDOM_STEPS_PER_TRAJECTORY)


def settle_walkers(
    system: System,
    target: Target,
    count: int,
    dtype: torch.dtype,
    generator: torch.Generator,
    own: Kernel | None = None,
) -> Settled:
    """Walkers started in every mode and brought to rest there.

    No flow is involved, so the walkers can judge one. One of the system's `own` kernels takes the
    place of the preconditioned one.
    """
    points = system.starting_points(target, count, generator).to(dtype)
    entered = system.in_states(points).any(0)
    if own:
        moves = LocalMoves(own, Composite([]))
    else:
        preconditioner = system.preconditioner().to(points)
        kernel, stride = settling_kernel(pullback(target, preconditioner), system.differentiable)
        moves = LocalMoves(kernel, preconditioner, stride)
    points, moves = moves.warmed_up(points, generator)
    if not target(points).isfinite().all():
        raise InputError(
            f"system: the log density is not finite in {dtype} at the starting points. Rescale "
            f"the problem{', or set precision: float64' * (dtype != torch.float64)}"
        )
    return Settled(points, moves, entered | system.in_states(points).any(0))


def settle_share(
    setup: Setup, target: Target, count: int, generator: torch.Generator, own: Kernel | None = None
) -> Settled:
    """The first `count` / ranks walkers are this rank's. Enough follow to fill every mode."""
    share = count // setup.ranks.size
    enough = max(share, min(count, FILL_EVERY_MODE))
    settled = settle_walkers(setup.system, target, enough, setup.dtype, generator, own)
    return settled._replace(points=settled.points.roll(-setup.ranks.rank * share, 0))
