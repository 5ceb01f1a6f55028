"""Sequential Monte Carlo from the flow to the target (Del Moral, Doucet and Jasra 2006)."""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.options import LatentKernelName, Repeats, Whole
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import names
from fieldflow.estimation.weighted import WeightedDraws
from fieldflow.kernels.annealing import AnnealingPath, Particles, largest_rise
from fieldflow.kernels.choice import choose_kernel, make_kernel
from fieldflow.kernels.proposals import Proposals
from fieldflow.samplers.method import Method, function_of
from fieldflow.samplers.prober import Probes
from fieldflow.samplers.recorder import Recorder, Request
from fieldflow.samplers.sampler import Sampler

PILOT_PARTICLES = 128
FIRST_TUNING_STEPS = 12
MOST_PILOT_STAGES = 100
SHORT_PATH, PILOT_STAGES_PER_SPLIT = 6, 12
LEAPFROG_STEPS = 4
PASSES_PER_DRAW = 100  # a guess, for the decision to compile


class Annealed(Method):
    """Carry draws of the flow to the target through the densities q^(1 - t) p^t.

    At each t, particles are reweighted, resampled within their group of `population`, and take
    `moves` steps of the kernel. The groups are independent, which gives the errors.
    """

    name = "annealed"
    gives = WeightedDraws

    population: Annotated[Whole, Field(ge=1, le=1024)] = 8
    moves: Repeats = 1
    kernel: LatentKernelName = "auto"

    def job(self, setup: Setup, request: Request, flow: Flow) -> Sampler:
        return Annealing(self, setup, request, flow)

    def check(self, setup: Setup, draws: int) -> None:
        choose_kernel(self.kernel, "", setup.system)


class Annealing(Sampler):
    """A step takes the particles from one t to the next.

    The warm-up is a pilot run that chooses each t and its step size. Those are then frozen, so that
    each later group's estimate of Z is unbiased.
    """

    sharded = ("particles",)
    saved = Sampler.saved | names("particles", "stage", "phase", "fractions", "step_sizes")

    def __init__(self, options: Annealed, setup: Setup, request: Request, flow: Flow) -> None:
        super().__init__(options.name, setup, request, flow)
        system, self.options, self.flow = setup.system, options, flow
        speedups = setup.speedups(flow, request.draws * PASSES_PER_DRAW)
        self.path = AnnealingPath(system.log_prob, flow, speedups)
        self.proposals = Proposals(system.log_prob, flow, setup.uncompiled(flow))
        name = choose_kernel(options.kernel, "hmc", system)
        self.kernel = make_kernel(name, self.path.log_prob, LEAPFROG_STEPS)
        width = setup.ranks.size * options.population
        self.recorder = Recorder(setup, request, width, as_chains=False, group=options.population)
        self.stage, self.fractions, self.step_sizes = 0, [0.0], [system.dim**-0.25]
        self.particles = self._start(flow.base.sample(PILOT_PARTICLES, self.generator), 1)

    @property
    def warming_up(self) -> bool:
        return self.fractions[-1] < 1

    def advance(self) -> None:
        self._extend_path() if self.warming_up else self._follow_path()

    def _follow_path(self) -> None:
        size = self.options.population
        if self.stage == 0:
            count = size * min(max(1, self.proposals.batch // size), self.recorder.rows_left)
            self.particles = self._start(self.flow.base.sample(count, self.generator), size)
        self.stage += 1
        particles = self.particles.reweighted(self._rise(self.stage)).resampled(self.generator)
        self.particles, _ = self._moved(particles, self.stage, self.generator)
        if self.stage == len(self.fractions) - 1:
            ends = self.proposals.push(self.particles.latent.flatten(0, 1))
            log_weight = self.particles.log_weight.flatten()
            self.recorder.add(ends.points, ends.log_prob, log_weight=log_weight)
            self.stage = 0

    def _extend_path(self) -> None:
        """The pilot's particles are resampled as one group."""
        left, first = 1 - self.fractions[-1], len(self.fractions) == 1
        rise = self.ranks.lead(lambda: largest_rise(self.particles, left))
        rise = max(rise, left / (MOST_PILOT_STAGES + 1 - len(self.fractions)) ** 2)
        self.fractions.append(1.0 if rise == left else self.fractions[-1] + rise)
        self.step_sizes.append(self.step_sizes[-1])
        groups = self.particles.reweighted(rise).transposed().resampled(self.generator).transposed()
        tuning = FIRST_TUNING_STEPS if first else 2
        self.particles, self.step_sizes[-1] = self._moved(groups, -1, self.generator, tuning)
        if not self.warming_up:
            self.fractions, self.step_sizes = _split(self.fractions), _split(self.step_sizes)

    def reweighed(self, probes: Probes) -> Probes:
        """The probes take the path backwards, and gather what a particle would on its way there."""
        generator = self.setup.shared_stream("annealed probes")
        particles = self._start(self.flow.bijection.inverse(probes.points)[0], 1)
        for stage in range(len(self.fractions) - 1, 0, -1):
            particles = self._moved(particles, stage, generator)[0].reweighted(self._rise(stage))
        return probes._replace(log_weight=particles.log_weight[:, 0])

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"temperatures": len(self.fractions) - 1}

    @property
    def phase(self) -> str:
        """Only checkpoints have this."""
        return "pilot" if self.warming_up else "draws"

    @phase.setter
    def phase(self, stored: str) -> None:
        if stored == "walkers":  # release 0.4.0 took a backward pass here, which now comes later
            self.stage = 0

    def _rise(self, stage: int) -> float:
        return self.fractions[stage] - self.fractions[stage - 1]

    def _start(self, latent: Tensor, size: int) -> Particles:
        log_ratio = self.proposals.push(latent).log_weight.view(-1, size)
        return Particles(latent.unflatten(0, (-1, size)), log_ratio, torch.zeros_like(log_ratio))

    def _moved(
        self, particles: Particles, stage: int, generator: torch.Generator, tuning: int = 0
    ) -> tuple[Particles, float]:
        """The particles after moves at that stage's density, and the step size after any tuning."""
        self.path.fraction.fill_(self.fractions[stage])
        kernel = replace(self.kernel, step_size=self.step_sizes[stage])
        latent, log_ratio, log_weight = particles
        kernel, state = kernel.warmed_up(kernel.start(latent.flatten(0, 1)), tuning, generator)
        for _ in range(self.options.moves):
            state, _ = kernel.step(state, generator)
        moved = self._start(state.position, log_ratio.shape[1])
        return moved._replace(log_weight=log_weight), float(kernel.step_size)


def _split(values: list[float]) -> list[float]:
    """Splitting the stages lowers the variance that they add, which a long path needs."""
    stages = len(values) - 1
    splits = max(1 + (stages > SHORT_PATH), math.ceil(stages / PILOT_STAGES_PER_SPLIT))
    return np.interp(np.arange(stages * splits + 1) / splits, range(stages + 1), values).tolist()


annealed = function_of(Annealed)
