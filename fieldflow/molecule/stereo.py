"""What stays as it was given: stereocentres, amide isomers and double bonds.

Force fields are mirror symmetric and let any bond turn, so the target has to forbid the rest.
"""

import math
from collections.abc import Callable, Collection

import networkx as nx
import torch
from torch import Tensor, nn

from fieldflow.molecule.geometry import angle, atom_indices, dihedral, distance, signed_volume
from fieldflow.molecule.parameters import constant
from fieldflow.molecule.tree import TORSION, Tree

Quartet = tuple[int, int, int, int]

DOUBLE_BOND_BARRIER = 60.0  # kJ/mol at a quarter turn
# In nm, by the (element, neighbours) of both ends: C=C, C=N and N=N.
LONGEST_DOUBLE_BOND = {((6, 3), (6, 3)): 0.136, ((6, 3), (7, 2)): 0.131, ((7, 2), (7, 2)): 0.131}
STRAIGHT = math.radians(150)
FLATTEST_PYRAMID = 0.4  # the volume of unit bonds: 0 if planar, 0.77 if tetrahedral


def torsion_about(graph: nx.Graph, first: int, second: int) -> Quartet:
    """The torsion about a bond, through the most connected and then heaviest atom at each end."""

    def end(atom: int, other: int) -> int:
        outer = set(graph[atom]) - {other}
        return max(outer, key=lambda a: (graph.degree[a], graph.nodes[a]["z"], -a))

    return end(first, second), first, second, end(second, first)


def open_bonds(graph: nx.Graph) -> list[tuple[int, int]]:
    """Bonds that are in no ring and have atoms beyond both ends."""
    inner = (bond for bond in nx.bridges(graph) if min(graph.degree[a] for a in bond) > 1)
    return sorted((min(bond), max(bond)) for bond in inner)


def amides(graph: nx.Graph) -> list[tuple[int, int]]:
    """The (C, N) bonds of amides, also those in rings."""

    def is_(atom: int, element: int, degree: int) -> bool:
        return graph.nodes[atom]["z"] == element and graph.degree[atom] == degree

    return [
        (carbon, nitrogen)
        for carbon in sorted(graph)
        if is_(carbon, 6, 3) and any(is_(atom, 8, 1) for atom in graph[carbon])
        for nitrogen in sorted(graph[carbon])
        if is_(nitrogen, 7, 3)
    ]


def double_bonds(
    graph: nx.Graph, tree: Tree, positions: Tensor, torsion_energy: Callable[[Tensor], Tensor]
) -> list[tuple[int, int]]:
    """Open, planar bonds that are as short as a double bond, or whose torsion terms hold them."""
    found, values = [], tree.measure(positions)
    for bond in open_bonds(graph):
        atoms = atom_indices([torsion_about(graph, *bond)], 4)
        is_bent = max(angle(positions, atoms[:3]), angle(positions, atoms[1:])) < STRAIGHT
        is_planar = is_bent and dihedral(positions, atoms).cos().abs() > 0.7
        if not is_planar or max(graph.degree[atom] for atom in bond) > 3:
            continue
        turned = values.repeat(1, 1, 3)
        turned[TORSION, tree.beyond(bond)] += torch.tensor([0, math.pi / 2, -math.pi / 2])
        rest, *quarter_turns = torsion_energy(tree(turned))
        lighter, heavier = sorted((graph.nodes[atom]["z"], graph.degree[atom]) for atom in bond)
        is_short = distance(positions, atoms[1:3]) < LONGEST_DOUBLE_BOND.get((lighter, heavier), 0)
        if is_short or min(quarter_turns) - rest > DOUBLE_BOND_BARRIER:
            found.append(bond)
    return found


def is_pyramid(graph: nx.Graph, positions: Tensor, atom: int) -> bool:
    """Whether an atom has three neighbours, and stands well out of their plane."""
    if graph.degree[atom] != 3:
        return False
    bonds = positions[list(graph[atom]), :, 0] - positions[atom, :, 0]
    return bool((bonds / bonds.norm(dim=1, keepdim=True)).det().abs() > FLATTEST_PYRAMID)


def stereocentres(graph: nx.Graph, centres: Collection[int]) -> list[int]:
    """The centres whose neighbours all differ, and those that make a ring cis or trans.

    At the others, handedness only orders the labels of like atoms.
    """
    hashes = nx.weisfeiler_lehman_subgraph_hashes(graph, node_attr="z", iterations=len(graph) // 2)
    bridges = set(map(frozenset, nx.bridges(graph)))

    def all_differ(atoms: Collection[int]) -> bool:
        return len({hashes[atom][-1] for atom in atoms}) == len(atoms)

    outside = {c: [atom for atom in graph[c] if frozenset((c, atom)) in bridges] for c in centres}
    sided = [c for c in centres if len(outside[c]) == 2 and all_differ(outside[c])]
    return [c for c in centres if all_differ(graph[c]) or (c in sided and len(sided) > 1)]


class Stereochemistry(nn.Module):
    """Says whether geometries keep the handedness and the isomers of a reference."""

    def __init__(
        self, graph: nx.Graph, positions: Tensor, rigid: Collection[tuple[int, int]]
    ) -> None:
        super().__init__()
        corners = {atom: _corners(graph, positions, atom) for atom in sorted(graph)}
        self.centres = [atom for atom, four in corners.items() if four]
        self.bonds = sorted(rigid)
        self.tetrahedra = constant(atom_indices((corners[atom] for atom in self.centres), 4))
        self.torsions = constant(atom_indices((torsion_about(graph, *b) for b in self.bonds), 4))
        self.reference = constant(self.signs(positions))

    @property
    def sites(self) -> list[tuple[int, ...]]:
        """The atoms of each centre and bond, in the order of `signs`."""
        return [*((centre,) for centre in self.centres), *self.bonds]

    def signs(self, positions: Tensor) -> Tensor:
        """Each centre's handedness, then whether each bond is cis."""
        volumes = signed_volume(positions, self.tetrahedra)
        return torch.cat([volumes, dihedral(positions, self.torsions).cos()]) > 0

    def forward(self, positions: Tensor) -> Tensor:
        return (self.signs(positions.detach()) == self.reference).all(0)


def _corners(graph: nx.Graph, positions: Tensor, atom: int) -> list[int]:
    """The tetrahedron of a handed atom: four neighbours, or a pyramid that is not an amine."""
    neighbours = sorted(graph[atom])
    if graph.nodes[atom]["z"] != 7 and is_pyramid(graph, positions, atom):
        return [atom, *neighbours]
    return neighbours if len(neighbours) == 4 else []
