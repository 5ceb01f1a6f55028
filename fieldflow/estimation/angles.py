"""The mean of a periodic observable is the direction of its mean unit vector."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from fieldflow.core.estimate import Withheld
from fieldflow.estimation.chunks import SERIES, Chunk

LEAST_LENGTH = 6  # of the mean unit vector, in its errors

Periods = Mapping[str, tuple[float, float]]


def components(names: Iterable[str], periods: Periods) -> list[str]:
    """The names, with those of its cosine and sine in the place of each angle."""
    return [
        part
        for name in names
        for part in ((f"cos({name})", f"sin({name})") if name in periods else (name,))
    ]


def component_values(chunk: Chunk, names: Iterable[str], periods: Periods) -> Iterator[np.ndarray]:
    for name in names:
        values = chunk[SERIES + name]
        if name in periods:
            low, high = periods[name]
            turn = (values - low) * (2 * math.pi / (high - low))
            yield from (np.cos(turn), np.sin(turn))
        else:
            yield values


def of_components(
    function: Callable[..., float], names: Sequence[str], periods: Periods, means: np.ndarray
) -> Callable[..., float]:
    """The function of the components' means. About `means` it is smooth, even at a period's end."""

    def joined(*parts: float) -> float:
        pairs, arguments = zip(parts, means, strict=True), []
        for name in names:
            value, usual = next(pairs)
            if name in periods:
                (low, high), (sine, usual_sine) = periods[name], next(pairs)
                centre = math.atan2(usual_sine, usual) % math.tau
                turn = centre + math.remainder(math.atan2(sine, value) - centre, math.tau)
                value = low + (high - low) * turn / math.tau
            arguments.append(value)
        return function(*arguments)

    return joined


def require_direction(
    name: str, means: np.ndarray, terms: np.ndarray, error_of: Callable[[np.ndarray], float]
) -> None:
    """From the means and the bins of an angle's cosine and sine."""
    if means @ means < LEAST_LENGTH * error_of(np.tensordot(means, terms, 1)):
        raise Withheld(
            f"the angle {name} is spread around its period, and has no mean direction. Ask for "
            "its profile, or for the populations of states"
        )
