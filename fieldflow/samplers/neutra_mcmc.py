"""NeuTra-MCMC: local moves in the flow's latent space (Hoffman et al. 2019)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.kernel import Kernel, Visits
from fieldflow.core.options import LatentKernelName
from fieldflow.core.snapshots import names
from fieldflow.core.system import System
from fieldflow.flows.normal import StandardNormal, TwoSidedNormal
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.proposals import Proposals
from fieldflow.samplers.markov import ChainMethod
from fieldflow.samplers.method import function_of
from fieldflow.samplers.starts import ChainStart

PASSES_PER_STEP = 6  # the cost of a small batch with gradients, in draws without
FOR_A_GOOD_FLOW = "crank_nicolson"


def is_nearly_normal(system: System, flow: Flow) -> bool:
    """Whether the target is so in latent space. In a heavy tail only a gradient frees a chain."""
    has_normal_base = isinstance(flow.base, StandardNormal | TwoSidedNormal)
    return flow.is_good and has_normal_base and system.observables.have_light_tails


class Neutra(ChainMethod):
    """Run a local kernel on log p(T z) + log |det dT/dz|, and record the points T z."""

    name = "neutra_mcmc"
    is_local, fixes_device = True, False
    stored = names(kernel="kernel.inner")

    kernel: LatentKernelName = "auto"

    def compose(self, start: ChainStart) -> tuple[Kernel, Tensor]:
        speedups = start.setup.speedups(start.flow, start.draws * PASSES_PER_STEP)
        is_open = self.kernel == "auto" and not (self.leapfrog_steps or start.stored)
        if is_open and is_nearly_normal(start.system, start.flow):
            start.usual = FOR_A_GOOD_FLOW
        name = FOR_A_GOOD_FLOW if start.usual == FOR_A_GOOD_FLOW else self.kernel
        latent = start.latent(name, self.leapfrog_steps, speedups)
        proposals = Proposals(start.system.log_prob, start.flow, speedups)
        return Weighing(latent.inner, latent.coordinates, proposals=proposals), start.at_rest()[1]

    def points_per_chain(self) -> tuple[int, int]:
        return 1, 20


@dataclass(frozen=True)
class Weighing(PulledBack):
    """Also records the flow's weights, at the chains and at its own draws, which give log Z."""

    proposals: Proposals = field(kw_only=True)

    def mapped(self, latent: Visits, generator: torch.Generator) -> Visits:
        points, log_prob, log_weight = self.proposals.push(latent.points)
        drawn = self.proposals.draw(len(points), generator)
        return Visits(points, log_prob, latent.acceptance, log_weight, drawn.log_weight)


neutra_mcmc = function_of(Neutra)
