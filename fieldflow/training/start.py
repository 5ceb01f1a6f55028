"""The flow and the walkers with which training begins."""

import copy
import math

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.runtime import seeded_globally, stream_seed
from fieldflow.core.setup import Setup
from fieldflow.core.target import Target
from fieldflow.kernels.walkers import LocalMoves, settle_share

SCALING_POINTS, MOST_NUMBERS = 2048, 2**24


def first_flow(
    setup: Setup,
    target: Target,
    walkers: int,
    start: Flow | None,
    generator: torch.Generator,
    as_it_is: bool = False,
) -> tuple[Flow, Tensor, LocalMoves]:
    """A new flow or one that goes on from `start`, with settled walkers and their tuned moves."""
    system = setup.system
    if start is not None:
        system.align_with(start)
    points, moves, _ = settle_share(setup, target, walkers, generator)
    start = start or system.own_flow
    with seeded_globally(stream_seed(setup.seed, "weights")):
        if start is None:
            flow = system.build_flow(_trace(points, moves, generator))
        elif as_it_is and start.dim == system.dim:
            flow = copy.deepcopy(start)
        else:
            system.check_start(start)
            flow = system.flow_from(start, _trace(points, moves, generator))
    flow.verified = True
    flow.load_state_dict(setup.ranks.lead(flow.cpu().state_dict))
    return flow.to(points), points, moves


def _trace(points: Tensor, moves: LocalMoves, generator: torch.Generator) -> Tensor:
    """The walkers over a few more moves: enough points to set the flow's scales."""
    wanted = min(SCALING_POINTS, MOST_NUMBERS / points.shape[1])
    if (more := math.ceil(wanted / len(points)) - 1) < 1:
        return points
    return torch.cat([points, *moves.trace(points, more, generator)])
