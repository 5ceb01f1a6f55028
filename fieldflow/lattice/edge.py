"""A check on the well that a field makes rare.

The field favours that state's edge at m = 0 over its well. There the lattice holds two domains,
which no flow draws and no walker stays in, so none of the other checks can see them.
"""

from functools import lru_cache

import numpy as np

from fieldflow.core.arithmetic import full_precision
from fieldflow.core.estimate import Cause, Withheld
from fieldflow.core.setup import Setup
from fieldflow.estimation.chunks import SERIES
from fieldflow.estimation.samples import Samples
from fieldflow.lattice.field import ScalarField
from fieldflow.lattice.potential import MeanForce, PotentialOptions, integral, unsettled

RARE = 0.01  # above this population, the edge is either negligible or visited
EDGE = 1 / 3  # of the grid, which reaches a little beyond the wells
ROUGHNESS = 3.0  # of the predicted share, as a factor
STEPS = (60, 240, 960)  # each is tried until one has converged


def check_edge(system: ScalarField, samples: Samples, state: str) -> None:
    """Withhold if the edge holds more of the state than the draws show, by over the error."""
    field, key = system.action.field, f"{SERIES}population.{state}"
    population = samples.share(state)
    if not field or (field > 0) == (state == "plus") or population > RARE:
        return
    width, share, converged = edge_share(system)
    if not converged:
        raise Withheld(
            f"the state {state} may lie partly at its edge near m = 0, and a run at fixed m that "
            "should tell did not converge. Use a weaker field, or the effective potential",
            Cause.STUCK,
        )
    seen = sum(
        samples.weights_of(chunk)[chunk[key] & (abs(chunk[f"{SERIES}magnetization"]) < width)].sum()
        for chunk in samples.chunks
    ) / (samples.draws * population)
    if share - ROUGHNESS * seen > samples.state_ess(state) ** -0.5 / ROUGHNESS:
        raise Withheld(
            f"roughly {share:.1%} of the state {state} lies at its edge near m = 0, where the "
            "draws do not reach. Use a weaker field, or the effective potential",
            Cause.FEW_VISITS,
        )


@lru_cache(maxsize=8)
@full_precision()
def edge_share(system: ScalarField) -> tuple[float, float, bool]:
    """From a run at fixed m: the edge's width, its share of the rare state, and if that holds."""
    side = -np.sign(system.action.field)
    for steps in STEPS:
        job = MeanForce(Setup.of(system, 0, "cpu", "auto"), PotentialOptions(steps=steps))
        job.finish(progress=False)
        # The chains that began as two domains heal where they should. The others seldom break up.
        grid, halves = np.array(job.grid), job.forces()[..., 1::2]
        drifting = unsettled(grid, [halves[1] - halves[0]], halves.mean(0), len(grid) // 2)
        if converged := not (side * grid[drifting] >= 0).any():
            break
    distance = np.linspace(0, grid[-1], 4096)
    potential = integral(grid, halves.mean((0, 2)))(side * distance)
    density = np.exp(-system.dim * (potential - potential.min()))
    width = EDGE * grid[-1]
    return width, float(density[distance < width].sum() / density.sum()), converged
