"""Local moves on a system's own points, made in its preconditioned coordinates."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Bijection
from fieldflow.core.options import KernelName
from fieldflow.core.system import System
from fieldflow.core.target import Target, pullback
from fieldflow.kernels.kernel import Kernel
from fieldflow.kernels.tuning import make_kernel, retuned

SETTLING_STEPS = 100


@dataclass(frozen=True)
class LocalMoves:
    """A kernel on the target pulled back through a preconditioner."""

    kernel: Kernel
    preconditioner: Bijection

    @classmethod
    def of(
        cls,
        system: System,
        target: Target,
        like: Tensor,
        name: KernelName = "hmc",
        leapfrog_steps: int | None = None,
    ) -> "LocalMoves":
        preconditioner = system.preconditioner().to(like)
        return cls(make_kernel(name, pullback(target, preconditioner), leapfrog_steps), preconditioner)

    @torch.no_grad()
    def move(
        self, points: Tensor, steps: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The points after that many steps, their log p, and the last step's acceptance."""
        state = self.kernel.start(self.preconditioner.inverse(points)[0])
        for _ in range(steps):
            state, acceptance = self.kernel.step(state, generator)
        points, log_det = self.preconditioner(state.position)
        return points, state.log_prob - log_det, acceptance

    def retuned(self, acceptance: Tensor, progress: float) -> "LocalMoves":
        return replace(self, kernel=retuned(self.kernel, acceptance, progress))


def settle_walkers(
    system: System, target: Target, count: int, dtype: torch.dtype, generator: torch.Generator
) -> tuple[Tensor, LocalMoves]:
    """Walkers started in every mode and brought to rest there by HMC, and the tuned moves.

    No flow is involved, so the walkers can judge one.
    """
    points = system.starting_points(count, generator).to(dtype)
    moves = LocalMoves.of(system, target, points)
    for step in range(SETTLING_STEPS):
        points, log_prob, acceptance = moves.move(points, 1, generator)
        moves = moves.retuned(acceptance, step / SETTLING_STEPS)
    if not log_prob.isfinite().all():
        raise InputError(
            f"system: the log density is not finite in {dtype} at the starting points. "
            "Rescale the problem, or set precision: float64"
        )
    return points, moves
