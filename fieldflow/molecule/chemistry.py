"""Molecules with known bond orders, from SMILES, SDF and MOL2, through RDKit."""

import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from openmm import app
from rdkit import Chem, rdBase
from rdkit.Chem import rdDistGeom
from rdkit.Chem.rdEnumerateStereoisomers import StereoEnumerationOptions, StereoisomerEnumerator

from fieldflow.core.errors import InputError
from fieldflow.molecule.scope import MAX_ATOMS

FORMATS = (".sdf", ".sd", ".mol", ".mol2")
SMILES_FORMATS = (".smi", ".smiles")
EMBEDDING_ATTEMPTS = 50
LONGEST_SMILES = 20 * MAX_ATOMS


def atom_name(atom: Chem.Atom) -> str:
    """Its element and its number, counted from 1."""
    return f"{atom.GetSymbol()}{atom.GetIdx() + 1}"


def from_smiles(smiles: str) -> Chem.Mol:
    """With coordinates. Heavy atoms keep the string's order, and hydrogens follow."""
    if len(smiles) > LONGEST_SMILES:
        raise InputError(f"smiles: it is too long for the limit of {MAX_ATOMS} atoms")
    molecule = _parsed(lambda: Chem.MolFromSmiles(smiles.strip()), f"smiles: {smiles!r}")
    _require_one_molecule(molecule, "smiles")
    return _embedded(_assigned(molecule, "smiles"), "smiles")


def from_file(path: Path, text: str, key: str) -> tuple[Chem.Mol, dict[str, str]]:
    """With all its hydrogens and coordinates in space, and what had to be added for that."""
    key = f"{key}: {path}"
    if path.suffix.lower() == ".mol2":
        records = text.count("@<TRIPOS>MOLECULE")
        hint = ". It needs Tripos atom types. With GAFF's, give its topology too"
        molecule = _parsed(lambda: Chem.MolFromMol2Block(text + "\n", removeHs=False), key, hint)
    else:
        records = text.count("M  END")
        molecule = _parsed(lambda: Chem.MolFromMolBlock(text, removeHs=False), key)
    if records > 1:
        raise InputError(f"{key} holds {records} molecules, and one is needed here")
    _require_one_molecule(molecule, key)
    notes, is_flat = {}, not molecule.GetConformer().GetPositions()[:, 2].any()
    if missing := Chem.AddHs(molecule).GetNumAtoms() - molecule.GetNumAtoms():
        notes["added"] = f"{missing} hydrogens, as the file's bonds and charges imply"
    if is_flat:
        notes["coordinates"] = "the file's lie in a plane, so new ones were made"
        return _embedded(_assigned(molecule, key), key), notes
    molecule = Chem.AddHs(molecule, addCoords=True)
    Chem.AssignStereochemistryFrom3D(molecule)
    return molecule, notes


def topology_of(molecule: Chem.Mol) -> app.Topology:
    topology = app.Topology()
    residue = topology.addResidue("MOL", topology.addChain(), "1")
    atoms = [
        topology.addAtom(atom_name(atom), app.Element.getBySymbol(atom.GetSymbol()), residue)
        for atom in molecule.GetAtoms()
    ]
    for bond in molecule.GetBonds():
        topology.addBond(atoms[bond.GetBeginAtomIdx()], atoms[bond.GetEndAtomIdx()])
    return topology


def double_bonds_of(molecule: Chem.Mol) -> list[tuple[int, int]]:
    """Those that keep their isomer: E or Z as given, and any C=C outside a ring.

    The hydrogen of C=NH changes sides by proton exchange, so that bond is left free.
    """
    heavy, found = _without_hydrogens(molecule), []
    for bond in molecule.GetBonds():
        ends = bond.GetBeginAtom(), bond.GetEndAtom()
        if bond.GetBondType() != Chem.BondType.DOUBLE or any(map(_is_straight_or_last, ends)):
            continue
        is_imine = any(end.GetAtomicNum() == 7 and heavy[end.GetIdx()] == 1 for end in ends)
        is_given = bond.GetStereo() != Chem.BondStereo.STEREONONE and not is_imine
        if is_given or (not bond.IsInRing() and all(end.GetAtomicNum() == 6 for end in ends)):
            found.append((ends[0].GetIdx(), ends[1].GetIdx()))
    return found


def _without_hydrogens(molecule: Chem.Mol) -> list[int]:
    """Each atom's number of heavy neighbours."""
    return [sum(n.GetAtomicNum() > 1 for n in atom.GetNeighbors()) for atom in molecule.GetAtoms()]


