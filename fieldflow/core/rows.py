"""Arrays whose rows are the lanes of lanes.py, and how tensors get into them."""

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.nn.functional import pad

from fieldflow.core.lanes import WIDTH

Rows = np.ndarray

CACHE_LINE = 64  # bytes


@register_jitable
def zero_rows(count: int, like: np.ndarray) -> np.ndarray:
    """For compiled loops. Unlike numba's own arrays, it starts on a cache line."""
    width = like.shape[-1]
    memory = np.zeros((count + 1) * width, like.dtype)
    first = -np.intp(memory.ctypes.data) % CACHE_LINE // memory.itemsize
    return memory[first : first + count * width].reshape(count, width)


def filled_up(columns: Tensor, width: int = WIDTH) -> Tensor:
    """Columns (dim, batch), contiguous and with zeros up to a whole number of blocks."""
    missing = -columns.shape[1] % width
    return (pad(columns.detach(), (0, missing)) if missing else columns.detach()).contiguous()


def as_rows(columns: Tensor, width: int = WIDTH) -> np.ndarray:
    """A view of filled columns, with a row for each coordinate and block."""
    return columns.detach().numpy().reshape(-1, width)


def as_blocks(columns: Tensor) -> Tensor:
    """A copy of (..., batch) as (blocks, rows, WIDTH), with the last block filled up by copies."""
    rows = columns.detach().flatten(end_dim=-2)
    rows = torch.cat([rows, rows[:, -1:].expand(-1, -rows.shape[1] % WIDTH)], 1)
    return rows.unflatten(1, (-1, WIDTH)).transpose(0, 1).contiguous()


def from_blocks(blocks: Tensor, batch: int) -> Tensor:
    return blocks.transpose(0, 1).flatten(1)[:, :batch]
