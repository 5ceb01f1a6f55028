"""MMFF94s (Halgren 1996, 1999) as an OpenMM System, from the parameters that RDKit assigns.

RDKit's units are angstroms, degrees, millidynes and kcal/mol.
"""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import openmm
import torch
from rdkit import Chem
from rdkit.Chem import rdForceFieldHelpers

from fieldflow.core.errors import InputError
from fieldflow.molecule.bridge import OpenMMTerm
from fieldflow.molecule.chemistry import atom_name
from fieldflow.molecule.mmff_terms import BEND, OUT_OF_PLANE, PAIR, STRETCH, Custom
from fieldflow.molecule.observables import KJ_PER_KCAL

ANGSTROM = 0.1
MILLIDYNE_ANGSTROM = 143.9325 * KJ_PER_KCAL
COULOMB, SCALE_1_4 = 332.0716 * KJ_PER_KCAL * ANGSTROM, 0.75
LINEAR_TYPES = {4, 53, 61}  # sp carbon, and the middle nitrogens of azides and isonitriles

Row = tuple[list[int], list[float]]


def mmff_system(molecule: Chem.Mol) -> tuple[openmm.System, list[float]]:
    """The System in vacuum, and the partial charges. It is checked against RDKit's own energy."""
    molecule = Chem.Mol(molecule)  # typing changes which rings count as aromatic
    typed = rdForceFieldHelpers.MMFFGetMoleculeProperties(molecule, "MMFF94s")
    if typed is None:
        raise InputError(f"MMFF94s has no parameters for {_untyped(molecule)}. {OTHERWISE}")
    if molecule.HasSubstructMatch(Chem.MolFromSmarts("[CX3]=[CX2]=[CX2,CX3]")):
        raise InputError(f"MMFF94s lets the two ends of an allene twist freely. {OTHERWISE}")
    charges = [typed.GetMMFFPartialCharge(atom) for atom in range(molecule.GetNumAtoms())]
    system = openmm.System()
    for atom in molecule.GetAtoms():
        system.addParticle(atom.GetMass())
    for custom, rows in [
        (STRETCH, _stretches(molecule, typed)),
        (BEND, _bends(molecule, typed)),
        (OUT_OF_PLANE, _out_of_plane(molecule, typed)),
        (PAIR, _pairs(molecule, typed, charges)),
    ]:
        if listed := list(rows):
            system.addForce(_force(custom, listed))
    system.addForce(_torsions(molecule, typed))
    _require_rdkit_energy(molecule, typed, system)
    return system, charges


OTHERWISE = "Give a topology with parameters of your own, such as GAFF's or Sage's"


def _untyped(molecule: Chem.Mol) -> str:
    covered = {"H", "C", "N", "O", "F", "Si", "P", "S", "Cl", "Br", "I"}
    foreign = [atom for atom in molecule.GetAtoms() if atom.GetSymbol() not in covered]
    return ", ".join(map(atom_name, foreign)) or "some atom's bonding or charge"


def _force(custom: Custom, rows: list[Row]) -> openmm.Force:
    is_pair = custom.atoms == 2
    force = (
        openmm.CustomBondForce(custom.energy)
        if is_pair
        else openmm.CustomCompoundBondForce(custom.atoms, custom.energy)
    )
    for name in custom.parameters:
        force.addPerBondParameter(name)
    for atoms, values in rows:
        force.addBond(*(atoms if is_pair else [atoms]), values)
    return force


def _neighbours(molecule: Chem.Mol, atom: int) -> list[int]:
    return [other.GetIdx() for other in molecule.GetAtomWithIdx(atom).GetNeighbors()]


def _bonds(molecule: Chem.Mol) -> list[list[int]]:
    return [[bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()] for bond in molecule.GetBonds()]


def _stretches(molecule: Chem.Mol, typed: Any) -> Iterator[Row]:
    for bond in _bonds(molecule):
        _, k, rest = typed.GetMMFFBondStretchParams(molecule, *bond)
        yield bond, [rest * ANGSTROM, MILLIDYNE_ANGSTROM * k / (2 * ANGSTROM**2)]


