"""A lattice's geometry, which any action can use."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldflow.lattice.compiled import LONGEST_RUN, Links
from fieldflow.lattice.layers.basis import FAST_TRANSFORMS, Basis, Boundary, coordinates

LONGEST_SLOW_SIDE = 2048  # for a boundary whose modes are kept as a matrix


@dataclass(frozen=True)
class Grid:
    """Beyond a fixed end the field is zero. An open end has no link beyond it."""

    shape: tuple[int, ...]
    boundaries: tuple[Boundary, ...]

    def __post_init__(self) -> None:
        if len(self.boundaries) != len(self.shape):
            raise ValueError(f"boundary: give one for all the axes, or {len(self.shape)}")
        for side, boundary in zip(self.shape, self.boundaries, strict=True):
            if boundary not in FAST_TRANSFORMS and not 2 <= side <= LONGEST_SLOW_SIDE:
                raise ValueError(
                    f"an {boundary} side must have 2 to {LONGEST_SLOW_SIDE} sites, and has {side}"
                )

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def is_periodic(self) -> bool:
        return set(self.boundaries) == {"periodic"}

    @property
    def has_ends(self) -> bool:
        return bool({"fixed", "open"} & set(self.boundaries))

    def basis(self, components: int = 1) -> Basis:
        return Basis(self.shape, boundaries=self.boundaries, components=components)

    def squared_links(self, phi: Tensor) -> tuple[Any, Any]:
        """Of fields (*shape, batch): (phi' - phi)^2 behind each site, and in all at the far ends.

        Differences stay accurate in float32, where products of neighbours would cancel.
        """
        total: Any = None
        ends: Any = 0.0
        for axis, boundary in enumerate(self.boundaries):
            if boundary == "periodic":
                gap = phi.roll(1, axis) - phi
            else:
                first, last = phi.narrow(axis, 0, 1), phi.narrow(axis, -1, 1)
                behind = {"antiperiodic": -last, "open": first}.get(boundary)
                gap = phi.diff(
                    dim=axis, prepend=torch.zeros_like(first) if behind is None else behind
                )
                if boundary == "fixed":
                    ends = ends + last.square().flatten(end_dim=-2).sum(0)
            total = gap.square() if total is None else total.addcmul(gap, gap)
        return total, ends

    @cached_property
    def neighbours(self) -> np.ndarray:
        """(sites, links): forwards along each axis, then backwards. One more site is the wall.

        A periodic side of one site is left out: its link adds nothing to the action.
        """
        index, signs = self._links
        return torch.where(signs != 0, index, self.volume).numpy().astype(np.uint32)

    @cached_property
    def signs(self) -> np.ndarray:
        """With which each of the `neighbours` enters its link."""
        return self._links[1].double().numpy()

    @cached_property
    def degrees(self) -> np.ndarray:
        """The number of links at each site."""
        is_open = torch.tensor([boundary == "open" for boundary in self.boundaries])
        absent = (self._links[1] == 0) & is_open[self._linked_axes].repeat(2)
        return (~absent).sum(1).double().numpy()

    @cached_property
    def walls(self) -> np.ndarray:
        """The number of those that lead to a fixed end."""
        return self.degrees - np.abs(self.signs).sum(1)

    @cached_property
    def links(self) -> Links:
        return Links(self.neighbours, self.signs, self.walls, self.degrees)

    @cached_property
    def runs(self) -> np.ndarray:
        """Stretches of consecutive sites whose neighbours are consecutive too.

        Each row holds a stretch's first site, its length, and that first site's neighbours.
        """
        table, sites = self.neighbours.astype(np.int64), np.arange(self.volume)
        breaks = (table != np.roll(table, 1, 0) + 1).any(1) | (sites % LONGEST_RUN == 0)
        firsts = sites[breaks]
        return np.column_stack([firsts, np.diff(firsts, append=self.volume), table[firsts]])

    @property
    def _linked_axes(self) -> list[bool]:
        return [b != "periodic" or n > 1 for n, b in zip(self.shape, self.boundaries, strict=True)]

    @cached_property
    def _links(self) -> tuple[Tensor, Tensor]:
        steps = torch.eye(len(self.shape), dtype=torch.int64)[self._linked_axes]
        return self.basis().neighbours(coordinates(self.shape), torch.cat([steps, -steps]))
