"""The flow and the walkers with which training begins."""

import copy
import math

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.runtime import seeded_globally, stream_seed
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.core.target import Target
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.walkers import settle_share

SCALING_POINTS, MOST_NUMBERS = 2048, 2**24


def first_flow(
    setup: Setup,
    target: Target,
    walkers: int,
    start: Flow | None,
    generator: torch.Generator,
    as_it_is: bool = False,
) -> tuple[Flow, Tensor, PulledBack]:
    """A new flow or one that goes on from `start`, with settled walkers and their tuned kernel."""
    system = setup.system
    points, kernel, _ = settle_share(setup, target, walkers, generator)
    start = start or system.recipe.own()
    with seeded_globally(stream_seed(setup.seed, "weights")):
        if start is None:
            flow = system.recipe.build(_trace(points, kernel, generator))
        elif as_it_is and start.dim == system.dim:
            flow = copy.deepcopy(start)
        else:
            check_start(system, start)
            flow = system.recipe.adapt(start, _trace(points, kernel, generator))
    flow.verified = True
    flow.load_state_dict(setup.ranks.lead(flow.cpu().state_dict))
    return flow.to(points), points, kernel


def check_start(system: System, flow: Flow) -> None:
    """Refuse a flow from which the system's cannot go on."""
    if not system.recipe.can_resize(flow):
        flow.require_dim(system.dim)


def _trace(points: Tensor, kernel: PulledBack, generator: torch.Generator) -> Tensor:
    """The walkers over a few more moves: enough points to set the flow's scales."""
    wanted = min(SCALING_POINTS, MOST_NUMBERS / points.shape[1])
    if (more := math.ceil(wanted / len(points)) - 1) < 1:
        return points
    return torch.cat([points, *kernel.trace(points, more, generator)])
