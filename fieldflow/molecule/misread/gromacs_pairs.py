"""Pairs of atoms whose nonbonded energy differs between GROMACS and OpenMM.

GROMACS excludes pairs within nrexcl bonds, and then adds those under [ pairs ]. OpenMM starts
from scaled 1-4 pairs whatever the file says, so the two agree only for the usual topologies.
"""

import math
from collections import defaultdict
from typing import Any

import networkx as nx
import numpy as np
import openmm

from fieldflow.molecule.misread.gromacs_reader import GromacsReader
from fieldflow.molecule.parameters import plain

Pair = tuple[int, int]


def pair_problems(top: GromacsReader, molecule: Any, system: openmm.System) -> list[str]:
    graph = nx.Graph(_pair(*line[:2]) for line in molecule.bonds)
    near = nx.all_pairs_shortest_path_length(graph, molecule.nrexcl)
    excluded = {(first, second) for first, others in near for second in others if first < second}
    excluded |= {_pair(line[0], other) for line in molecule.exclusions for other in line[1:]}
    listed = defaultdict(list)
    for line in molecule.pairs:
        listed[_pair(*line[:2])].append(line[3:5])
    terms, exceptions, wrong = _Terms(top, molecule), _exceptions(system), defaultdict(list)
    for pair in sorted(excluded | listed.keys() | exceptions.keys()):
        meant = np.zeros(3) if pair in excluded else terms.ordinary(pair)
        meant += sum(terms.listed(pair, values) for values in listed[pair])
        if not np.allclose(exceptions.get(pair, terms.ordinary(pair)), meant, 1e-6, 0):
            wrong[_cause(molecule.nrexcl, len(listed[pair]), pair in excluded)].append(pair)
    return [
        f"{top.file}: OpenMM would give another energy than GROMACS to the atoms {pairs[0][0]} "
        f"and {pairs[0][1]} (such pairs: {len(pairs)}), since {cause}"
        for cause, pairs in wrong.items()
    ]


def _cause(nrexcl: int, listings: int, excluded: bool) -> str:
    if nrexcl != 3:
        return (
            f"[ moleculetype ] has nrexcl {nrexcl}. Set it to 3, list the 1-4 pairs under "
            "[ pairs ], and list any further pairs to leave out under [ exclusions ]"
        )
    if listings > 1:
        return "[ pairs ] lists them more than once. Keep one line"
    if not excluded:
        return (
            "GROMACS does not exclude them, and OpenMM does for [ pairs ] and for the ends of "
            "angles and dihedrals. List them under [ exclusions ] too, or delete that term"
        )
    if not listings:
        return (
            "they are missing from [ pairs ]. Add them there, or to [ exclusions ] if they "
            "should not interact"
        )
    return (
        "it takes other values from [ pairtypes ] or [ nonbond_params ]. Write the two "
        "Lennard-Jones parameters on their line of [ pairs ]"
    )


def _pair(first: str | int, second: str | int) -> Pair:
    return min(int(first), int(second)), max(int(first), int(second))


def _c6_c12(sigma: float, epsilon: float) -> tuple[float, float]:
    return 4 * epsilon * max(sigma, 0) ** 6, 4 * epsilon * sigma**12


class _Terms:
    """The product of charges, C6 and C12 that GROMACS gives to atoms counted from 1."""

    def __init__(self, top: GromacsReader, molecule: Any) -> None:
        self.top, self.rule = top, top._defaults[1]
        self.types = dict(enumerate((line[1] for line in molecule.atoms), 1))
        self.charges = {
            number: float(line[6] if line[6:] else top._atomTypes[line[1]][4])
            for number, line in enumerate(molecule.atoms, 1)
        }
        self.pair_types = {frozenset(line[:2]): line[3:5] for line in top.type_lines["pairtypes"]}

    def ordinary(self, pair: Pair) -> np.ndarray:
        names = tuple(sorted(self.types[atom] for atom in pair))
        if names in self.top.nonbond_params:
            return self._with_charges(pair, *self.top.nonbond_params[names])
        (v1, w1), (v2, w2) = (map(float, self.top._atomTypes[name][6:8]) for name in names)
        mixed = (v1 + v2) / 2 if self.rule == "2" else math.sqrt(abs(v1 * v2))
        return self._with_charges(pair, mixed, math.sqrt(abs(w1 * w2)))

    def listed(self, pair: Pair, values: list[str]) -> np.ndarray:
        lennard_jones, coulomb = map(float, self.top._defaults[3:5])
        if len(values) < 2:
            values = self.pair_types.get(frozenset(self.types[atom] for atom in pair), [])
        if values:
            return self._with_charges(pair, *map(float, values)) * (coulomb, 1, 1)
        return self.ordinary(pair) * (coulomb, lennard_jones, lennard_jones)

    def _with_charges(self, pair: Pair, v: float, w: float) -> np.ndarray:
        product = self.charges[pair[0]] * self.charges[pair[1]]
        return np.array([product, *((v, w) if self.rule == "1" else _c6_c12(v, w))])


def _exceptions(system: openmm.System) -> dict[Pair, np.ndarray]:
    """The same three numbers for each pair that the System treats specially."""
    found = {}
    for force in system.getForces():
        if isinstance(force, openmm.NonbondedForce):
            for index in range(force.getNumExceptions()):
                first, second, product, *shape = map(plain, force.getExceptionParameters(index))
                found[_pair(first + 1, second + 1)] = np.array([product, *_c6_c12(*shape)])
    for force in system.getForces():
        if force.getName() == "LennardJonesExceptions":
            for first, second, values in map(force.getBondParameters, range(force.getNumBonds())):
                found[_pair(first + 1, second + 1)][1:] += values
    return found
