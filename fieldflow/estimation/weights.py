"""Diagnostics of importance weights. No weight is ever clipped or dropped."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.statistics import pareto_shape

MAX_PARETO_K, FEWEST_FOR_A_TAIL = 0.7, 30


@dataclass(frozen=True)
class Weights:
    """What the checks need to know of a set of weights, as logarithms."""

    count: int
    log_sum: float
    log_sum_of_squares: float
    largest: np.ndarray
    """The largest few, unsorted."""

    @classmethod
    @np.errstate(invalid="ignore")
    def of(cls, pieces: Iterable[np.ndarray], most: int = 0) -> "Weights":
        """From pieces of log weights, keeping the tail for at most that many in all."""
        count, sums, largest = 0, np.full(2, -np.inf), np.empty(0)
        keep = max(1, 5 * _tail_length(most))
        for piece in pieces:
            count += piece.size
            if (top := piece.max(initial=-np.inf)) != -np.inf:
                relative = np.exp(piece - top)
                logs = np.log([relative.sum(), np.square(relative).sum()]) + [top, 2 * top]  # noqa: RUF005
                sums = np.logaddexp(sums, logs)
            largest = np.concatenate([largest, piece.ravel()])
            if len(largest) > keep:
                largest = np.partition(largest, -keep)[-keep:]
        return cls(count, float(sums[0]), float(sums[1]), largest)

    @property
    def log_mean(self) -> float:
        return self.log_sum - math.log(self.count)

    @property
    def effective(self) -> float:
        """(sum w)^2 / sum w^2. It is zero if a weight is not a number.

        >>> round(Weights.of([np.array([0.0, 0.0, -np.inf])]).effective, 9)
        2.0
        """
        if not math.isfinite(self.log_sum):
            return 0.0
        return math.exp(2 * self.log_sum - self.log_sum_of_squares)

    def pareto_k(self) -> float:
        """The shape of the upper tail: moments of order 1 / k and above do not exist.

        It is infinite if there are too few distinct weights to tell.
        """
        top = np.sort(self.largest)[-5 * _tail_length(self.count) :]
        top = np.unique(top[top > top[-1] - 700])  # ArviZ cannot fit ties, such as many zeros
        if len(top) < FEWEST_FOR_A_TAIL:
            return math.inf
        return pareto_shape(np.exp(top - top[-1]))

    @property
    def are_all_small(self) -> bool:
        """Weights far below sqrt(n) are harmless, and the tail's shape then says nothing."""
        return math.exp(self.largest.max() - self.log_mean) <= max(2, math.sqrt(self.count) / 10)

    def heavy_tail(self) -> str | None:
        return self._heavy_tail

    @cached_property
    def _heavy_tail(self) -> str | None:
        if self.are_all_small:
            return None
        limit = min(MAX_PARETO_K, 1 - 1 / math.log10(self.count))
        if (shape := self.pareto_k()) <= limit:
            return None
        found, allowed = told_apart(shape, limit, 2), told_apart(limit, shape, 2)
        return f"the weights are heavy-tailed (Pareto k = {found}, above {allowed})"


def _tail_length(count: int) -> int:
    """As in Pareto-smoothed importance sampling (Vehtari et al. 2024)."""
    return min(count // 5, int(3 * math.sqrt(count)))


def effective_count(weights: np.ndarray) -> float:
    """(sum w)^2 / sum w^2: how many equal terms would give a sum as steady."""
    total = weights.sum()
    return float(1 / np.square(weights / total).sum()) if total > 0 else 0.0
