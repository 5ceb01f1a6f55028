"""MCMC with no flow."""

from collections.abc import Mapping

import torch

from fieldflow.core.options import (
    ChainCount,
    Device,
    Draws,
    KernelName,
    NonNegative,
    Precision,
    Repeats,
    validated,
)
from fieldflow.core.progress import progress_bar
from fieldflow.core.runtime import batch_size, random_stream, resolve_device
from fieldflow.core.system import System
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.samples import Observable
from fieldflow.kernels.tuning import make_kernel
from fieldflow.kernels.walkers import settle_walkers
from fieldflow.samplers.driver import run_chains
from fieldflow.samplers.plan import plan_chains
from fieldflow.samplers.recorder import Recorder


@validated
def local_mcmc(
    system: System,
    *,
    draws: Draws = 100_000,
    chains: ChainCount | None = None,
    kernel: KernelName = "hmc",
    leapfrog_steps: Repeats | None = None,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    device: Device = "auto",
    precision: Precision = "float32",
    progress: bool = False,
) -> Chains:
    """Run a local kernel in the system's preconditioned coordinates. It gives no log Z."""
    generator = random_stream(seed, "local_mcmc", resolve_device(device))
    plan = plan_chains(draws, chains, generator.device)
    recorder = Recorder(system, plan.chains, plan.length, observables, keep_configurations)
    dtype, batch = getattr(torch, precision), batch_size(system.dim, generator.device)
    accepted = []
    with progress_bar("local_mcmc", progress) as update:
        update(0.0, "warm-up")
        points, moves = settle_walkers(system, system.log_prob, plan.chains, dtype, generator)
        local = make_kernel(kernel, moves.kernel.target, leapfrog_steps)
        start, _ = moves.preconditioner.inverse(points)
        for states, acceptance in run_chains(local, start, plan, batch, generator):
            points, log_det = moves.preconditioner(states.position)
            recorder.add(points, states.log_prob - log_det)
            accepted.append(acceptance.sum())
            update(recorder.progress, "")
    return Chains(acceptance=float(sum(accepted)) / recorder.count, **recorder.fields())
