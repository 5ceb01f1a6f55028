"""A molecule's flexible rings, and the moves that may take them from one form to another."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import networkx as nx
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fieldflow.core.circle import wrap
from fieldflow.molecule.geometry import atom_indices, dihedral
from fieldflow.molecule.stereo import is_pyramid, open_bonds, torsion_about

FLAT = math.radians(10)  # no torsion of a flat ring is larger
SAME_FORM = math.radians(20)  # no torsion differs by more within one form
LARGEST_SUBSTITUENT = 20  # in atoms: to turn a larger one is to refold the molecule
SMALLEST_FLIP = 0.04  # nm

Goal = dict[tuple[int, ...], float]
"""The dihedrals to drive, and where to."""


@dataclass(frozen=True)
class Site:
    """Flexible rings that share atoms, with their amines, or else one amine outside them."""

    rings: list[list[int]]
    amines: list[tuple[int, ...]]
    """Each as three neighbours and the nitrogen, a dihedral that changes sign as it inverts."""
    substituents: list[tuple[int, ...]]
    """The torsions that turn small groups on the rings."""

    @property
    def atoms(self) -> set[int]:
        return {atom for ring in self.rings for atom in ring} | {four[3] for four in self.amines}

    @property
    def dihedrals(self) -> list[tuple[int, ...]]:
        return [four for ring in self.rings for four in around(ring)] + self.amines

    @property
    def folds(self) -> bool:
        return any(len(ring) > 4 for ring in self.rings)

    def mirrors(self, positions: Tensor) -> Iterator[Goal]:
        """All the rings at once, each alone, and each amine."""
        groups = [around(ring) for ring in self.rings]
        if len(groups) > 1:
            groups.insert(0, [four for group in groups for four in group])
        for group in groups + [[amine] for amine in self.amines]:
            yield dict(zip(group, (-measure(positions, group)[:, 0]).tolist(), strict=True))

    def rotamers(self, positions: Tensor) -> Iterator[Goal]:
        """A substituent often lies another way in another form."""
        for four in self.substituents:
            for turn in (1, -1):
                yield {four: measure(positions, [four]).item() + turn * 2 * math.pi / 3}

    def flips(self, positions: Tensor) -> Iterator[Goal]:
        """Each corner of each ring, taken through the plane of the four atoms beside it."""
        for ring in self.rings:
            for index, corner in enumerate(ring):
                beside = positions[[ring[(index + i) % len(ring)] for i in (-2, -1, 1, 2)], :, 0]
                normal = torch.linalg.svd(beside - beside.mean(0)).Vh[-1]
                height = (positions[corner, :, 0] - beside.mean(0)) @ normal
                moved = positions.clone()
                beyond = height.abs().clamp(min=SMALLEST_FLIP).copysign(height)
                moved[corner, :, 0] -= (height + beyond) * normal
                group = around(ring)
                yield dict(zip(group, measure(moved, group)[:, 0].tolist(), strict=True))


def flexible_rings(graph: nx.Graph, positions: Tensor) -> list[list[int]]:
    return [
        ring
        for ring in smallest_rings(graph)
        if len(ring) > 3
        if len(ring) > 6
        or any(graph.degree[atom] == 4 for atom in ring)
        or measure(positions, around(ring)).abs().max() > FLAT
    ]


def flexible_sites(graph: nx.Graph, positions: Tensor) -> list[Site]:
    """None if no ring is flexible, for heat alone inverts amines."""
    rings = flexible_rings(graph, positions)
    if not rings:
        return []
    amines = [a for a in graph if graph.nodes[a]["z"] == 7 and is_pyramid(graph, positions, a)]
    joined = nx.compose_all([*map(nx.cycle_graph, rings), nx.empty_graph(amines)])
    return [
        Site(
            [ring for ring in rings if ring[0] in atoms],
            [(*sorted(graph[atom]), atom) for atom in amines if atom in atoms],
            list(_substituents(graph, atoms)),
        )
        for atoms in sorted(nx.connected_components(joined), key=min)
    ]


def reflected(graph: nx.Graph, centres: Sequence[int], positions: Tensor) -> Tensor:
    """The mirror image, with each centre's handedness restored where two branches can swap."""
    image, bridges = -positions[..., 0], set(map(frozenset, nx.bridges(graph)))
    for centre in centres:
        rest = nx.restricted_view(graph, [centre], [])
        starts = (atom for atom in graph[centre] if frozenset((centre, atom)) in bridges)
        branches = {atom: list(nx.node_connected_component(rest, atom)) for atom in starts}
        if len(pair := sorted(branches, key=lambda atom: len(branches[atom]))[:2]) == 2:
            axis = normalize(normalize(image[pair] - image[centre]).sum(0), dim=0)
            moved = branches[pair[0]] + branches[pair[1]]
            arms = image[moved] - image[centre]
            image[moved] += 2 * (torch.outer(arms @ axis, axis) - arms)  # half a turn
    return image[..., None]


def measure(positions: Tensor, dihedrals: Sequence[Sequence[int]]) -> Tensor:
    return dihedral(positions, atom_indices(dihedrals, 4))


def are_alike(angles: Tensor, others: Tensor) -> Tensor:
    """Whether these dihedrals, (dihedrals, 1), make the same form as each of the others."""
    return (wrap(angles - others).abs() < SAME_FORM).all(0)


def smallest_rings(graph: nx.Graph) -> list[list[int]]:
    """The shortest ring through each bond, from its lowest atom towards the lower neighbour."""
    cyclic = nx.Graph(graph.edges)
    cyclic.remove_edges_from(list(nx.bridges(graph)))
    rings: dict[frozenset[int], list[int]] = {}
    for bond in sorted(cyclic.edges):
        ring = nx.shortest_path(nx.restricted_view(cyclic, [], [bond]), *bond)
        first = ring.index(min(ring))
        ring = ring[first:] + ring[:first]
        rings.setdefault(frozenset(ring), min(ring, [ring[0], *ring[:0:-1]]))
    return sorted(rings.values())


def _substituents(graph: nx.Graph, atoms: set[int]) -> Iterator[tuple[int, ...]]:
    """Groups that end at once, such as a methyl, find their own way."""
    for bond in open_bonds(graph):
        for inner, outer in (bond, bond[::-1]):
            if inner in atoms:
                group = nx.node_connected_component(nx.restricted_view(graph, [inner], []), outer)
                if graph.degree[outer] < len(group) <= LARGEST_SUBSTITUENT:
                    yield torsion_about(graph, inner, outer)


def around(ring: list[int]) -> list[tuple[int, ...]]:
    return [tuple((ring + ring)[start : start + 4]) for start in range(len(ring))]
