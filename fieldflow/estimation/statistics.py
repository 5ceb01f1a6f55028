"""ArviZ's statistics. It takes a second to import, and many runs never need it."""

from functools import partial
from pkgutil import resolve_name

import numpy as np

_arviz = partial(resolve_name, "arviz_stats.base:array_stats")


def ess_of_mean(series: np.ndarray) -> float:
    """Of a series (chain, draw)."""
    return float(_arviz().ess(series, method="mean"))


@np.errstate(divide="ignore", invalid="ignore")
def bulk_ess(series: np.ndarray) -> float:
    return float(_arviz().ess(series, method="bulk"))


@np.errstate(divide="ignore", invalid="ignore")
def split_r_hat(series: np.ndarray) -> float:
    return float(_arviz().rhat(series, method="split"))


def pareto_shape(weights: np.ndarray) -> float:
    """Fitted to the top fifth of the weights, which is what so small an efficiency asks for."""
    return float(_arviz().pareto_khat(weights[None], r_eff=1e-9, tail="right"))
