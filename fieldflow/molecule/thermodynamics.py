"""The populations of a molecule's states at nearby temperatures, from one run."""

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

from fieldflow.core.observables import population
from fieldflow.estimation.ladders import Ladders
from fieldflow.estimation.reweighted import as_drawn
from fieldflow.estimation.samples import Samples
from fieldflow.molecule.definition import GAS_CONSTANT, Molecule
from fieldflow.molecule.reweighting import heated
from fieldflow.pipeline.archives import write_text

MOST_STATES = 10
OFFSETS = (10, 25, 50)  # in kelvin, to each side
COLUMNS = ("method", "temperature_k", "state", "population", "error")


def write_temperatures(folder: Path, samples: Mapping[str, Samples]) -> None:
    """Write temperatures.csv from the method that knows the states best."""
    path = folder / "temperatures.csv"
    passed = [name for name, drawn in samples.items() if drawn.states and not drawn.fault]
    if not passed:
        path.unlink(missing_ok=True)  # fewer draws may have passed before
        return
    method = max(passed, key=lambda name: _merit(samples[name]))
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(COLUMNS)
    for temperature, drawn in sorted(dict(_within_overlap(samples[method])).items()):
        for state in drawn.states[:MOST_STATES]:
            found = drawn.estimate(population(state))
            cells = ("", "") if found.reason else (f"{found.value:.6g}", f"{found.error:.3g}")
            table.writerow((method, f"{temperature:g}", state, *cells))
    write_text(path, text.getvalue())


def _merit(samples: Samples) -> tuple[int, float]:
    """How many populations it gives, and then the fewest effective draws behind one."""
    estimates = (samples.estimate(population(state)) for state in samples.states[:MOST_STATES])
    counts = [found.ess for found in estimates if found.ess is not None]
    return len(counts), min(counts, default=0.0)


def _within_overlap(samples: Samples) -> Iterator[tuple[float, Samples]]:
    """The run's own temperature, then outwards on each side until the checks fail.

    A population does not depend on the unit of energy, so no new molecule has to be built.
    """
    own = cast(Molecule, samples.system.definition).temperature
    yield own, samples
    start = as_drawn(samples) if isinstance(samples, Ladders) else samples
    for side in (-1, 1):
        for temperature in (own + side * offset for offset in OFFSETS):
            if temperature <= 0:
                break
            moved = heated(start, GAS_CONSTANT * temperature, samples.system)
            if moved.fault:
                break
            yield temperature, moved
