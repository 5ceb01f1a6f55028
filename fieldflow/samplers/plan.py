"""What the samplers settle before they start."""

import math
from typing import NamedTuple

import torch

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow
from fieldflow.core.system import System

MIN_WARMUP = 200


class ChainPlan(NamedTuple):
    chains: int
    length: int
    warmup: int


def plan_chains(draws: int, chains: int | None, device: torch.device) -> ChainPlan:
    """Share the draws among chains. By default each is over a thousand long, for the checks."""
    if chains is None:
        most = 256 if device.type == "cpu" else 4096
        chains = min(most, max(16, 2 ** int(math.log2(max(1, draws // 1000)))))
    length = math.ceil(draws / chains)
    # A chain that passes the checks relaxes in a twentieth of its length.
    return ChainPlan(chains, length, max(MIN_WARMUP, length // 5))


def require_match(system: System, flow: Flow) -> None:
    if flow.dim != system.dim:
        raise InputError(
            f"flow: it has {flow.dim} dimensions and the system has {system.dim}. "
            "Train a flow for this system"
        )
