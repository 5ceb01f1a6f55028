"""Variables of many atoms: positions (atoms, 3, batch) -> nm, (batch,)."""

from itertools import islice
from pathlib import Path

import networkx as nx
import torch
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.core.indexing import take
from fieldflow.molecule.parameters import constant
from fieldflow.molecule.scope import Model, bond_graph, label, topology_graph
from fieldflow.molecule.structures import read_pose
from fieldflow.molecule.variables import matching

MOST_LABELLINGS = 1024
BOND_TOLERANCE = 0.05  # nm


class Gyration(nn.Module):
    """The radius of gyration of some atoms, with equal weights."""

    def __init__(self, model: Model, selection: str, key: str) -> None:
        super().__init__()
        if len(atoms := matching(model, selection, key)) < 2:
            raise InputError(f"{key}: {selection!r} selects {len(atoms)} atoms, and needs two")
        self.atoms = constant(torch.tensor(atoms))

    def forward(self, positions: Tensor) -> Tensor:
        return take(positions, self.atoms).var(0, correction=0).sum(0).sqrt()


class Rmsd(nn.Module):
    """From a pose, over the heavy atoms: the least over rotations and symmetric labellings."""

    def __init__(self, model: Model, path: Path, key: str) -> None:
        super().__init__()
        graph = bond_graph(model)
        heavy = [atom for atom in model.listing.order if graph.nodes[atom]["z"] != 1]
        graph = graph.subgraph(heavy)
        pose, theirs = _heavy_atoms(model, path, graph, heavy, key)
        same = nx.vf2pp_all_isomorphisms(graph, theirs, node_label="z")
        if len(labellings := list(islice(same, MOST_LABELLINGS + 1))) > MOST_LABELLINGS:
            raise InputError(f"{key}: the molecule has over {MOST_LABELLINGS} symmetric labellings")
        if not labellings:
            raise InputError(f"{key}: {path} is another molecule")
        poses = torch.stack([torch.stack([pose[swap[a]] for a in heavy]) for swap in labellings])
        self.atoms, self.poses = (
            constant(torch.tensor(heavy)),
            constant(poses - poses.mean(1, True)),
        )

    def forward(self, positions: Tensor) -> Tensor:
        """By Kabsch's formula, in float64 because it is a difference of large sums."""
        x = take(positions, self.atoms).double().nan_to_num(0, 0, 0)
        x, best = x - x.mean(0), torch.zeros_like(x[0, 0])
        for pose in self.poses.double():
            covariance = torch.einsum("aib,aj->bij", x, pose)
            values = torch.linalg.svdvals(covariance)
            best = best.maximum(values[:, :2].sum(1) + values[:, 2] * covariance.det().sign())
        squares = x.square().sum((0, 1)) + self.poses[0].double().square().sum() - 2 * best
        return (squares.clamp(min=0) / len(x)).sqrt().to(positions.dtype)


def _heavy_atoms(
    model: Model, path: Path, graph: nx.Graph, heavy: list[int], key: str
) -> tuple[dict[int, Tensor], nx.Graph]:
    """The pose's positions by atom, and its bonds. Hydrogens may be missing, or in any order."""
    structure = read_pose(path, key)
    positions = torch.tensor(structure.positions)
    if structure.chemistry and structure.topology:
        own = topology_graph(structure.topology)
        return dict(enumerate(positions)), own.subgraph(a for a, z in own.nodes(data="z") if z != 1)
    if structure.topology is not None:
        elements = (atom.element for atom in structure.topology.atoms())
        positions = positions[[not element or element.atomic_number != 1 for element in elements]]
    elif len(positions) == len(order := model.listing.order):
        positions = positions[[order.index(atom) for atom in heavy]]
    if len(positions) != len(heavy):
        raise InputError(
            f"{key}: {path} has {len(positions)} heavy atoms, and the molecule has {len(heavy)}"
        )
    pose, atoms = dict(zip(heavy, positions, strict=True)), list(model.topology.atoms())
    for first, second in graph.edges:
        usual = torch.tensor(model.positions[first] - model.positions[second]).norm()
        if not abs((pose[first] - pose[second]).norm() - usual) < BOND_TOLERANCE:
            raise InputError(
                f"{key}: in {path}, {label(atoms[first])} and {label(atoms[second])} are not "
                "bonded. Its heavy atoms must be in the molecule's order"
            )
    return pose, graph
