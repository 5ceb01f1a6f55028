"""A GROMACS topology, as GROMACS and as OpenMM read it."""

from typing import Any

import openmm

from fieldflow.molecule.misread.gromacs_bonded import column_problems, lookup_problems
from fieldflow.molecule.misread.gromacs_pairs import pair_problems
from fieldflow.molecule.misread.gromacs_reader import GromacsReader


def gromacs_problems(
    top: GromacsReader, system: openmm.System, options: dict[str, Any]
) -> list[str]:
    """`system` is what the reader made with these `options`."""
    problems = top.skipped
    if sum(count for _, count in top._molecules) != 1:
        return problems  # several molecules are refused in any case
    (molecule,) = top.used_types.values()
    defaults = top.type_lines["defaults"]
    if any(line != defaults[0] for line in defaults):
        problems.append(f"{top.file}: [ defaults ] is given twice, with other values. Keep one")
    if any(power.replace(".", "").isdigit() and float(power) != 12 for power in defaults[-1][5:6]):
        problems.append(
            f"{top.file}: the repulsion power in [ defaults ] would be replaced by 12. Delete it, "
            "or give an OpenMM System with that potential as an .xml topology"
        )
    types = (top._atomTypes[atom[1]] for atom in molecule.atoms)
    if odd := sorted({line[0] for line in types if line[5].upper() == "S" or float(line[6]) < 0}):
        problems.append(
            f"{top.file}: in [ atomtypes ], {', '.join(odd)} is a shell or has a negative sigma, "
            "and would be read as an ordinary atom. Use a force field without these"
        )
    # What the other checks would find may only follow from a section that was skipped.
    problems = problems or column_problems(top, molecule)
    return problems or lookup_problems(top, molecule, options) + pair_problems(
        top, molecule, system
    )
