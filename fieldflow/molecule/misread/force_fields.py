"""Mistakes in users' own force-field files that OpenMM passes over."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import openmm
from openmm.app import forcefield

from fieldflow.molecule.includes import with_includes
from fieldflow.molecule.scope import Model, label, topology_graph

READ_ONCE = ("AtomTypes", "Residues", "Patches")
NOT_FORCES = {*READ_ONCE, "Info", "Include", "Script", "InitializationScript"}
ENTRIES = {
    "HarmonicBondForce": {"Bond"},
    "HarmonicAngleForce": {"Angle"},
    "PeriodicTorsionForce": {"Proper", "Improper"},
    "RBTorsionForce": {"Proper", "Improper"},
    "CMAPTorsionForce": {"Map", "Torsion"},
    "NonbondedForce": {"Atom", "UseAttributeFromResidue"},
    "LennardJonesForce": {"Atom", "NBFixPair", "UseAttributeFromResidue"},
}
OTHER_ANGLE_FORCES = (openmm.CustomAngleForce, openmm.CustomCompoundBondForce)


def force_field_problems(files: Sequence[str], model: Model) -> list[str]:
    """The files must have been loaded, since their scripts may teach OpenMM further tags."""
    own = with_includes(path for path in map(Path, files) if path.is_file())
    problems = [f"{file}: {problem}" for file in own for problem in _tag_problems(file)]
    if own and (angles := _angles_without_terms(model)):
        problems.append(
            f"{', '.join(files)}: <HarmonicAngleForce> has no term for {angles[0]} (such angles: "
            f"{len(angles)}), so it would bend freely. Add an <Angle> whose k is not zero"
        )
    return problems


def _tag_problems(file: Path) -> list[str]:
    root = ElementTree.parse(file).getroot()
    known = NOT_FORCES | forcefield.parsers.keys()
    # A tag with no entries and no attributes is a remark.
    unknown = [tag.tag for tag in root if tag.tag not in known and (len(tag) or tag.attrib)]
    for force in (tag for tag in root if tag.tag in ENTRIES):
        unknown += [f"{force.tag}><{e.tag}" for e in force if e.tag not in ENTRIES[force.tag]]
    return [
        f"OpenMM does not know <{name}>, and would ignore it. Correct its name, or delete it"
        for name in dict.fromkeys(unknown)
    ] + [
        f"OpenMM would read only the first <{name}>. Merge them"
        for name in READ_ONCE
        if len(root.findall(name)) > 1
    ]


def _angles_without_terms(model: Model) -> list[str]:
    forces = model.system.getForces()
    if any(isinstance(force, OTHER_ANGLE_FORCES) for force in forces):
        return []
    harmonic = [force for force in forces if isinstance(force, openmm.HarmonicAngleForce)]
    held = {tuple(f.getAngleParameters(i)[:3]) for f in harmonic for i in range(f.getNumAngles())}
    graph, atoms = topology_graph(model.topology), list(model.topology.atoms())
    return [
        " - ".join(label(atoms[atom]) for atom in (first, centre, last))
        for centre in graph
        for first, last in itertools.combinations(graph[centre], 2)
        if held and not held & {(first, centre, last), (last, centre, first)}
    ]
