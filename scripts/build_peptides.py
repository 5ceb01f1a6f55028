"""Build the catalogue's peptides: ideal heavy atoms, then hydrogens, then a minimisation."""

import random
from pathlib import Path

import numpy as np
import openmm
from openmm import app, unit

Point = np.ndarray

CATALOGUE = Path(__file__).resolve().parent.parent / "systems"
PEPTIDES = {
    "alanine_dipeptide": ["ALA"],
    "alanine_tetrapeptide": ["ALA"] * 3,
    "alanine_hexapeptide": ["ALA"] * 5,
    "proline_dipeptide": ["PRO"],
}
UNCAPPED = {"lsde": ["LEU", "SER", "ASP", "GLU"]}
# Each atom beyond CB: the three atoms that lead to it, its bond in nm, its angle and its torsion.
GAMMA = ("N CA CB", 0.152, 114, -65)
SIDE_CHAINS = {
    "PRO": {"CG": ("N CA CB", 0.152, 104, 25), "CD": ("CA CB CG", 0.152, 104, -35)},
    "SER": {"OG": ("N CA CB", 0.142, 111, -65)},
    "LEU": {
        "CG": GAMMA,
        "CD1": ("CA CB CG", 0.152, 111, 175),
        "CD2": ("CA CB CG", 0.152, 111, -65),
    },
    "ASP": {
        "CG": GAMMA,
        "OD1": ("CA CB CG", 0.125, 118, -30),
        "OD2": ("CA CB CG", 0.125, 118, 150),
    },
    "GLU": {
        "CG": GAMMA,
        "CD": ("CA CB CG", 0.152, 113, 180),
        "OE1": ("CB CG CD", 0.125, 118, -30),
        "OE2": ("CB CG CD", 0.125, 118, 150),
    },
}
PHI, PSI, OMEGA = -70.0, 150.0, 180.0  # polyproline II, with trans amides


def place(a: Point, b: Point, c: Point, length: float, angle: float, torsion: float) -> Point:
    """The point d with |cd| = length in nm, and these angles bcd and abcd in degrees."""
    angle, torsion = np.radians([angle, torsion])
    axis = (c - b) / np.linalg.norm(c - b)
    normal = np.cross(b - a, axis)
    normal /= np.linalg.norm(normal)
    radial = np.cos(torsion) * np.cross(normal, axis) + np.sin(torsion) * normal
    return c + length * (np.sin(angle) * radial - np.cos(angle) * axis)


def heavy_atoms(sequence: list[str]) -> list[tuple[str, dict[str, Point]]]:
    """Each residue's name, and its atoms' positions by name."""
    alpha, carbon, nitrogen = np.array([[0, 0, 0], [0.152, 0, 0], [0.210, 0.120, 0]])
    residues = [("ACE", {"CH3": alpha, "C": carbon})]
    for name in [*sequence, "NME"]:
        following = place(alpha, carbon, nitrogen, 0.146, 122, OMEGA)
        residues[-1][1]["O"] = place(following, nitrogen, carbon, 0.123, 123, 0)
        if name == "NME":
            break
        alpha, carbon = following, place(carbon, nitrogen, following, 0.152, 111, PHI)
        beta = place(carbon, nitrogen, alpha, 0.153, 104 if name == "PRO" else 110, -121)
        atoms = {"N": nitrogen, "CA": alpha, "CB": beta}
        for atom, (before, *geometry) in SIDE_CHAINS.get(name, {}).items():
            atoms[atom] = place(*(atoms[known] for known in before.split()), *geometry)
        residues.append((name, atoms | {"C": carbon}))
        nitrogen = place(nitrogen, alpha, carbon, 0.133, 116, PSI)
    return [*residues, ("NME", {"N": nitrogen, "C": following})]


def build(sequence: list[str], path: Path, capped: bool = True) -> None:
    residues = heavy_atoms(sequence)
    if not capped:
        _, *residues, (_, cap) = residues
        residues[-1][1]["OXT"] = cap["N"]
    topology, positions = app.Topology(), []
    chain = topology.addChain()
    for name, atoms in residues:
        residue = topology.addResidue(name, chain)
        for atom, position in atoms.items():
            topology.addAtom(atom, app.Element.getBySymbol(atom[0]), residue)
            positions.append(openmm.Vec3(*position))
    topology.createStandardBonds()

    random.seed(0)
    platform = openmm.Platform.getPlatformByName("Reference")
    modeller = app.Modeller(topology, positions * unit.nanometer)
    modeller.addHydrogens(platform=platform)
    system = app.ForceField("amber14-all.xml", "implicit/obc1.xml").createSystem(modeller.topology)
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    context.setPositions(modeller.positions)
    openmm.LocalEnergyMinimizer.minimize(context)
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        app.PDBFile.writeModel(
            modeller.topology, context.getState(positions=True).getPositions(), file
        )
        app.PDBFile.writeFooter(modeller.topology, file)


if __name__ == "__main__":
    for name, sequence in (PEPTIDES | UNCAPPED).items():
        build(sequence, CATALOGUE / name / "structure.pdb", capped=name in PEPTIDES)
