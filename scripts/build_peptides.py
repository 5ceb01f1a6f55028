"""Build the catalogue's capped peptides: ideal heavy atoms, then hydrogens, then a minimisation."""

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
        if name == "PRO":
            atoms["CG"] = place(nitrogen, alpha, beta, 0.152, 104, 25)
            atoms["CD"] = place(alpha, beta, atoms["CG"], 0.152, 104, -35)
        residues.append((name, atoms | {"C": carbon}))
        nitrogen = place(nitrogen, alpha, carbon, 0.133, 116, PSI)
    return [*residues, ("NME", {"N": nitrogen, "C": following})]


def build(sequence: list[str], path: Path) -> None:
    topology, positions = app.Topology(), []
    chain = topology.addChain()
    for name, atoms in heavy_atoms(sequence):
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
    for name, sequence in PEPTIDES.items():
        build(sequence, CATALOGUE / name / "structure.pdb")
