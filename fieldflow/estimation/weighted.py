"""Estimates from independent draws with importance weights."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldflow.core.estimate import Estimate
from fieldflow.estimation.samples import MIN_ESS, Samples, Withheld
from fieldflow.estimation.weights import (
    effective_fraction,
    pareto_k,
    relative_weights,
)

MAX_PARETO_K = 0.7
MAX_UNCOVERED = 0.02


@dataclass(frozen=True, kw_only=True)
class WeightedDraws(Samples):
    """Draws from a flow, as one chain, with self-normalised weights."""

    log_weight: np.ndarray
    walker_log_weight: np.ndarray
    """The weights of walkers that came to rest in every mode without the flow's help."""
    walker_states: np.ndarray

    @property
    def ess(self) -> float:
        """The effective fraction of the draws."""
        return effective_fraction(self.log_weight)

    @cached_property
    def weights(self) -> np.ndarray:
        weights = relative_weights(self.log_weight)
        return weights / weights.mean()

    @cached_property
    def fault(self) -> str | None:
        if not np.isfinite(self.log_weight.max()):
            return "some weights are not finite numbers. Try precision float64"
        if (effective := self.ess * self.draws) < MIN_ESS:
            return (
                f"the weights leave {effective:.0f} effective draws, and {MIN_ESS} are needed. "
                "Train longer, or take more draws"
            )
        return _tail_fault(self.log_weight, self.walker_log_weight)

    def state_ess(self, state: str) -> float:
        log_weight = self.log_weight[self.series[f"population.{state}"]]
        return effective_fraction(log_weight) * log_weight.size

    def _standard_error(self, terms: np.ndarray) -> float:
        return float(terms.std(ddof=1)) / math.sqrt(self.draws)

    def _check_state(self, state: str) -> None:
        """A rare state's weights are all small, so its own tail needs a look of its own."""
        super()._check_state(state)
        log_weight = self.log_weight[self.series[f"population.{state}"]]
        walkers = self.walker_states[:, self.system.state_names.index(state)]
        if fault := _tail_fault(log_weight, self.walker_log_weight[walkers]):
            raise Withheld(f"within the state {state}, {fault}")

    def _log_z(self) -> Estimate:
        error = self._standard_error(self.weights)
        return Estimate(_log_mean(self.log_weight), error, self.ess * self.draws)


def _log_mean(log_weight: np.ndarray) -> float:
    return float(log_weight.max() + np.log(relative_weights(log_weight).mean()))


def _tail_fault(log_weight: np.ndarray, walker_log_weight: np.ndarray) -> str | None:
    """Whether the walkers, or the weights' own tail, point to large weights that were not drawn."""
    log_mean, draws = _log_mean(log_weight), log_weight.size
    largest = math.exp(log_weight.max() - log_mean)
    # A draw with weight sqrt(n) moves a mean by as much as all the others' noise. Unseen weights
    # far below that are harmless, and the tail's shape then says nothing.
    telling = math.sqrt(draws)
    uncovered = ~(walker_log_weight <= log_mean + math.log(max(largest, telling)))
    if uncovered.sum() > MAX_UNCOVERED * uncovered.size:
        return (
            f"the flow does not cover {uncovered.mean():.0%} of the walkers, so it has lost a "
            "mode or a tail. Train longer"
        )
    if largest > max(2, telling / 10):
        limit = min(MAX_PARETO_K, 1 - 1 / math.log10(draws))
        if not (shape := pareto_k(log_weight)) <= limit:
            return (
                f"the weights are heavy-tailed (Pareto k = {shape:.2f}, above {limit:.2f}). "
                "Train longer, or use flow_mcmc"
            )
    return None
