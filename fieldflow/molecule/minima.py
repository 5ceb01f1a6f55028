"""The minima of a molecule's energy, and a search for the lowest that needs no flow."""

import math
from itertools import islice

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from fieldflow.core.basins import NOWHERE, Basins
from fieldflow.core.circle import widest_gap
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.poses import relabelled
from fieldflow.molecule.rings import measure
from fieldflow.molecule.skeleton import under_each

SAME_MINIMUM, SAME_CONFORMER = math.radians(10), math.radians(45)  # in every dihedral
HOPS, HOPPERS, PARENTS = 2, 96, 16
LOW, MOST_STARTS = 3.0, 40  # in kT above the lowest minimum


class Minima:
    """The distinct minima found so far, each under every equivalent labelling of its atoms."""

    def __init__(self, mechanics: Mechanics, labellings: Tensor, mirror: list[int] | None) -> None:
        self.mechanics, self.labellings, self.mirror = mechanics, labellings, mirror
        self.dihedrals = list(mechanics.shape_dihedrals.values())
        self.positions: list[Tensor] = []
        self.energies: list[float] = []
        self.centres = torch.zeros(0, len(self.dihedrals), dtype=torch.float64)

    @property
    def depths(self) -> Tensor:
        return self.centres.new_tensor(self.energies).repeat_interleave(len(self.labellings))

    def angles(self, positions: Tensor) -> Tensor:
        return measure(positions, self.dihedrals).T

    def add_below(self, positions: Tensor) -> Tensor:
        """Go downhill from these geometries. Returns the dihedrals of where each one ended."""
        mechanics = self.mechanics
        ends, energies, is_at_rest = mechanics.minimised(positions)
        is_at_rest &= mechanics.stereo(ends)
        is_at_rest[0] |= not (self.positions or is_at_rest.any())  # one is needed to begin with
        for end, energy in zip(ends.split(1, 2), energies.where(is_at_rest, math.nan), strict=True):
            for image in [end, -end[self.mirror]] if self.mirror else [end]:
                if energy.isfinite() and self._is_new(image):
                    self._add(image, energy.item() / mechanics.kt)
        return self.angles(ends)

    def _is_new(self, positions: Tensor) -> bool:
        return not (widest_gap(self.angles(positions), self.centres) < SAME_MINIMUM).any()

    def _add(self, positions: Tensor, energy: float) -> None:
        copies = under_each(self.labellings, positions)
        self.centres = torch.cat([self.centres, self.angles(copies)])
        self.positions.append(positions)
        self.energies.append(energy)

    def basins(self, marked: Tensor | None) -> Basins:
        """Minima that are linked by small steps make one conformer, which the lowest stands for."""
        centres = self.centres.unflatten(0, (len(self.positions), -1))
        links = [(widest_gap(own[0], centres) < SAME_CONFORMER).any(1) for own in centres]
        count, owners = connected_components(torch.stack(links).numpy(), directed=False)
        lowest = [np.where(owners == own, self.energies, np.inf).argmin() for own in range(count)]
        positions = torch.cat([self.positions[minimum] for minimum in lowest], 2)
        owners = owners.repeat(len(self.labellings)).astype(np.int64)
        chosen = NOWHERE if marked is None else owners[widest_gap(marked, self.centres).argmin()]
        return Basins(
            np.array(list(self.mechanics.shape_dihedrals), dtype=str),
            np.array(360.0),
            self.centres.numpy(),
            self.depths.numpy(),
            owners,
            self.mechanics.to_listed(positions).numpy(),
            np.array(chosen),
        )


def lowest_minima(minima: Minima, points: Tensor) -> Tensor:
    """Positions at the lowest minima below these points, and below those with two bonds turned.

    A hydrogen bond makes a basin deep and narrow, so that hot walkers seldom come upon it. Each
    minimum comes with its mirror image and its other labellings, since the flow must hold them all.
    """
    mechanics, generator = minima.mechanics, torch.Generator().manual_seed(0)
    coordinates = mechanics.coordinates
    turning = torch.tensor(
        [column for column in coordinates.turning if column < coordinates.chained]
    )

    def lowest(count: int) -> list[int]:
        return np.argsort(minima.energies, kind="stable")[:count].tolist()

    minima.add_below(coordinates(points))
    for _ in range(HOPS):
        parents = coordinates.inverse(torch.cat([minima.positions[i] for i in lowest(PARENTS)], 2))
        columns = turning[torch.randint(len(turning), (HOPPERS, 2), generator=generator)]
        turns = math.tau * torch.rand(HOPPERS, 2, generator=generator, dtype=torch.float64)
        hopped = parents[torch.arange(HOPPERS) % len(parents)].scatter_add(1, columns, turns)
        minima.add_below(coordinates(hopped))

    ceiling = min(minima.energies) + LOW
    low = [minima.positions[i] for i in lowest(MOST_STARTS) if minima.energies[i] < ceiling]
    copies = (relabelled(mechanics, x, order) for x in low for order in minima.labellings.tolist())
    starts = torch.cat(list(islice(copies, MOST_STARTS)), 2)
    is_possible = mechanics.is_possible(coordinates.inverse(starts))
    return starts[..., is_possible] if is_possible.any() else mechanics.relaxed
