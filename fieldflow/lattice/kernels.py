"""Kernels on the field itself. Their loops are compiled by numba, which is slow to import."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fieldflow.kernels.hmc import HMC, MALA
from fieldflow.kernels.kernel import Kernel, State
from fieldflow.lattice.action import Action


@dataclass(frozen=True)
class Cluster(Kernel):
    """Metropolis sweeps with Swendsen-Wang updates of the signs (Brower and Tamayo 1989).

    Each of `updates` is a sweep over the sites, then a flip of each cluster by heat bath, on the
    CPU. Clusters remove most of the critical slowing down, and cross wells on a single site that no
    local move can. `target` must be that of `action`.
    """

    action: Action = field(kw_only=True)
    updates: int = 3

    ideal_acceptance = 0.45

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        from fieldflow.lattice.sweeps import update_fields

        device = state.position.device
        fields = state.position.to("cpu", copy=True).contiguous()
        acceptance = update_fields(
            fields.numpy(), self.action, float(self.step_size), self.updates, _seed(generator)
        )
        return self.start(fields.to(device)), torch.from_numpy(acceptance).to(device)


@dataclass(frozen=True)
class FieldHMC(HMC):
    """HMC for fields on the CPU. `target` must be that of `action`."""

    action: Action = field(kw_only=True)

    def start(self, position: Tensor) -> State:
        return State(position.T.contiguous().T, self.target(position))

    def trajectory(
        self, state: State, step: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        from fieldflow.lattice.leapfrog import trajectories

        fields, steps = state.position.T.numpy(), step.flatten().numpy()
        found = trajectories(fields, self.action, steps, self.leapfrog_steps, _seed(generator))
        ends, action, heating = map(torch.from_numpy, found)
        return State(ends.T, -action), heating


class FieldMALA(FieldHMC):
    ideal_acceptance = MALA.ideal_acceptance


def _seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))
