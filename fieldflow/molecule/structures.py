"""Coordinate files, read by OpenMM and RDKit."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import mdtraj
import numpy as np
from openmm import app
from rdkit import Chem

from fieldflow.core.errors import InputError
from fieldflow.molecule import chemistry
from fieldflow.molecule.mol2 import BondTypes, read_mol2
from fieldflow.molecule.parameters import plain
from fieldflow.molecule.scope import Listing

AMBER_FORMATS = (".crd", ".inpcrd", ".rst7", ".rst", ".restrt", ".ncrst")  # as text or NetCDF
FORMATS = (".pdb", ".ent", ".cif", ".mmcif", ".pdbx", ".gro", *chemistry.FORMATS, *AMBER_FORMATS)
VARIANTS = {name: name for name in ("ASH", "GLH", "HID", "HIE", "HIP", "LYN", "CYX")}
VARIANTS |= {"HSD": "HID", "HSE": "HIE", "HSP": "HIP", "CYM": "CYX"}
PARENTS = {"HSE": "HIS", "LYN": "LYS", "CYM": "CYS"}  # OpenMM gives these variants no bonds
UNKNOWN_TO_OPENMM = re.compile(rf"(?<= )({'|'.join(PARENTS)})(?= )")


@dataclass(frozen=True)
class Structure:
    """Positions (atoms, 3) in nm, with whatever the format says of the atoms."""

    positions: np.ndarray
    topology: app.Topology | None = None
    names: list[tuple[str, str, str]] | None = None
    """Each atom's residue number, insertion code and name."""
    notes: dict[str, str] = field(default_factory=dict)
    variants: list[str | None] | None = None
    """The protonation state that each residue's name asks for. OpenMM's readers drop it."""
    chemistry: Chem.Mol | None = None
    bond_types: BondTypes | None = None
    """Those of a MOL2 file whose elements come from a topology."""

    @classmethod
    def of(cls, molecule: Chem.Mol, notes: dict[str, str]) -> "Structure":
        positions = molecule.GetConformer().GetPositions() / 10
        return cls(positions, chemistry.topology_of(molecule), notes=notes, chemistry=molecule)


@contextmanager
def reading(path: Path | str, key: str) -> Iterator[None]:
    """OpenMM's parsers report a malformed file by whatever exception they run into."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InputError(f"{key}: {path} cannot be read ({cause})") from None


def read_structure(path: Path, has_topology: bool = False, key: str = "structure") -> Structure:
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise InputError(f"{key}: {path} should end in one of {', '.join(FORMATS)}")
    with reading(path, key):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if not text.strip():
            raise InputError(f"{key}: {path} is empty")
        if suffix == ".mol2" and has_topology:
            positions, bond_types = read_mol2(text)
            return Structure(positions, bond_types=bond_types)
        if suffix in chemistry.FORMATS:
            return Structure.of(*chemistry.from_file(path, text, key))
        if suffix == ".gro":
            gro = _read_gro(text)
            names = [(str(n), "", a) for n, a in zip(gro.residueIds, gro.atomNames, strict=True)]
            return Structure(np.array(plain(gro.positions)), names=names)
        if suffix == ".crd" and text.startswith("*"):  # Amber uses the same ending
            crd = app.CharmmCrdFile(str(path))
            names = [(str(n), "", a) for n, a in zip(crd.resno, crd.attype, strict=True)]
            return Structure(np.array(plain(crd.positions)), names=names)
        if suffix in AMBER_FORMATS:
            return Structure(np.array(plain(app.AmberInpcrdFile(str(path)).positions)))
        return _read_with_topology(f"{key}: {path}", text, is_pdb=suffix in (".pdb", ".ent"))


def read_pose(path: Path, key: str) -> Structure:
    """A structure whose own coordinates matter."""
    if "coordinates" in (structure := read_structure(path, key=key)).notes:
        raise InputError(f"{key}: {path} is a flat drawing. Give coordinates in space")
    return structure


def read_trajectory(path: Path, topology: app.Topology) -> np.ndarray:
    """Positions (frames, atoms, 3) in nm, from a file with the topology's atoms in their order."""
    with reading(path, "fit.samples"):
        return mdtraj.load(str(path), top=mdtraj.Topology.from_openmm(topology)).xyz


