"""MCMC with no flow."""

from collections.abc import Mapping

from torch import Tensor

from fieldflow.core.job import entry_point
from fieldflow.core.options import (
    ChainCount,
    Device,
    Draws,
    KernelName,
    NonNegative,
    Precision,
    Repeats,
)
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.observables import Observable
from fieldflow.kernels.kernel import State
from fieldflow.samplers.markov import ChainOptions, KernelSampler
from fieldflow.samplers.recorder import Request


@entry_point
def local_mcmc(
    system: System,
    *,
    draws: Draws = 100_000,
    chains: ChainCount | None = None,
    kernel: KernelName = "auto",
    leapfrog_steps: Repeats | None = None,
    seed: NonNegative = 0,
    observables: Mapping[str, Observable] | None = None,
    keep_configurations: bool = False,
    device: Device = "auto",
    precision: Precision = "auto",
    progress: bool = False,
) -> Chains:
    """Run a local kernel, with no flow. It gives no log Z."""
    setup = Setup.of(system, seed, device, precision)
    request = Request.in_memory(system.dim, draws, observables, keep_configurations)
    options = ChainOptions(chains=chains, kernel=kernel, leapfrog_steps=leapfrog_steps)
    return LocalMcmc(setup, request, options).run(progress)


class LocalMcmc(KernelSampler):
    name = "local_mcmc"
    saved = (*KernelSampler.saved, "preconditioner")
    fixes_device = True

    def __init__(self, setup: Setup, request: Request, options: ChainOptions) -> None:
        super().__init__(setup, request, None, options)
        points, moves = self.local_moves(options)
        self.kernel, self.preconditioner = moves.kernel, moves.preconditioner
        self.state = self.kernel.start(self.preconditioner.inverse(points)[0])

    def restored(self) -> None:
        self.setup.system.align_with(self.preconditioner)

    def record(self, visited: State, acceptance: Tensor) -> None:
        points, log_det = self.preconditioner(visited.position)
        self.recorder.add(points, visited.log_prob - log_det, acceptance=acceptance)
