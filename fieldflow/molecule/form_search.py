"""The forms of each flexible ring, found by driving its torsions over the barriers.

Heat cannot be relied on for this: a seven-membered ring may keep its fold at 2400 K.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.circle import wrap
from fieldflow.molecule.geometry import atom_indices, dihedral
from fieldflow.molecule.mechanics import Mechanics
from fieldflow.molecule.minimiser import minimised
from fieldflow.molecule.rings import Goal, Site, are_alike, measure, reflected

HIGHEST = 20.0  # in kT above the best form
DRIVING_STIFFNESS, HOLDING_STIFFNESS = 1000.0, 50.0  # kJ / mol / rad^2
DRIVING_ROUNDS, RELAXING_ROUNDS = (15, 25), (15, 25, 60)
SHAKE = 0.001  # nm, which takes atoms off saddle points such as a boat
# The search ends after this many trials, and sooner where the pairs of atoms make them slow.
MOST_TRIALS, TRIALS_TIMES_PAIRS = 1200, 600_000
FORMS_AT_ONCE = 4


class Form(NamedTuple):
    positions: Tensor
    energy: float
    """In kT."""


class FormSearch:
    """Drives dihedrals to a goal and lets go. Substituents follow, and keep their handedness."""

    def __init__(self, mechanics: Mechanics, sites: list[Site], positions: Tensor) -> None:
        self.mechanics, self.generator = mechanics, torch.Generator().manual_seed(0)
        self.dihedrals = [four for site in sites for four in site.dihedrals]
        self.driven = self.dihedrals + [four for site in sites for four in site.substituents]
        self.atoms = atom_indices(self.driven, 4)
        pairs = len(positions) ** 2 // 2
        self.trials, self.held = 0, Goal()
        self.trials_per_site = min(MOST_TRIALS, TRIALS_TIMES_PAIRS // pairs) // len(sites)
        given = Form(positions, mechanics.energy(positions).item() / mechanics.kt)
        self.start = next(iter(self._relaxed([(given, {})])), given)

    def forms(self, site: Site) -> tuple[list[Form], bool]:
        """The site's forms, lowest first, and whether the search ran its course.

        The lowest forms are tried first, and every mirror of them before any corner.
        """
        # The other sites are held, or their changes would pass for a part of this one's.
        held = [four for four in self.dihedrals if four not in site.dihedrals]
        self.held = dict(zip(held, measure(self.start.positions, held)[:, 0].tolist(), strict=True))
        limit = self.trials + self.trials_per_site
        found = self._best_rotamers(site, [self.start])
        waiting = [(found[0], site.mirrors), (found[0], site.flips)]
        while waiting and self.trials < limit:
            waiting.sort(key=lambda entry: (entry[1] == site.flips, entry[0].energy))
            taken, waiting = waiting[:FORMS_AT_ONCE], waiting[FORMS_AT_ONCE:]
            trials = [(form, goal) for form, goals in taken for goal in goals(form.positions)]
            trials += [(self._reflected(f), {}) for f, goals in taken if goals == site.mirrors]
            new: list[Form] = []
            for form in sorted(self._relaxed(trials), key=lambda form: form.energy):
                if _is_new(site, form, found + new):
                    new.append(form)
            for form in self._best_rotamers(site, new):
                if form.energy <= min(other.energy for other in found) + HIGHEST:
                    found.append(form)
                    waiting += [(form, site.mirrors), (form, site.flips)]
        found.sort(key=lambda form: form.energy)
        return [form for form in found if form.energy <= found[0].energy + HIGHEST], not waiting

    def floors(self, site: Site, positions: Tensor) -> Tensor:
        """These geometries, relaxed while the site's dihedrals are held loosely where they are."""
        angles = measure(positions, site.dihedrals).T.tolist()
        goals = [dict(zip(site.dihedrals, own, strict=True)) for own in angles]
        return self._minimised(positions, goals, RELAXING_ROUNDS, HOLDING_STIFFNESS)

    def _reflected(self, form: Form) -> Form:
        """Driving can leave a substituent on the wrong side of its neighbours. This cannot."""
        graph, centres = self.mechanics.graph, self.mechanics.stereo.centres
        return form._replace(positions=reflected(graph, centres, form.positions))

    def _best_rotamers(self, site: Site, forms: list[Form]) -> list[Form]:
        """Each form, or the same form with one substituent turned if that is lower."""
        trials = ((form, goal) for form in forms for goal in site.rotamers(form.positions))
        turned = self._relaxed(trials)
        rivals = ([other for other in turned if not _is_new(site, other, [form])] for form in forms)
        return [
            min([form, *others], key=lambda form: form.energy)
            for form, others in zip(forms, rivals, strict=True)
        ]

    def _relaxed(self, trials: Iterable[tuple[Form, Goal]]) -> list[Form]:
        """Without those whose way there changed the stereochemistry."""
        if not (trials := list(trials)):
            return []
        self.trials += len(trials)
        positions = torch.cat([form.positions for form, _ in trials], 2)
        driving = [goal | self.held for _, goal in trials]
        positions = self._minimised(positions, driving, DRIVING_ROUNDS)
        positions = self._minimised(positions, [self.held] * len(trials), RELAXING_ROUNDS)
        energies = self.mechanics.reduced_energy(positions)
        forms = map(Form, positions.split(1, 2), energies.tolist())
        return [form for form, is_same in zip(forms, energies.isfinite(), strict=True) if is_same]

    def _minimised(
        self,
        positions: Tensor,
        goals: list[Goal],
        rounds: tuple[int, ...],
        stiffness: float = DRIVING_STIFFNESS,
    ) -> Tensor:
        table = positions.new_tensor(
            [[g.get(four, torch.nan) for g in goals] for four in self.driven]
        )
        springs, wanted = stiffness * table.isfinite(), table.nan_to_num()

        def surface(rows: Tensor, positions: Tensor) -> Tensor:
            energy = self.mechanics.energy(positions, in_loops=True)
            if not any(goals):
                return energy
            gaps = wrap(dihedral(positions, self.atoms) - wanted[:, rows])
            return energy + (springs[:, rows] * gaps.square()).sum(0) / 2

        noise = torch.randn(positions.shape, generator=self.generator, dtype=positions.dtype)
        return minimised(surface, self.mechanics.graph, positions + SHAKE * noise, rounds).positions


def _is_new(site: Site, form: Form, known: list[Form]) -> bool:
    angles = measure(torch.cat([f.positions for f in (form, *known)], 2), site.dihedrals)
    return not are_alike(angles[:, :1], angles[:, 1:]).any()
