"""What a System from any source may hold that would not be sampled as it was meant."""

from fieldflow.molecule.parameters import plain
from fieldflow.molecule.scope import Model, label
from fieldflow.molecule.solvent_names import solvent_forces, solvent_name


def misreadings(model: Model) -> list[str]:
    """Those that the model's reader found, and those of the System itself."""
    problems = list(model.misread)
    if len(solvents := solvent_forces(model.system)) > 1:
        problems.append(
            f"{model.source} has {len(solvents)} implicit solvents "
            f"({', '.join(map(solvent_name, solvents))}), whose energies would add up. Keep one"
        )
    atoms = model.topology.atoms()
    if fixed := [atom for atom in atoms if not plain(model.system.getParticleMass(atom.index))]:
        problems.append(
            f"{model.source} gives no mass to {', '.join(map(label, fixed[:4]))}, which marks a "
            "fixed atom or an extra point, but every atom is sampled. Give each a mass"
        )
    return problems