def pdb_text(topology: app.Topology, frames: np.ndarray) -> str:
    """OpenMM writes insertion codes, which MDTraj drops. VS is MDTraj's name for no element."""
    text = io.StringIO()
    for number, positions in enumerate(frames, 1):
        app.PDBFile.writeModel(
            topology, 10 * positions, text, number, keepIds=True, extraParticleIdentifier="VS"
        )
    app.PDBFile.writeFooter(topology, text)
    return text.getvalue()


def _read_gro(text: str) -> app.GromacsGroFile:
    """OpenMM takes blank lines at the end for another frame, and reads only from a named file."""
    with TemporaryDirectory() as folder:
        trimmed = Path(folder, "structure.gro")
        trimmed.write_text(text.rstrip(), encoding="ascii", errors="replace")
        return app.GromacsGroFile(str(trimmed))


def _read_with_topology(file_name: str, text: str, is_pdb: bool) -> Structure:
    records = [line for line in text.splitlines() if line.startswith(("ATOM", "HETATM"))]
    if not records:
        raise InputError(f"{file_name} has no ATOM or HETATM records in UTF-8 text")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        renamed = UNKNOWN_TO_OPENMM.sub(lambda match: PARENTS[match[0]], text)
        file = (app.PDBFile if is_pdb else app.PDBxFile)(io.StringIO(renamed))
    if any("duplicate atom" in str(complaint.message) for complaint in complaints):
        raise InputError(
            f"{file_name} has atoms of the same name in one residue, and OpenMM keeps only "
            "one of each. Give them distinct names"
        )
    models, atoms = file.getNumFrames(), list(file.topology.atoms())
    notes = {"model": f"the first of {models}"} if models > 1 else {}
    if (alternates := len(records) // models - len(atoms)) > 0:
        notes["altloc"] = f"the first location of each atom; {alternates} other records dropped"
    if file.topology.getPeriodicBoxVectors() is not None:
        notes["box"] = "the file's unit cell is ignored"
        file.topology.setPeriodicBoxVectors(None)
    names = [(atom.residue.id, atom.residue.insertionCode.strip(), atom.name) for atom in atoms]
    words = ([line[6:11].strip(), line[17:20]] if is_pdb else line.split()[1:] for line in records)
    asked = {serial: VARIANTS[word] for serial, *rest in words for word in rest if word in VARIANTS}
    variants = [asked.get(next(residue.atoms()).id) for residue in file.topology.residues()]
    return Structure(np.array(plain(file.positions)), file.topology, names, notes, variants)


def regrouped(structure: Structure, listed: app.Topology) -> tuple[Structure, Listing | None]:
    """With hydrogens that are listed apart moved into their residues, where OpenMM needs them."""
    owners = {residue: _owner(residue, listed) for residue in listed.residues()}
    kept = list(dict.fromkeys(owners.values()))
    if len(kept) == len(owners):
        return structure, None
    topology = app.Topology()
    chains = {chain: topology.addChain(chain.id) for chain in dict.fromkeys(r.chain for r in kept)}
    moved = {}
    for old in kept:
        new = topology.addResidue(old.name, chains[old.chain], old.id, old.insertionCode)
        for atom in (atom for atom in listed.atoms() if owners[atom.residue] is old):
            moved[atom] = topology.addAtom(atom.name, atom.element, new, atom.id, atom.formalCharge)
    topology.createStandardBonds()
    standard = set(map(frozenset, topology.bonds()))
    for first, second in listed.bonds():
        if {moved[first], moved[second]} not in standard:
            topology.addBond(moved[first], moved[second])
    positions = structure.positions[[atom.index for atom in moved]]
    variants = structure.variants and [structure.variants[residue.index] for residue in kept]
    return (
        replace(structure, positions=positions, topology=topology, names=None, variants=variants),
        Listing(listed, [moved[atom].index for atom in listed.atoms()]),
    )


def _owner(residue: app.Residue, topology: app.Topology) -> app.Residue:
    """For a run of hydrogens, the one residue of the same name and number that has heavy atoms."""

    def is_heavy(other: app.Residue) -> bool:
        return any(atom.element != app.element.hydrogen for atom in other.atoms())

    identity = attrgetter("chain.id", "name", "id", "insertionCode")
    if is_heavy(residue):
        return residue
    alike = [r for r in topology.residues() if identity(r) == identity(residue) and is_heavy(r)]
    return alike[0] if len(alike) == 1 else residue
