"""What the compiled kernels share: blocks of chains on threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit

Couplings = tuple[float, ...]
"""As in `Action.couplings`."""

jitted: Any = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


def in_blocks(work: Callable[[slice], np.ndarray], chains: int, size: int) -> np.ndarray:
    """The blocks do not depend on the number of threads, so neither do the results."""
    blocks = [slice(first, first + size) for first in range(0, chains, size)]
    # Plain threads follow torch's setting, where numba's own pool would contend with torch's.
    threads = min(torch.get_num_threads(), len(blocks))

    def share(thread: int) -> list[np.ndarray]:
        first, last = (len(blocks) * edge // threads for edge in (thread, thread + 1))
        return [work(block) for block in blocks[first:last]]

    others = [_pool(threads - 1, os.getpid()).submit(share, n) for n in range(1, threads)]
    return np.concatenate(share(0) + [part for other in others for part in other.result()])


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Starting threads anew costs a third of a step. They do not survive a fork."""
    return ThreadPoolExecutor(threads)
