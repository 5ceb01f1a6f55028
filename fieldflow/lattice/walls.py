"""Whether a field's flow needs domain walls, and how it is then trained."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from fieldflow.core.arithmetic import full_precision
from fieldflow.core.runtime import CPU, random_stream
from fieldflow.core.system import Patience, System
from fieldflow.core.target import Target
from fieldflow.estimation.edges import RARE
from fieldflow.kernels.walkers import settle_walkers
from fieldflow.lattice.action import FieldAction
from fieldflow.lattice.edge import RareWell
from fieldflow.lattice.layers.basis import Basis, coordinates
from fieldflow.lattice.layers.walls import Walls, bisection
from fieldflow.lattice.umbrella import Umbrella

THIN = 3  # the least ratio of a lattice's length to its width at which walls cross it one way
SURVEY_FIELDS, SURVEY_SITES = 1024, 2**18
# The largest kurtosis of slices that lie in two wells. A Gaussian's is 3. On a chain, bisection is
# the better flow even where the wells are shallow.
TWO_PEAKS, TWO_PEAKS_ON_A_CHAIN = 1.7, 2.6
IN_A_WELL = 0.6  # of the profile's root mean square
EDGE_THAT_MATTERS = 1e-3  # of the rare state
FEWEST_TABLES, MOST_TABLE_SLICES = 3, 256
WALKERS, WALL_SHARE = 128, 0.1
PATIENCE = Patience(good_enough=0.03, closing_steps=150)


@dataclass(frozen=True, eq=False)
class Domains:
    """Domains that follow each other along one axis."""

    system: System
    action: FieldAction
    axis: int
    seen: Tensor
    """The profiles of some fields at rest, (points, slices)."""
    umbrella: Umbrella | None = None

    @classmethod
    @full_precision()
    def of(
        cls, system: System, action: FieldAction, rare: RareWell, choice: bool | Literal["auto"]
    ) -> "Domains | None":
        """Where walls are seen at rest, or hold a part of a well that a field makes rare."""
        shape, twisted = action.grid.shape, [b == "antiperiodic" for b in action.grid.boundaries]
        axis = max(range(len(shape)), key=lambda axis: (twisted[axis], shape[axis]))
        is_thin = all(THIN * side <= shape[axis] for i, side in enumerate(shape) if i != axis)
        may_have = action.components == 1 and shape[axis] >= 4 and (is_thin or any(twisted))
        if not (may_have if choice == "auto" else choice):
            return None
        fields = _at_rest(system)
        found = cls(system, action, axis, _profiles(fields, shape, axis))
        limit = TWO_PEAKS_ON_A_CHAIN if shape[axis] == system.dim else TWO_PEAKS
        is_ordered = (found.seen / found.size).pow(4).mean() < limit
        if not (is_ordered or choice is True):
            return None
        if (side := _rare_side(system, fields)) and (
            rare.edge(side).share or 0
        ) > EDGE_THAT_MATTERS:
            return replace(found, umbrella=Umbrella.over(rare.landscape(side), side))
        return found if choice is True or found.has_wall(fields).any() else None

    @cached_property
    def size(self) -> float:
        return self.seen.square().mean().sqrt().item()

    def has_wall(self, points: Tensor) -> Tensor:
        profiles = _profiles(points, self.action.grid.shape, self.axis)
        return (torch.minimum(profiles.amax(1), -profiles.amin(1)) > IN_A_WELL * self.size)[:, None]

    def layer(self, modes: Tensor, spectrum: Tensor) -> Walls:
        """The flow's first layer, fitted to the walkers' modes."""
        shape, boundary = self.action.grid.shape, self.action.grid.boundaries[self.axis]
        softest = modes.unflatten(1, shape).movedim(self.axis + 1, 1)[..., None].flatten(2)[..., 0]
        profiles = Basis([shape[self.axis]], boundaries=[boundary])(softest)[0]
        columns = torch.cat([own / own.square().mean().sqrt() for own in (profiles, self.seen)]).T
        wide = [
            step
            for step, context in enumerate(bisection(shape[self.axis], boundary), 1)
            if len(context.active) <= MOST_TABLE_SLICES
            and context.may_have_two_peaks(columns.float())
        ]
        tables = max([FEWEST_TABLES, *wide])
        tilted = not self.action.is_even
        return Walls(shape, self.axis, tables, tilted, **self.action.geometry).match(
            profiles, spectrum
        )

    def stand_in(self) -> System:
        """Training sees more walls than there are, so that it learns their shape."""
        system = self.system
        recipe = replace(system.recipe, walkers=WALKERS, patience=PATIENCE)
        if not self.umbrella:
            return replace(
                system, recipe=replace(recipe, regions=self.has_wall, region_share=WALL_SHARE)
            )
        return replace(
            system,
            ensemble=system.ensemble.under(self.umbrella),
            explorer=replace(system.explorer, starting_points=self._with_walls),
            recipe=recipe,
        )

    def _with_walls(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        """Starting points, of which a third have two domains."""
        points = self.system.explorer.starting_points(self.system.log_prob, count, generator)
        along = coordinates(self.action.grid.shape)[:, self.axis].to(points.device)
        walls = torch.empty_like(points[::3, :1]).uniform_(0.2, 0.8, generator=generator)
        points[::3] *= (along - walls * along.max()).tanh()
        return points


def _profiles(points: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """The mean of each slice across the axis, (points, slices)."""
    return points.unflatten(1, shape).movedim(axis + 1, 1)[..., None].flatten(2).mean(2)


def _at_rest(system: System) -> Tensor:
    """Enough fields to show walls that hold some tenths of a per cent, and always the same."""
    count = max(64, min(SURVEY_FIELDS, SURVEY_SITES // system.dim))
    generator = random_stream(0, "walls", CPU)
    if system.kernels.crossing:  # its starting points have been moved by that kernel
        return system.explorer.starting_points(system.log_prob, count, generator)
    return settle_walkers(system, system.log_prob, count, torch.float32, generator).points


def _rare_side(system: System, fields: Tensor) -> int:
    """The sign of m in the state that a field makes rare, or 0 if there is none."""
    positive = fields * fields.sum(1, keepdim=True).sign()
    gap = (system.log_prob(positive) - system.log_prob(-positive)).mean().item()
    return 0 if abs(gap) < -math.log(RARE) else -int(math.copysign(1, gap))
