"""Finding a molecule's conformers: the minima below its draws, merged where they are equivalent."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fieldflow.core.basins import Basins, Finder, nearest
from fieldflow.core.circle import widest_gap
from fieldflow.core.errors import InputError
from fieldflow.estimation.samples import Samples
from fieldflow.molecule.conformer_files import write_conformers
from fieldflow.molecule.minima import SAME_CONFORMER, Minima
from fieldflow.molecule.parts import Forms
from fieldflow.molecule.scope import Model
from fieldflow.pipeline.found_states import FoundStates

POOL, LIGHTEST = 20_000, 1e-4  # the draws that are looked at, and their least weight
FIRST_ROUND, ROUND = 32, 96
# The search ends after this many minimisations, and sooner where they are slow.
MOST_TRIALS, TRIALS_TIMES_PAIRS, BRIDGE_COST = 1200, 1_200_000, 10
MOST_CENTRES = 20_000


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
