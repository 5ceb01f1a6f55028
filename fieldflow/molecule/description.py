"""What was understood of a molecule, for a person to read."""

import torch
from rdkit import Chem

from fieldflow.molecule.geometry import atom_indices, dihedral, signed_volume
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.parameters import total_charge
from fieldflow.molecule.rings import flexible_rings, smallest_rings
from fieldflow.molecule.scope import Model, label
from fieldflow.molecule.solvent_names import describe_solvent
from fieldflow.molecule.stereo import open_bonds


def describe(model: Model, mechanics: Mechanics) -> dict[str, str]:
    name = " ".join(residue.name for residue in model.topology.residues())
    if model.chemistry:
        name = Chem.MolToSmiles(Chem.RemoveHs(model.chemistry))
    bridged = ", ".join(mechanics.energy.bridged)
    rows = {
        "system": f"a molecule of {len(model.positions)} atoms{_charge(model)}: {name}",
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
    if rings := smallest_rings(mechanics.graph):
        rows["rings"] = _rings(model, rings, flexible_rings(mechanics.graph, mechanics.relaxed))
    if model.chemistry:
        rows["rotatable"] = _rotatable(model, mechanics)
    return rows


def _charge(model: Model) -> str:
    if model.chemistry:
        return f" and charge {Chem.GetFormalCharge(model.chemistry)}"
    charge = total_charge(model.system)
    return "" if charge is None else f" and charge {round(charge, 2):zg}"


def _names(model: Model) -> list[str]:
    return [atom.name if model.chemistry else label(atom) for atom in model.topology.atoms()]


def _rings(model: Model, rings: list[list[int]], flexible: list[list[int]]) -> str:
    names = _names(model)
    titles = {tuple(ring): f"ring{number}" for number, ring in enumerate(flexible, 1)}
    titles |= {tuple(ring): "flat" for ring in rings if ring not in flexible}
    return "; ".join(f"{t}: {' '.join(names[atom] for atom in ring)}" for ring, t in titles.items())


def _rotatable(model: Model, mechanics: Mechanics) -> str:
    """The bonds whose turning makes another conformer."""
    names, bonds = _names(model), set(open_bonds(mechanics.graph)) - set(mechanics.stereo.bonds)
    telling = {tuple(sorted(four[1:3])) for four in mechanics.shape_dihedrals.values()}
    return ", ".join(f"{names[a]}-{names[b]}" for a, b in sorted(bonds & telling)) or "none"


def _stereocentres(model: Model, mechanics: Mechanics) -> str:
    atoms, given = list(model.topology.atoms()), torch.tensor(model.positions)[..., None]
    found = []
    if model.chemistry:
        centres = Chem.FindMolChiralCenters(
            Chem.Mol(model.chemistry), useLegacyImplementation=False
        )
        found = [
            f"{atoms[centre].name} ({hand})"
            for centre, hand in centres
            if centre in mechanics.stereo.centres
        ]
        return f"kept as given: {', '.join(found)}" if found else "none"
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
