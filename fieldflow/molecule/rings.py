"""The forms of each flexible ring, found by driving its torsions over the barriers.

Heat cannot be relied on for this: a seven-membered ring may keep its fold at 2400 K.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import numpy as np
import openmm
import torch
from torch import Tensor

from fieldflow.molecule.coordinates import wrap
from fieldflow.molecule.energy import WITHOUT_ENERGY
from fieldflow.molecule.geometry import atom_indices, dihedral
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.parameters import context_of, plain
from fieldflow.molecule.stereo import is_pyramid, open_bonds, torsion_about

FLAT = math.radians(10)  # no torsion of a flat ring is larger
SAME_FORM = math.radians(20)  # no torsion differs by more within one form
HIGHEST = 20.0  # in kT above the best form
LARGEST_SUBSTITUENT = 20  # in atoms: to turn a larger one is to refold the molecule
SMALLEST_FLIP = 0.04  # nm
DRIVING_STIFFNESS = 1000.0  # kJ / mol / rad^2
DRIVING_STEPS, RELAXING_STEPS, RELAXED = 60, 400, 0.2  # the last is a force, in kJ / mol / nm
# The search ends after this many trials, and sooner where the pairs of atoms make them slow.
MOST_TRIALS, TRIALS_TIMES_PAIRS = 600, 200_000
SOLVENTS = (openmm.GBSAOBCForce, openmm.CustomGBForce)

Goal = dict[tuple[int, ...], float]
"""The dihedrals to drive, and where to."""


class Form(NamedTuple):
    positions: Tensor
    energy: float
    """In kT."""


@dataclass(frozen=True)
class Site:
    """Flexible rings that share atoms, with their amines, or else one amine outside them."""

    rings: list[list[int]]
    amines: list[tuple[int, ...]]
    """Each as three neighbours and the nitrogen, a dihedral that changes sign as it inverts."""
    substituents: list[tuple[int, ...]]
    """The torsions that turn small groups on the rings."""

    @property
    def atoms(self) -> set[int]:
        return {atom for ring in self.rings for atom in ring} | {four[3] for four in self.amines}

    @property
    def dihedrals(self) -> list[tuple[int, ...]]:
        return [four for ring in self.rings for four in _around(ring)] + self.amines

    @property
    def folds(self) -> bool:
        return any(len(ring) > 5 for ring in self.rings)

    def is_new(self, form: Form, known: list[Form]) -> bool:
        angles = measure(torch.cat([f.positions for f in (form, *known)], 2), self.dihedrals)
        return not are_alike(angles[:, :1], angles[:, 1:]).any()

    def mirrors(self, positions: Tensor) -> Iterator[Goal]:
        """All the rings at once, each alone, and each amine."""
        groups = [_around(ring) for ring in self.rings]
        if len(groups) > 1:
            groups.insert(0, [four for group in groups for four in group])
        for group in groups + [[amine] for amine in self.amines]:
            yield dict(zip(group, (-measure(positions, group)[:, 0]).tolist(), strict=True))

    def rotamers(self, positions: Tensor) -> Iterator[Goal]:
        """A substituent often lies another way in another form."""
        for four in self.substituents:
            for turn in (1, -1):
                yield {four: measure(positions, [four]).item() + turn * 2 * math.pi / 3}

    def flips(self, positions: Tensor) -> Iterator[Goal]:
        """Each corner of each ring, taken through the plane of the four atoms beside it."""
        for ring in self.rings:
            for index, corner in enumerate(ring):
                beside = positions[[ring[(index + i) % len(ring)] for i in (-2, -1, 1, 2)], :, 0]
                normal = torch.linalg.svd(beside - beside.mean(0)).Vh[-1]
                height = (positions[corner, :, 0] - beside.mean(0)) @ normal
                moved = positions.clone()
                beyond = height.abs().clamp(min=SMALLEST_FLIP).copysign(height)
                moved[corner, :, 0] -= (height + beyond) * normal
                group = _around(ring)
                yield dict(zip(group, measure(moved, group)[:, 0].tolist(), strict=True))


def flexible_sites(graph: nx.Graph, positions: Tensor) -> list[Site]:
    """None if no ring is flexible, for heat alone inverts amines."""
    rings = [
        ring
        for ring in _smallest_rings(graph)
        if len(ring) > 3
        if len(ring) > 6
        or any(graph.degree[atom] == 4 for atom in ring)
        or measure(positions, _around(ring)).abs().max() > FLAT
    ]
    if not rings:
        return []
    amines = [a for a in graph if graph.nodes[a]["z"] == 7 and is_pyramid(graph, positions, a)]
    joined = nx.compose_all([*map(nx.cycle_graph, rings), nx.empty_graph(amines)])
    return [
        Site(
            [ring for ring in rings if ring[0] in atoms],
            [(*sorted(graph[atom]), atom) for atom in amines if atom in atoms],
            list(_substituents(graph, atoms)),
        )
        for atoms in sorted(nx.connected_components(joined), key=min)
    ]


def measure(positions: Tensor, dihedrals: Sequence[Sequence[int]]) -> Tensor:
    return dihedral(positions, atom_indices(dihedrals, 4))


def are_alike(angles: Tensor, others: Tensor) -> Tensor:
    """Whether these dihedrals, (dihedrals, 1), make the same form as each of the others."""
    return (wrap(angles - others).abs() < SAME_FORM).all(0)


class FormSearch:
    """Drives dihedrals to a goal and lets go. Substituents follow, and keep their handedness."""

    def __init__(
        self, system: openmm.System, mechanics: Mechanics, sites: list[Site], positions: Tensor
    ) -> None:
        self.mechanics, self.noise = mechanics, np.random.default_rng(0)
        self.dihedrals = [four for site in sites for four in site.dihedrals]
        self.drive = openmm.CustomTorsionForce(
            "stiffness * gap^2 / 2; gap = atan2(sin(theta - goal), cos(theta - goal))"
        )
        self.drive.addPerTorsionParameter("stiffness")
        self.drive.addPerTorsionParameter("goal")
        self.driven = self.dihedrals + [four for site in sites for four in site.substituents]
        for four in self.driven:
            self.drive.addTorsion(*four, [0.0, 0.0])
        self.context = context_of([*_without_solvent(system), self.drive], len(positions))
        pairs = len(positions) ** 2 // 2
        self.trials = 0
        self.held: Goal = {}
        self.trials_per_site = min(MOST_TRIALS, TRIALS_TIMES_PAIRS // pairs) // len(sites)
        self.start = self._relaxed(positions, {}) or Form(positions, self._energy(positions))

    def forms(self, site: Site) -> tuple[list[Form], bool]:
        """The site's forms, lowest first, and whether the search ran its course.

        The lowest forms are tried first, and every mirror of them before any corner.
        """
        # The other sites are held, or their changes would pass for a part of this one's.
        held = [four for four in self.dihedrals if four not in site.dihedrals]
        self.held = dict(zip(held, measure(self.start.positions, held)[:, 0].tolist(), strict=True))
        limit = self.trials + self.trials_per_site
        found = [self._best_rotamer(site, self.start)]
        waiting = [(found[0], site.mirrors), (found[0], site.flips)]
        while waiting:
            waiting.sort(key=lambda entry: (entry[1] == site.flips, entry[0].energy))
            origin, goals = waiting.pop(0)
            for goal in goals(origin.positions):
                form = self._relaxed(origin.positions, goal)
                if form and site.is_new(form, found):
                    form = self._best_rotamer(site, form)
                    if form.energy <= min(other.energy for other in found) + HIGHEST:
                        found.append(form)
                        waiting += [(form, site.mirrors), (form, site.flips)]
            if self.trials >= limit:
                break
        found.sort(key=lambda form: form.energy)
        return [form for form in found if form.energy <= found[0].energy + HIGHEST], not waiting

    def _best_rotamer(self, site: Site, form: Form) -> Form:
        for goal in site.rotamers(form.positions):
            turned = self._relaxed(form.positions, goal)
            if turned and turned.energy < form.energy and not site.is_new(turned, [form]):
                form = turned
        return form

    def _relaxed(self, positions: Tensor, goal: Goal) -> Form | None:
        """None if the way there changes the stereochemistry."""
        self.trials += 1
        for driven, steps in [(goal | self.held, DRIVING_STEPS), (self.held, RELAXING_STEPS)]:
            for index, four in enumerate(self.driven):
                values = [DRIVING_STIFFNESS, driven[four]] if four in driven else [0.0, 0.0]
                self.drive.setTorsionParameters(index, *four, values)
            self.drive.updateParametersInContext(self.context)
            # The noise takes atoms off saddle points, such as a boat.
            shaken = positions[..., 0].numpy() + self.noise.normal(0, 0.001, positions.shape[:2])
            self.context.setPositions(shaken)
            openmm.LocalEnergyMinimizer.minimize(self.context, RELAXED, steps)
            state = self.context.getState(positions=True)
            positions = torch.tensor(plain(state.getPositions(asNumpy=True)))[..., None]
        is_same_isomer = self.mechanics.stereo(positions)
        return Form(positions, self._energy(positions)) if is_same_isomer else None

    def _energy(self, positions: Tensor) -> float:
        self.context.setPositions(positions[..., 0].numpy())
        return plain(self.context.getState(energy=True).getPotentialEnergy()) / self.mechanics.kt


def _without_solvent(system: openmm.System) -> Iterator[openmm.Force]:
    """An implicit solvent is slow and mostly screens the charges, so both are left out."""
    is_screened = any(isinstance(force, SOLVENTS) for force in system.getForces())
    for force in system.getForces():
        if isinstance(force, SOLVENTS + WITHOUT_ENERGY):
            continue
        force = copy.deepcopy(force)
        if is_screened and isinstance(force, openmm.NonbondedForce):
            for atom in range(force.getNumParticles()):
                force.setParticleParameters(atom, 0.0, *force.getParticleParameters(atom)[1:])
            for pair in range(force.getNumExceptions()):
                first, second, _, *rest = force.getExceptionParameters(pair)
                force.setExceptionParameters(pair, first, second, 0.0, *rest)
        yield force


def _smallest_rings(graph: nx.Graph) -> list[list[int]]:
    """The shortest ring through each bond, with its atoms in order."""
    cyclic = nx.Graph(graph.edges)
    cyclic.remove_edges_from(list(nx.bridges(graph)))
    rings: dict[frozenset[int], list[int]] = {}
    for bond in sorted(cyclic.edges):
        ring = nx.shortest_path(nx.restricted_view(cyclic, [], [bond]), *bond)
        rings.setdefault(frozenset(ring), ring)
    return list(rings.values())


def _substituents(graph: nx.Graph, atoms: set[int]) -> Iterator[tuple[int, ...]]:
    """Groups that end at once, such as a methyl, find their own way."""
    for bond in open_bonds(graph):
        for inner, outer in (bond, bond[::-1]):
            if inner in atoms:
                group = nx.node_connected_component(nx.restricted_view(graph, [inner], []), outer)
                if graph.degree[outer] < len(group) <= LARGEST_SUBSTITUENT:
                    yield torsion_about(graph, inner, outer)


def _around(ring: list[int]) -> list[tuple[int, ...]]:
    return [tuple((ring + ring)[start : start + 4]) for start in range(len(ring))]
