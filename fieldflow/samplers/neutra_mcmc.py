"""NeuTra-MCMC: local moves in the flow's latent space (Hoffman et al. 2019)."""

import copy
from collections.abc import Mapping

from fieldflow.core.flow import Flow
from fieldflow.core.options import (
    ChainCount,
    Compile,
    Draws,
    KernelName,
    NonNegative,
    Repeats,
    validated,
)
from fieldflow.core.progress import progress_bar
from fieldflow.core.runtime import compiled, random_stream, worth_compiling
from fieldflow.core.system import System
from fieldflow.core.target import pullback
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.samples import Observable
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.tuning import make_kernel
from fieldflow.kernels.walkers import settle_walkers
from fieldflow.samplers.driver import run_chains
from fieldflow.samplers.plan import plan_chains, require_match
from fieldflow.samplers.recorder import Recorder

PASSES_PER_STEP = 6  # the cost of a small batch with gradients, in draws without


@validated
def neutra_mcmc(
    system: System,
    flow: Flow,
    *,
    draws: Draws = 100_000,
    chains: ChainCount | None = None,
    kernel: KernelName = "mala",
    leapfrog_steps: Repeats | None = None,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    compile: Compile = "auto",
    progress: bool = False,
) -> Chains:
    """Run a local kernel on log p(T z) + log |det dT/dz|, and record the points T z."""
    require_match(system, flow)
    generator = random_stream(seed, "neutra_mcmc", flow.device)
    plan = plan_chains(draws, chains, flow.device)
    recorder = Recorder(system, plan.chains, plan.length, observables, keep_configurations)
    flow = copy.deepcopy(flow).requires_grad_(False)  # only the points need gradients
    compiling = worth_compiling(compile, draws * PASSES_PER_STEP * system.dim)
    latent_target = compiled(pullback(system.log_prob, flow.bijection), compiling)
    local = make_kernel(kernel, latent_target, leapfrog_steps)
    proposals = Proposals(system.log_prob, flow, compiling)
    accepted = []
    with progress_bar("neutra_mcmc", progress) as update:
        update(0.0, "warm-up")
        points, _ = settle_walkers(system, system.log_prob, plan.chains, flow.dtype, generator)
        start, _ = flow.bijection.inverse(points)
        for states, acceptance in run_chains(local, start, plan, proposals.batch, generator):
            visited = proposals.push(states.position)
            recorder.add(
                visited.points,
                visited.log_prob,
                log_weight=visited.log_weight,
                flow_log_weight=proposals.draw(len(acceptance), generator).log_weight,
            )
            accepted.append(acceptance.sum())
            update(recorder.progress, "")
    return Chains(acceptance=float(sum(accepted)) / recorder.count, **recorder.fields())
