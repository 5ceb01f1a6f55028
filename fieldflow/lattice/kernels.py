"""Kernels on the field itself. Their loops are compiled by numba, which is slow to import."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fieldflow.core.flow import Bijection
from fieldflow.core.kernel import Visits, joined
from fieldflow.core.target import pullback
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.hmc import HMC, MALA
from fieldflow.kernels.local import LocalKernel, State, metropolis, uniform_like
from fieldflow.lattice.action import Action


@dataclass(frozen=True)
class Cluster(LocalKernel):
    """Metropolis sweeps with Swendsen-Wang updates of the signs (Brower and Tamayo 1989).

    Each of `updates` is some `sweeps` over the sites, then a flip of each cluster by heat bath, on
    the CPU. Clusters remove most of the critical slowing down, and cross wells on a single site
    that no local move can. A vector field gets both along each axis of a random frame (Wolff 1989).
    `target` must be that of `action`.
    """

    action: Action = field(kw_only=True)
    updates: int = 3
    sweeps: int = 4

    ideal_acceptance, can_be_heated = 0.45, False

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        from fieldflow.lattice.compiled.sweeps import updated

        rules = float(self.step_size), self.updates, self.sweeps, _seed(generator)
        links, couplings = self.action.grid.links, self.action.couplings
        fields, acceptance = updated(state.position.cpu(), links, couplings, *rules)
        device = state.position.device
        return self.start(fields.to(device)), acceptance.to(device)


@dataclass(frozen=True)
class JumpingHMC(LocalKernel):
    """HMC in fixed `coordinates`, and then a Metropolis test of one jump across a barrier.

    The `jump` must keep volume, and be as likely as the jump back.
    """

    coordinates: Bijection = field(kw_only=True)
    jump: Callable[[Tensor, torch.Generator], Tensor] = field(kw_only=True)

    ideal_acceptance, can_be_heated = HMC.ideal_acceptance, False

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        coordinates = self.coordinates.to(state.position)
        local = PulledBack(HMC(pullback(self.target, coordinates), self.step_size), coordinates)
        moved, acceptance = local.step(local.start(state.position), generator)
        here = State(*local.located(moved))
        there = self.start(self.jump(here.position, generator))
        return metropolis(here, there, there.log_prob - here.log_prob, generator)[0], acceptance


@dataclass(frozen=True)
class FieldHMC(HMC):
    """HMC for fields on the CPU. `target` must be that of `action`."""

    action: Action = field(kw_only=True)

    can_be_heated = False
    batches_at_once = 8  # waking a thread can take as long as one step

    def start(self, points: Tensor) -> State:
        return State(points, self.target(points))

    def step(self, state: State, generator: torch.Generator) -> tuple[State, Tensor]:
        fields, log_prob, acceptance = self._steps(state, 1, generator)
        return State(fields[0], log_prob[0]), acceptance[0]

    def run(
        self, state: State, steps: int, generator: torch.Generator
    ) -> Iterator[tuple[State, Visits]]:
        batch = math.ceil(steps / self.batches_at_once)
        blocks = (part.split(batch) for part in self._steps(state, steps, generator))
        for fields, log_prob, acceptance in zip(*blocks, strict=True):
            visits = Visits(joined(list(fields)), log_prob.flatten(), acceptance.float().flatten())
            yield State(fields[-1], log_prob[-1]), visits

    def _steps(self, state: State, steps: int, generator: torch.Generator) -> list[Tensor]:
        """The fields, log p and acceptance after each step, each (step, chain, ...)."""
        from fieldflow.lattice.compiled.leapfrog import run_fields

        sizes = torch.stack([self.jittered_step(state, generator)[:, 0] for _ in range(steps)])
        uniform = uniform_like(state.log_prob.expand_as(sizes), generator)
        arrays = (tensor.numpy() for tensor in (state.position.T, state.log_prob, sizes, uniform))
        grid = self.action.grid
        action = grid.runs, self.action.couplings, self.action.constant * grid.volume
        found = run_fields(*action, self.leapfrog_steps, _seed(generator), *arrays)
        fields, log_prob, acceptance = map(torch.from_numpy, found)
        return [fields.mT, log_prob, acceptance]


@dataclass(frozen=True)
class FieldMALA(FieldHMC):
    leapfrog_steps: int = 1

    ideal_acceptance = MALA.ideal_acceptance


def _seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))
