"""What one sampler's failures say of the others."""

import itertools
import math
from collections.abc import Mapping

from fieldflow.core.estimate import Cause, Estimate
from fieldflow.estimation.angles import Periods
from fieldflow.estimation.digits import told_apart

MAX_DISAGREEMENT = 5.0  # combined standard errors
POOLED = "pooled"
CAUGHT_OUT = (Cause.MISSED_PART, Cause.LOST_MODE, Cause.DISAGREEMENT)
OF_THE_SYSTEM = (Cause.DIVERGENCE, Cause.UNMET_ASSUMPTION)  # and not of one sampler

Estimates = Mapping[str, Estimate]


def was_caught_out(estimates: Estimates) -> bool:
    """Whether a sampler's draws were shown to be wrong, and not merely too few."""
    return any(estimate.cause in CAUGHT_OUT for estimate in estimates.values())


def cross_checked(methods: Mapping[str, Estimates], angles: Periods) -> dict[str, Estimates]:
    """Each method's estimates, less those that share the cause of another's failure."""
    checked = {method: dict(estimates) for method, estimates in methods.items()}
    for name in next(iter(methods.values()), ()):
        for method, estimates in methods.items():
            estimate = estimates[name]
            if estimate.cause in OF_THE_SYSTEM:
                for others in checked.values():
                    others[name] = estimate
            elif estimate.cause is Cause.LOST_MODE and _only_local_passed(methods, name):
                reason = f"{method} found a mode to which local steps do not lead. Train longer"
                checked["local_mcmc"][name] = Estimate.withheld(reason, Cause.LOST_MODE)

    for pair in itertools.combinations(methods, 2):
        if gap := _disagreement(checked[pair[0]], checked[pair[1]], angles):
            reason = (
                f"{' and '.join(pair)} disagree on {gap}, so one of them has missed something. "
                "Train longer, and take more draws"
            )
            # Unless one of the two is known to have missed something, any method may be wrong.
            known = [method for method in pair if was_caught_out(methods[method])]
            for method in known if len(known) == 1 else methods:
                for name, estimate in checked[method].items():
                    if not estimate.reason:
                        checked[method][name] = Estimate.withheld(reason, Cause.DISAGREEMENT)
    return dict(checked)


def _only_local_passed(methods: Mapping[str, Estimates], name: str) -> bool:
    """It has no flow, and so no probes that could have shown it the mode."""
    passed = [method for method, estimates in methods.items() if not estimates[name].reason]
    return passed == ["local_mcmc"]


def _disagreement(first: Estimates, second: Estimates, angles: Periods) -> str | None:
    """The first quantity on which they disagree, and by how much."""
    for name, one in first.items():
        other = second[name]
        if one.value is None or other.value is None:
            continue
        low, high = angles.get(name, (0, math.inf))
        gap = abs(math.remainder(one.value - other.value, high - low))
        if gap > MAX_DISAGREEMENT * (error := math.hypot(one.error or 0, other.error or 0)):
            return f"{name} by {told_apart(gap / error, MAX_DISAGREEMENT, 1)} standard errors"
    return None
