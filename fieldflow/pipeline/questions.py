"""What a run is asked, and how one sampler's draws answer it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from fieldflow.core.estimate import Estimate, Withheld
from fieldflow.core.system import Comparison
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.found_states import FoundStates, is_of_found_state
from fieldflow.pipeline.methods import MethodResult, Methods, pooled_result

SPAN = (-4, -1, 0, 1, 4)  # standard errors


@dataclass(frozen=True)
class Questions:
    config: Config
    compared: Mapping[str, Estimate] = field(default_factory=dict)
    """For each quantity that compares the system with another one, the other's log Z."""
    found: FoundStates | None = None

    @property
    def quantities(self) -> tuple[str, ...]:
        """Those about found states wait until the states have been found."""
        asked, finder = self.config.quantities, self.config.finder
        plain = tuple(name for name in asked if not is_of_found_state(name, finder))
        if not self.found:
            return plain or tuple(self.config.system.system.observables.reported)
        if self.config.estimates:
            return asked
        return tuple(dict.fromkeys([*plain, *self.found.quantities, *asked]))

    def with_states(self, samples: Mapping[str, Samples]) -> dict[str, Samples]:
        return {m: self.found.applied(own) if self.found else own for m, own in samples.items()}

    def answered_by(self, samples: Mapping[str, Samples], known: Methods | None = None) -> Methods:
        """By each method, and by their pool. The samples must have the found states."""
        quantities, known = self.quantities, known or {}
        each = {
            method: known.get(method) or MethodResult.of(own, quantities, self.estimate)
            for method, own in samples.items()
        }
        return {**each, **pooled_result(samples, quantities, self.estimate)}

    def estimate(self, samples: Samples, name: str) -> Estimate:
        if comparison := self.config.comparisons.get(name):
            other = self.compared.get(name, Estimate.withheld("it has not finished"))
            return _compared(comparison, samples.estimate("log_z"), other)
        return self.found.estimate(samples, name) if self.found else samples.estimate(name)


def _compared(comparison: Comparison, own: Estimate, other: Estimate) -> Estimate:
    """From the two log Z."""
    if other.value is None or other.error is None:
        return Estimate.withheld(f"in the run {comparison.name}, {other.reason}")
    if own.value is None or own.error is None:
        return own
    difference, error = other.value - own.value, math.hypot(other.error, own.error)
    try:  # the correction must hold wherever the difference may lie
        found = {n: comparison.unit * comparison.corrected(difference + n * error) for n in SPAN}
    except Withheld as failure:
        return Estimate.withheld(str(failure))
    return Estimate(found[0], abs(found[1] - found[-1]) / 2, own.ess)


def best_of(samples: Mapping[str, Samples]) -> Samples:
    """Those with the most effective draws of their first observable, or else the first."""
    return max(samples.values(), key=lambda own: own.estimate(own.series.names[0]).ess or 0.0)
