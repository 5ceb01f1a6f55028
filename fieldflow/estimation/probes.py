"""Probes as they are stored, which of them a sampler did not reach, and what share of p each has.

samplers/prober.py makes them, and coverage.py judges estimates by them.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fieldflow.core.observables import population
from fieldflow.estimation.chunks import NOTES, PROBES, SERIES, Chunk, inside

WALKERS, CROSSING, SEARCH = "walkers", "crossing", "search"
"""Three sources of probes. Any other is a symmetry, whose probes are images of the flow's draws."""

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
    log_weight, members = notes[f"{NOTES}walker_log_weight"], notes[f"{NOTES}walker_states"]
    ones = np.ones(len(log_weight))
    return {
        "log_weight": log_weight,
        "source": np.full(len(ones), WALKERS),
        "walker": np.arange(len(ones)),
        "portion": ones,
        "log_least": -np.inf * ones,
        "log_most": np.inf * ones,
    } | {SERIES + population(state): row for state, row in zip(states, members.T, strict=True)}


def reach_of(chunks: Sequence[Chunk], states: Sequence[str], chains: int) -> Reach:
    """Of many chains the third counts, since one may go far by a chance that seldom recurs."""
    keys: list[str | None] = [None, *states]
    largest = np.full((len(keys), chains), -np.inf)
    for chunk in chunks:
        log_weight = chunk["log_weight"]
        for row, state in zip(largest, keys, strict=True):
            members = True if state is None else inside(chunk, state)
            np.maximum(row, log_weight.max(1, where=members, initial=-np.inf), out=row)
    return dict(zip(keys, np.sort(largest)[:, -3:][:, 0], strict=True))


def log_weights_beyond(probes: Chunk, reach: Reach) -> np.ndarray:
    """The probes' log weights, with -inf for those within the reach."""
    log_weight = np.where(np.isnan(probes["log_weight"]), np.inf, probes["log_weight"])
    limit = np.full_like(log_weight, reach[None])
    for state in filter(None, reach):
        members = inside(probes, state)
        limit[members] = np.minimum(limit[members], reach[state])
    return np.where(log_weight > limit + MARGIN, log_weight, -np.inf)


@np.errstate(all="ignore")
def weigh_probes(
    probes: Chunk, reach: Reach, log_z: float, draws: int, populations: Mapping[str, float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The four columns that a `Coverage` adds to the probes.

    Crossing chains, the search and images follow p. Walkers follow it only within their basins.
    """
    log_leverage = log_weights_beyond(probes, reach) - log_z - math.log(draws)
    is_far = log_leverage > -math.log(draws) / 2
    portion, by_walkers = probes["portion"], probes["source"] == WALKERS
    sources = np.unique(probes["source"], return_inverse=True)[1]
    shares = portion / np.bincount(sources, portion)[sources]
    walker = np.where(by_walkers, probes["walker"] + 1, 0)
    is_stranded = by_walkers & (np.bincount(walker, portion * is_far)[walker] >= 0.5)

    # Walkers start in every state alike, so each takes the weight of its rarest state.
    factors = np.ones_like(shares)
    for state in sorted(populations, key=lambda state: -populations[state]):
        members = inside(probes, state) & by_walkers
        factors[members & ~is_stranded] = populations[state] / shares[members].sum()
    shares = np.minimum(factors * shares, portion * np.exp(probes["log_most"] - log_z))

    # Too few walkers may be in a heavy basin. Several may share one, so only one is raised.
    least, most = probes["log_least"], probes["log_most"]
    likeliest = np.where(np.isfinite(most), (least + most) / 2, least)
    log_odds = np.where(is_stranded, likeliest - log_z, -np.inf)
    share = np.exp(log_odds.max() - np.logaddexp(0, log_odds.max()))
    is_raised = (walker == walker[log_odds.argmax()]) & (share > shares[is_stranded].sum())
    shares = np.where(is_raised, share * portion / portion[is_raised].sum(), shares)
    return log_leverage, shares, ~is_raised, is_stranded
