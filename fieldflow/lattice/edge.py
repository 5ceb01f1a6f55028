"""A check on the well that a field makes rare.

The field favours that state's edge at m = 0 over its well. There the lattice holds two domains,
which no flow draws and no walker stays in, so none of the other checks can see them.
"""

from functools import lru_cache

import numpy as np

from fieldflow.core.estimate import Withheld
from fieldflow.core.setup import Setup
from fieldflow.estimation.chunks import SERIES
from fieldflow.estimation.samples import Samples
from fieldflow.lattice.field import ScalarField
from fieldflow.lattice.potential import MeanForce, PotentialOptions, integral

RARE = 0.01  # above this population, the edge is either negligible or visited
EDGE = 1 / 3  # of the grid, which reaches a little beyond the wells
ROUGHNESS = 3.0  # of the predicted share, as a factor


def check_edge(system: ScalarField, samples: Samples, state: str) -> None:
    """Withhold if the edge holds more of the state than the draws show, by over the error."""
    field, key = system.action.field, f"{SERIES}population.{state}"
    (row,) = samples.moments.rows([f"population.{state}"])
    population = samples.moments.means[row]
    if not field or (field > 0) == (state == "plus") or population > RARE:
        return
    width, share = edge_share(system)
    seen = sum(
        samples.weights_of(chunk)[chunk[key] & (abs(chunk[f"{SERIES}magnetization"]) < width)].sum()
        for chunk in samples.chunks
    ) / (samples.draws * population)
    if share - ROUGHNESS * seen > samples.state_ess(state) ** -0.5 / ROUGHNESS:
        raise Withheld(
            f"roughly {share:.1%} of the state {state} lies at its edge near m = 0, where the "
            "draws do not reach. Use a weaker field, or the effective potential"
        )


@lru_cache(maxsize=8)
def edge_share(system: ScalarField) -> tuple[float, float]:
    """The edge's width in m, and its share of the rare state, from a short run at fixed m."""
    job = MeanForce(Setup.of(system, 0, "cpu", "auto"), PotentialOptions(intervals=32, steps=60))
    job.finish(progress=False)
    distance = np.linspace(0, job.grid[-1], 4096)
    # The chains that began as two domains heal where they should. The others seldom break up.
    force = job.forces().mean(0)[:, 1::2].mean(1)
    potential = integral(job.grid, force)(-np.sign(system.action.field) * distance)
    density = np.exp(-system.dim * (potential - potential.min()))
    width = EDGE * job.grid[-1]
    return width, float(density[distance < width].sum() / density.sum())
