"""How much of the well that a field makes rare lies at its edge, near m = 0.

The field favours that edge over the well. There the lattice holds two domains, which no flow draws
and no walker stays in, so only a run at fixed m can weigh it.
"""

from functools import lru_cache

import numpy as np

from fieldflow.core.arithmetic import full_precision
from fieldflow.core.observables import Edge
from fieldflow.core.setup import Setup
from fieldflow.core.system import Definition
from fieldflow.lattice.mean_force import MeanForce, integral, unsettled

INTERVALS = 32
EDGE = 1 / 3  # of the grid, which reaches a little beyond the wells
STEPS = (60, 240, 960)  # each is tried until one has converged
REMEDY = "Use a weaker field, or the effective potential"


@lru_cache(maxsize=8)
@full_precision()
def rare_edge(lattice: Definition, side: int) -> Edge:
    """For the well in which m has the sign of `side`."""
    for steps in STEPS:
        job = MeanForce(Setup.of(lattice, 0, "cpu", "auto"), INTERVALS, steps).finish(False)
        # The chains that began as two domains heal where they should. The others seldom break up.
        grid, halves = np.array(job.grid), job.forces()[..., 1::2]
        drifting = unsettled(grid, [halves[1] - halves[0]], halves.mean(0), len(grid) // 2)
        if converged := not (side * grid[drifting] >= 0).any():
            break
    distance = np.linspace(0, grid[-1], 4096)
    potential = integral(grid, halves.mean((0, 2)))(side * distance)
    density = np.exp(-lattice.dim * (potential - potential.min()))
    width = EDGE * grid[-1]
    share = float(density[distance < width].sum() / density.sum())
    return Edge("magnetization", width, share if converged else None, REMEDY)
