"""A function of means, replaced by its tangent."""

from collections.abc import Callable

import numpy as np

from fieldflow.core.estimate import Withheld


def linearise(
    function: Callable[..., float], means: np.ndarray, errors: np.ndarray
) -> tuple[float, np.ndarray]:
    """Value and gradient. Differences, unlike autograd, work for any Python function."""
    steps = np.maximum(0.01 * errors, 1e-9 * np.abs(means)) + np.finfo(float).tiny
    try:
        value = float(function(*means))
        rises = [float(function(*means + d)) - float(function(*means - d)) for d in np.diag(steps)]
    except (ArithmeticError, ValueError) as error:
        raise Withheld(f"the function fails at the means {means}: {error}") from None
    if not np.isfinite([value, *rises]).all():
        raise Withheld(f"the function is not finite at the means {means}")
    return value, np.array(rises) / (2 * steps)


def require_linear(
    function: Callable[..., float], means: np.ndarray, one_error: np.ndarray, error: float
) -> None:
    """Two errors away on each side, the tangent must still be right to within one.

    `one_error` is the likeliest change of the means that raises the tangent by `error`.
    """
    value = function(*means)
    try:
        misses = [function(*means + n * one_error) - value - n * error for n in (-2, 2)]
    except (ArithmeticError, ValueError, Withheld):
        misses = [np.inf]
    if not np.abs(misses).max() <= error + 1e-12 * abs(value):
        raise Withheld("it is too noisy for one error bar to describe it. Take more draws")
