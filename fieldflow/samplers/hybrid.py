"""The hybrid sampler: i-SIR and local steps together, both in the flow's latent space."""

import copy
from collections.abc import Mapping

from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.job import entry_point
from fieldflow.core.options import (
    Candidates,
    ChainCount,
    Compile,
    Draws,
    LatentKernelName,
    MoveName,
    NonNegative,
    Repeats,
)
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.core.target import pullback
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.observables import Observable
from fieldflow.flows.foreign import AnyFlow
from fieldflow.kernels.tuning import make_kernel
from fieldflow.kernels.walkers import LocalMoves
from fieldflow.samplers.flow_mcmc import FlowMcmc, FlowMcmcOptions
from fieldflow.samplers.markov import ChainOptions
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import setup_for


class HybridOptions(FlowMcmcOptions):
    kernel: LatentKernelName = "auto"
    move: MoveName = "isir"
    flow_steps: Repeats = 1

    def points_per_chain(self) -> tuple[int, int]:
        return 1, super().points_per_chain()[1]


@entry_point
def hybrid(
    system: System,
    flow: AnyFlow,
    *,
    draws: Draws = 100_000,
    chains: ChainCount | None = None,
    move: MoveName = "isir",
    candidates: Candidates = 8,
    flow_steps: Repeats = 1,
    local_steps: NonNegative = 1,
    kernel: LatentKernelName = "auto",
    leapfrog_steps: Repeats | None = None,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    compile: Compile = "auto",
    progress: bool = False,
) -> Chains:
    """Flow-MCMC whose local steps are those of NeuTra."""
    options = HybridOptions(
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
    return Hybrid(setup, request, flow, options).run(progress)


class Hybrid(FlowMcmc):
    name = "hybrid"

    def __init__(self, setup: Setup, request: Request, flow: Flow, options: HybridOptions) -> None:
        self.bijection = copy.deepcopy(flow.bijection).requires_grad_(False)
        self.speedups = setup.uncompiled(flow)
        super().__init__(setup, request, flow, options)

    def local_moves(self, options: ChainOptions) -> tuple[Tensor, LocalMoves]:
        system = self.setup.system
        name = options.kernel_for(system, "mala")
        target = self.speedups.target(pullback(system.log_prob, self.bijection))
        kernel = make_kernel(name, target, options.leapfrog_steps)
        return LocalMoves(kernel, self.bijection).warmed_up(self.settled()[0], self.generator)
