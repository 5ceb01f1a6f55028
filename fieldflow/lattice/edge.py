"""The well that a field makes rare, and its edge near m = 0.

The field favours that edge over the well. There the lattice holds two domains, in which no walker
stays, so only a run at fixed m can weigh it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldflow.core.arithmetic import full_precision
from fieldflow.core.observables import Edge
from fieldflow.core.setup import Setup
from fieldflow.core.system import Definition
from fieldflow.lattice.mean_force import MeanForce, integral, unsettled

INTERVALS, POINTS = 32, 2049
EDGE = 1 / 3  # of the grid, which reaches a little beyond the wells
STEPS = (60, 240, 960)  # each is tried until one has converged
REMEDY = "Use a weaker field, or the effective potential"


class Landscape(NamedTuple):
    """-ln P(m), up to a constant, on an even grid about m = 0."""

    m: np.ndarray
    free_energy: np.ndarray
    drifting: np.ndarray
    """The values of m at which the run had not converged."""

    def has_converged(self, side: int) -> bool:
        return not (side * self.drifting >= 0).any()


@dataclass(frozen=True)
class RareWell:
    lattice: Definition

    def edge(self, side: int) -> Edge:
        """For the well in which m has the sign of `side`."""
        landscape = self.landscape(side)
        inside, width = side * landscape.m >= 0, EDGE * landscape.m[-1]
        depth = landscape.free_energy[inside]
        density = np.exp(depth.min() - depth)
        share = float(density[abs(landscape.m[inside]) < width].sum() / density.sum())
        return Edge(
            "magnetization", width, share if landscape.has_converged(side) else None, REMEDY
        )

    def landscape(self, side: int) -> Landscape:
        """From the shortest run that has converged on that side, or else from the longest."""
        for steps in STEPS:
            if steps not in self._runs:
                self._runs[steps] = self._run(steps)
            if self._runs[steps].has_converged(side):
                break
        return self._runs[steps]

    @cached_property
    def _runs(self) -> dict[int, Landscape]:
        return {}

    @full_precision()
    def _run(self, steps: int) -> Landscape:
        job = MeanForce(Setup.of(self.lattice, 0, "cpu", "auto"), INTERVALS, steps).finish(False)
        # The chains that began as two domains heal where they should. The others seldom break up.
        grid, halves = np.array(job.grid), job.forces()[..., 1::2]
        drifting = unsettled(grid, [halves[1] - halves[0]], halves.mean(0), len(grid) // 2)
        m = np.linspace(grid[0], grid[-1], POINTS)
        potential = integral(grid, halves.mean((0, 2)))(m)
        return Landscape(m, self.lattice.dim * potential, grid[drifting])
