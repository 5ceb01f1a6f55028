"""The conformations from which a molecule's walkers start: its rings' forms, in combination."""

import math
from typing import NamedTuple

import openmm
import torch
from torch import Tensor

from fieldflow.molecule.coordinates import wrap
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.rings import HIGHEST, FormSearch, are_alike, flexible_sites, measure
from fieldflow.molecule.symmetry import mirrored

MOST_COMBINATIONS = 256


class Seeds(NamedTuple):
    offsets: Tensor
    """From the reference point, (seeds, dim), in an order in which the forms take turns."""
    complete: bool
    """Whether the search for forms ran its course."""


def ring_seeds(
    system: openmm.System, mechanics: Mechanics, mirror_labels: list[int] | None
) -> Seeds | None:
    """None if no ring has a second form."""
    coordinates = mechanics.coordinates
    given = coordinates(coordinates.reference[None])
    if not (sites := flexible_sites(mechanics.graph, given)):
        return None
    search = FormSearch(system, mechanics, sites, given)
    forms, complete = zip(*map(search.forms, sites), strict=True)
    if not any(len(found) > 1 for site, found in zip(sites, forms, strict=True) if site.rings):
        return None

    # In internal coordinates each site's change is its own, so the changes add.
    start = coordinates.inverse(search.start.positions)
    chosen = _combinations([[form.energy - found[0].energy for form in found] for found in forms])
    points = start.repeat(len(chosen), 1)
    for found, choice in zip(forms, chosen.T, strict=True):
        own = coordinates.inverse(torch.cat([form.positions for form in found], 2))
        points += wrap(own - start)[choice]
    points = coordinates.reference + wrap(points - coordinates.reference)

    if mirror_labels:
        images = mirrored(mechanics, mirror_labels, points)
        points = torch.stack([points, images], 1).flatten(0, 1)
        angles = measure(coordinates(points), search.dihedrals)
        is_new = [not are_alike(a[:, None], angles[:, ::2]).any() for a in angles.T[1::2]]
        points = points[torch.tensor([(True, new) for new in is_new]).flatten()]
    return Seeds(points[mechanics(points).isfinite()] - coordinates.reference, all(complete))


def turns(rows: Tensor, seeds: int, period: int) -> Tensor:
    """The seed of each row. They take turns, out of step with others' turns of that period."""
    return (rows + rows // math.lcm(seeds, period)) % seeds


def _combinations(energies: list[list[float]]) -> Tensor:
    """A form of each site, (combinations, sites), from the energies above each site's first.

    Next in the order is always the lowest one among those whose forms have been used least.
    """
    kept: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    for site in energies:
        grown = sorted((total + e, (*c, form)) for total, c in kept for form, e in enumerate(site))
        kept = [
            (total, choice)
            for rank, (total, choice) in enumerate(grown)
            if total <= HIGHEST and (rank < MOST_COMBINATIONS or sum(map(bool, choice)) == 1)
        ]
    choices = torch.tensor([choice for _, choice in kept])
    uses, order = torch.zeros(len(choices)), []
    for _ in choices:
        order.append(best := int(uses.argmin()))
        uses += (choices == choices[best]).sum(1)
        uses[best] = math.inf
    return choices[order]
