"""The coordinates that a molecule is sampled in: soft torsions first, then stiff coordinates."""

import copy
import math
from collections.abc import Collection

import networkx as nx
import torch
from torch import Tensor, nn

from fieldflow.core.circle import wrap
from fieldflow.molecule.parameters import constant
from fieldflow.molecule.stereo import is_pyramid
from fieldflow.molecule.tree import ANGLE, LENGTH, TORSION, Tree

STRAIGHTEST_ANGLE = math.pi - 0.1


class Coordinates(nn.Module):
    """Points (batch, 3 N - 6) -> positions (atoms, 3, batch), and the log of the Jacobian.

    Each bond has one true torsion, and its other atoms are offsets from that. Soft torsions are
    periodic: those of bonds that turn, of rings that pucker and of amines that invert. A
    threefold rotor's torsion is the mean of its three atoms', which makes its symmetry exact.
    The Jacobian includes the 8 pi^2 of rigid rotation, and is zero outside each coordinate's range.
    """

    def __init__(
        self, graph: nx.Graph, tree: Tree, positions: Tensor, rigid: Collection[frozenset[int]]
    ) -> None:
        super().__init__()
        self.tree = tree
        values = tree.measure(positions)[..., 0]
        chained, rotors, stiff, self.turning = _classify(graph, tree, positions, rigid)
        self.chained, self.rotors = len(chained), len(rotors)
        self.soft = self.chained + self.rotors
        placed = [atom for atom in tree.parent if atom != tree.root]
        layout = [(TORSION, atom) for atom in (*chained, *rotors, *stiff)]
        layout += [(ANGLE, atom) for atom in placed[1:]] + [(LENGTH, atom) for atom in placed]
        self.column = {entry: index for index, entry in enumerate(layout)}

        # Tree values are linear in the coordinates, with a determinant of one.
        matrix = torch.zeros(3, len(graph), len(layout), dtype=torch.float64)
        offset = torch.zeros(3, len(graph), dtype=torch.float64)
        offset[ANGLE, [tree.root, tree.anchor]] = math.pi
        reference = torch.stack([values[entry] for entry in layout])
        for (kind, atom), column in self.column.items():
            siblings = tree.offspring[tree.parent[atom]]
            leads = kind == TORSION and atom == siblings[0]
            matrix[kind, siblings if leads else atom, column] = 1
            if kind == TORSION and not leads:
                reference[column] = wrap(values[kind, atom] - values[kind, siblings[0]])
                if siblings[0] in rotors:
                    matrix[kind, siblings, column] -= 1 / 3
                    reference[self.column[kind, siblings[0]]] += reference[column] / 3
        is_angle = torch.tensor([kind == ANGLE for kind, _ in layout])
        reference[is_angle] = reference[is_angle].clamp(max=STRAIGHTEST_ANGLE)

        low, high = reference - math.pi, reference + math.pi
        low[: self.soft], high[: self.soft] = -math.inf, math.inf
        self.first_angle, self.first_length = len(graph) - 3, 2 * len(graph) - 5
        low[self.first_angle :], high[is_angle], high[self.first_length :] = 0, math.pi, math.inf
        self.matrix, self.offset = constant(matrix.flatten(0, 1)), constant(offset.view(-1, 1))
        leaders = torch.arange(len(self.matrix))
        for column in reversed(range(self.soft)):
            rows = self.matrix[:, column].nonzero()[:, 0]
            leaders[rows] = int(rows[0])
        self.leaders, self.unmix = constant(leaders), constant(torch.linalg.pinv(self.matrix))
        self.reference, self.low, self.high = constant(reference), constant(low), constant(high)

    def forward(self, points: Tensor) -> Tensor:
        return self.tree(torch.addmm(self.offset, self.matrix, points.T).view(3, -1, len(points)))

    def inverse(self, positions: Tensor) -> Tensor:
        """Points from positions, by way of their torsions' turns from the reference."""
        values = self.tree.measure(positions).flatten(0, 1)
        change = values - torch.addmm(self.offset, self.matrix, self.reference[:, None])
        # A rotor's three torsions must agree on how many whole turns they have made.
        led = change[self.leaders]
        points = self.reference + (self.unmix @ (wrap(change - led) + wrap(led))).T
        soft, rest = points.tensor_split([self.soft], 1)
        offsets = wrap(rest - self.reference[self.soft :])
        return torch.cat([soft, self.reference[self.soft :] + offsets], 1)

    def turns_towards(self, centre: Tensor) -> Tensor:
        """The whole turns by which each stiff torsion's range must move to lie about this centre.

        At a planar atom the reference is pi or -pi, by the rounding of the minimiser's steps. So a
        flow from another machine may have been trained a whole turn away.
        """
        gap = centre.to(self.reference) - self.reference
        turn = (gap - wrap(gap)) * (wrap(gap).abs() < 1)
        turn[: self.soft] = turn[self.first_angle :] = 0
        return (turn / (2 * math.pi)).round()

    def shifted(self, turns: Tensor) -> "Coordinates":
        moved = copy.deepcopy(self)
        for values in (moved.reference, moved.low, moved.high):
            values += 2 * math.pi * turns
        return moved

    def log_jacobian(self, points: Tensor) -> Tensor:
        angles = points[:, self.first_angle : self.first_length]
        factors = torch.cat([angles.sin().abs(), points[:, self.first_length :].square()], 1)
        inside = ((points > self.low) & (points < self.high)).all(1)
        log_jacobian = factors.log().sum(1, dtype=torch.float64) + math.log(8 * math.pi**2)
        return torch.where(inside, log_jacobian, -math.inf)


def _classify(
    graph: nx.Graph, tree: Tree, positions: Tensor, rigid: Collection[frozenset[int]]
) -> tuple[list[int], list[int], list[int], list[int]]:
    """Atoms by their torsion: soft, soft rotors and stiff. Then the columns of bonds that turn."""
    bridges = {frozenset(bond) for bond in nx.bridges(graph)}
    puckering = {
        atom
        for ring in nx.minimum_cycle_basis(graph)
        if len(ring) > 3
        if len(ring) > 6 or any(graph.degree[atom] == 4 for atom in ring)
        for atom in ring
    }
    chained, rotors, stiff, turning = (list[int]() for _ in range(4))
    for parent in tree.parent:
        if not (children := tree.offspring[parent]):
            continue
        first, *others = children
        bond = frozenset((parent, tree.parent[parent]))
        inverts = graph.nodes[parent]["z"] == 7 and is_pyramid(graph, positions, parent)
        if parent == tree.anchor:
            pass
        elif bond in bridges and bond not in rigid:
            ends = {(graph.degree[atom], graph.nodes[atom]["z"]) for atom in children}
            is_rotor = len(children) == 3 and len(ends) == 1 and graph.degree[first] == 1
            (rotors if is_rotor else chained).append(first)
            turning.append(first)
        else:
            puckers = bond not in bridges and {*bond, first} <= puckering
            # Where a ring closes at an amine, its only child carries the inversion.
            (chained if puckers or (inverts and not others) else stiff).append(first)
        (chained if inverts else stiff).extend(others)
    soft = chained + rotors
    return chained, rotors, stiff, [soft.index(atom) for atom in turning]
