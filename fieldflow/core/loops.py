"""What loops that numba compiles share: their cache, and blocks of chains on threads."""

import inspect
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import njit
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    """numba's own cache raises if a file cannot be read or written, as on a full disk."""

    def __init__(self, function: Callable[..., Any]) -> None:
        """It would also watch only the function's own file, and miss changes to what that calls."""
        super().__init__(function)
        beside = sorted(Path(inspect.getfile(function)).parent.glob("*.py"))
        self._cache_file._source_stamp = [(f.stat().st_mtime, f.stat().st_size) for f in beside]

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            try:
                super().save_overload(*arguments)
            except BaseException:
                # numba writes the index first, so it may now name an older version's code.
                with suppress(OSError):
                    Path(self._cache_file._index_path).unlink()
                raise


def jitted(function: Callable[..., Any]) -> Any:
    """Compiled on first use, and cached beside the source or in the user's home if possible.

    It never falls back on a shared folder such as /tmp, where others could plant code.
    """
    compiled: Any = njit(nogil=True, fastmath=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # numba found no folder to write to
        compiled._cache = _OptionalCache(function)  # where cache=True would put its own
    return compiled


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
