"""What a sampler's chains are made from: starting points at rest, and tuned local kernels."""

import copy
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fieldflow.core.flow import Composite, Flow
from fieldflow.core.runtime import batch_size
from fieldflow.core.setup import Setup
from fieldflow.core.speedups import Speedups
from fieldflow.core.target import pullback
from fieldflow.kernels.choice import KERNELS, choose_kernel, make_kernel, with_length
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.local import LocalKernel
from fieldflow.kernels.walkers import settle_share
from fieldflow.samplers.prober import Prober
from fieldflow.samplers.recorder import Request

MOST_STEPS_AT_ONCE = 32


class ChainStart:
    chains: int

    def __init__(
        self, setup: Setup, prober: Prober | None, request: Request, generator: torch.Generator
    ) -> None:
        self.setup, self.system, self.prober = setup, setup.system, prober
        self.draws, self.stored, self.generator = request.draws, request.stored, generator
        kernels = self.system.kernels
        self.usual = self.stored.get("usual", kernels.usual(setup.device))
        """The kernel that `auto` means, or meant when the checkpoint was made."""
        self.stored_chains = self.stored.get("chains", 0)
        if self.stored and "usual" not in self.stored:  # release 0.4.0 stored neither
            self.usual = self.usual if kernels.usually_cross(setup.device) else "hmc"
            self.stored_chains = self.stored["recorder"]["chains"]
        self.entered = torch.zeros(len(self.system.states.names), dtype=torch.bool)
        """For each named state, whether one of these chains started or settled in it."""

    @cached_property
    def flow(self) -> Flow:
        """A copy through which gradients reach the points, and not the weights."""
        assert self.prober, "this sampler was declared to need no flow"
        return copy.deepcopy(self.prober.proposals.flow).requires_grad_(False)

    def steps_in_a_batch(self, points_per_chain: int = 1) -> int:
        points = points_per_chain * self.chains // self.setup.ranks.size
        fitting = batch_size(self.system.dim, self.setup.device) // points
        return min(max(1, fitting), MOST_STEPS_AT_ONCE)

    def at_rest(self, own: LocalKernel | None = None) -> tuple[PulledBack, Tensor]:
        """A tuned kernel, and this rank's share of the points that it has brought to rest."""
        ranks = self.setup.ranks
        if self.prober and not own:  # so that the probes know every basin that a chain is in
            points, kernel, _ = self.prober.walkers
            if self.stored:  # a checkpoint will replace them, so they need no probing
                return kernel, ranks.share(points[:1].repeat(self.chains, 1))
            return kernel, ranks.share(self.prober.starts(self.chains, self.draws))
        settled = settle_share(self.setup, self.system.log_prob, self.chains, self.generator, own)
        self.entered = settled.entered.cpu()
        return settled.kernel, settled.points[: self.chains // ranks.size]

    def local(
        self, asked: str, leapfrog_steps: int | None, heatable: bool = False
    ) -> tuple[PulledBack, Tensor]:
        """The same with the kernel of that name, which may be one of the system's own."""
        system, own = self.system, self.system.kernels.own(self.setup.device)
        own = {name: kernel for name, kernel in own.items() if kernel.can_be_heated or not heatable}
        usual = self.usual if self.usual in own and not leapfrog_steps else "hmc"
        if (name := choose_kernel(asked, usual, system)) not in own:
            return self._general(name, leapfrog_steps)
        kernel, points = self.at_rest(own.get(system.kernels.crossing or ""))
        if name == system.kernels.crossing:
            return kernel, points
        kernel = PulledBack(with_length(own[name], leapfrog_steps), Composite([]))
        return kernel.settled(points, self.generator)

    def latent(self, asked: str, leapfrog_steps: int | None, speedups: Speedups) -> PulledBack:
        """The kernel of that name in the flow's latent space. It is not yet tuned."""
        name = choose_kernel(asked, "hmc" if leapfrog_steps else "mala", self.system)
        target = speedups.target(pullback(self.system.log_prob, self.flow.bijection))
        return PulledBack(make_kernel(name, target, leapfrog_steps), self.flow.bijection)

    def _general(self, name: str, leapfrog_steps: int | None) -> tuple[PulledBack, Tensor]:
        (tuned, points), speedups = self.at_rest(), self.setup.uncompiled(None)
        if KERNELS.get(name) is type(tuned.inner) and not leapfrog_steps:
            quicker = replace(tuned.inner, target=speedups.target(tuned.inner.target))
            return replace(tuned, inner=quicker), points
        coordinates = Composite([]) if name.startswith("plain_") else tuned.coordinates
        target = speedups.target(pullback(self.system.log_prob, coordinates))
        inner = make_kernel(name.removeprefix("plain_"), target, leapfrog_steps)
        return PulledBack(inner, coordinates, tuned.stride).settled(points, self.generator)
