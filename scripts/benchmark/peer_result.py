"""A peer's free energy, and the time in which it would reach a given error."""

from typing import NamedTuple

import fieldflow as ff


class PeerResult(NamedTuple):
    value: float
    error: float
    setup_seconds: float
    sampling_seconds: float

    def seconds_to(self, goal: float, truth: float) -> float:
        """If its error bar is far from covering the truth, its error is the distance itself."""
        distance = abs(self.value - truth)
        error = distance if distance > 4 * self.error else self.error
        return self.setup_seconds + self.sampling_seconds * (error / goal) ** 2

    def __str__(self) -> str:
        estimate = ff.Estimate(self.value, self.error)
        return f"{estimate} in {self.setup_seconds:.0f} + {self.sampling_seconds:.0f} s"
