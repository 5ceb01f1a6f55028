"""Hamiltonian Monte Carlo, and MALA as its one-step case."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fieldflow.core.target import value_and_gradient
from fieldflow.kernels.local import LocalKernel, State, metropolis, normal_like

LARGEST_KICK = 2.5


@dataclass(frozen=True)
class HMC(LocalKernel):
    """Leapfrog dynamics with unit masses. Scales belong in a preconditioner or a flow."""

    leapfrog_steps: int = 8

    ideal_acceptance = 0.8

    def start(self, points: Tensor) -> State:
        return State(points, *value_and_gradient(self.target, points))

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        step = self.jittered_step(state, generator)
        initial = momentum = normal_like(state.position, generator)
        proposal = state
        for leap in range(self.leapfrog_steps):
            momentum = momentum.add(_kick(proposal, step), alpha=1.0 if leap else 0.5)
            proposal = self.start(torch.addcmul(proposal.position, step, momentum))
        momentum = momentum.add(_kick(proposal, step), alpha=0.5)
        heating = 0.5 * (momentum.square() - initial.square()).sum(1, dtype=torch.float64)
        return metropolis(state, proposal, proposal.log_prob - state.log_prob - heating, generator)


@dataclass(frozen=True)
class MALA(HMC):
    """The Metropolis-adjusted Langevin algorithm: x' = x + h^2/2 grad log p(x) + h noise."""

    leapfrog_steps: int = 1

    ideal_acceptance = 0.65


def _kick(state: State, step: Tensor) -> Tensor:
    """The change of momentum in one step, truncated in each coordinate.

    Leapfrog is reversible and keeps volume under any force, so the kernel stays exact. Untruncated,
    it cannot enter the thin, steep layers into which a flow squeezes the edge of a well.
    """
    assert state.gradient is not None, "make the state with this kernel's start()"
    return (step * state.gradient).clamp(-LARGEST_KICK, LARGEST_KICK)
