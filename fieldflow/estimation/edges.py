"""The check on a rare state's edge: a part that the domain knows of, and that draws may lack."""

from collections.abc import Callable, Iterable

import numpy as np

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.core.observables import Edge
from fieldflow.estimation.chunks import SERIES, Chunk, inside

RARE = 0.01  # above this population, the edge is either negligible or visited
ROUGHNESS = 3.0  # of the predicted share, as a factor


def require_edge(
    edge: Edge,
    state: str,
    chunks: Iterable[Chunk],
    weights_of: Callable[[Chunk], np.ndarray],
    ess: float,
) -> None:
    """Withhold if the edge holds more of the state than the draws show, by over the error."""
    place = f"its edge near {edge.observable} = 0"
    if edge.share is None:
        raise Withheld(
            f"the state {state} may lie partly at {place}, and the run that should tell did not "
            f"converge. {edge.remedy}",
            Cause.STUCK,
        )
    seen = whole = 0.0
    for chunk in chunks:
        weights = weights_of(chunk) * inside(chunk, state)
        seen += weights[abs(chunk[SERIES + edge.observable]) < edge.width].sum()
        whole += weights.sum()
    if edge.share - ROUGHNESS * seen / whole > ess**-0.5 / ROUGHNESS:
        raise Withheld(
            f"roughly {edge.share:.1%} of the state {state} lies at {place}, where the draws do "
            f"not reach. {edge.remedy}",
            Cause.FEW_VISITS,
        )
