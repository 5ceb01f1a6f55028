"""Named torsions, users' distances and angles, and the states that are intervals of them."""

import difflib
import re
from collections.abc import Mapping

import mdtraj
import networkx as nx
import torch
from mdtraj.geometry import dihedral as standard
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.molecule.geometry import angle, atom_indices, dihedral, distance
from fieldflow.molecule.parameters import constant
from fieldflow.molecule.puckers import Pucker
from fieldflow.molecule.rings import flexible_rings
from fieldflow.molecule.scope import Model, residue_number
from fieldflow.molecule.skeleton import Atoms, inversions, ring_dihedrals
from fieldflow.molecule.stereo import amides, open_bonds, torsion_about

States = Mapping[str, Mapping[str, tuple[float, float]]]

STANDARD_TORSIONS = ("phi", "psi", "chi1", "chi2", "chi3", "chi4", "chi5")
NUMBER_WITH_CODE = re.compile(r"""(?<![\w'"])(\d+)([A-Za-z])\b""")  # 52A, but no quoted atom name


def named_torsions(model: Model, graph: nx.Graph) -> dict[str, Atoms]:
    """phi, psi, omega and chi by residue number; other bonds as torsion_I_J, from atom 1 on."""
    topology, order = model.topology, model.listing.order
    residues = [atom.residue for atom in topology.atoms()]
    numbers = list(map(residue_number, topology.residues()))
    if len(set(numbers)) < len(numbers):
        numbers = [f"{r.chain.id}{n}" for r, n in zip(topology.residues(), numbers, strict=True)]
    selectable = mdtraj.Topology.from_openmm(topology)
    found = [
        (kind, tuple(atoms))
        for kind in STANDARD_TORSIONS
        for atoms in getattr(standard, f"indices_{kind}")(selectable).tolist()
        if nx.is_path(graph, atoms)
    ]
    for carbon, nitrogen in amides(graph):
        if residues[carbon] != residues[nitrogen]:
            atoms = torsion_about(graph, carbon, nitrogen)
            alpha = [a.index for a in residues[nitrogen].atoms() if a.name == "CA"]
            last = alpha[0] if alpha and alpha[0] in graph[nitrogen] else atoms[3]
            found.append(("omega", (*atoms[:3], last)))
    found.sort(key=lambda entry: residues[entry[1][1]].index)
    names = {f"{kind}_{numbers[residues[atoms[1]].index]}": atoms for kind, atoms in found}
    covered = {frozenset(atoms[1:3]) for atoms in names.values()}
    for first, second in sorted({*open_bonds(graph), *((min(b), max(b)) for b in amides(graph))}):
        if frozenset((first, second)) not in covered:
            low, high = sorted(order.index(atom) + 1 for atom in (first, second))
            names[f"torsion_{low}_{high}"] = torsion_about(graph, first, second)
    return names


def ring_variables(
    model: Model, graph: nx.Graph, positions: Tensor, named: Mapping[str, Atoms]
) -> dict[str, Atoms | nn.Module]:
    """Each flexible ring's pucker and the torsions not yet `named`, and each amine's inversion."""
    number = {atom: place for place, atom in enumerate(model.listing.order, 1)}
    covered = {frozenset(atoms[1:3]) for atoms in named.values()}
    found: dict[str, Atoms | nn.Module] = {
        "torsion_{}_{}".format(*sorted(number[atom] for atom in four[1:3])): four
        for four in ring_dihedrals(graph, positions)
        if frozenset(four[1:3]) not in covered
    }
    found |= {f"inversion_{number[four[3]]}": four for four in inversions(graph, positions)}
    for index, ring in enumerate(flexible_rings(graph, positions), 1):
        pucker = Pucker(ring, f"ring{index}")
        found[pucker.names[0]] = pucker
    return found


