"""Elliptical slice sampling (Murray, Adams and MacKay 2010)."""

import math

import torch
from torch import Tensor

from fieldflow.kernels.local import LocalKernel, State, normal_like, uniform_like

ATTEMPTS = 4


class EllipticalSlice(LocalKernel):
    """Slices p(x) / N(x; 0, I) along an ellipse through x. It needs no gradient.

    `step_size` is the first bracket's angle. A chain that finds no point in a fixed number of
    attempts stays put, which keeps the kernel reversible and no chain waiting for another.
    """

    ideal_acceptance = 0.9
    largest_step = 2 * math.pi

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        start, axis = state.position, normal_like(state.position, generator)
        level = self.log_likelihood(state) + uniform_like(state.log_prob, generator).log()
        high = self.step_size * uniform_like(start[:, :1], generator)
        low = high - self.step_size
        moved = torch.zeros_like(level, dtype=torch.bool)
        for _ in range(ATTEMPTS):
            angle = torch.lerp(low, high, uniform_like(low, generator))
            proposal = self.start(start * angle.cos() + axis * angle.sin())
            on_slice = self.log_likelihood(proposal) > level
            state = state.where(on_slice & ~moved, proposal)
            moved = moved | on_slice
            low, high = torch.where(angle < 0, angle, low), torch.where(angle < 0, high, angle)
        return state, moved.double()

    def log_likelihood(self, state: State) -> Tensor:
        return over_normal(state)


def over_normal(state: State) -> Tensor:
    """log p less the log density of a standard normal, up to a constant."""
    return state.log_prob + 0.5 * state.position.square().sum(1, dtype=torch.float64)
