"""Each quantity of a scan as a curve between its points, by MBAR."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Estimate, Withheld
from fieldflow.core.observables import POPULATION, Derived
from fieldflow.estimation.chunks import CONFIGURATIONS, SERIES, Chunk, Extended
from fieldflow.estimation.multistate import Goal, Multistate, combined
from fieldflow.estimation.reweighted import as_drawn
from fieldflow.estimation.samples import Samples
from fieldflow.lattice.theory import Theory
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.scan import Entry, ScanResults
from fieldflow.pipeline.verdicts import POOLED, was_caught_out

SIZE_KEYS = ("shape", "sites", "components")
STEPS, FEWEST_STEPS = 4, 16  # between two points, and along a whole curve
SQUARE = "magnetization_squared"  # it goes with the Binder cumulant, for the exponents


class Curve(NamedTuple):
    fixed: dict[str, Any]
    """The scanned values that its points share."""
    couplings: dict[str, np.ndarray]
    """Those that change along it, at each of its steps. The first of them rises."""
    lines: dict[str, np.ndarray]
    """Each quantity as `Linearised`, (step, 1 + units). It is NaN where it is withheld."""


class Anchor(NamedTuple):
    """A point of the scan, as the sampler that stands for it saw it."""

    couplings: list[float]
    samples: Samples
    estimates: Mapping[str, Estimate]

    @property
    def effective_draws(self) -> float:
        return min([self.samples.draws, *(own.ess for own in self.estimates.values() if own.ess)])


def scan_curves(results: ScanResults) -> Iterator[Curve]:
    """Along the last scanned coupling, with one curve for each value of the other keys."""
    scan, along = results.config, couplings_along(results.config)
    series = defaultdict(list)
    for entry in results.entries if along else ():
        fixed = tuple((key, value) for key, value in entry.point.values.items() if key not in along)
        if anchor := _anchor(entry, scan, along):
            series[fixed].append(anchor)
    for fixed, anchors in series.items():
        if len({anchor.couplings[0] for anchor in anchors}) == len(anchors) > 1:
            # The free energies may not join up, or a user's parameter may have to be whole.
            with suppress(Withheld, InputError):
                yield _curve(scan, dict(fixed), along, sorted(anchors, key=lambda a: a.couplings))


def couplings_along(scan: Config) -> list[str]:
    """The last key that can change smoothly, or all of those that are paired with it."""
    keys = [key for key, own in scan.scan.items() if key not in SIZE_KEYS and len(set(own)) > 1]
    is_paired = keys and keys[-1] in scan.paired
    return [key for key in keys if key in scan.paired] if is_paired else keys[-1:]


def _anchor(entry: Entry, scan: Config, along: list[str]) -> Anchor | None:
    """By the sampler that gave the most quantities, and then the most effective draws."""
    theory, offers = cast(Theory, scan.system_at(entry.point.values)), []
    needs_kept = theory.needs == CONFIGURATIONS
    if not entry.results or (needs_kept and not scan.configurations):
        return None
    couplings, smooth = [entry.point.values[key] for key in along], _smooth(theory)
    for method, result in entry.results.methods.items():
        given = {n: own for n, own in result.estimates.items() if n in smooth and not own.reason}
        is_sound = given and method != POOLED and not was_caught_out(result.estimates)
        if is_sound and (stored := entry.point.folder.samples(method, theory.system)):
            drawn = as_drawn(stored)
            offers.append(Anchor(couplings, drawn.kept if needs_kept else drawn, given))
    return max(offers, key=lambda own: (len(own.estimates), own.effective_draws), default=None)


def _smooth(theory: Any) -> dict[str, Derived]:
    """Its estimates that are functions of means. A state's need checks of their own."""
    return {
        name: own
        for name, own in theory.system.observables.named.items()
        if not any(part.startswith(POPULATION) for part in own.observables)
    }


def _shared_quantities(anchors: Sequence[Anchor]) -> dict[str, Derived]:
    """Those that some point gave, and that all of them define by the same observables."""
    first, *others = (_smooth(anchor.samples.system.definition) for anchor in anchors)
    given = {name for anchor in anchors for name in anchor.estimates}
    return {
        name: own
        for name, own in first.items()
        if name in given or (name == SQUARE and "binder" in given)
        if all(name in other and other[name].observables == own.observables for other in others)
    }


def _curve(scan: Config, fixed: dict[str, Any], along: list[str], anchors: list[Anchor]) -> Curve:
    """The couplings change linearly from each point to the next."""
    gaps, quantities = len(anchors) - 1, _shared_quantities(anchors)
    between = max(STEPS, -(-FEWEST_STEPS // gaps))
    places = np.arange(between * gaps + 1) / between
    columns = zip(*(anchor.couplings for anchor in anchors), strict=True)
    steps = np.array([np.interp(places, range(gaps + 1), column) for column in columns])
    theories = [scan.system_at(fixed | dict(zip(along, s, strict=True))) for s in steps.T.tolist()]
    observables = list(dict.fromkeys(n for own in quantities.values() for n in own.observables))
    goals = [Goal(partial(_action, own), partial(_recorded, own, observables)) for own in theories]
    states = Multistate(
        [anchor.samples for anchor in anchors],
        [goal.energy for goal in goals[::between]],
        np.array([anchor.effective_draws for anchor in anchors], dtype=float),
    )
    means = states.means(goals)
    for first in range(gaps):
        if not states.overlap(first):
            means[(first < places) & (places < first + 1)] = np.nan
    lines = {}
    for name, quantity in quantities.items():
        lines[name] = _line(quantity, means[:, list(map(observables.index, quantity.observables))])
        for place, anchor in enumerate(anchors):
            if name not in anchor.estimates and not (
                name == SQUARE and "binder" in anchor.estimates
            ):
                lines[name][abs(places - place) < 1] = np.nan
    return Curve(fixed, dict(zip(along, steps, strict=True)), lines)


def _line(quantity: Derived, means: np.ndarray) -> np.ndarray:
    line = np.full_like(means[:, 0], np.nan)
    for step, arguments in enumerate(means):
        with suppress(Withheld):
            line[step] = combined(quantity.function, *arguments)
    return line


def _action(theory: Any, chunk: Chunk) -> np.ndarray:
    return theory.volume * theory.action_density(chunk)


def _recorded(theory: Any, observables: list[str], chunk: Chunk) -> list[np.ndarray]:
    renewed = Extended(chunk, theory.renewed())
    return [renewed[SERIES + name] for name in observables]
