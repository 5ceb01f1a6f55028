"""Replica exchange, with estimates by MBAR."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.kernel import Kernel
from fieldflow.core.options import Device, Draws, NonNegative, Positive, Precision
from fieldflow.core.setup import Setup
from fieldflow.core.system import Definition
from fieldflow.estimation.ladders import Ladders
from fieldflow.estimation.observables import Observable
from fieldflow.flows.foreign import AnyFlow
from fieldflow.kernels.independence import Independence
from fieldflow.kernels.ladder import MOST_RUNGS, choose_ladder, exchange
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.walkers import FILL_EVERY_MODE, settle_walkers
from fieldflow.samplers.markov import ChainMethod
from fieldflow.samplers.method import published
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import setup_for
from fieldflow.samplers.starts import ChainStart


def _rising_from_one(temperatures: tuple[float, ...]) -> tuple[float, ...]:
    if temperatures[0] != 1 or any(a >= b for a, b in itertools.pairwise(temperatures)):
        raise ValueError("should rise from 1, as multiples of the system's own temperature")
    return temperatures


Temperatures = Annotated[
    tuple[Positive, ...],
    Field(min_length=2, max_length=MOST_RUNGS),
    AfterValidator(_rising_from_one),
]


class Tempering(ChainMethod):
    """Run `chains` independent ladders of replicas, with the flow's jumps if there is a flow.

    `draws` counts those at one temperature. A short pilot run chooses the `temperatures`, unless
    they are given, as multiples of the system's own. With a flow, it runs where that flow is.
    """

    name = "tempering"
    gives = Ladders
    needs_flow, most_steps_at_once = False, 1

    temperatures: Temperatures | None = None

    def compose(self, start: ChainStart) -> tuple[Kernel, Tensor]:
        setup, system = start.setup, start.system
        local, points = start.local(self.kernel, self.leapfrog_steps, heatable=True)

        def pilot() -> list[float]:
            generator = setup.shared_stream("ladder")
            if start.prober:  # its points include any folds that were found
                known = start.prober.starts(FILL_EVERY_MODE, start.draws)
                return choose_ladder(system, local, known, generator)
            walkers = settle_walkers(
                system, system.log_prob, FILL_EVERY_MODE, setup.dtype, generator
            )
            return choose_ladder(system, local, walkers.points, generator)

        ladder = start.stored.get("kernel", {}).get("temperatures", self.temperatures)
        if ladder is None:
            ladder = setup.ranks.lead(pilot)
        temperatures = torch.tensor(ladder, dtype=torch.float64, device=setup.device)
        kernel = exchange(system, local, temperatures)
        if start.prober:
            proposals = Proposals(system.log_prob, start.flow, setup.uncompiled(start.flow))
            kernel = replace(kernel, jumps=Independence(proposals))
        return kernel, _on_every_rung(start, points, len(temperatures))

    def usual_chains(self, setup: Setup, draws: int) -> int:
        return 16 if setup.device.type == "cpu" else 64

    def points_per_chain(self) -> tuple[int, int]:
        return 0, 20 * len(self.temperatures or range(16))

    def check(self, setup: Setup, draws: int) -> None:
        super().check(setup, draws)
        own = setup.system.kernels.own(setup.device).get(self.kernel)
        if own and not own.can_be_heated:
            raise InputError(f"kernel: {self.kernel} cannot run at other temperatures. Use hmc")


def _on_every_rung(start: ChainStart, points: Tensor, rungs: int) -> Tensor:
    """A ladder starts in one mode, so that ladders disagree until the modes have mixed.

    With no flow there are no probes to show a mode that was left out, so the hotter half of the
    replicas start in every mode, and some of the coldest in the user's own fold.
    """
    replicas, explorer = points[:, None].repeat(1, rungs, 1), start.system.explorer
    if not start.prober:
        hotter = replicas[:, rungs // 2 :]
        count = hotter.shape[0] * hotter.shape[1]
        given = start.system.log_prob, max(count, FILL_EVERY_MODE), start.generator
        hotter.copy_(explorer.starting_points(*given)[:count].reshape(hotter.shape))
        if explorer.folding:
            replicas[::2, 0] = explorer.folding.given.to(points)
    return replicas.flatten(0, 1)


def _sample(
    system: Definition,
    flow: AnyFlow | None = None,
    *,
    draws: Draws = 100_000,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    device: Device = "auto",
    precision: Precision = "auto",
    progress: bool = False,
    **options: Any,
) -> Any:
    chosen, setup = Tempering(**options), Setup.of(system, seed, device, precision)
    if flow is not None:
        setup, flow = setup_for(system, flow, seed, "auto")
    request = Request.in_memory(system.dim, draws, observables, keep_configurations)
    return chosen.sample(setup, request, flow, progress)


tempering = published(_sample, Tempering)
