"""A geometry from another file, with its atoms matched to the molecule's."""

from itertools import combinations, islice
from pathlib import Path

import networkx as nx
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fieldflow.core.circle import widest_gap
from fieldflow.core.errors import InputError
from fieldflow.molecule.geometry import atom_indices, dihedral
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.parameters import OnDevices, constant
from fieldflow.molecule.rings import measure
from fieldflow.molecule.scope import topology_graph
from fieldflow.molecule.skeleton import MOST_TRIED, skeleton_of, under_each
from fieldflow.molecule.structures import read_pose

TRIALS = 96
NEAR = 1.0  # radians, in every dihedral


def relaxed_pose(path: Path, mechanics: Mechanics) -> Tensor:
    """The minimum below the pose, (atoms, 3, 1)."""
    structure, graph = read_pose(path, "pose"), mechanics.graph
    if len(structure.positions) != len(graph):
        raise InputError(
            f"pose: {path} has {len(structure.positions)} atoms, and not {len(graph)}. "
            "Give the same protonation, as SDF or with all its hydrogens"
        )
    given, theirs = torch.tensor(structure.positions)[..., None], graph
    if structure.topology is not None and nx.is_connected(
        own := topology_graph(structure.topology)
    ):
        theirs = own
    else:
        given = mechanics.from_listed(given.permute(2, 0, 1))
    matches = nx.vf2pp_all_isomorphisms(skeleton_of(graph), skeleton_of(theirs), node_label="kind")
    problem = "is another molecule"
    for match in islice(matches, MOST_TRIED):
        positions = _with_ends_in_order(mechanics, given[_completed(match, graph, theirs)])
        if mechanics.stereo(positions):
            if "added" in structure.notes:
                return _with_best_hydrogens(mechanics, positions)
            return mechanics.minimised(positions).positions
        problem = "is another stereoisomer, or differs at a bond that is kept as given"
    raise InputError(f"pose: {path} {problem}")


def _with_best_hydrogens(mechanics: Mechanics, pose: Tensor) -> Tensor:
    """Hydrogens that were added to OH and NH groups point anywhere, so relax many directions."""
    graph, element = mechanics.graph, nx.get_node_attributes(mechanics.graph, "z")
    trials, generator = pose.repeat(1, 1, TRIALS), torch.Generator().manual_seed(0)
    for atom in (atom for atom in graph if element[atom] == 1):
        (holder,) = graph[atom]
        if element[holder] != 6 and graph.degree[holder] < 4:
            heavy = [other for other in graph[holder] if element[other] != 1]
            outwards = normalize((pose[holder] - pose[heavy]).sum(0), dim=0)
            noise = torch.randn(3, TRIALS - 1, generator=generator)
            trials[atom, :, 1:] = pose[holder] + 0.1 * normalize(outwards + noise, dim=0)
    ends = mechanics.minimised(trials).positions
    kept = [four for four in mechanics.shape_dihedrals.values() if 1 not in map(element.get, four)]
    gaps = widest_gap(measure(ends, kept).T, measure(pose, kept).T)
    has_left = gaps > gaps.min() + NEAR  # a bad hydrogen can push the rest into another basin
    return ends[
        ..., [int(mechanics.reduced_energy(ends).masked_fill(has_left, torch.inf).argmin())]
    ]


def relabelled(mechanics: Mechanics, positions: Tensor, labelling: list[int]) -> Tensor:
    """The same geometry under another labelling of its skeleton."""
    graph = mechanics.graph
    match = {atom: labelling[atom] for atom in skeleton_of(graph)}
    return _with_ends_in_order(mechanics, positions[_completed(match, graph, graph)])


def _completed(match: dict[int, int], graph: nx.Graph, theirs: nx.Graph) -> list[int]:
    """From a match of the skeletons, that of all the atoms."""
    whole, taken = dict(match), set(match.values())
    for atom, other in match.items():
        ends = (end for end in graph[atom] if end not in match)
        whole |= zip(ends, (end for end in theirs[other] if end not in taken), strict=True)
    return [whole[atom] for atom in range(len(graph))]


def _with_ends_in_order(mechanics: Mechanics, positions: Tensor) -> Tensor:
    """Exchange two like atoms, such as a CH2 group's hydrogens, where that mends a sign."""
    graph, stereo = mechanics.graph, mechanics.stereo
    for place, is_wrong in zip(
        stereo.sites, stereo.signs(positions) != stereo.reference, strict=True
    ):
        groups = ([end for end in graph[atom] if graph.degree[end] == 1] for atom in place)
        pairs = [
            [first, second]
            for group in groups
            for first, second in combinations(group, 2)
            if graph.nodes[first]["z"] == graph.nodes[second]["z"]
        ]
        if is_wrong and pairs:
            positions[pairs[0]] = positions[pairs[0][::-1]]
    return positions


class NearPose(OnDevices):
    """Positions -> whether each is like the pose under some labelling, (batch, 1)."""

    def __init__(self, mechanics: Mechanics, labellings: Tensor, pose: Tensor) -> None:
        super().__init__()
        self.dihedrals = constant(atom_indices(mechanics.shape_dihedrals.values(), 4))
        self.centres = constant(dihedral(under_each(labellings, pose), self.dihedrals).T)

    def forward(self, positions: Tensor) -> Tensor:
        angles = dihedral(positions, self.dihedrals).T
        return (widest_gap(angles[:, None], self.centres) < NEAR).any(1, keepdim=True)
