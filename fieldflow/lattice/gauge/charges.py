"""The distribution of the topological charge."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Estimate
from fieldflow.core.observables import population
from fieldflow.estimation.samples import Samples
from fieldflow.lattice.gauge.u1 import CHARGE
from fieldflow.pipeline.products import write_csv


def charge_distribution(samples: Samples) -> dict[int, Estimate]:
    """The probability of each topological charge, from the least that was drawn to the greatest."""
    if CHARGE not in samples.series:
        raise InputError("only samples of a gauge theory have a topological charge")
    drawn = samples.series[CHARGE]
    names = {charge: f"Q={charge}" for charge in range(int(drawn.min()), int(drawn.max()) + 1)}
    sectors = samples.with_states(**{name: partial(_has, charge) for charge, name in names.items()})
    return {charge: sectors.estimate(population(name)) for charge, name in names.items()}


def _has(charge: int, recorded: Mapping[str, np.ndarray]) -> np.ndarray:
    return recorded[CHARGE] == charge


def charge_table(samples: Samples) -> dict[str, np.ndarray]:
    """With NaN where a probability is withheld."""
    found = charge_distribution(samples)
    return {
        "charge": np.array(list(found)),
        "probability": np.array([estimate.value for estimate in found.values()], dtype=float),
        "error": np.array([estimate.error for estimate in found.values()], dtype=float),
    }


def write_distributions(folder: Path, samples: Mapping[str, Samples]) -> None:
    for method, drawn in samples.items():
        write_csv(folder / "curves" / method / f"{CHARGE}.csv", charge_table(drawn))
