"""Random numbers for the compiled kernels."""

import math

import numpy as np
from numpy import float32, int32, uint32, uint64
from numpy.random import SFC64

from fieldflow.core.loops import jitted

# Taylor series in the square of the argument, highest power first.
SINE = tuple(float32((-1) ** n / math.factorial(2 * n + 1)) for n in range(6, -1, -1))
COSINE = tuple(float32((-1) ** n / math.factorial(2 * n)) for n in range(6, -1, -1))
ARTANH = tuple(float32(1 / (2 * n + 1)) for n in range(4, -1, -1))
WORDS_AT_ONCE = 64  # of each generator, which then stay in the fastest cache
ROOT_OF_HALF, MANTISSA_BITS = int(float32(0.5**0.5).view(int32)), 23


def streams(seed: int, steps: int, count: int) -> np.ndarray:
    """For each step, the states (4, count) of that many generators for `random_words`."""
    return SFC64(seed).random_raw((steps, 4, count))


@jitted
def fill_uniformly(values: np.ndarray, states: np.ndarray) -> None:
    """In (0, 1], from 32 bits each."""
    flat, at_once = values.ravel(), 2 * WORDS_AT_ONCE * states.shape[1]
    for first in range(0, len(flat), at_once):
        part = flat[first : first + at_once]
        length = -(-len(part) // (2 * states.shape[1]))
        words = random_words(states, length).ravel().view(uint32)
        for n in range(len(part)):
            part[n] = (float32(words[n]) + float32(0.5)) * float32(2.0**-32)


@jitted
def random_words(states: np.ndarray, length: int) -> np.ndarray:
    """numpy's SFC64 for each of the states, which move on: (length, count). It vectorises."""
    a, b, c, counter = states[0], states[1], states[2], states[3]
    words = np.empty((length, len(a)), uint64)
    for step in range(length):
        for n in range(len(a)):
            one, two, three = a[n], b[n], c[n]
            words[step, n] = word = one + two + counter[n] + uint64(step)
            a[n], b[n] = two ^ (two >> uint64(11)), three + (three << uint64(3))
            c[n] = word + ((three << uint64(24)) | (three >> uint64(40)))
    counter += uint64(length)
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
