"""OpenMM's GROMACS reader, with a record of the lines that it passes over."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from openmm import app
from openmm.app.gromacstopfile import _replace_defines

TYPE_SECTIONS = {"defaults", "bondtypes", "angletypes", "dihedraltypes", "pairtypes"}
UNDERSTOOD = TYPE_SECTIONS | {
    *("atomtypes", "cmaptypes", "nonbond_params", "moleculetype", "molecules"),
    *("atoms", "bonds", "angles", "dihedrals", "pairs", "exclusions", "cmap"),
}
WITHOUT_ENERGY = {"system", "constrainttypes", "implicitgenbornparams", "implicitsurfaceparams"}
# These sections matter only if their molecule type is used.
OF_A_MOLECULE = re.compile(
    r".*restraintsz?|.*polarization|(virtualsites|dummies).|pairs(nb)?|constraints|settles"
    r"|atoms|bonds|angles|dihedrals|exclusions|cmap"
)
COMMANDS = {"#include", "#define", "#undef", "#ifdef", "#ifndef", "#else", "#endif"}


class GromacsReader(app.GromacsTopFile):
    def __init__(self, file: Path) -> None:
        self.file = file
        self.type_lines: dict[str, list[list[str]]] = defaultdict(list)
        self._findings: dict[tuple[str | None, str], None] = {}
        self._garbled: set[str] = set()
        self._between_molecules = False
        super().__init__(str(file))
        # createSystem overwrites these values with their C6 and C12.
        self.nonbond_params = {
            names: (float(line[3]), float(line[4])) for names, line in self._nonbondTypes.items()
        }

    @property
    def used_types(self) -> dict[str, Any]:
        return {name: self._moleculeTypes[name] for name, count in self._molecules if count}

    @property
    def skipped(self) -> list[str]:
        return [text for owner, text in self._findings if owner is None or owner in self.used_types]

    def _processLine(self, line: str, file: str) -> None:
        text, active = line.partition(";")[0].strip(), all(self._ifStack)
        if text.startswith("#"):
            self._check_command(text, Path(file), active)
        elif active and text and text[0] not in "[*" and self._currentCategory:
            self._check_data(text, file)
        super()._processLine(line, file)
        if self._currentCategory == "intermolecular_interactions":
            self._between_molecules = True
        if active and text.startswith("#define"):
            _, name, *value = text.split()
            # On an indented line, OpenMM takes the end of the name as part of the value.
            if value and self._defines.get(name, "").split() != value:
                self._garbled.add(name)

    def _find(self, text: str, owner: str | None = None) -> None:
        self._findings[owner, text] = None

    def _check_command(self, text: str, file: Path, active: bool) -> None:
        command, *rest = text.split()
        if not active:
            if command == "#undef" and rest and rest[0] in self._defines:
                self._find(f"{file}: OpenMM obeys `{text}` even in an inactive branch. Delete it")
        elif command not in COMMANDS:
            self._find(
                f"{file}: OpenMM skips `{text}`. Delete it, or write it as one of "
                f"{', '.join(sorted(COMMANDS))}. A comment starts with a semicolon"
            )
        elif command == "#include":
            name = text.removeprefix(command).strip(' \t"<>')
            places = (Path(folder, name) for folder in self._includeDirs)
            taken, meant = next(filter(Path.is_file, places), None), file.parent / name
            if taken and meant.is_file() and taken.read_bytes() != meant.read_bytes():
                self._find(
                    f"{file}: `{text}` means {meant} to GROMACS, but {taken} to OpenMM. "
                    "Rename one of them"
                )

    def _check_data(self, text: str, file: str) -> None:
        section = self._currentCategory
        name = re.sub("[-_]", "", section.lower())  # as GROMACS compares them
        in_molecule = self._currentMoleculeType and OF_A_MOLECULE.fullmatch(name)
        owner = self._currentMoleculeType.name if in_molecule else None
        for macro in self._garbled.intersection(text.split()):
            self._find(
                f"{file}: [ {section} ] uses {macro}, whose #define OpenMM misreads because it is "
                "indented. Remove the indentation",
                owner,
            )
        if self._between_molecules:
            self._find(
                f"{file}: OpenMM does not apply [ intermolecular_interactions ]. Move its terms "
                "into the molecule's own sections, or delete it"
            )
        elif section in TYPE_SECTIONS:
            self.type_lines[section].append(_replace_defines(text, self._defines).split())
        elif section == "moleculetype" and (again := text.split()[0]) in self._moleculeTypes:
            self._find(f"{file}: [ moleculetype ] {again} is defined twice. Keep one", again)
        elif section not in UNDERSTOOD and name not in WITHOUT_ENERGY:
            self._find(f"{file}: [ {section} ] would be ignored. {_remedy(name)}", owner)


def _remedy(name: str) -> str:
    if spelling := next((known for known in UNDERSTOOD if known.replace("_", "") == name), None):
        return f"Spell it [ {spelling} ]"
    if name in ("constraints", "settles"):
        return "Every bond is flexible here, so give those bonds force constants under [ bonds ]"
    if name == "positionrestraints":
        return "Position restraints are not supported. Delete it, or put it in an inactive #ifdef"
    return (
        "Delete it to sample without its terms, or add them to an OpenMM System and give that "
        "as an .xml topology"
    )