def _is_straight_or_last(atom: Chem.Atom) -> bool:
    return atom.GetDegree() == 1 or atom.GetHybridization() == Chem.HybridizationType.SP


def _parsed(parse: Callable[[], Chem.Mol | None], key: str, hint: str = "") -> Chem.Mol:
    """RDKit gives the cause of a failure only in its log."""
    with rdBase.BlockLogs(), rdBase.CaptureErrorLog() as log:
        molecule = parse()
    if molecule is None or not molecule.GetNumAtoms():
        cause = re.sub(r"^\[[\d:]+\] *", "", log.messages.strip()).partition("\n")[0]
        raise InputError(f"{key} cannot be read{f' ({cause})' if cause else ''}{hint}")
    return molecule


def _require_one_molecule(molecule: Chem.Mol, key: str) -> None:
    if (atoms := Chem.AddHs(molecule).GetNumAtoms()) > MAX_ATOMS:
        raise InputError(f"{key}: there are {atoms} atoms, beyond the limit of {MAX_ATOMS}")
    if len(pieces := Chem.GetMolFrags(molecule, asMols=True)) > 1:
        largest = Chem.RemoveHs(max(pieces, key=Chem.Mol.GetNumHeavyAtoms))
        raise InputError(
            f"{key}: this is a salt or a mixture of {len(pieces)} molecules. Keep one, such as "
            f"{Chem.MolToSmiles(largest)}"
        )
    if unknown := [atom for atom in molecule.GetAtoms() if not atom.GetAtomicNum()]:
        raise InputError(f"{key}: atom {unknown[0].GetIdx() + 1} is a wildcard. Give its element")
    if radicals := [atom for atom in molecule.GetAtoms() if atom.GetNumRadicalElectrons()]:
        raise InputError(
            f"{key}: {atom_name(radicals[0])} has an unpaired electron, and force fields do not "
            "cover radicals. Give it its missing hydrogen or charge"
        )


def _assigned(molecule: Chem.Mol, key: str) -> Chem.Mol:
    """The one stereoisomer that fits. The bridgeheads of a cage may leave no choice."""
    molecule = Chem.Mol(molecule)
    # A phosphate's free oxygens differ only in how they are drawn, and an aziridine inverts.
    for (index,) in molecule.GetSubstructMatches(Chem.MolFromSmarts("[$(P(=O)[O-]),NX3r3]")):
        if (centre := molecule.GetAtomWithIdx(index)).GetChiralTag().name == "CHI_UNSPECIFIED":
            centre.SetChiralTag(Chem.ChiralType.CHI_TETRAHEDRAL_CW)
    isomers = list(StereoisomerEnumerator(molecule, StereoEnumerationOptions(maxIsomers=64)))
    possible = isomers if len(isomers) < 2 else list(islice(filter(_placed, isomers), 2))
    if len(possible) > 1:
        first, second = (Chem.MolToSmiles(Chem.RemoveHs(isomer)) for isomer in possible)
        raise InputError(
            f"{key}: the stereochemistry at {_open_places(molecule)} is not assigned. Give one "
            f"stereoisomer, such as {first} or {second}"
        )
    return possible[0] if possible else molecule


def _open_places(molecule: Chem.Mol) -> str:
    places = []
    for place in Chem.FindPotentialStereo(molecule):
        if place.specified != Chem.StereoSpecified.Specified:
            if place.type == Chem.StereoType.Bond_Double:
                bond = molecule.GetBondWithIdx(place.centeredOn)
                places.append(f"{atom_name(bond.GetBeginAtom())}={atom_name(bond.GetEndAtom())}")
            else:
                places.append(atom_name(molecule.GetAtomWithIdx(place.centeredOn)))
    return ", ".join(places) or "some centre"


def _placed(molecule: Chem.Mol) -> Chem.Mol | None:
    """With hydrogens and coordinates, the same each time, if any geometry fits."""
    molecule, settings = Chem.AddHs(molecule), rdDistGeom.ETKDGv3()
    settings.randomSeed, settings.maxIterations = 1, EMBEDDING_ATTEMPTS
    settings.useRandomCoords = True  # the default start often fails on large molecules
    with rdBase.BlockLogs():
        return molecule if rdDistGeom.EmbedMolecule(molecule, settings) == 0 else None


def _embedded(molecule: Chem.Mol, key: str) -> Chem.Mol:
    if (placed := _placed(molecule)) is None:
        raise InputError(
            f"{key}: no geometry was found with this stereochemistry. Check the centres in its "
            "rings, or give a structure with coordinates in space"
        )
    return placed
