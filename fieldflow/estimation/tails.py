"""Whether an observable has a finite variance, without which its mean has no error bar."""

from collections.abc import Iterable

import numpy as np

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.weights import effective_count

RATIO = 4.0  # of the probabilities beyond one quantile and the next
FEWEST_BEYOND = 48
MOST_SHAPE, LEAST_THROUGHOUT = 0.5, 0.35
MOST_DRAWS = 2**21
BLOCKS, MANY_BLOCKS = 1024, 40


def require_finite_variance(
    name: str, terms: np.ndarray, pieces: Iterable[tuple[np.ndarray, np.ndarray]]
) -> None:
    """From an observable's bins, and its draws with their weights, of which a million or two do.

    An infinite variance rests on a few stretches of the draws, however many there are.
    """
    if blocks_behind_variance(terms) >= MANY_BLOCKS:
        return
    taken = np.empty((2, 0))
    for piece in pieces:
        taken = np.concatenate([taken, np.reshape(piece, (2, -1))], 1)
        if taken.shape[1] >= MOST_DRAWS:
            break
    if index := power_tail(*taken):
        raise Withheld(
            f"{name} has no finite variance, as far as the draws show: its tail falls as the power "
            f"-{told_apart(index, 2, 1)}, and an error bar needs one below -2. Estimate a bounded "
            "function of it, such as the population of a state",
            Cause.DIVERGENCE,
        )


def blocks_behind_variance(terms: np.ndarray) -> float:
    starts = np.unique(np.arange(BLOCKS) * terms.size // BLOCKS)
    return effective_count(np.square(np.add.reduceat(terms.ravel(), starts)))


def power_tail(values: np.ndarray, weights: np.ndarray) -> float | None:
    """The index a of a tail P(|x| > t) ~ t^-a, if it is 2 or less.

    Under such a tail, the gaps between the quantiles at 1/4, 1/16, ... grow by a steady factor,
    4^(1/a). A rare, distant mode makes only one gap large, and a light tail's growth dies away.
    """
    deepest = int(np.log(max(1, effective_count(weights) / FEWEST_BEYOND)) / np.log(RATIO))
    if deepest < 2:
        return None
    deepest = max(4, deepest)  # three gaps are the fewest that can show a steady growth
    beyond = RATIO ** -np.arange(max(1, deepest - 4), deepest + 1.0)
    order = np.argsort(values)
    below = np.cumsum(weights[order]) / weights.sum()
    for side in (1 - beyond, beyond):
        gaps = np.abs(np.diff(values[order[np.searchsorted(below, side)]]))
        shapes = np.diff(np.log(gaps)) / np.log(RATIO) if gaps.all() else np.zeros(1)
        # A sampler may cut the tail short, and so spoil the last gap.
        for run in (shapes[-2:], shapes[:2]):
            if run.min() > LEAST_THROUGHOUT and run.mean() > MOST_SHAPE:
                return float(1 / run.mean())
    return None
