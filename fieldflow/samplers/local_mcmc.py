"""MCMC with no flow."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fieldflow.core.kernel import Kernel
from fieldflow.core.options import Device, Draws, NonNegative, Precision
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import names
from fieldflow.core.system import Definition
from fieldflow.estimation.observables import Observable
from fieldflow.samplers.markov import ChainMethod
from fieldflow.samplers.method import published
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.starts import ChainStart


class LocalMcmc(ChainMethod):
    """Run a local kernel, with no flow. It gives no log Z."""

    name = "local_mcmc"
    is_local, needs_flow, takes_flow = True, False, False
    stored = names(kernel="kernel.inner", preconditioner="kernel.coordinates")

    def compose(self, start: ChainStart) -> tuple[Kernel, Tensor]:
        return start.local(self.kernel, self.leapfrog_steps)


def _sample(
    system: Definition,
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
    chosen, setup = LocalMcmc(**options), Setup.of(system, seed, device, precision)
    request = Request.in_memory(system.dim, draws, observables, keep_configurations)
    return chosen.sample(setup, request, None, progress)


local_mcmc = published(_sample, LocalMcmc)
