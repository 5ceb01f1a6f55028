"""Free-energy profiles and surfaces."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

GROUPS = 64
MIN_COUNT = 25


class Surface(NamedTuple):
    """-ln P in kT on a grid, lowest at zero, and its error. Sparse bins are NaN."""

    centres: list[np.ndarray]
    value: np.ndarray
    error: np.ndarray


def histogram_free_energy(
    series: Sequence[np.ndarray], weights: np.ndarray, bins: int, limits: tuple[float, float]
) -> Surface:
    """Errors come from the spread between chains, or between groups of one chain's draws."""
    chains, length = weights.shape
    groups = chains if chains > 1 else GROUPS
    group = np.repeat(np.arange(chains), length) if chains > 1 else np.arange(length) % GROUPS
    columns = [group, *(values.ravel() for values in series)]
    edges = [np.arange(groups + 1), *[np.linspace(*limits, bins + 1)] * len(series)]
    sums = np.histogramdd(columns, edges, weights=weights.ravel())[0]
    totals = np.bincount(group, weights.ravel(), groups).reshape(-1, *[1] * len(series))
    share = sums.sum(0) / totals.sum()
    spread = (sums - share * totals).std(0, ddof=1) * np.sqrt(groups) / totals.sum()
    share[~(share > np.sqrt(MIN_COUNT) * spread)] = np.nan
    value = -np.log(share)
    value -= np.nanmin(value, initial=np.inf)
    return Surface([(edge[1:] + edge[:-1]) / 2 for edge in edges[1:]], value, spread / share)
