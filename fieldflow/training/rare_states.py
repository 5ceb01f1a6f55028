"""Keeping rare states in the flow."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

MEMORY_STEPS = 50


class RareStates:
    """A bias that lifts each metastable state to a set share of the training target.

    The flow then draws those states however rare they are, and the weights undo the bias. A state
    is metastable if local moves leave it a fifth of its fair share of the walkers.
    """

    def __init__(self, walker_states: Tensor, share: float) -> None:
        self.share = share
        self.metastable = walker_states.double().mean(0) * walker_states.shape[1] >= 0.2
        # Running sums of probability, as logarithms: overall, and then in each state.
        self.log_mass = walker_states.new_full(
            (1 + len(self.metastable),), -torch.inf, dtype=torch.float64
        )

    def update(self, states: Tensor, log_weight: Tensor) -> None:
        """Learn from flow draws: their states (batch, states) and unbiased log weights."""
        member = pad(states, (1, 0), value=True)
        counted = member & log_weight.isfinite()[:, None]
        batch = torch.where(counted, log_weight[:, None], -torch.inf).logsumexp(0)
        batch = (batch - batch[0]).nan_to_num(-torch.inf, neginf=-torch.inf)  # Z moves as T falls
        self.log_mass = torch.logaddexp(self.log_mass + math.log1p(-1 / MEMORY_STEPS), batch)

    def bias(self, states: Tensor) -> Tensor:
        """The term to add to each point's log density."""
        lift = (math.log(self.share) + self.log_mass[0] - self.log_mass[1:]).clamp(min=0)
        lifts = torch.where(states & self.metastable & lift.isfinite(), lift, 0.0)
        return pad(lifts, (1, 0)).amax(1)
