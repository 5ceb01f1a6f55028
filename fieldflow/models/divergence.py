"""Finding a direction in which a density's integral diverges.

A ridge that runs to infinity, however it curves, takes some coordinate with it. So each coordinate
is dragged outwards while the others climb, and the weight of each cross-section is measured.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.target import value_and_gradient
from fieldflow.models.search import STRIDES, Modes, Search, log_volume

DISTANCES = [2.0**n for n in range(7)] + [4.0**n for n in range(4, 9)]
DISTANCES += [DISTANCES[-1] * 16.0**n for n in range(1, 27)]  # in widths of the mode, up to 1e36
NEWTON_STEPS, DRAWS = 4, 16
MOST_WORK = 2**17
DEEPEST = 1e6  # in log density, below the mode
# A fall is taken for none below these: as a power, up to a limit, and up to an overflow.
SLOWEST_POWER, LEVEL, FLAT = 1.02, 0.005, 1e-6


class Escape(NamedTuple):
    coordinate: int
    sign: int
    companions: list[int]
    """The other coordinates that run off with it."""


@dataclass
class Divergence:
    search: Search
    """Its target gives NaN where the arithmetic fails."""
    limits: Tensor
    """How low and how high each coordinate can go within the precision, or NaN, (2, dim)."""
    epsilon: float

    @torch.no_grad()
    def escape(self, modes: Modes) -> Escape | None:
        top, index = self.search.target(modes.centres).max(0)
        centre, matrix = modes.centres[index], modes.matrices[index]
        coordinates, signs, lines = self._tracks(centre, matrix)
        scales = 1 / matrix.inverse().norm(dim=1)
        starts = centre.repeat(len(lines), 1)
        if found := self._follow(starts, lines, coordinates, signs, scales, top):
            return found
        # A mode that lies out on a plateau is no yardstick, so set out again from zero.
        again = ((matrix.norm(dim=0) > 3) | (centre.abs() > 8))[coordinates]
        coordinates, signs = coordinates[again], signs[again]
        axes = torch.eye(len(centre)).to(centre)[coordinates]
        starts = centre * (1 - axes)
        return self._follow(starts, axes * signs[:, None], coordinates, signs, scales, top)

    def _follow(
        self,
        starts: Tensor,
        lines: Tensor,
        coordinates: Tensor,
        signs: Tensor,
        first_scales: Tensor,
        top: Tensor,
    ) -> Escape | None:
        """Of the tracks whose weight never ends, the highest. Distances count in first steps."""
        pinned = torch.eye(self.search.dim).to(starts)[coordinates].bool()
        # A step that rounding swallows would make any density look level.
        shortest = (self.epsilon**0.8 * starts[pinned].abs()).clamp(min=1e-24)
        lines[pinned] = signs * lines[pinned].abs().maximum(shortest)
        room = (self.limits[(signs > 0).long(), coordinates] - starts[pinned]) / lines[pinned]
        points, scales = starts.clone(), torch.where(pinned, 1.0, first_scales)
        noise = self.search.noise(DRAWS, self.search.dim)
        reached, heights = torch.zeros_like(room), torch.zeros_like(room)
        moves, growth, strides = 0 * points, torch.ones_like(scales), torch.ones_like(room)
        ways: list[list[tuple[float, float]]] = [[] for _ in lines]
        active = (room > 0).nonzero()[:, 0]
        for distance in DISTANCES:
            if not len(active):
                break
            goal = room[active].clamp(max=distance)
            stride = (goal - reached[active])[:, None]
            straight = points[active] + stride * lines[active]
            # Each may stay, change as it did last time, or do so in proportion to the stride.
            places = [straight, points[active] + moves[active], points[active]]
            powers = (0, 1, stride / strides[active, None])
            widths = [(scales[active] * growth[active] ** n).clamp(max=1e60) for n in powers]
            moved, spread, height, mass = self._section(places, widths, pinned[active], noise)
            blurred = (spread < 300 * self.epsilon * moved.abs()) & ~pinned[active]
            # Where the arithmetic gives out, the verdict rests on the way so far.
            lost = self._overflows(moved, height) | (blurred.any(1) & height.isfinite())
            going = ~lost & (mass > top - DEEPEST)
            for index in active[~lost & ~going].tolist():
                ways[index].clear()
            active, goal = active[going], goal[going]
            for index, far, weight in zip(
                *(x.tolist() for x in (active, goal, mass[going])), strict=True
            ):
                ways[index].append((far, weight))
            moves[active], strides[active] = moved[going] - points[active], stride[going, 0]
            lines[active] = moves[active] / stride[going]
            growth[active] = spread[going] / scales[active]
            points[active], scales[active] = moved[going], spread[going]
            reached[active], heights[active] = goal, height[going]
            active = active[goal < room[active]]
        whole = (reached >= room.clamp(max=DISTANCES[-1])).tolist()
        if not (endless := [n for n, way in enumerate(ways) if _diverges(way, whole[n])]):
            return None
        best = max(endless, key=lambda index: float(heights[index]))
        along = (points[best] - starts[best]).abs() > 100 * first_scales.maximum(scales[best])
        companions = (along & ~pinned[best]).nonzero()[:, 0].tolist()
        return Escape(int(coordinates[best]), int(signs[best]), companions)

    def _overflows(self, points: Tensor, heights: Tensor) -> Tensor:
        """An overflow can give -inf, as an edge does, but it spoils the gradient as well."""
        if not (self.search.differentiable and heights.isneginf().any()):
            return heights.isnan()
        spoiled = value_and_gradient(self.search.target, points)[1].isnan().any(1)
        return heights.isnan() | (heights.isneginf() & spoiled)

    @property
    def _work(self) -> int:
        return self.search.dim ** (2 if self.search.differentiable else 3)

    def _tracks(self, centre: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Coordinates, signs and first steps. If not all can be afforded, the slowest to fall."""
        dim, widths = len(centre), matrix.norm(dim=0)
        index = torch.arange(2 * dim, device=centre.device)
        coordinates, signs = index % dim, 1 - 2 * (index // dim)
        lines = torch.stack([matrix.T @ matrix / widths[:, None], widths.diag()])
        lines = lines[:, coordinates] * signs[:, None]
        heights = self.search.target(centre + 100 * lines.flatten(0, 1)).nan_to_num(-math.inf)
        heights, better = heights.view(2, -1).max(0)
        affordable = max(4, MOST_WORK // self._work // 2)
        chosen = heights.argsort(descending=True, stable=True)[:affordable]
        return coordinates[chosen], signs[chosen], lines[better, index][chosen]

    def _section(
        self, places: list[Tensor], widths: list[Tensor], pinned: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The top of each cross-section, with its scales, its height and its log weight.

        It starts from the best of the guesses. The first place gives the pinned coordinate.
        """
        straight = places[0]

        def across(points: Tensor) -> Tensor:
            """A unit Gaussian stands in for the pinned coordinate."""
            points = points.view(len(pinned), -1, pinned.shape[1])
            placed = torch.where(pinned[:, None], straight[:, None], points).flatten(0, 1)
            stand_in = points.where(pinned[:, None], 0.0).square().sum(2).flatten() / 2
            return self.search.target(placed) - stand_in

        def heights(trials: Tensor) -> Tensor:
            values = across(trials.flatten(0, 1)).view(len(trials), -1)
            return values.nan_to_num(-math.inf, -math.inf, -math.inf)

        def highest(trials: Tensor) -> Tensor:
            return trials[torch.arange(len(trials)), heights(trials).argmax(1)]

        def log_weight(points: Tensor, matrices: Tensor) -> Tensor:
            excess = heights(points[:, None] + noise @ matrices) + noise.square().sum(1) / 2
            return excess.median(1).values + log_volume(matrices)

        points = highest(torch.stack(places, 1).where(~pinned[:, None], 0.0))
        fits = torch.stack([log_weight(points, width.diag_embed()) for width in widths])
        scales = torch.stack(widths)[fits.nan_to_num(-math.inf).argmax(0), range(len(points))]
        search, matrices = replace(self.search, target=across), scales.diag_embed()
        for _ in range(NEWTON_STEPS if self._work <= MOST_WORK else 0):
            before, old = across(points), scales
            slope, matrices, scales = search.curvature(points, scales)
            step = slope[:, None] @ matrices.mT @ matrices
            points = highest(points[:, None] + points.new_tensor([0.0, *STRIDES])[:, None] * step)
            rose = (across(points) > before + 1e-3).any()
            if not (rose or ((scales / old).log().abs() > 0.1).any()):
                break
        mass = log_weight(points, matrices)
        spread = 1 / torch.linalg.inv_ex(matrices).inverse.norm(dim=2)
        return torch.where(pinned, straight, points), spread, across(points), mass


def _diverges(way: list[tuple[float, float]], whole: bool) -> bool:
    """From the distances and the cross-sections' log weights. Unless `whole`, they end early."""
    if len(way) < 4:
        return False
    if way[-1][0] < 1e4:  # too short a way to tell 1 / x from the start of a wide prior's fall
        fall = way[-2][1] - way[-1][1]
        return fall < LEVEL if whole else abs(fall) < FLAT
    powers = [(one - other) / math.log(far / near) for (near, one), (far, other) in pairwise(way)]
    if whole:  # the weights are lower bounds, so one rise after a poor one shows nothing
        return max(powers[-6:]) < SLOWEST_POWER + 0.1 and mean(powers[-6:]) < SLOWEST_POWER
    return powers[-1] < SLOWEST_POWER and abs(powers[-1] - powers[-2]) < 0.02
