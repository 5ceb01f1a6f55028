"""Estimates from independent draws with importance weights."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldflow.core.estimate import Estimate
from fieldflow.estimation.samples import MIN_ESS, Samples, Withheld
from fieldflow.estimation.weights import (
    effective_count,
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

    @property
    def ess(self) -> float:
        """The effective fraction of the draws."""
        return effective_fraction(self.log_weight)

    @cached_property
    def weights(self) -> np.ndarray:
        """The weights, scaled to a mean of one."""
        weights = relative_weights(self.log_weight)
        return weights / weights.mean()

    @cached_property
    def _log_mean_weight(self) -> float:
        return float(self.log_weight.max() - math.log(self.weights.max()))

    @cached_property
    def _fault(self) -> str | None:
        if not np.isfinite(self.log_weight.max()):
            return "some weights are not finite numbers. Try precision float64"
        if (effective := self.ess * self.draws) < MIN_ESS:
            return (
                f"the weights leave {effective:.0f} effective draws, and {MIN_ESS} are needed. "
                "Train longer, or take more draws"
            )
        # A draw with weight sqrt(n) moves a mean by as much as all the others' noise. Unseen
        # weights far below that are harmless, and the tail's shape then says nothing.
        telling = math.sqrt(self.draws)
        reach = self._log_mean_weight + math.log(max(self.weights.max(), telling))
        if (uncovered := np.mean(~(self.walker_log_weight <= reach))) > MAX_UNCOVERED:
            return (
                f"the flow does not cover {uncovered:.0%} of the walkers, so it has lost a mode "
                "or a tail. Train longer"
            )
        if self.weights.max() > max(2, telling / 10):
            limit = min(MAX_PARETO_K, 1 - 1 / math.log10(self.draws))
            if not (shape := pareto_k(self.log_weight)) <= limit:
                return (
                    f"the weights are heavy-tailed (Pareto k = {shape:.2f}, above {limit:.2f}). "
                    "Train longer, or use flow_mcmc"
                )
        return None

    def _check(self) -> None:
        if self._fault:
            raise Withheld(self._fault)

    def _weighted(self, values: np.ndarray) -> np.ndarray:
        return self.weights * np.where(self.weights > 0, values, 0.0)

    def _standard_error(self, terms: np.ndarray) -> float:
        return float(terms.std(ddof=1)) / math.sqrt(self.draws)

    def _visits(self, indicator: np.ndarray) -> float:
        return effective_count(self.weights[indicator])

    def _log_z(self) -> Estimate:
        error = self._standard_error(self.weights)
        return Estimate(self._log_mean_weight, error, self.ess * self.draws)
