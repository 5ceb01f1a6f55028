"""Sequential Monte Carlo from the flow to the target (Del Moral, Doucet and Jasra 2006)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.job import entry_point
from fieldflow.core.options import (
    Compile,
    Draws,
    LatentKernelName,
    NonNegative,
    Repeats,
    Section,
    Whole,
)
from fieldflow.core.runtime import batch_size
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.estimation.observables import Observable
from fieldflow.estimation.weighted import WeightedDraws
from fieldflow.flows.foreign import AnyFlow
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.tempering import AnnealingPath, Particles, largest_rise
from fieldflow.kernels.tuning import choose_kernel, make_kernel, warm_up
from fieldflow.samplers.prober import Probes
from fieldflow.samplers.recorder import Recorder, Request
from fieldflow.samplers.sampler import Sampler, setup_for

PILOT_PARTICLES = 128
FIRST_TUNING_STEPS = 12
MOST_PILOT_STAGES = 100
SHORT_PATH, PILOT_STAGES_PER_SPLIT = 6, 12
LEAPFROG_STEPS = 4
PASSES_PER_DRAW = 100  # a guess, for the decision to compile

Population = Annotated[Whole, Field(ge=1, le=1024)]


class AnnealedOptions(Section):
    population: Population = 8
    moves: Repeats = 1
    kernel: LatentKernelName = "auto"


@entry_point
def annealed(
    system: System,
    flow: AnyFlow,
    *,
    draws: Draws = 100_000,
    population: Population = 8,
    moves: Repeats = 1,
    kernel: LatentKernelName = "auto",
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    compile: Compile = "auto",
    progress: bool = False,
) -> WeightedDraws:
    """Carry draws of the flow to the target through the densities q^(1 - t) p^t.

    At each t, particles are reweighted, resampled within their `population`, and take `moves`
    steps of the kernel. Populations are independent, which gives the errors.
    """
    request = Request.in_memory(system.dim, draws, observables, keep_configurations)
    options = AnnealedOptions(population=population, moves=moves, kernel=kernel)
    setup, flow = setup_for(system, flow, seed, compile)
    return Annealed(setup, request, flow, options).run(progress)


class Annealed(Sampler[WeightedDraws]):
    """A step is one temperature of one of two phases.

    A pilot chooses the temperatures and step sizes, which are then frozen, so that each later
    population's estimate of Z is unbiased.
    """

    name = "annealed"
    result_type = WeightedDraws
    sharded = ("particles",)
    saved = (*Sampler.saved, *sharded, "phase", "stage", "fractions", "step_sizes")

    def __init__(
        self, setup: Setup, request: Request, flow: Flow, options: AnnealedOptions
    ) -> None:
        super().__init__(setup, request, flow)
        system, self.options, self.flow = setup.system, options, flow
        speedups = setup.speedups(flow, request.draws * PASSES_PER_DRAW)
        self.path = AnnealingPath(system.log_prob, flow, speedups)
        self.proposals = Proposals(system.log_prob, flow, setup.uncompiled(flow))
        self.kernel = make_kernel(
            choose_kernel(options.kernel, "hmc", system), self.path.log_prob, LEAPFROG_STEPS
        )
        width = setup.ranks.size * options.population
        self.recorder = Recorder(setup, request, width, as_chains=False)
        self.recorder.notes["population"] = np.array(options.population)
        self.phase, self.stage = "pilot", 0
        self.fractions, self.step_sizes = [0.0], [system.dim**-0.25]
        self.particles = self._start(flow.base.sample(PILOT_PARTICLES, self.generator), 1)

    @property
    def warming_up(self) -> bool:
        return self.phase != "draws"

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"temperatures": len(self.fractions) - 1}

    def advance(self) -> None:
        self._pilot() if self.phase == "pilot" else self._forward()

    def restored(self) -> None:
        if self.phase == "walkers":  # up to release 0.4.0, a phase between the two
            self.phase, self.stage = "draws", 0

    def reweighed(self, probes: Probes) -> Probes:
        """The probes take the path backwards, and gather what a particle would on its way there."""
        generator = self.setup.shared_stream("annealed probes")
        particles = self._start(self.flow.bijection.inverse(probes.points)[0], 1)
        for stage in range(len(self.fractions) - 1, 0, -1):
            particles = self._moved(particles, stage, generator)[0].reweighted(self._rise(stage))
        return probes._replace(log_weight=particles.log_weight[:, 0])

    def _pilot(self) -> None:
        left, first = 1 - self.fractions[-1], len(self.fractions) == 1
        rise = self.ranks.lead(lambda: largest_rise(self.particles, left))
        rise = max(rise, left / (MOST_PILOT_STAGES + 1 - len(self.fractions)) ** 2)
        self.fractions.append(1.0 if rise == left else self.fractions[-1] + rise)
        whole = Particles(*(field.transpose(0, 1) for field in self.particles.reweighted(rise)))
        self.particles = Particles(*(f.transpose(0, 1) for f in whole.resampled(self.generator)))
        self.step_sizes.append(self.step_sizes[-1])
        self.particles, self.step_sizes[-1] = self._moved(
            self.particles, -1, self.generator, tuning=FIRST_TUNING_STEPS if first else 2
        )
        if self.fractions[-1] == 1:
            # The variance that the stages add falls as they are split, and a long path needs it.
            stages = len(self.fractions) - 1
            splits = max(1 + (stages > SHORT_PATH), math.ceil(stages / PILOT_STAGES_PER_SPLIT))
            finer = np.arange(stages * splits + 1) / splits
            self.fractions, self.step_sizes = (
                np.interp(finer, np.arange(stages + 1), values).tolist()
                for values in (self.fractions, self.step_sizes)
            )
            self.phase = "draws"

    def _forward(self) -> None:
        size = self.options.population
        if self.stage == 0:
            batch = max(1, batch_size(self.flow.dim, self.flow.device) // size)
            count = size * min(batch, self.recorder.rows_left)
            self.particles = self._start(self.flow.base.sample(count, self.generator), size)
        self.stage += 1
        particles = self.particles.reweighted(self._rise(self.stage)).resampled(self.generator)
        self.particles, _ = self._moved(particles, self.stage, self.generator)
        if self.stage == len(self.fractions) - 1:
            ends = self.proposals.push(self.particles.latent.flatten(0, 1))
            log_weight = self.particles.log_weight.flatten()
            self.recorder.add(ends.points, ends.log_prob, log_weight=log_weight)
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
        kernel, state = warm_up(kernel, kernel.start(latent.flatten(0, 1)), tuning, generator)
        for _ in range(self.options.moves):
            state, _ = kernel.step(state, generator)
        moved = self._start(state.position, log_ratio.shape[1])
        return moved._replace(log_weight=log_weight), float(kernel.step_size)
