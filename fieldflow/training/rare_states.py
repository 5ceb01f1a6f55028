"""Keeping rare states in the flow."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fieldflow.core.snapshots import names
from fieldflow.core.system import System

MEMORY_STEPS = 50
LARGEST_REGION_LIFT = math.log(30)
METASTABLE_SHARE = 0.05
BASIN_SHARE, ALL_BASINS_SHARE, LARGEST_BASIN_LIFT = 0.1, 0.3, 20.0


class RareStates:
    """A bias on the training target that lifts rare states and regions to a set share of it.

    The flow then draws them more often, and the weights undo the bias. A named state is lifted
    however rare it is, if it is metastable: local moves leave it some of its fair share of the
    walkers. A region is lifted only so far, since most rare ones are barriers. A known basin
    is lifted further, so that enough walkers stay in it for the flow to learn its shape.
    """

    saved = names("log_mass")

    def __init__(self, system: System, walkers: Tensor, factor: float) -> None:
        self.states, self.recipe = system.states, (recipe := system.recipe)
        held = self.states.contain(walkers).double().mean(0)
        regions = held.new_ones(recipe.regions(walkers).shape[1])
        basins = held.new_ones(recipe.basins(walkers).shape[1])
        metastable = held * len(held) >= METASTABLE_SHARE
        each = min(BASIN_SHARE, ALL_BASINS_SHARE / max(1, len(basins)))
        shares = [recipe.rare_share * metastable, recipe.region_share * regions, each * basins]
        self.log_share = (factor * torch.cat(shares)).log()
        lifts = [LARGEST_REGION_LIFT * regions, LARGEST_BASIN_LIFT * basins]
        self.largest = torch.cat([torch.full_like(held, math.inf), *lifts])
        # Running sums of probability, as logarithms: overall, and then in each of the above.
        self.log_mass = held.new_full((1 + len(self.largest),), -math.inf)

    def restored(self) -> None:
        """A checkpoint from release 0.4.0 or before has no sums for the basins."""
        missing = 1 + len(self.largest) - len(self.log_mass)
        self.log_mass = pad(self.log_mass, (0, missing), value=-math.inf)

    def bias(
        self, points: Tensor, draw_log_weight: Tensor, log_mass: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The term to add to each point's log density, and the next `log_mass`.

        The first points are flow draws with these unbiased weights, and update the estimates.
        """
        sets = self.states.contain, self.recipe.regions, self.recipe.basins
        inside = torch.cat([contain(points) for contain in sets], 1)
        log_weight = draw_log_weight[:, None]
        counted = pad(inside[: len(log_weight)], (1, 0), value=True) & log_weight.isfinite()
        batch = torch.where(counted, log_weight, -math.inf).logsumexp(0)
        batch = (batch - batch[0]).nan_to_num(-math.inf, neginf=-math.inf)  # Z moves as T falls
        log_mass = torch.logaddexp(log_mass + math.log1p(-1 / MEMORY_STEPS), batch)
        lift = (self.log_share + log_mass[0] - log_mass[1:]).minimum(self.largest)
        return pad(torch.where(inside & lift.isfinite(), lift, 0.0), (1, 0)).amax(1), log_mass
