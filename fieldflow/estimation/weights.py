"""Diagnostics of importance weights. No weight is ever clipped or dropped."""

import numpy as np


def relative_weights(log_weight: np.ndarray) -> np.ndarray:
    """The weights, with the largest scaled to one."""
    return np.exp(log_weight - log_weight.max())


def effective_count(weights: np.ndarray) -> float:
    """(sum w)^2 / sum w^2: how many equal terms would give a sum as steady."""
    total = weights.sum()
    return float(1 / np.square(weights / total).sum()) if total > 0 else 0.0


def effective_fraction(log_weight: np.ndarray) -> float:
    """The ESS of a flow, (sum w)^2 / (n sum w^2). It is zero if a weight is not a number.

    >>> effective_fraction(np.array([0.0, 0.0, -np.inf, -np.inf]))
    0.5
    """
    if not np.isfinite(log_weight.max(initial=-np.inf)):
        return 0.0
    return effective_count(relative_weights(log_weight)) / log_weight.size


def pareto_k(log_weight: np.ndarray) -> float:
    """The shape of the weights' upper tail: moments of order 1 / k and above do not exist."""
    from arviz_stats.base import array_stats  # slow to import, and seldom needed

    weights = relative_weights(log_weight).reshape(1, -1)
    return float(array_stats.pareto_khat(weights, r_eff=1.0, tail="right"))
