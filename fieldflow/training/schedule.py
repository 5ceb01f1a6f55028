"""When training stops, and the learning rate on the way."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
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

    With a budget the rate falls to zero at its end. Without one it halves at each stall. It also
    runs down to zero once the flow is good, and more steps would cost more time than they save.
    """

    steps: int | None
    seconds: float | None
    hottest: float = 1.0
    patience: Patience = field(default_factory=Patience)
    sampling_steps: float = 0.0
    """The cost of the draws that the flow is meant for, in steps of training."""
    best: float = math.inf
    stalls: int = 0
    last_step: int = 0
    """Zero until the end has been decided."""

    saved: ClassVar = names("best", "stalls", "last_step")

    def observe(
        self,
        step: int,
        elapsed: float,
        glances: Sequence[float],
        has_light_tail: Callable[[], bool],
    ) -> None:
        """Take the mean mismatch of each glance in the latest window. Before step 0 it is NaN."""
        has_end = self.last_step or self.progress(step, elapsed)[1] != "plateau"
        if has_end or self.temperature(step - GLANCE, elapsed) > 1:
            return
        (*_, before, latest), mismatch = glances, fmean(glances)
        saved_steps = 4 * (before - latest) * self.sampling_steps  # the ESS is exp(-4 mismatch)
        is_good = latest < self.patience.good_enough and saved_steps < GLANCE
        if is_good and (not self.patience.needs_light_tail or has_light_tail()):
            self.last_step = step + self.patience.closing_steps
        elif step % WINDOW == 0 and self.temperature(step - WINDOW, elapsed) == 1:
            self.stalls += not mismatch < (1 - SMALLEST_SHARE) * self.best - SMALLEST_GAIN
            self.best = min(self.best, mismatch)

    def progress(self, step: int, elapsed: float) -> tuple[float, str]:
        """The fraction done, and the limit that is nearest."""
        budgets = []
        if self.steps is not None:
            budgets.append((step / self.steps if self.steps else 1.0, "steps"))
        if self.seconds is not None:
            budgets.append((elapsed / self.seconds, "seconds"))
        unbudgeted = step / self.last_step if self.last_step else self.stalls / STALLS
        return max(budgets, default=(unbudgeted, "plateau"))

    def rate_factor(self, step: int, elapsed: float) -> float:
        done, limit = self.progress(step, elapsed)
        decay = min(1.0, max(0.0, 1.25 * (1 - done)))
        if limit == "plateau":
            left = (self.last_step - step) / self.patience.closing_steps if self.last_step else 1.0
            decay = 0.5**self.stalls * left
        return min(1.0, (step + 1) / RAMP_STEPS) * decay

    def temperature(self, step: int, elapsed: float) -> float:
        done, limit = self.progress(step, elapsed)
        cooled = step / self.patience.cooling_steps if limit == "plateau" else done / COOLING_SHARE
        return self.hottest ** max(0.0, 1 - cooled)
