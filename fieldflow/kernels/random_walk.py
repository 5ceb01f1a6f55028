"""Random-walk Metropolis."""

import torch
from torch import Tensor

from fieldflow.kernels.local import LocalKernel, State, metropolis, normal_like


class RandomWalk(LocalKernel):
    """Proposes x' = x + h noise. It needs no gradient."""

    ideal_acceptance = 0.3

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        jump = self.jittered_step(state, generator) * normal_like(state.position, generator)
        proposal = self.start(state.position + jump)
        return metropolis(state, proposal, proposal.log_prob - state.log_prob, generator)
