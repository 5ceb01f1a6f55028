"""The compiled loops, called on tensors. Importing this loads numba, which takes a second."""

import math

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.lanes import WIDTH
from fieldflow.core.loops import shared_out
from fieldflow.core.rows import as_blocks, from_blocks
from fieldflow.molecule.compiled import loops
from fieldflow.molecule.compiled.layout import Tables

PAIRS_PER_TASK = 2**16  # less work than this is not worth handing to a thread


def energy_and_gradient(
    tables: Tables, positions: Tensor, with_slope: bool
) -> tuple[Tensor, Tensor]:
    """Of positions (atoms, 3, batch). The gradient is meaningless unless it is asked for."""
    atoms, x = len(positions), as_blocks(positions)
    g, e = torch.zeros_like(x), x.new_zeros(len(x), atoms, WIDTH)

    def evaluate(part: slice) -> np.ndarray:
        arrays = x[part], g[part], e[part], _scratch(positions)
        loops.evaluate(*map(Tensor.numpy, arrays), tables, with_slope)
        return e[part].numpy().sum(1, dtype=float)

    least = math.ceil(PAIRS_PER_TASK / (WIDTH * atoms**2))
    energy = np.concatenate(shared_out(evaluate, len(x), least))
    gradient = _from_lanes(g, positions) if with_slope else positions
    return torch.from_numpy(energy).flatten()[: positions.shape[2]], gradient


def trajectory(
    tables: Tables, positions: Tensor, momenta: Tensor, sizes: Tensor, steps: int, inner: int
) -> tuple[Tensor, Tensor]:
    """The positions and momenta after `loops.leapfrog`, whose `sizes` are here (2, batch)."""
    x, p, sizes = map(as_blocks, (positions, momenta, sizes))

    def move(part: slice) -> None:
        work = [torch.zeros_like(x[0]), torch.zeros_like(x[0]), _scratch(positions)]
        for arrays in zip(x[part], p[part], sizes[part], strict=True):
            loops.leapfrog(*map(Tensor.numpy, (*arrays, *work)), tables, steps, inner)

    shared_out(move, len(x))
    return _from_lanes(x, positions), _from_lanes(p, positions)


def _scratch(positions: Tensor) -> Tensor:
    """Unlike numpy's, torch's arrays start on a cache line, as each row then does."""
    return positions.new_empty(loops.scratch_rows(len(positions)), WIDTH)


def _from_lanes(blocks: Tensor, like: Tensor) -> Tensor:
    return from_blocks(blocks, like.shape[2]).unflatten(0, (-1, 3))
