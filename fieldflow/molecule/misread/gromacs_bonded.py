"""Bonded terms to which GROMACS and OpenMM give different parameters."""

import copy
from collections import Counter
from typing import Any
from xml.etree import ElementTree

import openmm

from fieldflow.molecule.misread.gromacs_reader import GromacsReader

ATOMS = {"bonds": 2, "pairs": 2, "angles": 3, "dihedrals": 4}
# The number of parameters by section and function, where it is not two.
PARAMETERS = {("angles", "5"): 4, ("dihedrals", "3"): 6, ("dihedrals", "5"): 4}
PARAMETERS |= {("dihedrals", function): 3 for function in "149"}
Line = list[str]


def column_problems(top: GromacsReader, molecule: Any) -> list[str]:
    """OpenMM skips a second state's columns, and all of a line's parameters if it has too few."""
    found: dict[str, tuple[Line, str]] = {}
    two_states = "has a B state, which would be ignored. Keep only the columns of one state"
    for line in molecule.atoms:
        if line[8:9] not in ([], line[1:2]) or not _repeats(line[9:10], line[6:7]):
            found.setdefault("atoms", (line, two_states))
    for section, atoms in ATOMS.items():
        for line in getattr(molecule, section):
            count, given = PARAMETERS.get((section, line[atoms]), 2), line[atoms + 1 :]
            if 0 < len(given) < count:
                problem = f"needs {count} parameters or none. Complete it, or #define its macro"
                found.setdefault(section, (line, problem))
            elif not _repeats(given[count : 2 * count], given):
                found.setdefault(section, (line, two_states))
    return [
        f"{top.file}: the line `{' '.join(line)}` of [ {section} ] {problem}"
        for section, (line, problem) in found.items()
    ]


def _repeats(second: Line, first: Line) -> bool:
    try:
        return all(float(b) == float(a) for a, b in zip(first, second, strict=False))
    except ValueError:
        return True  # a remark with no semicolon, which both programs skip


def lookup_problems(top: GromacsReader, molecule: Any, options: dict[str, Any]) -> list[str]:
    """Write GROMACS's choice of parameters on each line, and see whether the System changes."""
    explicit = copy.copy(molecule)
    types = [top._atomTypes[atom[1]][1] or atom[1] for atom in molecule.atoms]
    for section in ("bonds", "angles", "dihedrals"):
        atoms, lines = ATOMS[section], []
        table = _table(top.type_lines[f"{section[:-1]}types"], atoms)
        for line in getattr(molecule, section):
            if line[atoms + 1 :]:
                lines.append(line)
                continue
            names = tuple(types[int(atom) - 1] for atom in line[:atoms])
            lines += [line + values for values in _best(table.get(_family(line, atoms), {}), names)]
        setattr(explicit, section, lines)
    ours, theirs = (_terms(top, version, options) for version in (molecule, explicit))
    if not (differing := sorted({atoms for atoms, _ in (ours - theirs) + (theirs - ours)})):
        return []
    kind = {2: "bond", 3: "angle", 4: "dihedral"}[len(differing[0])]
    return [
        f"{top.file}: OpenMM would take other [ {kind}types ] than GROMACS does for the atoms "
        f"{' '.join(map(str, differing[0]))} ({len(differing)} such terms). Remove repeated or "
        f"overlapping types, or write the parameters on the lines of [ {kind}s ]"
    ]


def _family(line: Line, atoms: int) -> str:
    """Dihedral functions 1 and 9 share their types."""
    return "1" if line[atoms] == "9" else line[atoms]


def _table(lines: list[Line], atoms: int) -> dict[str, dict[tuple[str, ...], list[Line]]]:
    """Parameters by function and atom types.

    A later line replaces an earlier one. With function 9, adjacent lines add up, and a repetition
    further on is dropped.
    """
    previous: Line = []
    table: dict[str, dict[tuple[str, ...], list[Line]]] = {}
    for line in lines:
        if atoms == 4 and len(line[2]) == 1 and line[2].isdigit():
            # Two types stand for an improper's outer atoms, or a proper's inner ones.
            ends = [line[0], "X", "X", line[1]] if line[2] == "2" else ["X", *line[:2], "X"]
            line = ends + line[2:]
        names, values = tuple(line[:atoms]), line[atoms + 1 :]
        terms = table.setdefault(_family(line, atoms), {}).setdefault(min(names, names[::-1]), [])
        if line[atoms] != "9":
            terms.clear()
        if line[:atoms] == previous[:atoms] or not any(_repeats(values, term) for term in terms):
            terms.append(values)
        previous = line
    return table


def _best(table: dict[tuple[str, ...], list[Line]], names: tuple[str, ...]) -> list[Line]:
    """The first of the matches with the fewest wildcards."""
    if exact := table.get(min(names, names[::-1])):
        return exact
    matches = [
        key
        for key in table
        for order in (names, names[::-1])
        if "X" in key and all(a in (b, "X") for a, b in zip(key, order, strict=True))
    ]
    return table[min(matches, key=lambda key: key.count("X"))] if matches else []


def _terms(top: GromacsReader, molecule: Any, options: dict[str, Any]) -> Counter[Any]:
    """Each bonded term, as its atoms counted from 1 and its parameters."""
    alone = copy.copy(top)
    alone._moleculeTypes, alone._molecules = {molecule.name: molecule}, [(molecule.name, 1)]
    alone._nonbondTypes = {}
    alone._genpairs = True  # the pairs are compared elsewhere
    system = ElementTree.fromstring(openmm.XmlSerializer.serialize(alone.createSystem(**options)))
    return Counter(
        (
            tuple(int(tag.attrib[p]) + 1 for p in ("p1", "p2", "p3", "p4") if p in tag.attrib),
            tuple(tag.attrib.items()),
        )
        for tag in system.iter()
        if tag.tag in ("Bond", "Angle", "Torsion") and "p1" in tag.attrib
    )
