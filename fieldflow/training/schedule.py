"""When training stops, and the learning rate on the way."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from fieldflow.core.snapshots import names
from fieldflow.core.system import Patience

RAMP_STEPS = 30
WINDOW, GLANCE = 150, 50  # steps over which the mismatch is averaged, and between looks at it
# A window stalls if the mismatch falls by less than this share of it plus this amount.
SMALLEST_SHARE, SMALLEST_GAIN = 0.04, 0.004
STALLS = 4
COOLING_SHARE = 0.2  # of a budget


@dataclass
class Schedule:
    """Ends at a step count or a time budget, or with neither, when little is left to gain.

    With a budget the rate falls to zero at its end. Without one it halves at each stall, and
    every look at a flow that is good enough counts as one.
    """

    steps: int | None
    seconds: float | None
    hottest: float = 1.0
    patience: Patience = field(default_factory=Patience)
    best: float = math.inf
    stalls: int = 0

    saved: ClassVar = names("best", "stalls")

    def observe(self, step: int, elapsed: float, mismatch: float) -> None:
        """Take the mean mismatch of the latest window."""
        if self.temperature(step - WINDOW, elapsed) > 1:
            return
        if mismatch < self.patience.good_enough:
            self.stalls += 1
        elif step % WINDOW == 0:
            self.stalls += not mismatch < (1 - SMALLEST_SHARE) * self.best - SMALLEST_GAIN
            self.best = min(self.best, mismatch)

    def progress(self, step: int, elapsed: float) -> tuple[float, str]:
        """The fraction done, and the limit that is nearest."""
        budgets = []
        if self.steps is not None:
            budgets.append((step / self.steps if self.steps else 1.0, "steps"))
        if self.seconds is not None:
            budgets.append((elapsed / self.seconds, "seconds"))
        return max(budgets, default=(self.stalls / STALLS, "plateau"))

    def rate_factor(self, step: int, elapsed: float) -> float:
        done, limit = self.progress(step, elapsed)
        decay = 0.5**self.stalls if limit == "plateau" else min(1.0, max(0.0, 1.25 * (1 - done)))
        return min(1.0, (step + 1) / RAMP_STEPS) * decay

    def temperature(self, step: int, elapsed: float) -> float:
        done, limit = self.progress(step, elapsed)
        cooled = step / self.patience.cooling_steps if limit == "plateau" else done / COOLING_SHARE
        return self.hottest ** max(0.0, 1 - cooled)
