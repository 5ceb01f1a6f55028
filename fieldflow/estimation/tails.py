"""Whether an observable has a finite variance, without which its mean has no error bar."""

from collections.abc import Iterable

import numpy as np

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.estimation.weights import effective_count

RATIO = 4.0  # of the probabilities beyond one quantile and the next
FEWEST_BEYOND = 48
MOST_SHAPE, LEAST_THROUGHOUT = 0.5, 0.35
MOST_DRAWS = 2**21


def require_finite_variance(name: str, pieces: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    """From pieces of an observable with their weights, of which the first few million suffice."""
    taken = np.empty((2, 0))
    for piece in pieces:
        taken = np.concatenate([taken, np.reshape(piece, (2, -1))], 1)
        if taken.shape[1] >= MOST_DRAWS:
            break
    if index := power_tail(*taken):
        raise Withheld(
            f"{name} has no finite variance, as far as the draws show: its tail falls as the power "
            f"-{index:.1f}, and an error bar needs one below -2. Estimate a bounded function of "
            "it, such as the population of a state",
            Cause.DIVERGENCE,
        )


def power_tail(values: np.ndarray, weights: np.ndarray) -> float | None:
    """The index a of a tail P(|x| > t) ~ t^-a, if it is 2 or less.

    Under such a tail, the gaps between the quantiles at 1/4, 1/16, ... grow by a steady factor,
    4^(1/a). A rare, distant mode makes only one gap large, and a light tail's growth dies away.
    """
    levels = int(np.log(max(1, effective_count(weights) / FEWEST_BEYOND)) / np.log(RATIO))
    if levels < 3:
        return None
    beyond = RATIO ** -np.arange(max(1, levels - 3), levels + 1.0)
    order = np.argsort(values)
    below = np.cumsum(weights[order]) / weights.sum()
    for side in (1 - beyond, beyond):
        gaps = np.abs(np.diff(values[order[np.searchsorted(below, side)]]))
        if gaps.all():
            shapes = np.diff(np.log(gaps)) / np.log(RATIO)
            if shapes.min() > LEAST_THROUGHOUT and shapes.mean() > MOST_SHAPE:
                return float(1 / shapes.mean())
    return None
