"""Random numbers for the compiled kernels."""

import math

import numpy as np
from numpy import float32, int32, uint64
from numpy.random import SFC64

from fieldflow.core.loops import jitted

# Taylor series in the square of the argument, highest power first.
SINE = tuple(float32((-1) ** n / math.factorial(2 * n + 1)) for n in range(6, -1, -1))
COSINE = tuple(float32((-1) ** n / math.factorial(2 * n)) for n in range(6, -1, -1))
ARTANH = tuple(float32(1 / (2 * n + 1)) for n in range(4, -1, -1))
ROOT_OF_HALF, MANTISSA_BITS = int(float32(0.5**0.5).view(int32)), 23


def uniform(bits: SFC64, *shape: int) -> np.ndarray:
    """In (0, 1], at a third of the cost of numpy's own. Its logarithm is vectorised in float32."""
    count = math.prod(shape)
    values = bits.random_raw(-(-count // 2)).view(np.uint32)[:count].astype(float32)
    values += 0.5
    values *= 2.0**-32
    return values.reshape(shape)


def streams(seed: int, steps: int, count: int) -> np.ndarray:
    """For each step, the states (3, count) of that many generators for `random_words`."""
    return SFC64(seed).random_raw((steps, 3, count))


@jitted
def random_words(states: np.ndarray, length: int) -> np.ndarray:
    """numpy's SFC64 for each of the states, side by side so that it vectorises: (length, count)."""
    a, b, c = states[0].copy(), states[1].copy(), states[2].copy()
    words = np.empty((length, len(a)), uint64)
    for counter in range(length):
        for n in range(len(a)):
            one, two, three = a[n], b[n], c[n]
            words[counter, n] = word = one + two + uint64(counter)
            a[n], b[n] = two ^ (two >> uint64(11)), three + (three << uint64(3))
            c[n] = word + ((three << uint64(24)) | (three >> uint64(40)))
    return words


@jitted
def normal(states: np.ndarray, length: int) -> np.ndarray:
    """(length, count), flat and in float32. By Box-Muller, from 32 bits each.

    numba vectorises series, but not the library's log and sin, which would take most of a step.
    """
    words = random_words(states, (length + 1) // 2).ravel().view(int32)
    half, values = len(words) // 2, np.empty(len(words), float32)
    sizes, turns, across, along = words[:half], words[half:], values[:half], values[half:]
    for pair in range(half):
        share = (float32(int32(sizes[pair] & 0x7FFFFFFF)) + float32(0.5)) * float32(2.0**-31)
        radius = np.sqrt(float32(-2) * _log(share))
        half_angle = float32(turns[pair]) * float32(math.pi * 2.0**-32)
        sin, cos = half_angle * _series(SINE, half_angle), _series(COSINE, half_angle)
        across[pair], along[pair] = radius * (sin + sin) * cos, radius * (cos - sin) * (cos + sin)
    return values[: length * states.shape[1]]


@jitted
def _log(x: float32) -> float32:
    """By way of x = 2^exponent rest, with the rest between sqrt(1/2) and sqrt(2)."""
    pattern = float32(x).view(int32)
    exponent = int32(int32(pattern - ROOT_OF_HALF) >> MANTISSA_BITS)
    rest = int32(pattern - (exponent << MANTISSA_BITS)).view(float32)
    ratio = (rest - float32(1)) / (rest + float32(1))
    return float32(exponent) * float32(math.log(2)) + (ratio + ratio) * _series(ARTANH, ratio)


@jitted
def _series(coefficients: tuple[float32, ...], x: float32) -> float32:
    total = float32(0)
    for coefficient in coefficients:
        total = total * (x * x) + coefficient
    return total
