"""What the compiled kernels share: blocks of chains on threads, and fast random numbers."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.random import SFC64

Couplings = tuple[float, ...]
"""As in `Action.couplings`."""

jitted: Any = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


def in_blocks(
    work: Callable[[slice, SFC64], np.ndarray], chains: int, size: int, seed: int
) -> np.ndarray:
    """Each block has its own stream, so the results do not depend on the number of threads."""

    def one(first: int) -> np.ndarray:
        return work(slice(first, first + size), SFC64([seed, first]))

    # Plain threads follow torch's setting, where numba's own pool would contend with torch's.
    firsts = range(0, chains, size)
    threads = min(torch.get_num_threads(), len(firsts))
    spread = _pool(threads, os.getpid()).map if threads > 1 else map
    return np.concatenate(list(spread(one, firsts)))


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Starting threads anew costs a third of a step. They do not survive a fork."""
    return ThreadPoolExecutor(threads)


def uniform(bits: SFC64, *shape: int) -> np.ndarray:
    """In (0, 1], at a third of the cost of numpy's own. Its logarithm is vectorised in float32."""
    count = math.prod(shape)
    values = bits.random_raw(-(-count // 2)).view(np.uint32)[:count].astype(np.float32)
    values += 0.5
    values *= 2.0**-32
    return values.reshape(shape)


def normal(bits: SFC64, *shape: int) -> np.ndarray:
    """By Box-Muller, which unlike numpy's own method is vectorised."""
    count = math.prod(shape)
    values = uniform(bits, 2, -(-count // 2))
    radius, angle = np.sqrt(-2 * np.log(values[0])), 2 * math.pi * values[1]
    np.cos(angle, out=values[0])
    np.sin(angle, out=values[1])
    values *= radius
    return values.ravel()[:count].reshape(shape)
