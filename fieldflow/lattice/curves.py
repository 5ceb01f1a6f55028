"""Each quantity of a scan as a curve between its points, by MBAR."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from fieldflow.core.estimate import Withheld
from fieldflow.core.observables import POPULATION, Derived
from fieldflow.estimation.chunks import CONFIGURATIONS, SERIES, Chunk, Extended
from fieldflow.estimation.multistate import Goal, Multistate, combined
from fieldflow.estimation.reweighted import as_drawn
from fieldflow.estimation.samples import Samples
from fieldflow.lattice.theory import Theory
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.scan import Entry, ScanResults
from fieldflow.pipeline.verdicts import POOLED

SIZE_KEYS = ("shape", "sites", "components")
STEPS, FEWEST_STEPS = 4, 16  # between two points, and along a whole curve


class Curve(NamedTuple):
    fixed: dict[str, Any]
    """The scanned values that its points share."""
    couplings: dict[str, np.ndarray]
    """Those that change along it, at each of its steps. The first of them rises."""
    means: dict[str, np.ndarray]
    """Of each observable as `Linearised`, (step, 1 + units). NaN where it is withheld."""

    def of(self, quantity: Derived) -> np.ndarray:
        rows = np.stack([self.means[name] for name in quantity.observables], 1)
        found = np.full_like(rows[:, 0], np.nan)
        for step, arguments in enumerate(rows):
            with suppress(Withheld):
                found[step] = combined(quantity.function, *arguments)
        return found


def curves_of(results: ScanResults, quantities: Mapping[str, Derived]) -> Iterator[Curve]:
    """Along the last scanned coupling, with one curve for each value of the other keys."""
    scan, along = results.config, couplings_along(results.config)
    series = defaultdict(list)
    for entry in results.entries if along else ():
        fixed = tuple((key, value) for key, value in entry.point.values.items() if key not in along)
        if chosen := _trusted(entry, scan, quantities):
            series[fixed].append(([entry.point.values[key] for key in along], *chosen))
    observables = list(dict.fromkeys(n for own in quantities.values() for n in own.observables))
    for fixed, points in series.items():
        if len({values[0] for values, *_ in points}) == len(points) > 1:
            values, runs, draws = zip(*sorted(points, key=lambda point: point[0]), strict=True)
            with suppress(Withheld):  # the free energies cannot be joined up
                yield _curve(scan, dict(fixed), along, np.array(values), runs, draws, observables)


def smooth_quantities(results: ScanResults) -> dict[str, Derived]:
    """Those of the scan that are functions of means. A rare state's needs checks of its own."""
    scan = results.config
    systems = [scan.system_at(entry.point.values).system for entry in results.entries]
    offered = [system.observables.named for system in systems]
    return {
        name: offered[0][name]
        for name in results.quantities
        if all(name in own for own in offered)
        if not any(part.startswith(POPULATION) for part in offered[0][name].observables)
    }


def couplings_along(scan: Config) -> list[str]:
    """The last key that can change smoothly, or all of those that are paired with it."""

    def is_smooth(key: str) -> bool:
        may_be_a_count = "." in key and all(isinstance(value, int) for value in scan.scan[key])
        return key not in SIZE_KEYS and not may_be_a_count and len(set(scan.scan[key])) > 1

    keys = list(filter(is_smooth, scan.scan))
    return (
        [key for key in keys if key in scan.paired] if {*keys[-1:]} & {*scan.paired} else keys[-1:]
    )


def _trusted(
    entry: Entry, scan: Config, quantities: Mapping[str, Derived]
) -> tuple[Samples, float] | None:
    """The point's draws that gave every quantity, with the most effective draws of the worst."""
    system, offers = scan.system_at(entry.point.values), []
    for method, result in entry.results.methods.items() if entry.results else ():
        ess = min((result.estimates[name].ess or 0.0 for name in quantities), default=0.0)
        if (
            ess
            and method != POOLED
            and (samples := entry.point.folder.samples(method, system.system))
        ):
            samples = as_drawn(samples)
            if cast(Theory, system).needs == CONFIGURATIONS:
                if not scan.configurations:
                    return None
                samples = samples.kept
            offers.append((samples, min(ess, samples.draws)))
    return max(offers, key=lambda offer: offer[1], default=None)


def _curve(
    scan: Config,
    fixed: dict[str, Any],
    along: list[str],
    values: np.ndarray,
    runs: Sequence[Samples],
    draws: Sequence[float],
    observables: list[str],
) -> Curve:
    """The couplings change linearly from each point to the next."""
    between = max(STEPS, -(-FEWEST_STEPS // (len(runs) - 1)))
    places = np.arange(between * (len(runs) - 1) + 1) / between
    steps = np.array([np.interp(places, range(len(runs)), column) for column in values.T])
    theories = [
        cast(Theory, scan.system_at(fixed | dict(zip(along, step.tolist(), strict=True))))
        for step in steps.T
    ]
    goals = [Goal(partial(_action, own), partial(_recorded, own, observables)) for own in theories]
    states = Multistate(runs, [goal.energy for goal in goals[::between]], np.array(draws))
    means = states.means(goals)
    for first in range(len(runs) - 1):
        if not states.overlap(first):
            means[(first < places) & (places < first + 1)] = np.nan
    by_name = dict(zip(observables, means.swapaxes(0, 1), strict=True))
    return Curve(fixed, dict(zip(along, steps, strict=True)), by_name)


def _action(theory: Theory, chunk: Chunk) -> np.ndarray:
    return theory.volume * theory.action_density(chunk)


def _recorded(theory: Theory, observables: list[str], chunk: Chunk) -> list[np.ndarray]:
    renewed = Extended(chunk, theory.renewed())
    return [renewed[SERIES + name] for name in observables]
