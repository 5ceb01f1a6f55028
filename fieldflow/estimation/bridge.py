"""log Z by optimal bridge sampling (Bennett 1976; Meng and Wong 1996)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads each submodule on its first use

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.estimation.chunks import Chunk
from fieldflow.estimation.moments import Bins


class Bridge(NamedTuple):
    log_z: float
    terms: np.ndarray
    """The bins of each pair's term in the linearised estimate."""
    variance: float
    overlap: float
    """The number of pairs that in effect decide it."""


def bridge(chunks: Sequence[Chunk], bins: Bins) -> Bridge:
    """Solve E_p[Z / (Z + w)] = E_q[w / (Z + w)], from log w at draws of p and of q.

    The error of the terms' mean is that of log Z, even where the target's draws were accepted from
    these very draws of the flow.
    """
    extremes = np.array(
        [[(w := c["log_weight"]).min(), w.max(), c["flow_log_weight"].max()] for c in chunks]
    )
    if not np.isfinite([*extremes[:, :2].flat, extremes[:, 2].max()]).all():
        raise Withheld(
            "some weights are not finite numbers. Try precision float64", Cause.ARITHMETIC
        )

    def sides(log_z: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk in chunks:
            down, up = log_z - chunk["log_weight"], chunk["flow_log_weight"] - log_z
            yield scipy.special.expit(down), scipy.special.expit(up)

    def imbalance(log_z: float) -> float:
        return sum(down.sum() - up.sum() for down, up in sides(log_z))

    draws = bins.chains * bins.length
    margin = 1 + np.log(draws)
    low = min(extremes[:, 0].min(), extremes[:, 2].max()) - margin
    log_z = scipy.optimize.brentq(imbalance, low, extremes.max() + margin, xtol=1e-9, maxiter=500)
    terms, slopes, squares = bins.means(
        np.stack([up - down, down * (1 - down) + up * (1 - up), np.square(up - down)])
        for down, up in sides(log_z)
    )
    slope = max(slopes.mean(), 1 / draws)
    return Bridge(log_z, terms / slope, float(squares.mean() / slope**2), slope * draws)
