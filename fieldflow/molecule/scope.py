"""The models that can be sampled, and a refusal with its cause for each that cannot."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import networkx as nx
import numpy as np
import openmm
from openmm import app

from fieldflow.core.errors import InputError
from fieldflow.molecule.parameters import plain

if TYPE_CHECKING:
    from rdkit import Chem

MAX_ATOMS = 400
WATERS = {"HOH", "WAT", "SOL", "H2O", "TIP3", "TIP4", "DOD"}
BOND_TOLERANCE = 0.05  # nm from a bond's rest length


class Listing(NamedTuple):
    """The atoms as users count them, which for a file with its hydrogens last is not by residue."""

    topology: app.Topology
    order: list[int]
    """The index in the model of each of its atoms."""


@dataclass(frozen=True)
class Model:
    """What OpenMM needs, with positions (atoms, 3) in nm, and what was done to get it."""

    system: openmm.System
    topology: app.Topology
    positions: np.ndarray
    notes: dict[str, str] = field(default_factory=dict)
    source: str = "the System"
    """The files that it came from, for messages."""
    misread: tuple[str, ...] = ()
    """What those files ask for that the System does not do."""
    regrouped_from: Listing | None = None
    chemistry: "Chem.Mol | None" = None
    """The same atoms with their bond orders, where the input gives those."""

    @property
    def listing(self) -> Listing:
        return self.regrouped_from or Listing(self.topology, list(range(len(self.positions))))


def residue_number(residue: app.Residue) -> str:
    """With its insertion code, as in 52A."""
    return f"{residue.id}{residue.insertionCode.strip()}"


def label(atom: app.Atom) -> str:
    return f"{atom.residue.name}{residue_number(atom.residue)}:{atom.name}"


def refuse(problems: list[str]) -> None:
    if problems:
        raise InputError(". Also, ".join(problems))


def system_problems(system: openmm.System) -> list[str]:
    problems = []
    if periodic := [
        type(f).__name__ for f in system.getForces() if f.usesPeriodicBoundaryConditions()
    ]:
        problems.append(
            f"the System has a periodic box (in {', '.join(periodic)}), and only a single molecule "
            "in vacuum or implicit solvent is supported. Create it with nonbondedMethod=NoCutoff"
        )
    if sites := sum(map(system.isVirtualSite, range(system.getNumParticles()))):
        problems.append(
            f"the System has virtual sites ({sites}), which are not supported. "
            "Use a force field without them"
        )
    terms = _bond_terms(system)
    constrained = map(system.getConstraintParameters, range(system.getNumConstraints()))
    if lost := sum(frozenset(row[:2]) not in terms for row in constrained):
        problems.append(
            f"constraints have replaced {lost} bond terms, so those bonds have no energy. "
            "Create the System with constraints=None and rigidWater=False"
        )
    return problems


def topology_problems(topology: app.Topology) -> list[str]:
    problems = []
    if waters := sum(residue.name in WATERS for residue in topology.residues()):
        problems.append(
            f"there are {waters} water molecules, and explicit solvent is not supported. "
            "Remove them, and use an implicit solvent"
        )
    if not 3 <= (atoms := topology.getNumAtoms()) <= MAX_ATOMS:
        problems.append(f"there are {atoms} atoms, outside the limits of 3 to {MAX_ATOMS}")
    return problems


def connection_problems(topology: app.Topology, graph: nx.Graph) -> list[str]:
    atoms = list(topology.atoms())
    firsts = [atoms[min(piece)] for piece in nx.connected_components(graph)]
    firsts = [atom for atom in firsts if atom.residue.name not in WATERS]
    if len(firsts) < 2:
        return []
    return [
        f"there are several molecules ({len(firsts)} unconnected pieces, starting at "
        f"{', '.join(map(label, firsts[:4]))}). Keep one, or add CONECT records for missing bonds"
    ]


def topology_graph(topology: app.Topology) -> nx.Graph:
    """Atoms by index, each with its atomic number `z`."""
    graph = nx.Graph()
    for atom in topology.atoms():
        graph.add_node(atom.index, z=atom.element.atomic_number if atom.element else 0)
    graph.add_edges_from(sorted(sorted((a.index, b.index)) for a, b in topology.bonds()))
    return graph


def bond_graph(model: Model) -> nx.Graph:
    """The bond graph of a model that is in scope."""
    refuse(system_problems(model.system) + topology_problems(model.topology))
    counts = {model.system.getNumParticles(), model.topology.getNumAtoms(), len(model.positions)}
    if len(counts) > 1:
        raise InputError(
            f"the System has {model.system.getNumParticles()} particles, the topology "
            f"{model.topology.getNumAtoms()} atoms and the coordinates {len(model.positions)}. "
            "They must describe the same molecule"
        )
    if not np.isfinite(model.positions).all():
        raise InputError("some coordinates are not finite numbers")
    graph, terms = topology_graph(model.topology), _bond_terms(model.system)
    # A file may lack bonds. Unlike a Urey-Bradley term or a restraint, each is an angle's side.
    graph.add_edges_from(sorted(map(sorted, terms.keys() & _angle_sides(model.system))))
    refuse(connection_problems(model.topology, graph))
    _check_bonds(model, graph, terms)
    return graph


def _check_bonds(model: Model, graph: nx.Graph, terms: dict[frozenset[int], float | None]) -> None:
    """OpenMM takes coordinates in any order without complaint, so check them by their bonds."""
    atoms = list(model.topology.atoms())
    for first, second in graph.edges:
        bond = f"the bond {label(atoms[first])} - {label(atoms[second])}"
        if terms and frozenset((first, second)) not in terms:
            raise InputError(
                f"{bond} has no term in the System: its bond term was lost, or the atom order "
                "differs from the structure's. Make the System from it, with no constraints"
            )
        length = np.linalg.norm(model.positions[first] - model.positions[second])
        rest = terms.get(frozenset((first, second)))
        if rest and abs(length - rest) > BOND_TOLERANCE:
            raise InputError(
                f"{bond} is {length:.3f} nm long, and should be near {rest:.3f} nm. The atom order "
                "of the coordinates does not match the topology, or the molecule is broken"
            )


def _bond_terms(system: openmm.System) -> dict[frozenset[int], float | None]:
    """Pairs of atoms that a bond force holds, with the rest length where that is known."""
    terms: dict[frozenset[int], float | None] = {}
    for force in system.getForces():
        if isinstance(force, openmm.HarmonicBondForce):
            for first, second, rest, k in map(force.getBondParameters, range(force.getNumBonds())):
                if plain(k) > 0:
                    terms.setdefault(frozenset((first, second)), plain(rest))
    for force in system.getForces():
        if isinstance(force, openmm.CustomBondForce):
            for first, second, _ in map(force.getBondParameters, range(force.getNumBonds())):
                terms.setdefault(frozenset((first, second)), None)
    return terms


def _angle_sides(system: openmm.System) -> set[frozenset[int]]:
    forces = [force for force in system.getForces() if isinstance(force, openmm.HarmonicAngleForce)]
    rows = [f.getAngleParameters(index) for f in forces for index in range(f.getNumAngles())]
    return {frozenset(pair) for row in rows for pair in (row[:2], row[1:3])}
