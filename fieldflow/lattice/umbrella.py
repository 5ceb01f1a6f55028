"""Biases on the magnetization, under which a flow learns the fields that it would seldom see."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fieldflow.lattice.edge import Landscape

RARE_SHARE, BRIDGE_SHARE = 0.15, 0.15  # the rare state, and the way there
# Distances from a well towards the barrier, in standard deviations of the well.
FOOT, SHOULDER, SHALLOW = 1.5, 5.5, 2.0
HIGHEST_LIFT = 3.0  # kT
FEWEST_IN_A_WELL, GRID = 8, 513


@dataclass(frozen=True)
class Umbrella:
    """A term W(m) of log p. The flow draws more where W is high, and the weights undo that."""

    reach: float
    values: Tensor
    """On an even grid from -`reach` to `reach`. Beyond it they stay as they are."""
    copies: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)
    """Of the values, since a CUDA graph cannot copy them from the CPU."""

    @classmethod
    def between_wells(cls, fields: Tensor, is_even: bool) -> "Umbrella | None":
        """Lifts the inner flanks of two wells and the barrier, given fields at rest in both.

        The fields there hold droplets and domains. A flow that has seen few of them gives them
        the heaviest weights.
        """
        m = fields.mean(1).double().cpu()
        wells = [m.abs()] * 2 if is_even else [-m[m < 0], m[m > 0]]
        if min(map(len, wells)) < FEWEST_IN_A_WELL:
            return None
        centres, widths = (m.new_tensor([f(w) for w in wells]) for f in (torch.mean, torch.std))
        depths = centres / widths
        if not (height := min(float(depths.min()) - SHALLOW, HIGHEST_LIFT)) > 0:
            return None
        reach = float(centres.max())
        grid = torch.linspace(-reach, reach, GRID).to(m)
        side = (grid > 0).long()
        distance = (centres[side] - grid.abs()) / widths[side]
        way = ((distance - FOOT) / (depths[side].clamp(max=SHOULDER) - FOOT)).clamp(0, 1)
        return cls(reach, height * way.square() * (3 - 2 * way))

    @classmethod
    def over(cls, landscape: Landscape, side: int) -> "Umbrella":
        """Lifts the rare state on that side, and the way there, to set shares."""
        m, log_p = landscape.m, -landscape.free_energy[::side]  # with the rare state at m > 0
        log_p, index = log_p - np.logaddexp.reduce(log_p), np.arange(len(m))
        usual_well = log_p.argmax()
        rare_well = index[:-1][np.diff(log_p) >= 0].max(initial=max(usual_well, len(m) // 2))
        # The rare state's own density, which fades out beyond its edge.
        state = np.where(m >= 0, log_p, log_p[::-1] - (8 * m / m[usual_well]) ** 2)
        state += math.log(RARE_SHARE) - np.logaddexp.reduce(log_p[m >= 0])
        # Flat between the wells, and falling with p beyond them.
        bridge = log_p - log_p[index.clip(usual_well, rare_well)]
        bridge += math.log(BRIDGE_SHARE / (1 + rare_well - usual_well))
        lift = np.logaddexp.reduce([log_p, state, bridge]) - log_p
        return cls(float(m[-1]), torch.from_numpy(lift[index.clip(usual_well)][::side].copy()))

    def __call__(self, fields: Tensor) -> Tensor:
        m = fields.flatten(1).mean(1)
        if m.device not in self.copies:
            self.copies[m.device] = self.values.to(m.device)
        values, last = self.copies[m.device], len(self.values) - 1
        place = ((m.double().nan_to_num() / self.reach + 1) * (last / 2)).clamp(0, last)
        left = place.detach().long().clamp(max=last - 1)
        return torch.lerp(values[left], values[left + 1], place - left)
