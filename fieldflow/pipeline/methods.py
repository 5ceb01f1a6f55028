"""What each sampler of a run found."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fieldflow.core.estimate import Estimate
from fieldflow.estimation.angles import Periods
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.ladders import Ladders
from fieldflow.estimation.pooled import can_pool, pool
from fieldflow.estimation.samples import Samples
from fieldflow.estimation.weighted import WeightedDraws
from fieldflow.pipeline.verdicts import POOLED, cross_checked, was_caught_out

Estimator = Callable[[Samples, str], Estimate]


@dataclass(frozen=True)
class MethodResult:
    seconds: float
    draws: int
    estimates: Mapping[str, Estimate]
    acceptance: float | None = None
    state_ess: Mapping[str, float] = field(default_factory=dict)
    temperatures: Sequence[float] | None = None
    round_trips: int | None = None

    @classmethod
    def of(
        cls, samples: Samples, quantities: Sequence[str], estimate: Estimator = Samples.estimate
    ) -> "MethodResult":
        return cls(
            seconds=samples.seconds,
            draws=samples.draws // samples.together,
            estimates={name: estimate(samples, name) for name in quantities},
            acceptance=samples.acceptance if isinstance(samples, Chains) else None,
            state_ess={state: samples.state_ess(state) for state in samples.states},
            temperatures=samples.temperatures.tolist() if isinstance(samples, Ladders) else None,
            round_trips=samples.round_trips if isinstance(samples, Ladders) else None,
        )


Methods = Mapping[str, MethodResult]


def pooled_result(
    samples: Mapping[str, Samples],
    quantities: Sequence[str],
    estimate: Estimator = Samples.estimate,
) -> Methods:
    """That of the flow's draws and the chains together, if the chains reach what the draws lack."""
    draws, chains = samples.get("neural_is"), samples.get("flow_mcmc") or samples.get("hybrid")
    if not isinstance(draws, WeightedDraws) or not isinstance(chains, Chains) or chains.failure:
        return {}
    if not can_pool(draws, chains):
        return {}
    went_farther = chains.reach[None] > draws.rough_log_z + math.log(draws.draws) / 2
    if not (went_farther or was_caught_out({name: estimate(draws, name) for name in quantities})):
        return {}
    return {POOLED: MethodResult.of(pool(draws, chains), quantities, estimate)}


def checked_methods(methods: Methods, angles: Periods) -> Methods:
    checked = cross_checked({name: method.estimates for name, method in methods.items()}, angles)
    return {method: replace(methods[method], estimates=own) for method, own in checked.items()}
