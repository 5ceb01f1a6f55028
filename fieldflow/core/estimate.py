"""A number with its error bar, or the reason why there is none."""

import math
from dataclasses import dataclass


class Withheld(Exception):
    """A check failed. The message gives the reason and what to try."""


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

    @classmethod
    def withheld(cls, reason: str) -> "Estimate":
        return cls(None, None, reason=reason)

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
