"""A molecule's mirror symmetry.

The target keeps the handedness of every labelled centre, even that of a CH2 group. So a mirror
image lies in it only once like atoms have exchanged labels in a way that restores them all.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import islice

import networkx as nx
import torch
from torch import Tensor

from fieldflow.molecule.geometry import atom_indices, dihedral, signed_volume
from fieldflow.molecule.mechanics import Mechanics

PROBES, RELABELLINGS = 16, 8
MOST_DEAD_ENDS = 200
# Force fields order an improper's atoms arbitrarily, and round the charges of like atoms apart.
ASYMMETRY, ASYMMETRY_OF_STRAIN = 1.0, 0.01  # in kT, and as a share of the energy above the minimum

Colours = list[int]
"""Of the molecule's atoms and then of its mirror image's. Only like colours can be matched."""


def mirror_labels(mechanics: Mechanics, forms: Callable[[], Tensor]) -> list[int] | None:
    """The order of a mirror image's atoms that has the same stereochemistry and energy, if any.

    `forms` gives offsets from the reference to try. Only a possible symmetry asks for them.
    """
    reference = mechanics.coordinates(mechanics.coordinates.reference[None])
    for labels in islice(_Matching(mechanics, reference).relabellings(), RELABELLINGS):
        probes = _probes(mechanics, forms())
        energy = mechanics.energy(probes)
        strain = (energy - mechanics.energy(reference)).abs()
        change = (mechanics.energy(-probes[labels]) - energy).abs()
        if (change < ASYMMETRY * mechanics.kt + ASYMMETRY_OF_STRAIN * strain).all():
            return labels
    return None


def mirrored(mechanics: Mechanics, labels: list[int], points: Tensor) -> Tensor:
    """Images of equal energy. Their log densities differ a little, by that of the Jacobian."""
    coordinates = mechanics.coordinates
    return coordinates.inverse(-coordinates(points.to(coordinates.reference))[labels]).to(points)


def _probes(mechanics: Mechanics, offsets: Tensor) -> Tensor:
    """Slightly shaken geometries, half of them with their bonds turned at random."""
    coordinates, generator = mechanics.coordinates, torch.Generator().manual_seed(0)
    noise = torch.randn(PROBES, len(mechanics.scales), generator=generator, dtype=torch.float64)
    # Each form is probed twice, and shaken little, since the scales are those of one form.
    offsets = offsets[torch.arange(PROBES) // 2 % len(offsets)]
    points = coordinates.reference + offsets + 0.3 * noise @ mechanics.scales
    turns = torch.rand(PROBES // 2, len(coordinates.turning), generator=generator)
    points[::2, coordinates.turning] += 2 * math.pi * turns
    return coordinates(points)


class _Matching:
    """Matches a molecule to its mirror image: pair two atoms, see what follows, and go on.

    Handedness is a part of each atom's colour, so most chiral molecules fail before any choice.
    """

    def __init__(self, mechanics: Mechanics, positions: Tensor) -> None:
        self.graph, self.stereo = mechanics.graph, mechanics.stereo
        self.size, self.dead_ends = len(self.graph), 0
        self.neighbours = [list(self.graph[atom]) for atom in range(self.size)]
        self.is_right = cache(lambda *four: bool(signed_volume(positions, _column(four)) > 0))
        self.is_cis = cache(lambda *four: bool(dihedral(positions, _column(four)).cos() > 0))
        # Choices within rings can fail, so they come before those among hydrogens, which cannot.
        core = nx.k_core(self.graph, 2)
        self.order = sorted(self.graph, key=lambda a: (a not in core, -self.graph.degree[a], a))

    def relabellings(self, colours: Colours | None = None) -> Iterator[list[int]]:
        colours = self._refined(colours or 2 * [self.graph.nodes[a]["z"] for a in range(self.size)])
        own, image = colours[: self.size], colours[self.size :]
        if (counts := Counter(own)) != Counter(image):
            self.dead_ends += 1
            return
        atom = next((atom for atom in self.order if counts[own[atom]] > 1), None)
        if atom is None:
            yield [image.index(colour) for colour in own]
            return
        partners = [other for other, colour in enumerate(image) if colour == own[atom]]
        for partner in sorted(partners, key=lambda other: other != atom):
            if self.dead_ends < MOST_DEAD_ENDS:
                paired = colours.copy()
                paired[atom] = paired[self.size + partner] = max(colours) + 1
                yield from self.relabellings(paired)

    def _refined(self, colours: Colours) -> Colours:
        """Split colours by their surroundings, until none splits."""
        while True:
            own, image = colours[: self.size], colours[self.size :]
            views = self._views(own, mirror=False) + self._views(image, mirror=True)
            numbers = {view: number for number, view in enumerate(dict.fromkeys(views))}
            if len(numbers) == len(set(colours)):
                return colours
            colours = [numbers[view] for view in views]

    def _views(self, colours: Colours, mirror: bool) -> list[Hashable]:
        """Each atom's colour, its neighbours', and what stereochemistry those make plain."""

        def ranked(atoms: Sequence[int]) -> list[int]:
            distinct = len({colours[atom] for atom in atoms}) == len(atoms)
            return sorted(atoms, key=colours.__getitem__) if distinct else []

        marks: list[set[Hashable]] = [set() for _ in colours]
        for centre in self.stereo.centres:
            if corners := ranked(self.neighbours[centre]):
                marks[centre].add(self.is_right(*[centre, *corners][-4:]) != mirror)
        for bond in self.stereo.bonds:
            near, far = (ranked([a for a in self.neighbours[end] if a not in bond]) for end in bond)
            if near and far:
                for end, other in (bond, bond[::-1]):
                    marks[end].add((colours[other], self.is_cis(near[0], *bond, far[0])))
        return [
            (colour, tuple(sorted(colours[atom] for atom in around)), frozenset(mark))
            for colour, around, mark in zip(colours, self.neighbours, marks, strict=True)
        ]


def _column(atoms: Sequence[int]) -> Tensor:
    return atom_indices([atoms], 4)
