"""Keeping rare states in the flow."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fieldflow.core.system import System

MEMORY_STEPS = 50
LARGEST_REGION_LIFT = math.log(30)
METASTABLE_SHARE = 0.05


class RareStates:
    """A bias on the training target that lifts rare states and regions to a set share of it.

    The flow then draws them more often, and the weights undo the bias. A named state is lifted
    however rare it is, if it is metastable: local moves leave it some of its fair share of the
    walkers. A region is lifted only so far, since most rare ones are barriers.
    """

    saved = ("log_mass",)

    def __init__(self, system: System, walkers: Tensor, factor: float) -> None:
        self.system, style = system, system.training_style
        held = system.in_states(walkers).double().mean(0)
        regions = held.new_ones(system.in_regions(walkers).shape[1])
        metastable = held * len(held) >= METASTABLE_SHARE
        shares = torch.cat([style.rare_share * metastable, style.region_share * regions])
        self.log_share = (factor * shares).log()
        self.largest = torch.cat([torch.full_like(held, math.inf), LARGEST_REGION_LIFT * regions])
        # Running sums of probability, as logarithms: overall, and then in each state and region.
        self.log_mass = held.new_full((1 + len(self.largest),), -math.inf)

    def bias(
        self, points: Tensor, draw_log_weight: Tensor, log_mass: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The term to add to each point's log density, and the next `log_mass`.

        The first points are flow draws with these unbiased weights, and update the estimates.
        """
        inside = torch.cat([self.system.in_states(points), self.system.in_regions(points)], 1)
        log_weight = draw_log_weight[:, None]
        counted = pad(inside[: len(log_weight)], (1, 0), value=True) & log_weight.isfinite()
        batch = torch.where(counted, log_weight, -math.inf).logsumexp(0)
        batch = (batch - batch[0]).nan_to_num(-math.inf, neginf=-math.inf)  # Z moves as T falls
        log_mass = torch.logaddexp(log_mass + math.log1p(-1 / MEMORY_STEPS), batch)
        lift = (self.log_share + log_mass[0] - log_mass[1:]).minimum(self.largest)
        return pad(torch.where(inside & lift.isfinite(), lift, 0.0), (1, 0)).amax(1), log_mass
