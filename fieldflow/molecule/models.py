"""From a structure, and a force field or topology file, to an OpenMM System."""

import itertools
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import networkx as nx
import numpy as np
import openmm
from openmm import app
from openmm.app.internal import customgbforces
from rdkit import Chem

from fieldflow.core.errors import InputError
from fieldflow.molecule.misread.amber import amber_problems
from fieldflow.molecule.misread.charmm import CharmmParameters, charmm_problems
from fieldflow.molecule.misread.force_fields import force_field_problems
from fieldflow.molecule.misread.gromacs import gromacs_problems
from fieldflow.molecule.misread.gromacs_reader import GromacsReader
from fieldflow.molecule.mmff import mmff_system
from fieldflow.molecule.mol2 import molecule_of
from fieldflow.molecule.parameters import plain, reference_platform, total_charge
from fieldflow.molecule.scope import (
    WATERS,
    Model,
    bond_graph,
    connection_problems,
    refuse,
    residue_number,
    system_problems,
    topology_graph,
    topology_problems,
)
from fieldflow.molecule.solvent_names import solvent_forces
from fieldflow.molecule.structures import VARIANTS, Structure, read_structure, reading, regrouped

SOLVENTS = {
    "hct": (app.HCT, customgbforces.GBSAHCTForce),
    "obc1": (app.OBC1, customgbforces.GBSAOBC1Force),
    "obc2": (app.OBC2, customgbforces.GBSAOBC2Force),
    "gbn2": (app.GBn2, customgbforces.GBSAGBn2Force),
}
MMFF = "mmff94s"
TOPOLOGIES = (".prmtop", ".parm7", ".top", ".psf", ".xml")
FLEXIBLE = {"nonbondedMethod": app.NoCutoff, "constraints": None, "rigidWater": False}
# Residues whose hydrogens OpenMM knows how to add.
STANDARD_RESIDUES = {
    *("ALA", "ARG", "ASN", "ASP", "CYS", "GLN", "GLU", "GLY", "HIS", "ILE", "LEU", "LYS", "MET"),
    *("PHE", "PRO", "SER", "THR", "TRP", "TYR", "VAL", "ACE", "NME", "NH2"),
    *("A", "C", "G", "U", "DA", "DC", "DG", "DT"),
}


def from_mmff(structure: Structure, solvent: str | None) -> Model:
    molecule, topology = structure.chemistry, structure.topology
    if molecule is None or topology is None:
        raise InputError(
            f"{MMFF} needs bond orders. Give smiles, or a structure in SDF or MOL2. "
            "For any other structure, give either force_field or topology"
        )
    system, charges = mmff_system(molecule)
    if solvent in SOLVENTS:
        _add_solvent(system, topology, SOLVENTS[solvent][1], charges)
    notes = {"force field": "MMFF94s, checked against RDKit"} | structure.notes
    return Model(system, topology, structure.positions, notes, MMFF, chemistry=molecule)


def from_force_field(path: Path, files: Sequence[str]) -> Model:
    structure = read_structure(path)
    if structure.topology is None:
        raise InputError(f"structure: {path} lists no bonds. Use PDB or mmCIF, or give a topology")
    structure, listing = regrouped(structure, structure.topology)
    with reading(names := ", ".join(files), "force_field"):
        model = _parametrise(structure, structure.topology, app.ForceField(*files))
        misread = tuple(force_field_problems(files, model))
    if listing and "added" not in model.notes:  # with atoms added, the file's order is gone anyway
        notes = model.notes | {"atom order": "the file's, with hydrogens apart from their residues"}
        model = replace(model, notes=notes, regrouped_from=listing)
    return replace(model, source=f"the force field {names}", misread=misread)


def _parametrise(
    structure: Structure, topology: app.Topology, force_field: app.ForceField
) -> Model:
    """Only createSystem applies a force field's patches, so it alone can say what matches."""
    problems = topology_problems(topology)
    if not problems:
        with suppress(ValueError):
            system = force_field.createSystem(topology, **FLEXIBLE)
            return Model(system, topology, structure.positions, structure.notes)
    unmatched = {residue.name for residue in force_field.getUnmatchedResidues(topology)}
    if unknown := sorted(unmatched - STANDARD_RESIDUES - WATERS - VARIANTS.keys()):
        problems.append(
            f"the force field has no template for the residues {', '.join(unknown)} as they are in "
            "the file. Add a force-field file that defines them, or give a topology"
        )
    else:
        problems += connection_problems(topology, topology_graph(topology))
    refuse(problems)

    topology, positions = _add_hydrogens(topology, structure.positions, structure.variants)
    try:
        system = force_field.createSystem(topology, **FLEXIBLE)
    except ValueError as error:
        if not (residues := force_field.getUnmatchedResidues(topology)):
            raise InputError(f"force_field: {error}") from None
        labels = ", ".join(residue.name + residue_number(residue) for residue in residues)
        raise InputError(
            f"the force field has no template for {labels}, "
            "even with hydrogens added. Complete the residue's heavy atoms, and end the chain with "
            "caps (ACE, NME) or its terminal atoms (OXT). A cyclic peptide needs its own hydrogens"
        ) from None
    added = f"{len(positions) - len(structure.positions)} hydrogens, as at pH 7"
    if named := [variant for variant in structure.variants or () if variant]:
        added += f" except for the residues named {', '.join(named)}"
    return Model(system, topology, positions, structure.notes | {"added": added})


