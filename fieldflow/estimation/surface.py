"""Free-energy profiles and surfaces."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fieldflow.estimation.moments import Bins

GROUPS = 64
MIN_COUNT = 25
MOST_IN_DOUBT = 0.05  # of a bin's weight


class Surface(NamedTuple):
    """-ln P in kT on a grid, lowest at zero, and its error. Sparse bins are NaN."""

    centres: list[np.ndarray]
    value: np.ndarray
    error: np.ndarray


@np.errstate(invalid="ignore")
def histogram_free_energy(
    pieces: Iterable[tuple[Sequence[np.ndarray], np.ndarray, Sequence[np.ndarray]]],
    layout: Bins,
    edges: Sequence[np.ndarray],
    missed: np.ndarray | float,
) -> Surface:
    """From pieces of series with their weights, and the states whose weights are in doubt.

    `missed` is the probability that the draws lack in each bin.
    Errors come from the spread between groups: a few whole chains, or every 64th bin of one.
    """
    groups = min(GROUPS, layout.chains // layout.together) if layout.chains > 1 else GROUPS
    sums = np.zeros([groups, *(len(edge) - 1 for edge in edges)])
    totals, in_doubt, done = np.zeros(groups), np.zeros(sums.shape[1:]), 0
    for series, weights, states in pieces:
        chain, draw = np.indices(weights.shape).reshape(2, -1)
        group = (
            chain // layout.together if layout.chains > 1 else (done + draw) // layout.size
        ) % groups
        columns = [group, *(values.ravel() for values in series)]
        sums += np.histogramdd(columns, [np.arange(groups + 1), *edges], weights=weights.ravel())[0]
        totals += np.bincount(group, weights.ravel(), groups)
        if (doubtful := np.any(states, 0)).any():
            in_doubt += np.histogramdd(columns[1:], edges, weights=(weights * doubtful).ravel())[0]
        done += weights.shape[1]
    share = sums.sum(0) / totals.sum()
    residuals = sums - np.multiply.outer(totals, share)
    spread = residuals.std(0, ddof=1) * np.sqrt(groups) / totals.sum()
    is_in_doubt = in_doubt / totals.sum() + missed > MOST_IN_DOUBT * share
    is_precise = (spread > 0) & (share > np.sqrt(MIN_COUNT) * spread)  # tiny weights square to zero
    share[~is_precise | is_in_doubt] = np.nan
    value = -np.log(share)
    value -= np.nanmin(value, initial=np.inf)
    return Surface([(edge[1:] + edge[:-1]) / 2 for edge in edges], value, spread / share)
