"""Flow-MCMC: global moves proposed by the flow, between local ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.options import (
    Candidates,
    ChainCount,
    Compile,
    Draws,
    KernelName,
    MoveName,
    NonNegative,
    Repeats,
    validated,
)
from fieldflow.core.progress import progress_bar
from fieldflow.core.runtime import random_stream, worth_compiling
from fieldflow.core.system import System
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.samples import Observable
from fieldflow.kernels.independence import Weighted, independence_moves
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.tuning import make_kernel
from fieldflow.kernels.walkers import LocalMoves, settle_walkers
from fieldflow.samplers.plan import plan_chains, require_match
from fieldflow.samplers.recorder import Recorder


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
    candidates: int
    flow_steps: int
    local_steps: int

    def sweep(self, chains: Weighted, generator: torch.Generator) -> tuple[Weighted, Sweep]:
        count = len(chains.points)
        offered = self.proposals.draw(self.flow_steps * count * self.candidates, generator)
        visited, moved = independence_moves(self.move, chains, offered, self.flow_steps, generator)
        chains = visited.take(slice(-count, None))
        if self.local_steps:
            # Local moves change the flow's density too, so the chains are weighed afresh.
            chains = self.proposals.weigh(
                *self.local.move(chains.points, self.local_steps, generator)
            )
        return chains, Sweep(visited, moved, offered.log_weight[:: self.candidates])


@validated
def flow_mcmc(
    system: System,
    flow: Flow,
    *,
    draws: Draws = 100_000,
    chains: ChainCount | None = None,
    move: MoveName = "imh",
    candidates: Candidates = 8,
    flow_steps: Repeats = 10,
    local_steps: NonNegative = 1,
    kernel: KernelName = "hmc",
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
    require_match(system, flow)
    generator = random_stream(seed, "flow_mcmc", flow.device)
    plan = plan_chains(draws, chains, flow.device)
    recorder = Recorder(system, plan.chains, plan.length, observables, keep_configurations)
    fresh = 1 if move == "imh" else candidates - 1
    compiling = worth_compiling(compile, draws * fresh * system.dim)
    proposals = Proposals(system.log_prob, flow, compiling)
    with progress_bar("flow_mcmc", progress) as update:
        points, local = settle_walkers(system, system.log_prob, plan.chains, flow.dtype, generator)
        if (kernel, leapfrog_steps) != ("hmc", None):
            chosen = make_kernel(kernel, local.kernel.target, leapfrog_steps)
            points, local = replace(local, kernel=chosen).warmed_up(points, generator)
        sampler = FlowKernel(proposals, local, move, fresh, flow_steps, local_steps)
        state = proposals.weigh(points, system.log_prob(points))

        for _ in range(math.ceil(plan.warmup / flow_steps)):
            state, _ = sampler.sweep(state, generator)
            update(0.0, "warm-up")

        accepted = points.new_zeros((), dtype=torch.int64)
        while recorder.progress < 1:
            state, sweep = sampler.sweep(state, generator)
            accepted += sweep.moved.sum()
            recorder.add(
                sweep.visited.points,
                sweep.visited.log_prob,
                log_weight=sweep.visited.log_weight,
                flow_log_weight=sweep.proposal_log_weight,
            )
            update(recorder.progress, "")
    return Chains(acceptance=int(accepted) / recorder.count, **recorder.fields())
