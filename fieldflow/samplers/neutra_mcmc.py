"""NeuTra-MCMC: local moves in the flow's latent space (Hoffman et al. 2019)."""

import copy
from collections.abc import Mapping

from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.job import entry_point
from fieldflow.core.options import (
    ChainCount,
    Compile,
    Draws,
    LatentKernelName,
    NonNegative,
    Repeats,
)
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.core.target import pullback
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.observables import Observable
from fieldflow.flows.foreign import AnyFlow
from fieldflow.kernels.kernel import State
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.tuning import make_kernel
from fieldflow.samplers.markov import KernelSampler, LatentOptions
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import setup_for

PASSES_PER_STEP = 6  # the cost of a small batch with gradients, in draws without


@entry_point
def neutra_mcmc(
    system: System,
    flow: AnyFlow,
    *,
    draws: Draws = 100_000,
    chains: ChainCount | None = None,
    kernel: LatentKernelName = "auto",
    leapfrog_steps: Repeats | None = None,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    compile: Compile = "auto",
    progress: bool = False,
) -> Chains:
    """Run a local kernel on log p(T z) + log |det dT/dz|, and record the points T z."""
    request = Request.in_memory(system.dim, draws, observables, keep_configurations)
    options = LatentOptions(chains=chains, kernel=kernel, leapfrog_steps=leapfrog_steps)
    setup, flow = setup_for(system, flow, seed, compile)
    return Neutra(setup, request, flow, options).run(progress)


class Neutra(KernelSampler):
    name = "neutra_mcmc"

    def __init__(self, setup: Setup, request: Request, flow: Flow, options: LatentOptions) -> None:
        super().__init__(setup, request, flow, options)
        flow = copy.deepcopy(flow).requires_grad_(False)  # only the points need gradients
        speedups = setup.speedups(flow, request.draws * PASSES_PER_STEP)
        target = speedups.target(pullback(setup.system.log_prob, flow.bijection))
        self.proposals = Proposals(setup.system.log_prob, flow, speedups)
        self.kernel = make_kernel(
            options.kernel_for(setup.system, "mala"), target, options.leapfrog_steps
        )
        self.state = self.kernel.start(flow.bijection.inverse(self.settled()[0])[0])

    def record(self, visited: State, acceptance: Tensor) -> None:
        weighted = self.proposals.push(visited.position)
        self.recorder.add(
            weighted.points,
            weighted.log_prob,
            acceptance=acceptance,
            log_weight=weighted.log_weight,
            flow_log_weight=self.proposals.draw(len(acceptance), self.generator).log_weight,
        )
