"""Estimates from independent draws with importance weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.estimation.chunks import Chunk, column, inside
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.memory import remembered
from fieldflow.estimation.samples import MIN_ESS, Samples
from fieldflow.estimation.weights import Weights

FEW_DRAWS = 8  # of one group in one state
FLAT_ESS = 0.01  # above it, too few effective draws are not the fault of the flow
TAIL_REMEDY = "Train longer, or use flow_mcmc"


@dataclass(frozen=True, repr=False, eq=False)
class WeightedDraws(Samples):
    """Draws as one chain, with self-normalised weights.

    Annealed draws are independent only from one group of particles to the next, so the errors and
    the checks treat each group as one draw.
    """

    remedy = "Use flow_mcmc, whose local steps lead there"

    @property
    def log_weight(self) -> np.ndarray:
        return column(self.chunks, "log_weight")

    @property
    def ess(self) -> float:
        """The effective fraction of the draws."""
        return self._overall.effective / self._overall.count

    def check(self) -> None:
        if not math.isfinite(self._overall.log_sum):
            reason = "some weights are not finite numbers. Try precision float64"
            raise Withheld(reason, Cause.ARITHMETIC)
        if (effective := self._overall.effective) < MIN_ESS:
            units = "draws" if self.group == 1 else "groups of particles"
            raise Withheld(
                f"the weights leave {told_apart(effective, MIN_ESS)} effective {units}, and "
                f"{MIN_ESS} are needed. Train longer, or take more draws",
                Cause.UNEVEN_WEIGHTS if self.ess < FLAT_ESS else Cause.FEW_DRAWS,
            )
        if self.coverage:
            self.coverage.require_whole()
        if tail := self._overall.heavy_tail():
            raise Withheld(f"{tail}. {TAIL_REMEDY}", Cause.UNEVEN_WEIGHTS)

    @property
    def rough_log_z(self) -> float:
        return self._overall.log_mean

    @cached_property
    def group(self) -> int:
        return int(self._note("population"))

    def state_ess(self, state: str) -> float:
        return self._by_state(state).effective

    def weights_of(self, chunk: Chunk) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.exp(chunk["log_weight"] - self._overall.log_mean)

    def standard_error(self, terms: np.ndarray) -> float:
        return float(terms.std(ddof=1)) / math.sqrt(terms.size)

    def check_state_weights(self, state: str) -> None:
        super().check_state_weights(state)
        if (tail := self._by_state(state).heavy_tail()) and not self._tail_is_from_counts(state):
            raise Withheld(f"within the state {state}, {tail}. {TAIL_REMEDY}", Cause.UNEVEN_WEIGHTS)

    def log_z_terms(self) -> tuple[float, np.ndarray, float]:
        terms = self.bins.means(self.weights_of(chunk) - 1 for chunk in self.chunks)
        return self._overall.log_mean, terms, self._overall.effective

    @cached_property
    def _overall(self) -> Weights:
        return Weights.of(self._log_weights(None), self.draws)

    @remembered
    def _by_state(self, state: str) -> Weights:
        return Weights.of(self._log_weights(state), self.draws)

    def _log_weights(self, state: str | None, divide_up_to: int = 1) -> Iterator[np.ndarray]:
        """Of each group that has draws in the state: their sum over the group's size.

        With `divide_up_to`, also over their number, or over that limit if it is less.
        """
        for chunk in self.chunks:
            if self.group == 1:
                yield chunk["log_weight"][... if state is None else inside(chunk, state)]
                continue
            log_weight = chunk["log_weight"].reshape(-1, self.group)
            if state is not None:
                members = inside(chunk, state).reshape(log_weight.shape)
                if divide_up_to > 1:
                    log_weight = log_weight - np.log(members.sum(1).clip(1, divide_up_to))[:, None]
                log_weight = np.where(members, log_weight, -np.inf)[members.any(1)]
            with np.errstate(invalid="ignore"):
                yield np.logaddexp.reduce(log_weight, 1) - math.log(self.group)

    def _tail_is_from_counts(self, state: str) -> bool:
        """Whether an apparent heavy tail comes only from how many of a group's draws are inside.

        A group with two draws in a rare state weighs twice as much as the usual group with one,
        which the Pareto test takes for a tail. Dividing by that number, up to a limit, removes the
        effect, and leaves a true tail its shape.
        """
        if self.group == 1:
            return False
        return not Weights.of(self._log_weights(state, FEW_DRAWS), self.draws).heavy_tail()
