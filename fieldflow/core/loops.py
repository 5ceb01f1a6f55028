"""What loops that numba compiles share: their cache, and blocks of chains on threads."""

import ctypes
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from numba import njit
from numba.core.caching import FunctionCache

# The entry to the OpenMP runtime that torch is linked with. GNU's, LLVM's and Intel's all have it.
_in_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PROCESS = os.getpid()


class _OptionalCache(FunctionCache):
    """numba's own cache raises if a file cannot be read or written, as on a full disk."""

    def __init__(self, function: Callable[..., Any]) -> None:
        """It would also watch only the function's own file, and miss changes to what that calls."""
        super().__init__(function)
        beside = sorted(Path(inspect.getfile(function)).parent.glob("*.py"))
        shared = [Path(__file__).with_name(name) for name in ("lanes.py", "rows.py")]
        stamps = (file.stat() for file in beside + shared)
        self._cache_file._source_stamp = [(stamp.st_mtime, stamp.st_size) for stamp in stamps]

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


def shared_out[Result](work: Callable[[slice], Result], count: int, least: int = 1) -> list[Result]:
    """The work on `count` items, in one slice of at least `least` for each thread that it uses.

    The threads are torch's own. They spin between its operations, so any others would wait for a
    core. The work should release the GIL, as the `jitted` loops do.
    """
    threads = min(torch.get_num_threads(), count // least)
    if threads < 2 or not _in_parallel or os.getpid() != _PROCESS:  # no thread survives a fork
        return [work(slice(0, count))]
    shares, errors, waiting = {}, [], iter(range(threads))

    def take_shares(_: object) -> None:
        try:
            for n in waiting:
                shares[n] = work(slice(count * n // threads, count * (n + 1) // threads))
        except BaseException as error:  # it cannot pass through OpenMP
            errors.append(error)

    _in_parallel(_Task(take_shares), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return [shares[n] for n in range(threads)]
