"""Molecular dynamics with a Metropolis test, as a local kernel."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from fieldflow.core.target import Target
from fieldflow.kernels.local import LocalKernel, State, metropolis, normal_like, uniform_like
from fieldflow.molecule.mechanics import Mechanics

INNER_STEPS = 4  # of the bonds and angles, in each step of the other terms
FIRST_STEP = 0.002  # nm at a thermal speed, which for a carbon atom is about 4 fs


@dataclass(frozen=True)
class Dynamics(LocalKernel):
    """HMC on the atoms' positions, with each trajectory in one compiled call on the CPU.

    Masses do not change the distribution, so all are equal, which slows the hydrogens and allows
    a longer step. The test uses `target`, so a trajectory that ends in another isomer is rejected.
    """

    step_size: Tensor | float = FIRST_STEP
    leapfrog_steps: int = 64
    mechanics: Mechanics = field(kw_only=True)
    temperature: Tensor | float = 1.0

    ideal_acceptance = 0.7

    def heated(self, target: Target, temperature: Tensor | float) -> Self:
        return replace(super().heated(target, temperature), temperature=temperature)

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        from fieldflow.molecule.compiled.calls import trajectory

        own = self.mechanics.like(state.position)
        coordinates, start = own.coordinates, own.coordinates(state.position)
        # A spread of steps keeps the stiffest bonds from resonating with the outer step.
        jitter = 0.75 + 0.25 * uniform_like(state.position[:, :1], generator)
        drift = self.step_size * jitter / INNER_STEPS
        sizes = torch.cat([drift, drift / (own.kt * self.temperature)], 1).T.to(start)
        initial = normal_like(start, generator)
        given = start.cpu(), initial.cpu(), sizes.cpu()
        ends = trajectory(own.energy.tables, *given, self.leapfrog_steps, INNER_STEPS)
        end, momenta = (tensor.to(start) for tensor in ends)

        proposal = self.start(coordinates.inverse(end))
        # The dynamics keeps volume in positions, where the density has no Jacobian.
        before, after = (
            s.log_prob - coordinates.log_jacobian(s.position) for s in (state, proposal)
        )
        heating = 0.5 * (momenta.square() - initial.square()).sum((0, 1), dtype=torch.float64)
        return metropolis(state, proposal, after - before - heating, generator)
