"""Searching inside named states, for a mode that is hidden there or else for their best point."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fieldflow.models.search import Modes, Search, distinct

SCATTERINGS, FARTHEST = 8, 1e4
POPULATION, OFFSPRING, GENERATIONS = 32, 256, 120
TAIL_DEPTH = 50.0  # in log density, below the typical points of a mode


@dataclass
class StateSearch:
    search: Search
    contains: Callable[[Tensor], Tensor]
    guesses: Tensor
    """The user's starting points."""

    @torch.no_grad()
    def hidden_modes(self, known: Modes) -> Modes:
        """Those with their peak in the state, if it holds no known one."""
        if self.contains(known.peaks).any() or not len(points := self._scattered(known)):
            return known[:0]
        share = self.search.climbers // 4
        strays = self.search.astray(points, known)
        spread = points[:: math.ceil(len(points) / share)]
        best = self._improved(points, known)[:1]
        found = self.search.climb(torch.cat([best, points[:share], strays[:share], spread]))
        found = found[self.contains(found.peaks)] if len(found) else found
        return distinct(found) if len(found) else found

    @torch.no_grad()
    def tail_point(self, known: Modes, lowest_typical: Tensor) -> Tensor:
        """The state's best point, as one row. No row if it is too far out to vouch for the rest."""
        if not len(points := self._scattered(known)):
            return points
        best = self._improved(points, known)[:1]
        vouched = len(self.guesses) and self.contains(self.guesses).any()
        near = self.search.target(best) > lowest_typical - TAIL_DEPTH
        return best if vouched or near else best[:0]

    def _scattered(self, known: Modes) -> Tensor:
        """Points in the state, the highest first, from all distances around the modes and zero."""
        noise, dim = self.search.noise, self.search.dim
        shape = (len(known), max(1, min(2**12, 2**16 // dim) // len(known)))
        parts = [self.guesses, known.peaks]
        for _ in range(SCATTERINGS):
            reach = 0.3 * FARTHEST ** self._uniform(*shape, 1).square()
            # Most states bound a few coordinates, so some points move in only a few.
            moves = self._uniform(*shape, dim) < dim ** -self._uniform(*shape, 1)
            about_modes = reach * noise(*shape, dim) @ known.matrices
            about_zero = reach * noise(*shape, dim)
            for points in (
                known.centres[:, None] + about_modes,
                known.centres[:, None] + about_modes * moves,
                about_zero,
                torch.where(moves, about_zero, known.centres[:, None]),
            ):
                parts.append(points.flatten(0, 1))
        points = torch.cat(parts)
        heights = torch.cat([self._heights(part) for part in points.split(2**13)])
        return points[heights.argsort(descending=True)[: int(heights.isfinite().sum())]]

    def _improved(self, points: Tensor, known: Modes) -> Tensor:
        """By breeding the highest points, since a state's edge has no gradient to follow."""
        points = points[:POPULATION]
        heights = self._heights(points)
        for _ in range(GENERATIONS):
            mode = int(known.log_densities(points[:1]).argmax())
            first, second = points[(len(points) * self._uniform(2, OFFSPRING)).long()]
            mixing, pull, size = self._uniform(3, OFFSPRING, 1)
            children = first.lerp(second, 2 * mixing - 0.5).lerp(known.peaks[mode], 1e-4**pull)
            jumps = self.search.noise(*children.shape) @ known.matrices[mode]
            reach = torch.linalg.solve(known.matrices[mode].T, points[0] - known.peaks[mode]).norm()
            children = children + 1e-3**size * jumps * reach / math.sqrt(self.search.dim)
            heights = torch.cat([heights, self._heights(children)])
            heights, order = heights.topk(min(POPULATION, int(heights.isfinite().sum())))
            points = torch.cat([points, children])[order]
        return points

    def _heights(self, points: Tensor) -> Tensor:
        heights = points.new_full((len(points),), -math.inf)
        if (inside := self.contains(points)).any():
            heights[inside] = self.search.target(points[inside])
        return heights

    def _uniform(self, *shape: int) -> Tensor:
        return torch.special.ndtr(self.search.noise(*shape))
