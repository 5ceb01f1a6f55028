"""The tables that every run on a lattice writes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fieldflow.estimation.samples import Samples
from fieldflow.lattice.correlations import LONGITUDINAL, TRANSVERSE
from fieldflow.pipeline.products import write_csv

CURVES = [
    part + family
    for part in ("", LONGITUDINAL, TRANSVERSE)
    for family in ("structure_factor", "correlator", "effective_mass")
]


def write_curves(folder: Path, samples: Mapping[str, Samples]) -> None:
    for method, drawn in samples.items():
        for family in curves_of(drawn):
            write_csv(folder / "curves" / method / f"{family}.csv", curve(drawn, family))


def curves_of(samples: Samples) -> list[str]:
    return [family for family in CURVES if f"{family}.1" in samples.system.observables.optional]


def curve(samples: Samples, family: str) -> dict[str, np.ndarray]:
    """The estimates FAMILY.0, FAMILY.1, ..., with NaN for those that are withheld."""
    names = [name for name in samples.system.observables.optional if name.startswith(f"{family}.")]
    estimates = [samples.estimate(name) for name in names]
    return {
        "index": np.array([int(name.rpartition(".")[2]) for name in names]),
        family: np.array([estimate.value for estimate in estimates], dtype=float),
        "error": np.array([estimate.error for estimate in estimates], dtype=float),
    }
