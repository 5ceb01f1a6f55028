"""A number with its error bar, or the reason why there is none."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    """The kind of a failed check, the gravest last. It decides what else is in doubt."""

    NO_FLOW = "no_flow"
    """The sampler cannot give log Z. No check has failed."""
    FEW_DRAWS = "few_draws"
    FEW_VISITS = "few_visits"
    RARE_EVENTS = "rare_events"
    UNEVEN_WEIGHTS = "uneven_weights"
    STUCK = "stuck"
    MISSED_PART = "missed_part"
    """Local steps lead there, and this sampler did not go."""
    LOST_MODE = "lost_mode"
    """Neither the flow nor local steps lead there."""
    UNSETTLED_SEARCH = "unsettled_search"
    """The search for folds is too young to show what a sampler has missed."""
    UNREACHED_STATE = "unreached_state"
    UNMET_ASSUMPTION = "unmet_assumption"
    """The draws contradict what the estimate's formula assumes, so more of them cannot help."""
    DIVERGENCE = "divergence"
    """The integral or the variance is infinite, so no sampler can do better."""
    ARITHMETIC = "arithmetic"
    DISAGREEMENT = "disagreement"


class Withheld(Exception):
    """A check failed. The message gives the reason and what to try."""

    def __init__(self, reason: str, cause: Cause = Cause.FEW_DRAWS) -> None:
        super().__init__(reason)
        self.cause = cause

    def as_estimate(self) -> "Estimate":
        return Estimate.withheld(str(self), self.cause)


def failure_of(check: Callable[[], object]) -> Withheld | None:
    try:
        check()
    except Withheld as failure:
        return failure
    return None


@dataclass(frozen=True)
class Estimate:
    """A value with one standard error and its effective sample size.

    >>> print(Estimate(1.23449, 0.0561))
    1.234(56)
    >>> print(Estimate.withheld("too few draws"))
    withheld: too few draws
    """

    value: float | None
    error: float | None
    ess: float | None = None
    reason: str | None = None
    cause: Cause | None = None

    @classmethod
    def withheld(cls, reason: str, cause: Cause | None = None) -> "Estimate":
        return cls(None, None, reason=reason, cause=cause)

    def scaled(self, factor: float) -> "Estimate":
        if self.value is None or self.error is None:
            return self
        return Estimate(factor * self.value, abs(factor) * self.error, self.ess)

    def deviation(self, value: float, error: float = 0.0) -> float:
        """The signed distance from another value, in combined standard errors."""
        if self.value is None or self.error is None:
            raise ValueError(f"the estimate is withheld: {self.reason}")
        return (self.value - value) / math.hypot(self.error, error)

    def __str__(self) -> str:
        if self.value is None or self.error is None:
            return f"withheld: {self.reason}"
        if self.error == 0:
            return str(self.value)
        decimals = max(0, 1 - int(f"{self.error:.1e}".partition("e")[2]))
        error = f"{self.error:.1f}" if decimals == 1 else f"{self.error * 10**decimals:.0f}"
        return f"{self.value:z.{decimals}f}({error})"
