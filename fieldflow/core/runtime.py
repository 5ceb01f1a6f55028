"""Devices, random streams, batch sizes and memory."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import psutil
import torch
from torch.autograd.forward_ad import unpack_dual

from fieldflow.core.errors import InputError

CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device: {name} was asked for, but torch {torch.__version__} finds "
            f"{torch.cuda.device_count()} GPUs. Use cpu or auto, or install a CUDA build of torch"
        )
    return device


def stream_seed(seed: int, purpose: str) -> int:
    """A seed of its own for each purpose. CPU generators keep only 32 bits, so mix first."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()),))
    return int(sequence.generate_state(1, np.uint64)[0])


def random_stream(seed: int, purpose: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(stream_seed(seed, purpose))


@contextmanager
def seeded_globally(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """For code that draws from torch's own generators, which are then put back as they were."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def batch_size(dim: int, device: torch.device) -> int:
    """Points to draw at once: enough to keep a GPU busy, or few enough for a CPU's cache."""
    if device.type == "cpu" and dim <= 2**14:
        return 64 * max(1, 2**12 // dim)  # whole blocks for the compiled loops, on two threads
    return max(8, 2 ** (20 if device.type == "cpu" else 23) // dim)


def suits_loops(values: torch.Tensor) -> bool:
    """Whether numba's loops can work on these. Of torch's transforms, they serve only autograd."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    is_plain = values.is_cpu and values.dtype in (torch.float32, torch.float64)
    return is_plain and values.numel() > 0 and unpack_dual(values).tangent is None


@cache
def reuse_freed_memory() -> None:
    """Without this, faulting in fresh pages can take half of a pass through a flow or an energy.

    glibc hands freed memory back to the system once it exceeds twice the largest block, up to
    32 MiB, that it has seen freed (mallopt(3)). This frees such a block, and never touches it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def ran_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch has no type of its own for that."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def require_memory(size: float, device: torch.device, what: str, advice: str) -> None:
    """Refuse what surely cannot fit, where the system would swap or kill the process."""
    on_gpu = device.type == "cuda"
    total = torch.cuda.mem_get_info(device)[1] if on_gpu else psutil.virtual_memory().total
    if size > total:
        owner = "GPU" if on_gpu else "machine"
        raise InputError(
            f"{what} would need about {size / 1e9:,.0f} GB, and the {owner} "
            f"has {total / 1e9:,.0f} GB. {advice}"
        )
