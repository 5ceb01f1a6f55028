"""Preconditioned Crank-Nicolson steps (Cotter, Roberts, Stuart and White 2013)."""

import torch
from torch import Tensor

from fieldflow.kernels.elliptical_slice import over_normal
from fieldflow.kernels.local import LocalKernel, State, metropolis, normal_like


class CrankNicolson(LocalKernel):
    """Turns x towards fresh normal noise, by an angle of up to `step_size`. It needs no gradient.

    That keeps a standard normal as it is, so only the target's difference from one can cause a
    rejection. In a good flow's latent space, the steps therefore do not shrink with the dimension.
    """

    ideal_acceptance = 0.65
    largest_step = 2.0

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        angle, noise = self.jittered_step(state, generator), normal_like(state.position, generator)
        proposal = self.start(state.position * angle.cos() + noise * angle.sin())
        return metropolis(state, proposal, over_normal(proposal) - over_normal(state), generator)