def select(model: Model, selections: tuple[str, ...], key: str) -> Atoms:
    """One atom for each selection."""
    atoms = []
    for selection in selections:
        if len(matches := matching(model, selection, key)) != 1:
            raise InputError(
                f"{key}: {selection!r} selects {len(matches)} atoms, and must select one"
            )
        atoms += matches
    if len(set(atoms)) < len(atoms):
        raise InputError(f"{key}: names the same atom twice")
    return tuple(atoms)


def matching(model: Model, selection: str, key: str) -> list[int]:
    topology, order = model.topology, model.listing.order
    selectable = mdtraj.Topology.from_openmm(topology)
    for place, atom in enumerate(order):
        selectable.atom(atom).index = place
    for residue, own in zip(selectable.residues, topology.residues(), strict=True):
        if code := own.insertionCode.strip():
            residue.resSeq = float(_codes_as_decimals(f"{residue.resSeq}{code}"))
    try:
        return [order[place] for place in selectable.select(_codes_as_decimals(selection))]
    except (ValueError, TypeError, SyntaxError):
        raise InputError(
            f"{key}: {selection!r} is not an MDTraj selection, such as 'resSeq 2 and name CA'"
        ) from None


def _codes_as_decimals(text: str) -> str:
    """MDTraj has no insertion codes, so 52A becomes 52.065, which lies between 52 and 53."""
    return NUMBER_WITH_CODE.sub(lambda match: f"{match[1]}.{ord(match[2]):03}", text)


class Variables(nn.Module):
    """Positions -> (variables, batch), in nm and degrees."""

    def __init__(self, given: Mapping[str, Atoms | nn.Module], states: States) -> None:
        super().__init__()
        shapes = {name: shape for name, shape in given.items() if isinstance(shape, nn.Module)}
        self.atoms = atoms = {name: own for name, own in given.items() if isinstance(own, tuple)}
        self.shapes = nn.ModuleList(shapes.values())
        puckers = {name: own for name, own in shapes.items() if isinstance(own, Pucker)}
        self.names = [
            n for key in shapes for n in (puckers[key].names if key in puckers else [key])
        ]
        self.names += sorted(atoms, key=lambda name: len(atoms[name]))
        self.periodic = [name for pucker in puckers.values() for name in pucker.periodic]
        self.periodic += [name for name in atoms if len(atoms[name]) == 4]
        self.distances, self.angles, self.dihedrals = (
            constant(atom_indices((own for own in atoms.values() if len(own) == size), size))
            for size in (2, 3, 4)
        )
        self.conditions = [
            [self._condition(state, name, *bounds) for name, bounds in intervals.items()]
            for state, intervals in states.items()
        ]

    def _condition(
        self, state: str, name: str, low: float, high: float
    ) -> tuple[int, bool, float, float]:
        key = f"states.{state}.{name}"
        if name not in self.names:
            close = difflib.get_close_matches(name, self.names, n=6, cutoff=0.3) or self.names[:6]
            raise InputError(
                f"{key}: there is no such torsion or variable. The nearest are {', '.join(close)}"
            )
        periodic = name in self.periodic
        width = (high - low) % 360 if periodic and high < low else high - low
        if width <= 0:
            raise InputError(f"{key}: the interval [{low:g}, {high:g}] is empty")
        return self.names.index(name), periodic, low, width

    def forward(self, positions: Tensor) -> Tensor:
        angles = torch.cat([angle(positions, self.angles), dihedral(positions, self.dihedrals)])
        shapes = (torch.atleast_2d(shape(positions)) for shape in self.shapes)
        return torch.cat([*shapes, distance(positions, self.distances), angles.rad2deg()])

    def in_states(self, values: Tensor) -> Tensor:
        inside = values.new_ones(len(self.conditions), values.shape[1], dtype=torch.bool)
        for state, conditions in enumerate(self.conditions):
            for row, periodic, low, width in conditions:
                above = (values[row] - low) % 360 if periodic else values[row] - low
                inside[state] &= (above >= 0) & (above < width)
        return inside.T
