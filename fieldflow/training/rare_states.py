"""Keeping rare states in the flow."""

import math

import torch
from torch import Tensor

SMALLEST_SHARE = 0.025
MEMORY_STEPS = 50


class RareStates:
    """A bias that lifts each metastable state to a set share of the training target.

    The flow then draws those states however rare they are, and the weights undo the bias. A state
    is metastable if a tenth of the walkers stay in it under local moves.
    """

    def __init__(self, walker_states: Tensor) -> None:
        self.metastable = walker_states.double().mean(0) >= 0.1
        # Running estimates of log Z, overall and then in each state.
        self.log_z = walker_states.new_full(
            (1 + len(self.metastable),), -torch.inf, dtype=torch.float64
        )

    def update(self, states: Tensor, log_weight: Tensor) -> None:
        """Learn from flow draws: their states (batch, states) and unbiased log weights."""
        member = torch.cat([torch.ones_like(states[:, :1]), states], 1)
        counted = member & log_weight.isfinite()[:, None]
        batch = torch.where(counted, log_weight[:, None], -torch.inf).logsumexp(0)
        self.log_z = torch.logaddexp(self.log_z + math.log1p(-1 / MEMORY_STEPS), batch)

    def bias(self, states: Tensor) -> Tensor:
        """The term to add to each point's log density."""
        lift = (math.log(SMALLEST_SHARE) + self.log_z[0] - self.log_z[1:]).clamp(min=0)
        return torch.where(states & self.metastable & lift.isfinite(), lift, 0.0).amax(1)
