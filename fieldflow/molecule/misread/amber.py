"""What a prmtop file holds that OpenMM does not apply as Amber does."""

import math
from pathlib import Path

from openmm import app

# By the start of a flag's name. Other flags that OpenMM skips hold labels, such as chain names.
FEATURES = {
    "IPOL": "polarisation",
    "POLARIZABILITY": "polarisation",
    "POL_GAUSS": "Gaussian multipoles",
    "AMOEBA": "AMOEBA terms",
    "LES_": "locally enhanced sampling",
    "LENNARD_JONES_D": "pairwise 12-6-4 terms",
}


def amber_problems(file: Path, prmtop: app.AmberPrmtopFile) -> list[str]:
    flags: dict[str, list[str]] = prmtop._prmtop._raw_data
    # With IPOL at 0, Amber too leaves the polarisabilities unused.
    off = {"IPOL", "POLARIZABILITY"} if flags.get("IPOL") == ["0"] else set()
    features = {
        feature: flag
        for flag, values in reversed(flags.items())
        for start, feature in FEATURES.items()
        if flag.startswith(start) and values and flag not in off
    }
    problems = [
        f"%FLAG {flag} asks for {feature}, which would be ignored. Build the topology without that"
        for feature, flag in features.items()
    ]
    if "EP" in flags.get("AMBER_ATOM_TYPE", ()):
        problems.append(
            "%FLAG AMBER_ATOM_TYPE has extra points (EP), which would move as atoms. "
            "Use a force field without them"
        )
    if "CTITLE" not in flags and flags.keys() & {"LENNARD_JONES_14_ACOEF", "CHARMM_CMAP_COUNT"}:
        problems.append(
            "CHARMM's 1-4 and CMAP terms would be ignored, since there is no %FLAG CTITLE. "
            "Rename %FLAG TITLE to that"
        )
    if any(abs(float(phase)) > 2 * math.pi for phase in flags.get("CHARMM_IMPROPER_PHASE", ())):
        problems.append(
            "%FLAG CHARMM_IMPROPER_PHASE is in degrees, and would be read as radians. "
            "Give the psf and its parameters instead"
        )
    return [f"{file}: {problem}" for problem in problems + _dihedral_problems(flags)]


def _dihedral_problems(flags: dict[str, list[str]]) -> list[str]:
    problems = []
    pointers = list(map(int, flags["DIHEDRALS_INC_HYDROGEN"] + flags["DIHEDRALS_WITHOUT_HYDROGEN"]))
    periods = [float(flags["DIHEDRAL_PERIODICITY"][kind - 1]) for kind in pointers[4::5]]
    if any(period < 0 or abs(period - round(period)) > 1e-3 for period in periods):
        problems.append(
            "%FLAG DIHEDRAL_PERIODICITY has a negative or fractional value, which would be "
            "changed. Give each term a positive whole number"
        )
    # A negative third or fourth pointer switches a 1-4 pair off. OpenMM takes zero for negative.
    if any(min(ends) == 0 for ends in zip(pointers[2::5], pointers[3::5], strict=True)):
        problems.append(
            "%FLAG DIHEDRALS_* has the first atom in a dihedral's third or fourth place, so its "
            "1-4 pair would be lost. Reverse that dihedral, as tleap does"
        )
    return problems
