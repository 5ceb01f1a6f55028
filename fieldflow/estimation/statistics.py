"""ArviZ's statistics. It takes a second to import, and many runs never need it."""

import numpy as np


def ess_of_mean(series: np.ndarray) -> float:
    """Of a series (chain, draw)."""
    from arviz_stats.base import array_stats

    return float(array_stats.ess(series, method="mean"))


def bulk_ess(series: np.ndarray) -> float:
    from arviz_stats.base import array_stats

    with np.errstate(divide="ignore", invalid="ignore"):
        return float(array_stats.ess(series, method="bulk"))


def split_r_hat(series: np.ndarray) -> float:
    from arviz_stats.base import array_stats

    with np.errstate(divide="ignore", invalid="ignore"):
        return float(array_stats.rhat(series, method="split"))


def pareto_shape(weights: np.ndarray) -> float:
    """Fitted to the top fifth of the weights, which is what so small an efficiency asks for."""
    from arviz_stats.base import array_stats

    return float(array_stats.pareto_khat(weights[None], r_eff=1e-9, tail="right"))