def from_topology(path: Path, file: Path, parameters: Sequence[str], solvent: str | None) -> Model:
    suffix = file.suffix.lower()
    if suffix not in TOPOLOGIES:
        raise InputError(f"topology: {file} should end in one of {', '.join(TOPOLOGIES)}")
    if (suffix == ".psf") != bool(parameters):
        raise InputError(
            "parameters: a psf topology needs its rtf, par or str files; no other does"
        )
    option, force = SOLVENTS.get(solvent or "", (None, None))
    topology = None
    misread: list[str] = []
    with reading(file, "topology"):
        if suffix == ".xml":
            system = openmm.XmlSerializer.deserialize(file.read_text(encoding="utf-8-sig"))
            refuse(system_problems(system))
        elif suffix == ".top":
            top = GromacsReader(file)
            topology, system = top.topology, top.createSystem(**FLEXIBLE)
            misread = gromacs_problems(top, system, FLEXIBLE)
            if problems := system_problems(system) + topology_problems(topology):
                refuse(misread + problems)  # the section at fault says more than its effect
        elif suffix == ".psf":
            psf = app.CharmmPsfFile(str(file))
            with reading(", ".join(parameters), "parameters"):
                charmm = CharmmParameters(parameters)
            system = psf.createSystem(charmm, implicitSolvent=option, **FLEXIBLE)
            topology, force = psf.topology, None
            misread = charmm_problems(file, psf, charmm)
        else:
            prmtop = app.AmberPrmtopFile(str(file))
            refuse(topology_problems(prmtop.topology))
            system = prmtop.createSystem(implicitSolvent=option, **FLEXIBLE)
            topology, force = prmtop.topology, None
            misread = amber_problems(file, prmtop)
    structure = read_structure(path, has_topology=topology is not None)
    if topology is None:
        if structure.topology is None:
            raise InputError(
                "structure: a serialized System needs a PDB, mmCIF, SDF or MOL2 file for its atoms"
            )
        topology = structure.topology
    positions, notes = _in_topology_order(structure, topology)
    model = Model(system, topology, positions, structure.notes | notes, str(file), tuple(misread))
    # Solvent radii and viewers need the bonds that only the System may know.
    atoms = list(topology.atoms())
    for first, second in sorted(bond_graph(model).edges - topology_graph(topology).edges):
        topology.addBond(atoms[first], atoms[second])
    if force is not None:
        _add_solvent(system, topology, force, _charges(system))
    return _with_chemistry(model, structure)


def _with_chemistry(model: Model, structure: Structure) -> Model:
    if structure.bond_types is not None:
        molecule = molecule_of(bond_graph(model), structure.bond_types, model.positions)
        if molecule and Chem.GetFormalCharge(molecule) == round(total_charge(model.system) or 0):
            return replace(model, chemistry=molecule)
        note = "not used, since the file's do not fit the topology's atoms and charge"
        return replace(model, notes=model.notes | {"bond orders": note})
    if structure.chemistry is None or structure.topology is None:
        return model
    if not nx.utils.graphs_equal(topology_graph(structure.topology), bond_graph(model)):
        raise InputError(
            "structure: its elements or bonds differ from the topology's. Give the same molecule, "
            "with its atoms in the same order"
        )
    return replace(model, chemistry=structure.chemistry)


def _add_hydrogens(
    topology: app.Topology, positions: np.ndarray, variants: list[str | None] | None
) -> tuple[app.Topology, np.ndarray]:
    """OpenMM places them with Python's global generator, so seed that and put it back."""
    vectors = [openmm.Vec3(*row) for row in positions]
    modeller = app.Modeller(topology, vectors * openmm.unit.nanometer)
    state = random.getstate()
    random.seed(0)
    try:
        modeller.addHydrogens(variants=variants, platform=reference_platform())
    except ValueError as error:
        raise InputError(f"structure: hydrogens cannot be added: {error}") from None
    finally:
        random.setstate(state)
    return modeller.topology, np.array(plain(modeller.positions))


def _charges(system: openmm.System) -> list[float]:
    forces = [force for force in system.getForces() if isinstance(force, openmm.NonbondedForce)]
    if not forces or solvent_forces(system):
        raise InputError("implicit_solvent: the System has a solvent already, or has no charges")
    atoms = range(system.getNumParticles())
    return [plain(forces[0].getParticleParameters(atom)[0]) for atom in atoms]


def _add_solvent(
    system: openmm.System, topology: app.Topology, kind: type, charges: list[float]
) -> None:
    """Add what OpenMM's implicit/*.xml would, where the reader has no option for it."""
    solvent = kind(SA="ACE")
    for charge, radii in zip(charges, solvent.getStandardParameters(topology), strict=True):
        solvent.addParticle([charge, *radii])
    solvent.finalize()
    system.addForce(solvent)


def _in_topology_order(
    structure: Structure, topology: app.Topology
) -> tuple[np.ndarray, dict[str, str]]:
    """Match atoms by residue and name if every one matches. Otherwise keep the file's order."""
    if structure.names is None or len(structure.names) != topology.getNumAtoms():
        return structure.positions, {}
    numbers = [number for number, _ in itertools.groupby(name[:2] for name in structure.names)]
    if len(set(numbers)) != topology.getNumResidues():
        return structure.positions, {}
    for residue, number in zip(topology.residues(), numbers, strict=False):
        residue.id, residue.insertionCode = number  # labels follow the structure file
    place = {name: index for index, name in enumerate(structure.names)}
    order = [
        place.get((a.residue.id, a.residue.insertionCode, a.name), -1) for a in topology.atoms()
    ]
    if sorted(order) != list(range(len(order))) or order == sorted(order):
        return structure.positions, {}
    return structure.positions[order], {"atom order": "matched to the topology by name"}
