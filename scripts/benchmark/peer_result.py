"""A peer's free energy, and the time in which it would reach a given error."""

from typing import NamedTuple

import fieldflow as ff


class PeerResult(NamedTuple):
    value: float
    error: float
    setup_seconds: float
    sampling_seconds: float

    def seconds_to(self, goal: float) -> float:
        return self.setup_seconds + self.sampling_seconds * (self.error / goal) ** 2

    def __str__(self) -> str:
        estimate = ff.Estimate(self.value, self.error)
        return f"{estimate} in {self.setup_seconds:.0f} + {self.sampling_seconds:.0f} s"
