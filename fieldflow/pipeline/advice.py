"""Which sampler to use next time, from what this run measured."""

import math
from collections.abc import Mapping
from statistics import median

from fieldflow import registry
from fieldflow.core.estimate import Cause
from fieldflow.core.flow import TrainingRecord
from fieldflow.pipeline.methods import MethodResult
from fieldflow.pipeline.verdicts import POOLED, was_caught_out

WEAK_ESS = 0.3
GOOD_PER_COORDINATE = 0.01  # in -ln ESS: a flow like this has an ESS of 0.9 in ten dimensions
ALIKE = 1.5
VERDICTS = {
    Cause.DIVERGENCE: "on an integral or a variance that is infinite",
    Cause.UNMET_ASSUMPTION: "on an estimate whose assumption does not hold",
    Cause.DISAGREEMENT: "on a disagreement between samplers",
    Cause.ARITHMETIC: "on numbers that the arithmetic spoiled",
    Cause.UNREACHED_STATE: "on a state that nothing reached",
    Cause.UNSETTLED_SEARCH: "on a search for folds that had not settled",
    Cause.MISSED_PART: "on a part of the distribution that it missed",
}
MODE_FAULTS = {Cause.STUCK, Cause.LOST_MODE, Cause.FEW_VISITS}


def advise(methods: Mapping[str, MethodResult], flow: TrainingRecord | None, dim: int) -> list[str]:
    """The best of the samplers that withheld least, then a sentence on each of the others.

    One that was caught out is never the best, whatever else it passed.
    """
    samplers = {method: result for method, result in methods.items() if method != POOLED}
    passed = {
        method: [name for name, estimate in result.estimates.items() if not estimate.reason]
        for method, result in samplers.items()
        if not was_caught_out(result.estimates)
    }
    if len(samplers) < 2:
        return []
    most = max(passed.values(), key=len, default=[])
    effective = {
        method: median(methods[method].estimates[name].ess or 0.0 for name in most)
        for method, names in passed.items()
        if most and names == most
    }
    rates = {method: ess / methods[method].seconds for method, ess in effective.items()}
    weakness = _weakness(flow, dim)
    best = max(rates, key=lambda method: rates[method], default=None)
    lines = ["No sampler passed its checks"]
    if best:
        lines = [
            f"Use {best}: it passed its checks with {rates[best]:,.0f} effective draws a second"
        ]
    for method, result in samplers.items():
        causes = {estimate.cause for estimate in result.estimates.values() if estimate.reason}
        if method not in rates and causes == {Cause.NO_FLOW}:
            lines.append(f"{method} failed no check, but has no flow and so gives no log Z")
        elif method not in rates:
            lines.append(f"{method} failed {_cause(method, causes, weakness)}")
        elif best and method != best:
            winner, ratio = methods[best], rates[best] / max(rates[method], 1e-9)
            cost = (result.seconds / result.draws) / (winner.seconds / winner.draws)
            lines.append(
                f"{method} was about as good"
                if ratio < ALIKE
                else f"{method} was {ratio:,.1f} times slower: a draw took {cost:,.1f} times as "
                f"long and was worth {effective[method] / result.draws:.2g} independent ones, "
                f"against {effective[best] / winner.draws:.2g}{_lag(method, weakness, dim)}"
            )
    return lines


def _cause(method: str, causes: set[Cause | None], weakness: str | None) -> str:
    for cause, verdict in VERDICTS.items():
        if cause in causes:
            return verdict
    sampler = registry.sampler(method)
    if causes == {Cause.FEW_VISITS} and not weakness:
        return "on a state that it seldom visits"
    if causes & MODE_FAULTS and (sampler.is_local or not weakness):
        how = "local steps seldom cross between them" if sampler.is_local else "the flow misses one"
        return f"on the modes: {how}"
    return f"on {weakness}" if weakness and sampler.needs_flow else "for want of draws"


def _lag(method: str, weakness: str | None, dim: int) -> str:
    if registry.sampler(method).is_local and (weakness or not registry.sampler(method).needs_flow):
        return f". Its steps are local, and shrink with the {dim:,} dimensions"
    return f". It lags on {weakness}" if weakness else ""


def _weakness(flow: TrainingRecord | None, dim: int) -> str | None:
    """-ln ESS adds up over coordinates, so a flow can be good in each and poor in all."""
    if not flow or (ess := flow.ess) >= WEAK_ESS:
        return None
    if ess > 1e-3 and (each := -math.log(ess) / dim) < GOOD_PER_COORDINATE:
        return (
            f"the dimension: the flow loses only {each:.2%} of its ESS to each of {dim:,} "
            f"coordinates, which leaves {ess:.2g}"
        )
    return f"the flow's quality: its ESS is {ess:.2g} in {dim:,} dimensions"
