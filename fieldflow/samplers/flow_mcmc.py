"""Flow-MCMC: global moves proposed by the flow, between local ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.job import entry_point
from fieldflow.core.options import (
    Candidates,
    ChainCount,
    Compile,
    Draws,
    KernelName,
    MoveName,
    NonNegative,
    Repeats,
)
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.observables import Observable
from fieldflow.flows.foreign import AnyFlow
from fieldflow.kernels.independence import Weighted, independence_moves
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.walkers import LocalMoves
from fieldflow.samplers.markov import ChainOptions, ChainSampler
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import setup_for


class FlowMcmcOptions(ChainOptions):
    move: MoveName = "imh"
    candidates: Candidates = 8
    flow_steps: Repeats = 10
    local_steps: NonNegative = 1

    @property
    def fresh_draws(self) -> int:
        """For each move."""
        return 1 if self.move == "imh" else self.candidates - 1

    def points_per_chain(self) -> tuple[int, int]:
        return 0, 20 + 3 * self.flow_steps * self.fresh_draws


class Sweep(NamedTuple):
    """What one sweep saw. Per-move fields are in the order (move, chain)."""

    visited: Weighted
    moved: Tensor
    proposal_log_weight: Tensor


@dataclass(frozen=True)
class FlowKernel:
    """A sweep is `flow_steps` global moves, then `local_steps` local ones."""

    proposals: Proposals
    local: LocalMoves
    move: MoveName
    fresh_draws: int
    flow_steps: int
    local_steps: int

    saved: ClassVar = ("local",)

    def sweep(self, chains: Weighted, generator: torch.Generator) -> tuple[Weighted, Sweep]:
        count = len(chains.points)
        offered = self.proposals.draw(self.flow_steps * count * self.fresh_draws, generator)
        visited, moved = independence_moves(self.move, chains, offered, self.flow_steps, generator)
        chains = visited.take(slice(-count, None))
        if self.local_steps:
            # Local moves change the flow's density too, so the chains are weighed afresh.
            chains = self.proposals.weigh(
                *self.local.move(chains.points, self.local_steps, generator)
            )
        return chains, Sweep(visited, moved, offered.log_weight[:: self.fresh_draws])


@entry_point
def flow_mcmc(
    system: System,
    flow: AnyFlow,
    *,
    draws: Draws = 100_000,
    chains: ChainCount | None = None,
    move: MoveName = "imh",
    candidates: Candidates = 8,
    flow_steps: Repeats = 10,
    local_steps: NonNegative = 1,
    kernel: KernelName = "auto",
    leapfrog_steps: Repeats | None = None,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    compile: Compile = "auto",
    progress: bool = False,
) -> Chains:
    """Run chains whose every draw is one global move, with local steps after each `flow_steps`.

    The move `imh` accepts a draw of the flow with probability min(1, w' / w). The move `isir`
    chooses by weight among `candidates` points: the current one, and the rest from the flow.
    """
    options = FlowMcmcOptions(
        chains=chains,
        kernel=kernel,
        leapfrog_steps=leapfrog_steps,
        move=move,
        candidates=candidates,
        flow_steps=flow_steps,
        local_steps=local_steps,
    )
    request = Request.in_memory(system.dim, draws, observables, keep_configurations)
    setup, flow = setup_for(system, flow, seed, compile)
    return FlowMcmc(setup, request, flow, options).run(progress)


class FlowMcmc(ChainSampler):
    name = "flow_mcmc"
    saved = (*ChainSampler.saved, "kernel", "state")
    sharded = ("state",)
    fixes_device = True

    def __init__(
        self, setup: Setup, request: Request, flow: Flow, options: FlowMcmcOptions
    ) -> None:
        super().__init__(setup, request, flow, options)
        log_prob = setup.system.log_prob
        fresh = options.fresh_draws
        speedups = setup.speedups(flow, request.draws * fresh)
        proposals = Proposals(log_prob, flow, speedups)
        points, local = self.local_moves(options)
        flow_steps = options.flow_steps
        if not options.local_steps:  # nothing then comes between the moves, so fill a batch
            flow_steps = self.steps_at_once(len(points) * fresh)
        self.kernel = FlowKernel(
            proposals, local, options.move, fresh, flow_steps, options.local_steps
        )
        self.state = proposals.weigh(points, log_prob(points))

    def advance(self) -> None:
        self.state, sweep = self.kernel.sweep(self.state, self.generator)
        if self.warming_up:
            self.warmed += self.kernel.flow_steps
            return
        self.recorder.add(
            sweep.visited.points,
            sweep.visited.log_prob,
            acceptance=sweep.moved.flatten(),
            log_weight=sweep.visited.log_weight,
            flow_log_weight=sweep.proposal_log_weight,
        )
