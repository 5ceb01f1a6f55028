"""Estimates from Markov chains."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from arviz_stats.base import array_stats

from fieldflow.core.estimate import Estimate
from fieldflow.estimation.bridge import bridge
from fieldflow.estimation.samples import MIN_ESS, MIN_VISITS, Samples, Withheld

MAX_R_HAT = 1.05
MIN_LENGTH = 50
RELAXATIONS_PER_CHAIN = 20


@dataclass(frozen=True, kw_only=True)
class Chains(Samples):
    """Chains that started in every mode, recorded after their warm-up."""

    acceptance: float
    """Of the flow's proposals in flow-MCMC, and otherwise of the local kernel."""
    log_weight: np.ndarray | None = None
    """log p - log q at each draw, if there was a flow."""
    flow_log_weight: np.ndarray | None = None
    """The same at one draw from the flow for each step. Bridging the two gives log Z."""

    @cached_property
    def fault(self) -> str | None:
        length = self.weights.shape[1]
        if length < MIN_LENGTH:
            return f"chains of {length} draws are too short to check. Take more draws"
        names = self.system.state_names
        held = {name: self.series[f"population.{name}"] for name in names}
        held = {name: inside for name, inside in held.items() if inside.any()}
        advice = "Use flow_mcmc or neural_is, with a flow that covers every state"
        # A state that every chain left in warm-up is rare, not out of reach: by detailed balance.
        for name, inside in held.items():
            share, moves = inside.mean(), np.count_nonzero(np.diff(inside))
            if moves == 0 and share < 1:
                between = " and ".join(held) if len(held) > 1 else f"{name} and the rest"
                return f"no chain moved between {between}: each is stuck where it began. {advice}"
            relaxation = 2 * inside.size * share * (1 - share) / max(moves, 1)
            if relaxation > length / RELAXATIONS_PER_CHAIN:
                return (
                    f"the chains are stuck: they moved in or out of {name} {moves} times, too "
                    f"seldom to forget where they began. {advice}, or take more draws"
                )
        # A slow mode that shows in one observable biases the others, where it may not show.
        for name, values in self.series.items():
            if not name.startswith("population.") and (fault := _disagreement(values, name)):
                return fault
        return None

    @cached_property
    def weights(self) -> np.ndarray:
        return np.broadcast_to(1.0, next(iter(self.series.values())).shape)

    def state_ess(self, state: str) -> float:
        """The state's share of the ESS of its own indicator, or of the first observable if less."""
        inside = self.series[f"population.{state}"]
        if inside.shape[1] < MIN_LENGTH:
            return 0.0
        both = np.stack([inside, next(iter(self.series.values()))])
        return float(inside.mean() * array_stats.ess(both, method="mean").min())

    def _standard_error(self, terms: np.ndarray) -> float:
        """The larger of the errors from autocorrelation and from the spread between chains.

        ArviZ takes autocorrelation about the mean of all chains, so stuck chains count against it.
        """
        spread = float(terms.std())
        if spread == 0:
            return 0.0
        terms = terms / spread  # ArviZ takes a series with a tiny range to be constant
        if fault := _disagreement(terms, "it"):
            raise Withheld(fault)
        between_chains = terms.mean(1).var(ddof=1) / len(terms)
        ess = 1 / max(1 / array_stats.ess(terms, method="mean"), between_chains)
        if ess < MIN_ESS:
            raise Withheld(
                f"the chains hold {ess:.0f} effective draws, and {MIN_ESS} are needed. "
                "Take more draws"
            )
        return spread / math.sqrt(ess)

    def _check_state(self, state: str) -> None:
        super()._check_state(state)
        moves = np.count_nonzero(np.diff(self.series[f"population.{state}"]))
        if moves < 2 * MIN_VISITS:
            raise Withheld(
                f"the chains entered or left {state} {moves} times, and {2 * MIN_VISITS} are "
                "needed. Take more draws, or use neural_is"
            )

    def _log_z(self) -> Estimate:
        if self.log_weight is None or self.flow_log_weight is None:
            raise Withheld("log Z needs a flow to bridge from. Use a sampler that has one")
        log_z, terms = bridge(self.log_weight, self.flow_log_weight)
        error = self._standard_error(terms)
        return Estimate(log_z, error, float(terms.var()) / error**2 if error else self.draws)


def _disagreement(values: np.ndarray, subject: str) -> str | None:
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = array_stats.rhat(values, method="split")
    if r_hat > MAX_R_HAT:
        return (
            f"the chains disagree on {subject} (R-hat = {r_hat:.2f}, above {MAX_R_HAT}). "
            "Take more draws on fewer chains, or train longer"
        )
    return None
