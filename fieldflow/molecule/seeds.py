"""The conformations from which a molecule's walkers start: its rings' forms, in combination."""

import math
from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor

from fieldflow.core.circle import wrap
from fieldflow.core.indexing import take
from fieldflow.molecule.coordinates import Coordinates
from fieldflow.molecule.form_search import HIGHEST, FormSearch
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.parameters import OnDevices, constant
from fieldflow.molecule.rings import Site, are_alike, flexible_sites, measure
from fieldflow.molecule.valleys import least_covered, wandering

MOST_COMBINATIONS = 256
MOST_FOLDS, FOLDS_TIMES_COLUMNS = 48, 3000  # the flow's cost grows with both
GLIDING_MINIMA, SHAPES_PER_MINIMUM = 4, 4  # a site with fewer minima has no valley
TELLS_APART = 0.7  # of the widest gap between two forms
REACH = 4  # in bonds from a ring system: the atoms that feel its form


class Folds(NamedTuple):
    """The forms of a site with a ring of five atoms or more, and shapes between them."""

    offsets: Tensor
    """From the reference point, (forms, dim)."""
    columns: list[int]
    """The coordinates in and about the site. No two sites share one."""
    telling: list[int]
    """Those of them that tell the forms apart."""


class NearestForm(OnDevices):
    """Points -> whether each form of a site is the nearest one, (batch, forms)."""

    def __init__(self, folds: Folds, reference: Tensor) -> None:
        super().__init__()
        self.columns = constant(torch.tensor(folds.telling))
        self.centres = constant((reference + folds.offsets)[:, folds.telling])

    def forward(self, points: Tensor) -> Tensor:
        nearness = (take(points.T, self.columns).T[:, None] - self.centres).cos().sum(2)
        return nearness == nearness.amax(1, keepdim=True)


class Seeds(NamedTuple):
    offsets: Tensor
    """From the reference point, (seeds, dim), in an order in which the forms take turns."""
    complete: bool
    """Whether the search for forms ran its course."""
    folds: list[Folds]
    dihedrals: list[tuple[int, ...]]
    """Those that make a form."""


def ring_seeds(mechanics: Mechanics) -> Seeds | None:
    """None if no ring has a second form."""
    coordinates = mechanics.coordinates
    given = coordinates(coordinates.reference[None])
    if not (sites := flexible_sites(mechanics.graph, given)):
        return None
    search = FormSearch(mechanics, sites, given)
    forms, complete = zip(*map(search.forms, sites), strict=True)
    if not any(len(found) > 1 for site, found in zip(sites, forms, strict=True) if site.rings):
        return None

    chosen = _combinations([[form.energy - found[0].energy for form in found] for found in forms])
    offsets, folds = coordinates.reference.new_zeros(len(chosen), len(coordinates.reference)), []
    shares = _shares(mechanics, sites)
    for site, found, choice, share in zip(sites, forms, chosen.T, shares, strict=True):
        points = coordinates.inverse(torch.cat([form.positions for form in found], 2))
        own = wrap(points - coordinates.reference)
        offsets[:, share] = own[choice][:, share]
        if len(found) > 1 and site.folds:
            own, columns = own[:MOST_FOLDS], _near(mechanics, site, share)
            telling = _telling_torsions(coordinates, own, columns)
            folds.append(_with_valleys(search, site, Folds(own, columns, telling)))
    possible = mechanics.is_possible(coordinates.reference + offsets)
    return Seeds(offsets[possible], all(complete), folds, search.dihedrals)


def _with_valleys(search: FormSearch, site: Site, folds: Folds) -> Folds:
    """Their number does not depend on the dynamics, so a checkpoint fits on any machine."""
    mechanics, minima = search.mechanics, len(folds.offsets)
    coordinates, affordable = mechanics.coordinates, FOLDS_TIMES_COLUMNS // len(folds.columns)
    count = min(MOST_FOLDS, affordable, SHAPES_PER_MINIMUM * minima) - minima
    if (
        count <= 0
        or (minima < GLIDING_MINIMA and min(map(len, site.rings)) > 5)
        or mechanics.energy.bridged
    ):
        return folds
    visited = wandering(mechanics, points := coordinates.reference + folds.offsets)
    chosen = least_covered(points[:, folds.telling], visited[:, folds.telling], count)
    floors = coordinates.inverse(search.floors(site, coordinates(visited[chosen])))
    return folds._replace(offsets=torch.cat([folds.offsets, wrap(floors - coordinates.reference)]))


def with_images(
    seeds: Seeds, coordinates: Coordinates, images: Callable[[Tensor], dict[str, Tensor]]
) -> Seeds:
    """Each seed is followed by its mirror image, if the search has missed that."""
    points = coordinates.reference + seeds.offsets
    for mirrored in images(points).values():
        both = torch.stack([points, mirrored], 1).flatten(0, 1)
        angles = measure(coordinates(both), seeds.dihedrals)
        is_new = [not are_alike(image[:, None], angles[:, ::2]).any() for image in angles.T[1::2]]
        points = both[torch.tensor([(True, new) for new in is_new]).flatten()]
    return seeds._replace(offsets=points - coordinates.reference)


def turns(rows: Tensor, seeds: int, period: int) -> Tensor:
    """The seed of each row. They take turns, out of step with others' turns of that period."""
    return (rows + rows // math.lcm(seeds, period)) % seeds


def _shares(mechanics: Mechanics, sites: list[Site]) -> list[list[int]]:
    """The coordinates of each site. Those of an atom go to the site nearest to its parent."""
    coordinates, shares = mechanics.coordinates, [list[int]() for _ in sites]
    distances = [nx.multi_source_dijkstra_path_length(mechanics.graph, s.atoms) for s in sites]
    for (_, atom), column in coordinates.column.items():
        parent = coordinates.tree.parent[atom]
        shares[min(range(len(sites)), key=lambda site: distances[site][parent])].append(column)
    return shares


def _near(mechanics: Mechanics, site: Site, columns: list[int]) -> list[int]:
    """Those of the columns that lie in or near the site's ring system, rigid rings included."""
    graph = mechanics.graph
    cyclic = nx.restricted_view(graph, [], list(nx.bridges(graph)))
    system = nx.node_connected_component(cyclic, site.rings[0][0])
    near = nx.multi_source_dijkstra_path_length(graph, system, cutoff=REACH)
    atoms = [atom for _, atom in mechanics.coordinates.column]
    return [column for column in columns if atoms[column] in near]


def _telling_torsions(coordinates: Coordinates, offsets: Tensor, columns: list[int]) -> list[int]:
    """The site's soft torsions, and as many stiff ones as it takes to tell its forms apart."""
    torsions = [c for c in columns if c < coordinates.first_angle and c not in coordinates.turning]
    telling = [column for column in torsions if column < coordinates.soft]
    for first, second in combinations(offsets, 2):
        gaps = wrap(first - second).abs()
        widest = torsions[int(gaps[torsions].argmax())]
        if not (gaps[telling] > TELLS_APART * gaps[widest]).any():
            telling.append(widest)
    return telling


def _combinations(energies: list[list[float]]) -> Tensor:
    """A form of each site, (combinations, sites), from the energies above each site's first.

    Two rules take turns, so that even a few walkers have every form and the lowest combinations:
    the lowest one among those whose forms have been used least, and the lowest one of all.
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
    for turn in range(len(choices)):
        order.append(best := int((uses.isinf().int() if turn % 2 else uses).argmin()))
        uses += (choices == choices[best]).sum(1)
        uses[best] = math.inf
    return choices[order]
