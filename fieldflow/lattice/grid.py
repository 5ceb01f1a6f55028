"""A lattice's geometry, which any action can use."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fieldflow.lattice.layers.basis import Basis, coordinates, site_index

LONGEST_RUN = 32  # sites. What a compiled loop keeps for that many stays in the fastest cache


@dataclass(frozen=True)
class Grid:
    """A grid that is not periodic is a chain between two walls, at which the field is zero."""

    shape: tuple[int, ...]
    periodic: bool

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def basis(self) -> Basis:
        return Basis(self.shape, self.periodic)

    def squared_links(self, phi: Tensor) -> tuple[Any, Any]:
        """Of fields (*shape, batch): (phi' - phi)^2 behind each site, and at a chain's far wall.

        Differences stay accurate in float32, where products of neighbours would cancel.
        """
        if not self.periodic:
            return pad(phi, (0, 0, 1, 0)).diff(dim=0).square(), phi[-1].square()
        first, *others = (phi.roll(1, axis) - phi for axis in range(len(self.shape)))
        return reduce(lambda total, gap: total.addcmul(gap, gap), others, first.square()), 0.0

    @cached_property
    def neighbours(self) -> np.ndarray:
        """(sites, links): forwards along each axis, then backwards. One more site is the wall.

        A periodic side of one site is left out: its link adds nothing to the action.
        """
        shape, axes = self.shape, [not self.periodic or side > 1 for side in self.shape]
        steps = torch.eye(len(shape), dtype=torch.int64)[axes]
        ends = coordinates(shape)[:, None] + torch.cat([steps, -steps])
        inside = ((ends >= 0) & (ends < torch.tensor(shape))).all(2) | self.periodic
        return torch.where(inside, site_index(ends, shape), len(ends)).numpy().astype(np.uint32)

    @cached_property
    def runs(self) -> np.ndarray:
        """Stretches of consecutive sites whose neighbours are consecutive too.

        Each row holds a stretch's first site, its length, and that first site's neighbours.
        """
        table, sites = self.neighbours.astype(np.int64), np.arange(self.volume)
        breaks = (table != np.roll(table, 1, 0) + 1).any(1) | (sites % LONGEST_RUN == 0)
        firsts = sites[breaks]
        return np.column_stack([firsts, np.diff(firsts, append=self.volume), table[firsts]])
