"""Finding a molecule's conformers: the minima below its draws, merged where they are equivalent."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from fieldflow.core.basins import NOWHERE, Basins, Finder, nearest, widest_gap
from fieldflow.core.errors import InputError
from fieldflow.estimation.samples import Samples
from fieldflow.molecule.conformer_files import write_conformers
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.parts import Forms
from fieldflow.molecule.rings import measure
from fieldflow.molecule.scope import Model
from fieldflow.pipeline.found_states import FoundStates

SAME_MINIMUM, SAME_CONFORMER = math.radians(10), math.radians(45)  # in every dihedral
POOL, LIGHTEST = 20_000, 1e-4  # the draws that are looked at, and their least weight
FIRST_ROUND, ROUND = 32, 96
# The search ends after this many minimisations, and sooner where they are slow.
MOST_TRIALS, TRIALS_TIMES_PAIRS, BRIDGE_COST = 1200, 1_200_000, 10
MOST_CENTRES = 20_000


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
        relabelled = positions[self.labellings.T, :, 0].transpose(1, 2)
        self.centres = torch.cat([self.centres, self.angles(relabelled)])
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


def find_conformers(
    minima: Minima, pose: Tensor | None, configurations: Tensor, weights: Tensor
) -> Basins:
    """Round after round, relax the draws that the known minima explain worst."""
    mechanics, generator = minima.mechanics, torch.Generator().manual_seed(0)
    rows = (weights >= LIGHTEST * weights.mean()).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=generator)[:POOL]]
    pool = mechanics.from_listed(configurations[rows].double())
    angles, gaps = minima.angles(pool), torch.full((len(rows),), math.pi)
    # Sorting by the log of a chance, plus this noise, draws without replacement.
    luck = weights[rows].log() / 2 - torch.empty(len(rows)).exponential_(generator=generator).log()
    marked = None if pose is None else minima.add_below(pose)

    pairs = len(pool) ** 2 // 2 * (BRIDGE_COST if mechanics.energy.bridged else 1)
    left, size = max(FIRST_ROUND, min(MOST_TRIALS, TRIALS_TIMES_PAIRS // pairs)), FIRST_ROUND
    while left > 0 and len(minima.centres) < MOST_CENTRES:
        known = len(minima.positions)
        chosen = _unlike(
            angles, (luck + 4 * gaps.clamp(min=1e-3).log()).argsort(descending=True), size
        )
        minima.add_below(pool[..., chosen])
        if len(minima.positions) == known and size == ROUND:
            break
        luck[chosen], left, size = -math.inf, left - len(chosen), ROUND
        gaps = nearest(angles, minima.centres, minima.depths)[1]
    return minima.basins(marked)


def _unlike(angles: Tensor, order: Tensor, count: int) -> list[int]:
    """The first rows in that order, skipping those that are much like an earlier one."""
    order, chosen = order[: 16 * count], list[int]()
    while len(order) and len(chosen) < count:
        chosen.append(int(order[0]))
        order = order[widest_gap(angles[order], angles[order[0]]) > SAME_CONFORMER / 2]
    return chosen


def conformer_finder(model: Model, forms: Forms, strain_units: Mapping[str, float]) -> Finder:
    mechanics = forms.mechanics

    def find(configurations: Tensor, weights: Tensor) -> Basins:
        assert forms.labellings is not None
        minima = Minima(mechanics, forms.labellings, forms.mirror_labels)
        return find_conformers(minima, forms.pose, configurations, weights)

    def write(*arguments: Any) -> None:
        write_conformers(model, mechanics, forms.mirror_labels, *arguments)

    strains = {f"strain{name}": partial(_strain, unit) for name, unit in strain_units.items()}
    return Finder("conformer", tuple(mechanics.shape_dihedrals), find, write, strains)


def _strain(unit: float, population: float) -> float:
    return -unit * math.log(population)


def with_conformers[S: Samples](samples: S) -> S:
    """The samples with the states conformer_1, conformer_2 and so on, as a run finds them.

    They must have kept their configurations, and be of a molecule with no named states.
    """
    if (finder := samples.system.definition.finder()) is None:
        raise InputError("conformers are found only for a molecule that has no named states")
    return FoundStates.among(finder, samples).listed_by(samples).applied(samples)
