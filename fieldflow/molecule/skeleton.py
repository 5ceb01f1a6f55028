"""The atoms and dihedrals that tell one conformer from another, and their equivalent labellings."""

from collections.abc import Mapping
from itertools import islice

import networkx as nx
import torch
from torch import Tensor

from fieldflow.molecule.geometry import angle, atom_indices, signed_volume
from fieldflow.molecule.rings import around, flexible_rings, measure, smallest_rings
from fieldflow.molecule.stereo import STRAIGHT, Stereochemistry, open_bonds, torsion_about

MOST_TRIED, MOST_LABELLINGS = 20_000, 512

Atoms = tuple[int, ...]


def skeleton_of(graph: nx.Graph) -> nx.Graph:
    """Without the atoms that follow from the others, or that only turn into one another.

    Those are hydrogens on carbon, the ends of groups such as CF3, and the hydrogens of an NH2 that
    is conjugated. A node's `kind` tells apart atoms that have lost different neighbours.
    """
    element, dropped = nx.get_node_attributes(graph, "z"), set[int]()
    for atom in graph:
        ends = [other for other in graph[atom] if graph.degree[other] == 1]
        hydrogens = [end for end in ends if element[end] == 1]
        is_conjugated = element[atom] == 7 and any(graph.degree[a] == 3 for a in graph[atom])
        if len(ends) == 3 and graph.degree[atom] == 4 and len({element[e] for e in ends}) == 1:
            dropped.update(ends)
        elif element[atom] == 6 or (
            is_conjugated and (len(hydrogens), graph.degree[atom]) == (2, 3)
        ):
            dropped.update(hydrogens)
    skeleton = graph.subgraph(set(graph) - dropped).copy()
    for atom in skeleton:
        lost = sorted(element[other] for other in graph[atom] if other in dropped)
        skeleton.nodes[atom]["kind"] = (element[atom], *lost)
    return skeleton


def ring_dihedrals(graph: nx.Graph, positions: Tensor) -> list[Atoms]:
    """One about each bond of each flexible ring."""
    rings = flexible_rings(graph, positions)
    return list({frozenset(four[1:3]): four for ring in rings for four in around(ring)}.values())


def inversions(graph: nx.Graph, positions: Tensor) -> list[Atoms]:
    """For each nitrogen that may invert, a dihedral that then changes its sign."""
    skeleton, flexible = skeleton_of(graph), flexible_rings(graph, positions)
    flat = {atom for ring in smallest_rings(graph) if len(ring) > 3 for atom in ring}
    flat -= {atom for ring in flexible for atom in ring}
    return [
        (*sorted(graph[atom]), atom)
        for atom in sorted(set(skeleton) - flat)
        if graph.nodes[atom]["z"] == 7 and graph.degree[atom] == skeleton.degree[atom] == 3
        if not any(_holds_nitrogen_flat(graph, other) for other in graph[atom])
    ]


def _holds_nitrogen_flat(graph: nx.Graph, other: int) -> bool:
    """The oxygen of a nitro group does, and so does the carbonyl of an amide."""

    def is_last_oxygen(atom: int) -> bool:
        return graph.degree[atom] == 1 and graph.nodes[atom]["z"] == 8

    is_carbonyl = graph.degree[other] == 3 and any(map(is_last_oxygen, graph[other]))
    return is_last_oxygen(other) or is_carbonyl


def shape_dihedrals(
    graph: nx.Graph, positions: Tensor, named: Mapping[str, object]
) -> dict[str, Atoms]:
    """Those of the named variables that tell conformers apart."""
    bonds = {frozenset(four[1:3]) for four in ring_dihedrals(graph, positions)}
    bonds |= set(map(frozenset, _turning_bonds(graph, positions)))
    inverting = inversions(graph, positions)
    return {
        name: four
        for name, four in named.items()
        if isinstance(four, tuple) and (four in inverting or frozenset(four[1:3]) in bonds)
    }


def _turning_bonds(graph: nx.Graph, positions: Tensor) -> list[tuple[int, int]]:
    """The skeleton's bonds outside rings, less those next to an atom whose bonds are in line."""

    def is_bent(bond: tuple[int, int]) -> bool:
        four = torsion_about(graph, *bond)
        return bool((angle(positions, atom_indices([four[:3], four[1:]], 3)) < STRAIGHT).all())

    return list(filter(is_bent, open_bonds(skeleton_of(graph))))


def labellings(graph: nx.Graph, stereo: Stereochemistry, positions: Tensor) -> Tensor | None:
    """Orders of the atoms that keep the skeleton and its stereochemistry, (orders, atoms).

    None if there are too many. Atoms outside the skeleton stay where they are.
    """
    skeleton = skeleton_of(graph)
    swaps = nx.vf2pp_all_isomorphisms(skeleton, skeleton, node_label="kind")
    orders = torch.tensor(
        [[s.get(a, a) for a in range(len(graph))] for s in islice(swaps, MOST_TRIED)]
    )
    handed = [c for c in stereo.centres if c in skeleton and skeleton.degree[c] >= 3]
    corners = atom_indices(([centre, *list(skeleton[centre])[:3]] for centre in handed), 4)
    held = [
        torsion_about(skeleton, *b) for b in stereo.bonds if min(skeleton.degree[a] for a in b) > 1
    ]

    def signs(x: Tensor) -> Tensor:
        return torch.cat([signed_volume(x, corners), measure(x, held).cos()]) > 0

    is_kept = (signs(under_each(orders, positions)) == signs(positions)).all(0)
    return (
        orders[is_kept] if len(orders) < MOST_TRIED and is_kept.sum() <= MOST_LABELLINGS else None
    )


def under_each(labellings: Tensor, positions: Tensor) -> Tensor:
    """One geometry (atoms, 3, 1) with its atoms in each order, (atoms, 3, labellings)."""
    return positions[labellings.T, :, 0].transpose(1, 2)
