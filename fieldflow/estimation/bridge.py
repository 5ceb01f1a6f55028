"""log Z by optimal bridge sampling (Bennett 1976; Meng and Wong 1996)."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from fieldflow.estimation.samples import MIN_ESS, Withheld


def bridge(at_target: np.ndarray, at_flow: np.ndarray) -> tuple[float, np.ndarray]:
    """Solve E_p[Z / (Z + w)] = E_q[w / (Z + w)], given log w at draws of p and of q.

    Also returns each pair's term in the linearised estimate. The error of their mean is that of
    log Z, even where the target's draws were accepted from these very draws of the flow.
    """
    if not np.isfinite(at_target).all() or not np.isfinite(at_flow.max()):
        raise Withheld("some weights are not finite numbers. Try precision float64")

    def imbalance(log_z: float) -> float:
        return expit(log_z - at_target).mean() - expit(at_flow - log_z).mean()

    margin = 1 + np.log(at_target.size)
    low = min(at_target.min(), at_flow.max()) - margin
    log_z = brentq(imbalance, low, max(at_target.max(), at_flow.max()) + margin, maxiter=500)
    down, up = expit(log_z - at_target), expit(at_flow - log_z)
    overlap = np.sum(down * (1 - down) + up * (1 - up))
    if overlap < MIN_ESS / 2:
        raise Withheld("the flow's draws barely overlap the chains. Train longer")
    return log_z, (up - down) * (at_target.size / overlap)
