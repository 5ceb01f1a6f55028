"""Bond lengths, angles and torsions along a spanning tree of the bond graph."""

import networkx as nx
import numpy as np
import torch
from torch import Tensor, nn

from fieldflow.core.indexing import take
from fieldflow.molecule.geometry import angle, atom_indices, dihedral, distance
from fieldflow.molecule.parameters import constant

LENGTH, ANGLE, TORSION = range(3)


class Tree(nn.Module):
    """Each atom sits at a length, an angle and a torsion from its line of ancestors.

    The root has one child, the anchor. The anchor's first child fixes the zero of its siblings'
    torsions, which leaves 3 N - 6 free values. Stored flows depend on how the tree is chosen.
    """

    def __init__(self, graph: nx.Graph) -> None:
        super().__init__()
        self.root, self.anchor = _choose_root(graph)
        in_ring = {atom for ring in nx.cycle_basis(graph) for atom in ring}
        self.parent = {self.root: self.root, self.anchor: self.root}
        self.offspring: dict[int, list[int]] = {atom: [] for atom in graph}
        rest = graph.subgraph(set(graph) - {self.root})
        for parent, child in nx.bfs_edges(rest, self.anchor, sort_neighbors=sorted):
            self.parent[child] = parent
            self.offspring[parent].append(child)
        # The first child carries its bond's true torsion, so it should be the one that matters.
        for children in self.offspring.values():
            children.sort(key=lambda a: (a not in in_ring, -graph.degree[a], -graph.nodes[a]["z"]))

        self.order = np.array(list(self.parent))
        self.parents = np.array([self.parent[atom] for atom in range(len(graph))])
        ancestor = torch.tensor(self.parents)
        jumps = []
        while (ancestor != self.root).any():
            jumps.append(ancestor)
            ancestor = ancestor[ancestor]
        self.jumps = constant(torch.stack(jumps))
        self.lineages = constant(atom_indices(map(self.lineage, range(len(graph))), 4))

    def lineage(self, atom: int) -> tuple[int, int, int, int]:
        """The four atoms of this one's torsion, ending with itself."""
        parent = self.parent[atom]
        if parent == self.anchor:
            return self.offspring[parent][0], self.root, parent, atom
        return self.parent[self.parent[parent]], self.parent[parent], parent, atom

    def beyond(self, bond: tuple[int, int]) -> list[int]:
        """The atoms whose torsions turn about this bond."""
        first, second = bond
        return self.offspring[second if self.parent[second] == first else first]

    def measure(self, positions: Tensor) -> Tensor:
        """Positions (atoms, 3, batch) -> length, angle and torsion, (3, atoms, batch)."""
        atoms = self.lineages
        lengths, angles = distance(positions, atoms[2:]), angle(positions, atoms[1:])
        values = torch.stack([lengths, angles, dihedral(positions, atoms)])
        values[ANGLE, [self.root, self.anchor]] = torch.pi
        values[TORSION, [self.root, self.anchor, self.offspring[self.anchor][0]]] = 0.0
        return values

    def forward(self, values: Tensor) -> Tensor:
        """Build positions. Set-up is in float64, and so does without the compiled loops."""
        is_usual = values.device.type == "cpu" and values.dtype == torch.float32
        if not is_usual or torch.compiler.is_compiling():
            return self.by_jumps(values)
        from fieldflow.molecule.compiled.frames import Placed

        return Placed.apply(values, self.order, self.parents)

    def by_jumps(self, values: Tensor) -> Tensor:
        """Frames compose by pointer jumping, in log2(depth) rounds."""
        length, bend, twist = values.unbind()
        along, across, cos, sin = -bend.cos(), bend.sin(), twist.cos(), twist.sin()
        x, y, z = along, across * cos, across * sin
        frame = torch.stack(
            [
                *(x, -across, torch.zeros_like(x), length * x),
                *(y, along * cos, -sin, length * y),
                *(z, along * sin, cos, length * z),
            ],
            1,
        ).unflatten(1, (3, 4))
        for jump in self.jumps[:-1]:
            rotation, origin = take(frame, jump).split([3, 1], 2)
            turned, moved = (rotation[:, :, :, None] * frame[:, None]).sum(2).split([3, 1], 2)
            frame = torch.cat([turned, moved + origin], 2)
        rotation, origin = take(frame, self.jumps[-1]).split([3, 1], 2)
        return (rotation * frame[:, None, :, 3]).sum(2) + origin[:, :, 0]


def _choose_root(graph: nx.Graph) -> tuple[int, int]:
    """An atom that the rest stays connected without: terminal, central, and heavy if possible."""
    eccentricity, cuts = nx.eccentricity(graph), set(nx.articulation_points(graph))

    def cost(atom: int) -> tuple[bool, int, int]:
        return graph.degree[atom] > 1, eccentricity[atom] + 3 * (graph.nodes[atom]["z"] == 1), atom

    root = min(set(graph) - cuts, key=cost)
    return root, min(graph[root])
