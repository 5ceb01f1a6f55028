"""What was understood of a molecule, for a person to read."""

import openmm
import torch

from fieldflow.molecule.geometry import atom_indices, dihedral, signed_volume
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.parameters import plain
from fieldflow.molecule.scope import Model, label
from fieldflow.molecule.solvent_names import describe_solvent


def describe(model: Model, mechanics: Mechanics) -> dict[str, str]:
    residues = " ".join(residue.name for residue in model.topology.residues())
    forces = model.system.getForces()
    bridged = ", ".join(mechanics.energy.bridged)
    rows = {
        "system": f"a molecule of {len(model.positions)} atoms: {residues}",
        "solvent": describe_solvent(model.system),
        **model.notes,
        "energy": f"{mechanics.given_energy:.4f} kJ/mol as given; checked against OpenMM"
        + (f", which itself evaluates {bridged}, more slowly" if bridged else ""),
        "stereocentres": _stereocentres(model, mechanics),
        "isomers": _isomers(model, mechanics),
        "torsions": ", ".join(mechanics.torsions) or "none",
    }
    if constraints := model.system.getNumConstraints():
        rows["constraints"] = f"{constraints} ignored; those bonds vibrate by their bond terms"
    for force in forces:
        if isinstance(force, openmm.NonbondedForce):
            atoms = range(force.getNumParticles())
            charge = sum(plain(force.getParticleParameters(atom)[0]) for atom in atoms)
            rows["system"] = rows["system"].replace(":", f" and charge {round(charge, 2):zg}:", 1)
    return rows


def _stereocentres(model: Model, mechanics: Mechanics) -> str:
    atoms, given = list(model.topology.atoms()), torch.tensor(model.positions)[..., None]
    found = []
    for centre in mechanics.stereocentres:
        neighbours = {atoms[atom].name: atom for atom in mechanics.graph[centre]}
        hand = ""
        if {"N", "C", "CB"} <= neighbours.keys():
            corners = atom_indices([[centre, *(neighbours[name] for name in ("N", "C", "CB"))]], 4)
            hand = " (L)" if signed_volume(given, corners) > 0 else " (D)"
        found.append(label(atoms[centre]) + hand)
    return f"kept as given: {', '.join(found)}" if found else "none"


def _isomers(model: Model, mechanics: Mechanics) -> str:
    given = torch.tensor(model.positions)[..., None]
    rigid = set(map(frozenset, mechanics.stereo.bonds))
    kept = [
        f"{name} {'cis' if dihedral(given, atom_indices([atoms], 4)).cos() > 0 else 'trans'}"
        for name, atoms in mechanics.torsions.items()
        if frozenset(atoms[1:3]) in rigid
    ]
    return f"kept as given: {', '.join(kept)}" if kept else "none kept fixed"
