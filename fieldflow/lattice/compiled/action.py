"""The built-in action's terms and its gradient, in one pass over a batch of fields."""

import math

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.lanes import WIDTH, add, load, store
from fieldflow.core.loops import jitted, shared_out
from fieldflow.core.rows import Rows, as_rows, filled_up
from fieldflow.lattice.compiled import Links

SITES_IN_A_SUM = 16  # so that no sum in float32 grows large
SITES_PER_THREAD = 2**14  # of a block each. Fewer are not worth handing over


def sums_and_gradient(
    points: Tensor, links: Links, couplings: tuple[float, ...], with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The sums (4, batch) over the sites behind `action.TERMS`, and dS/dphi (dim, batch).

    The gradient is empty unless it is asked for.
    """
    phi, batch = filled_up(points.T), len(points)
    blocks = phi.shape[1] // WIDTH
    gradient = torch.empty_like(phi if with_gradient else phi[:0])
    sums = phi.new_zeros(math.ceil(len(links.walls) / SITES_IN_A_SUM) * 4, phi.shape[1])
    rows = [as_rows(array) for array in (phi, gradient, sums)]
    tables = links.neighbours, links.signs, links.walls

    def run(part: slice) -> None:
        _sum(*rows, part.start, part.stop, blocks, *tables, couplings, with_gradient)

    shared_out(run, blocks, math.ceil(SITES_PER_THREAD / len(phi)))
    totals = sums.view(-1, 4, phi.shape[1]).sum(0, dtype=torch.float64)
    return totals[:, :batch], gradient[:, :batch]


@jitted
def _sum(
    phi: Rows,
    gradient: Rows,
    sums: Rows,
    first: int,
    last: int,
    blocks: int,
    neighbours: np.ndarray,
    signs: np.ndarray,
    walls: np.ndarray,
    couplings: tuple[float, ...],
    with_gradient: bool,
) -> None:
    """Each array has a row for each coordinate and block of points, with the blocks innermost."""
    (stiffness, quadratic, quartic, field), (sites, links) = couplings, neighbours.shape
    components = len(phi) // (sites * blocks)
    for site in range(sites):
        for block in range(first, last):
            row = site * components * blocks + block
            square = load(phi, row).square()
            for n in range(1, components):
                square += load(phi, row + n * blocks).square()
            gaps = walls[site] * square
            for n in range(components):
                here = load(phi, row + n * blocks)
                pull = walls[site] * here
                for link in range(links):
                    if signs[site, link]:
                        there = (neighbours[site, link] * components + n) * blocks + block
                        gap = here - signs[site, link] * load(phi, there)
                        pull += gap
                        gaps += 0.5 * gap * gap  # the other end counts it too
                if with_gradient:
                    own = here * (2.0 * quadratic + 4.0 * quartic * square)
                    store(gradient, row + n * blocks, stiffness * pull + own - field * (n == 0))
            total = site // SITES_IN_A_SUM * 4 * blocks + block
            add(sums, total, load(phi, row))
            add(sums, total + blocks, gaps)
            add(sums, total + 2 * blocks, square)
            add(sums, total + 3 * blocks, square * square)
