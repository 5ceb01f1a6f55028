"""What a psf and its parameter files hold that OpenMM does not apply as CHARMM does."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from openmm import app
from openmm.app.internal.charmm._charmmfile import CharmmFile

SECTIONS = (
    *("ATOM", "BOND", "ANGL", "THET", "DIHE", "PHI", "IMPR", "IMPH", "CMAP"),
    *("NONB", "NBON", "NBFIX", "THOLE", "HBOND", "END"),
)
COMMAND = re.compile(
    r"^[ \t]*(stre(?:am)?|cons|noe|scal(?:ar)?|mmfp|resd\w*|skipe?)\b", re.I | re.M
)
EXCLUSIONS = re.compile(r"^\s*[1-9]\d*\s*!NNB", re.I | re.M)
Types = tuple[str, ...]


class CharmmParameters(app.CharmmParameterSet):
    """OpenMM's parameter reader, with a record of the columns and options that it passes over."""

    def __init__(self, files: Sequence[str]) -> None:
        self.files = files
        self.dihedral_periods: dict[Types, set[float]] = {}
        self.improper_periods: dict[Types, float] = {}
        self.options: dict[str, str] = {}
        super().__init__(*files)

    def readParameterFile(self, pfile: Any, permissive: bool = False) -> None:
        lines = list(CharmmFile(pfile) if isinstance(pfile, str) else pfile)
        super().readParameterFile(lines, permissive)
        section = ""
        periods: dict[Types, set[float]] = {}
        text = "\n".join(line.strip().upper() for line in lines).replace("-\n", " ")
        for words in filter(None, map(str.split, text.splitlines())):
            types = min(tuple(words[:4]), tuple(words[3::-1]))
            if words[0].startswith(SECTIONS):
                section = words[0]
                if section.startswith(("NONB", "NBON")):
                    self._read_options(words[1:])
            elif section.startswith(("DIHE", "PHI")):
                periods.setdefault(types, set()).add(float(words[5]))
            elif section.startswith(("IMPR", "IMPH")):
                self.improper_periods[types] = float(words[5]) if words[6:] else 0
        self.dihedral_periods |= periods  # in CHARMM, a later file replaces all of a type's terms

    def _read_options(self, words: list[str]) -> None:
        """CHARMM reads only the first four letters of each."""
        for word, following in itertools.pairwise([*words, ""]):
            if word[:4] in ("CDIE", "RDIE"):
                self.options["dielectric"] = word[:4]
            elif word[:4] in ("EPS", "NBXM", "E14F") and re.fullmatch(r"-?[\d.]+", following):
                self.options[word[:4]] = following


def charmm_problems(file: Path, psf: app.CharmmPsfFile, parameters: CharmmParameters) -> list[str]:
    """The psf must have been given its parameters, as createSystem does."""
    problems = []
    if EXCLUSIONS.search(file.read_text(errors="replace")):
        problems.append(
            f"{file}: the explicit exclusions under !NNB would be ignored. Write the psf without "
            "them, or add them to an OpenMM System and give that as an .xml topology"
        )
    if any(atom.props[:1] == ["1"] for atom in psf.atom_list):
        problems.append(
            f"{file}: !NATOM marks atoms as fixed, and they would move. Set the column after the "
            "mass to 0"
        )
    for stream in (Path(name) for name in parameters.files if name.endswith(".str")):
        if command := COMMAND.search(stream.read_text(errors="replace")):
            problems.append(
                f"{stream}: the command {command[1]} would be ignored. Delete it, and list any "
                "file that it reads under parameters"
            )
    found = _torsion_problems(psf, parameters) + _nonbonded_problems(psf, parameters)
    return problems + [f"{', '.join(parameters.files)}: {problem}" for problem in found]


def _torsion_problems(psf: app.CharmmPsfFile, parameters: CharmmParameters) -> list[str]:
    problems = []
    used = {id(dihedral.dihedral_type) for dihedral in psf.dihedral_parameter_list}
    used |= {id(improper.improper_type) for improper in psf.improper_list}
    for types, terms in parameters.dihedral_types.items():
        if id(terms[0]) not in used:
            continue
        if {term.per for term in terms} != parameters.dihedral_periods[types]:
            problems.append(
                f"DIHEDRALS has {' '.join(types)} in two files, and OpenMM would keep terms that "
                "CHARMM replaces. Delete the earlier lines"
            )
        elif any(term.per == 0 and term.phi_k for term in terms):
            problems.append(
                f"DIHEDRALS gives {' '.join(types)} multiplicity 0, a harmonic term that would be "
                "read as a constant. Make it an improper"
            )
    for types, term in parameters.improper_types.items():
        if id(term) in used and term.k and parameters.improper_periods[types]:
            problems.append(
                f"IMPROPER gives {' '.join(types)} a multiplicity, so it is a cosine, but would be "
                "read as harmonic. Make it a dihedral, in the psf too"
            )
    return problems


def _nonbonded_problems(psf: app.CharmmPsfFile, parameters: CharmmParameters) -> list[str]:
    problems, options = [], parameters.options
    if options.get("dielectric") == "RDIE" or float(options.get("EPS", 1)) != 1:
        problems.append(
            "the dielectric (RDIE or EPS) under NONBONDED would be ignored. Write CDIE EPS 1.0, "
            "and choose an implicit_solvent"
        )
    for name, taken in (("NBXMOD", parameters.nbxmod), ("E14FAC", parameters.e14fac)):
        if name[:4] in options and float(options[name[:4]]) != taken:
            problems.append(f"{name[:4]} under NONBONDED would be ignored. Spell it {name}")
    used = {atom.type.name: atom.type for atom in psf.atom_list}
    if positive := [name for name, kind in used.items() if kind.epsilon > 0]:
        problems.append(
            f"NONBONDED gives {', '.join(positive)} a positive value, which is not a well depth in "
            "CHARMM, but would be read as one. Give the depth, with a minus sign"
        )
    for first, second in parameters.nbfix_types:
        if {first, second} <= used.keys() and second not in used[first].nbfix:
            problems.append(
                f"NBFIX {first} {second} would be ignored, since a MASS line for one of them is "
                "read later. Move it to the last file"
            )
    return problems
