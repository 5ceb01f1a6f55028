"""Probes as they are stored, which of them a sampler did not reach, and what share of p each has.

samplers/prober.py makes them, and coverage.py judges estimates by them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fieldflow.estimation.chunks import NOTES, PROBES, SERIES, Chunk

WALKERS, CLUSTERS = "walkers", "clusters"
"""Two sources of probes. Any other is a symmetry, whose probes are images of the flow's draws."""

MARGIN = math.log(2)  # over the reach, since an exact flow's weights differ only by rounding

Reach = dict[str | None, float]
"""The largest log weight that a sampler came to: overall, and in each named state."""


def stored_probes(chunks: Sequence[Chunk], states: Sequence[str]) -> Chunk | None:
    """The latest probes, as a chunk whose arrays have one row for each."""
    for chunk in reversed(chunks):
        if f"{PROBES}source" in chunk:
            return {key.removeprefix(PROBES): chunk[key] for key in chunk if key.startswith(PROBES)}
    if f"{NOTES}walker_log_weight" not in (notes := chunks[-1]):
        return None
    # Up to release 0.4.0, a run stored one weight for each walker, and no observables.
    log_weight, inside = notes[f"{NOTES}walker_log_weight"], notes[f"{NOTES}walker_states"]
    ones = np.ones(len(log_weight))
    return {
        "log_weight": log_weight,
        "source": np.full(len(ones), WALKERS),
        "walker": np.arange(len(ones)),
        "portion": ones,
        "log_least": -np.inf * ones,
        "log_most": np.inf * ones,
    } | {f"{SERIES}population.{state}": row for state, row in zip(states, inside.T, strict=True)}


def reach_of(chunks: Sequence[Chunk], states: Sequence[str], chains: int) -> Reach:
    """Of many chains the third counts, since one may go far by a chance that seldom recurs."""
    keys: list[str | None] = [None, *states]
    largest = np.full((len(keys), chains), -np.inf)
    for chunk in chunks:
        log_weight = chunk["log_weight"]
        for row, state in zip(largest, keys, strict=True):
            inside = True if state is None else chunk[f"{SERIES}population.{state}"]
            np.maximum(row, log_weight.max(1, where=inside, initial=-np.inf), out=row)
    return dict(zip(keys, np.sort(largest)[:, -3:][:, 0], strict=True))


def log_weights_beyond(probes: Chunk, reach: Reach) -> np.ndarray:
    """The probes' log weights, with -inf for those within the reach."""
    log_weight = np.where(np.isnan(probes["log_weight"]), np.inf, probes["log_weight"])
    limit = np.full_like(log_weight, reach[None])
    for state in filter(None, reach):
        inside = probes[f"{SERIES}population.{state}"]
        limit[inside] = np.minimum(limit[inside], reach[state])
    return np.where(log_weight > limit + MARGIN, log_weight, -np.inf)


class Shares(NamedTuple):
    """For each probe."""

    of_p: np.ndarray
    is_counted: np.ndarray
    """Whether that comes from counting walkers, which is noisy, and not from annealing."""
    is_stranded: np.ndarray
    """Whether its walker spends most of its time far beyond the sampler's reach."""


@np.errstate(all="ignore")
def shares_of(
    probes: Chunk, is_far: np.ndarray, log_z: float, populations: Mapping[str, float]
) -> Shares:
    """Clusters and images follow p. Walkers follow it only within their basins."""
    portion, by_walkers = probes["portion"], probes["source"] == WALKERS
    sources = np.unique(probes["source"], return_inverse=True)[1]
    shares = portion / np.bincount(sources, portion)[sources]
    walker = np.where(by_walkers, probes["walker"] + 1, 0)
    is_stranded = by_walkers & (np.bincount(walker, portion * is_far)[walker] >= 0.5)

    # Walkers start in every state alike, so each takes the weight of its rarest state.
    factors = np.ones_like(shares)
    for state in sorted(populations, key=lambda state: -populations[state]):
        members = probes[f"{SERIES}population.{state}"] & by_walkers
        factors[members & ~is_stranded] = populations[state] / shares[members].sum()
    shares = np.minimum(factors * shares, portion * np.exp(probes["log_most"] - log_z))

    # Too few walkers may be in a heavy basin. Several may share one, so only one is raised.
    least, most = probes["log_least"], probes["log_most"]
    likeliest = np.where(np.isfinite(most), (least + most) / 2, least)
    log_odds = np.where(is_stranded, likeliest - log_z, -np.inf)
    share = np.exp(log_odds.max() - np.logaddexp(0, log_odds.max()))
    is_raised = (walker == walker[log_odds.argmax()]) & (share > shares[is_stranded].sum())
    shares = np.where(is_raised, share * portion / portion[is_raised].sum(), shares)
    return Shares(shares, ~is_raised, is_stranded)