def _bends(molecule: Chem.Mol, typed: Any) -> Iterator[Row]:
    for middle in range(molecule.GetNumAtoms()):
        for first, last in combinations(_neighbours(molecule, middle), 2):
            atoms = [first, middle, last]
            _, k, rest = typed.GetMMFFAngleBendParams(molecule, *atoms)
            k *= MILLIDYNE_ANGSTROM
            if typed.GetMMFFAtomType(middle) in LINEAR_TYPES:
                yield atoms, [math.pi, 0, k, 0, 0, 0, 0]
                continue
            _, *couplings = typed.GetMMFFStretchBendParams(molecule, *atoms) or (0, 0, 0)
            couplings = [MILLIDYNE_ANGSTROM * coupling / ANGSTROM for coupling in couplings]
            ends = (typed.GetMMFFBondStretchParams(molecule, middle, end) for end in (first, last))
            lengths = [ANGSTROM * length for *_, length in ends]
            yield atoms, [math.radians(rest), k / 2, 0, *couplings, *lengths]


def _out_of_plane(molecule: Chem.Mol, typed: Any) -> Iterator[Row]:
    for middle in range(molecule.GetNumAtoms()):
        if len(around := _neighbours(molecule, middle)) == 3:
            for turn in range(3):
                first, second, out = around[turn:] + around[:turn]
                atoms = [first, middle, second, out]
                if k := typed.GetMMFFOopBendParams(molecule, *atoms):
                    yield atoms, [MILLIDYNE_ANGSTROM * k / 2]


def _pairs(molecule: Chem.Mol, typed: Any, charges: list[float]) -> Iterator[Row]:
    bonds_apart = Chem.GetDistanceMatrix(molecule)
    for first, second in np.argwhere(np.triu(bonds_apart) >= 3).tolist():
        *_, radius, depth = typed.GetMMFFVdWParams(first, second)
        scale = SCALE_1_4 if bonds_apart[first, second] == 3 else 1.0
        product = COULOMB * scale * charges[first] * charges[second]
        yield [first, second], [product, KJ_PER_KCAL * depth, ANGSTROM * radius]


def _torsions(molecule: Chem.Mol, typed: Any) -> openmm.PeriodicTorsionForce:
    force, planar_or_tetrahedral = openmm.PeriodicTorsionForce(), ("SP2", "SP3")
    for bond in _bonds(molecule):
        ends = [molecule.GetAtomWithIdx(atom) for atom in bond]
        if any(end.GetHybridization().name not in planar_or_tetrahedral for end in ends):
            continue
        for first in _neighbours(molecule, bond[0]):
            for last in _neighbours(molecule, bond[1]):
                if len({*(atoms := [first, *bond, last])}) == 4:
                    _, *heights = typed.GetMMFFTorsionParams(molecule, *atoms) or (0,)
                    for order, height in enumerate(heights, 1):
                        force.addTorsion(
                            *atoms, order, math.pi * (order == 2), KJ_PER_KCAL * height / 2
                        )
    return force


def _require_rdkit_energy(molecule: Chem.Mol, typed: Any, system: openmm.System) -> None:
    """On a shaken geometry, so that no term is at rest."""
    field = rdForceFieldHelpers.MMFFGetMoleculeForceField(molecule, typed, math.inf)
    positions = molecule.GetConformer().GetPositions()
    positions += np.random.default_rng(0).normal(0, 0.05, positions.shape)
    expected = KJ_PER_KCAL * field.CalcEnergy(positions.ravel().tolist())
    energy = OpenMMTerm(system.getForces(), len(positions))
    found = energy(torch.tensor(ANGSTROM * positions)[..., None]).item()
    if not math.isclose(found, expected, rel_tol=1e-7, abs_tol=1e-4):
        raise InputError(
            f"MMFF94s gives {found:.4f} kJ/mol here and {expected:.4f} in RDKit, so some term of "
            f"this molecule is not understood. {OTHERWISE}"
        )
