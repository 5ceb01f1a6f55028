"""The same molecule without its implicit solvent."""

from pathlib import Path
from typing import Any

from fieldflow.core.errors import InputError
from fieldflow.molecule.solvent_names import solvent_forces


def in_vacuum(molecule: Any) -> Any:
    if not solvent_forces(molecule.model.system):
        raise InputError("a solvation free energy needs a solvent, such as implicit_solvent: obc2")
    files = [name for name in molecule.force_field if not _is_solvent(Path(name))]
    bare = molecule.model_copy(
        update={"implicit_solvent": None, "force_field": files, "states": {}, "pose": None}
    )
    if solvent_forces(bare.model.system):
        raise InputError(
            f"the solvent is a part of {molecule.model.source}, and cannot be left out. Make a "
            "run without it, and use ff.free_energy_difference"
        )
    if bare.mechanics.stereo.bonds != molecule.mechanics.stereo.bonds:
        raise InputError("other bonds would keep their isomer in vacuum. Free them by free_amides")
    return bare


def _is_solvent(file: Path) -> bool:
    """By the names of OpenMM's own files."""
    return file.parent.name == "implicit" or file.name.endswith("_obc.xml")
