"""Estimates from Markov chains."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldflow.core.estimate import Cause, Estimate, Withheld
from fieldflow.core.observables import POPULATION, population
from fieldflow.estimation.autocorrelation import integrated_time
from fieldflow.estimation.bridge import Bridge, bridge
from fieldflow.estimation.checks import MIN_VISITS
from fieldflow.estimation.chunks import SERIES, Chunk, column, inside
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.memory import remembered
from fieldflow.estimation.samples import MIN_ESS, Samples
from fieldflow.estimation.statistics import ess_of_mean, split_r_hat

MAX_R_HAT = 1.05
MIN_LENGTH = 50
RELAXATIONS_PER_CHAIN = 20
STUCK_SHARE, MINOR_SHARE = 0.05, 0.01


@dataclass(frozen=True, repr=False, eq=False)
class Chains(Samples):
    """Chains that started in every mode, recorded after their warm-up."""

    remedy = "Use flow_mcmc with flow_steps: 1, or take more draws"

    @cached_property
    def acceptance(self) -> float:
        """Of the flow's proposals in flow-MCMC, and otherwise of the local kernel."""
        return float(self._accepted.sum()) / self.draws

    @property
    def log_weight(self) -> np.ndarray | None:
        """log p - log q at each draw, if there was a flow."""
        return column(self.chunks, "log_weight") if "log_weight" in self.chunks[0] else None

    def autocorrelation_time(self, name: str) -> Estimate:
        """The integrated one of an observable, or of an estimate such as a ratio of means.

        It is in draws of one chain, and is 1/2 if they are independent.
        """
        try:
            if self.failure:
                raise self.failure
            terms, variance = self.fluctuations(name)
            return integrated_time(self.by_unit(terms), self.bins.length / terms.shape[1], variance)
        except Withheld as failure:
            return failure.as_estimate()

    def check(self) -> None:
        if (length := self.bins.length) < MIN_LENGTH:
            raise Withheld(f"chains of {length} draws are too short to check. Take more draws")
        if reason := self._why_stuck():
            raise Withheld(reason, Cause.STUCK)
        if self.coverage:
            self.coverage.require_whole()
        # A slow mode that shows in one observable biases the others, where it may not show.
        for name, terms in zip(self.moments.names, self.moments.terms, strict=True):
            if not name.startswith(POPULATION):
                _require_agreement(self.by_unit(terms), name)

    @cached_property
    def rough_log_z(self) -> float:
        try:
            return self._bridge.log_z
        except Withheld:
            return float(np.nanmedian(self.chunks[0]["log_weight"]))

    def _why_stuck(self) -> str | None:
        """Of hundreds of minor states that were added, a slow one spoils only its own estimates."""
        for name in self.states:
            is_minor = name in self.added and self.occupancy(name) < MINOR_SHARE
            if not is_minor and (reason := self._why_stuck_in(name)):
                return reason
        for name, reason in self.system.observables.when_frozen.items():
            (row,) = self.moments.rows([name])
            if split_r_hat(self.by_unit(self.moments.terms[row])) > MAX_R_HAT:
                return reason
        accepted = self._accepted
        if accepted.min() < STUCK_SHARE * (usual := np.median(accepted)) and usual > MIN_LENGTH:
            return (
                f"a chain is stuck: it accepted {accepted.min():.0f} moves where most accepted "
                f"{usual:.0f}, so it lies where the others do not reach. Train longer"
            )
        return None

    def _why_stuck_in(self, state: str) -> str | None:
        advice = "Use flow_mcmc or neural_is, with a flow that covers every state"
        share, moves = self.occupancy(state), self._moves[state]
        # A state that every chain left in warm-up is rare, not out of reach: by detailed balance.
        if moves == 0 and 0 < share < 1:
            held = list(filter(self.occupancy, self.states))
            between = " and ".join(held) if len(held) > 1 else f"{state} and the rest"
            return f"no chain moved between {between}: each is stuck where it began. {advice}"
        relaxation = 2 * self.draws * share * (1 - share) / max(moves, 1)
        if relaxation > self.bins.length / RELAXATIONS_PER_CHAIN:
            return (
                f"the chains are stuck: they moved in or out of {state} {moves} times, too "
                f"seldom to forget where they began. {advice}, or take more draws"
            )
        return None

    def weights_of(self, chunk: Chunk) -> np.ndarray:
        return np.ones(chunk["acceptance"].shape)

    def state_ess(self, state: str) -> float:
        """The state's share of the ESS of its own indicator, or of the first observable if less."""
        if self.bins.length < MIN_LENGTH:
            return 0.0
        own = self._ess_of(population(state)) if self.share(state) else 0.0
        return self.share(state) * min(self.draws, self._ess_of(self.moments.names[0]), own)

    @remembered
    def _ess_of(self, column: str) -> float:
        moments = self.moments if column in self.moments.names else self.moments_with(column)
        (row,) = moments.rows([column])
        terms = self.by_unit(moments.terms[row])
        if not (spread := terms.std()) > 0:
            return math.inf
        return float(ess_of_mean(terms / spread) * moments.covariance[row, row] / spread**2)

    def standard_error(self, terms: np.ndarray) -> float:
        """The larger of the errors from autocorrelation and from the spread between chains.

        ArviZ takes autocorrelation about the mean of all chains, so stuck chains count against it.
        """
        terms = self.by_unit(terms)
        spread = float(terms.std())
        if spread == 0:
            return 0.0
        terms = terms / spread  # ArviZ takes a series with a tiny range to be constant
        _require_agreement(terms, "it")
        between_chains = terms.mean(1).var(ddof=1) / len(terms)
        ess = 1 / max(1 / ess_of_mean(terms), between_chains)
        if ess < MIN_ESS:
            raise Withheld(
                f"the chains hold {told_apart(ess, MIN_ESS)} effective draws, and {MIN_ESS} are "
                "needed. Take more draws"
            )
        return spread / math.sqrt(ess)

    def check_state(self, state: str) -> None:
        super().check_state(state)
        if reason := self._why_stuck_in(state):
            raise Withheld(reason, Cause.STUCK)
        if (moves := self._moves[state]) < 2 * MIN_VISITS:
            raise Withheld(
                f"the chains entered or left {state} {moves} times, and {2 * MIN_VISITS} are "
                "needed. Take more draws, or use neural_is",
                Cause.FEW_VISITS,
            )

    def _check_observable(self, name: str) -> None:
        super()._check_observable(name)
        is_sticky = name in self.system.observables.when_frozen
        if is_sticky and (changes := self._changes(name)) < 2 * MIN_VISITS:
            raise Withheld(
                f"{name} changed {changes} times, and {2 * MIN_VISITS} are needed. Take more "
                "draws, or use neural_is",
                Cause.FEW_VISITS,
            )

    def log_z_terms(self) -> tuple[float, np.ndarray, float]:
        if "log_weight" not in self.chunks[0]:
            reason = "log Z needs a flow to bridge from. Use a sampler that has one"
            raise Withheld(reason, Cause.NO_FLOW)
        log_z, terms, variance, overlap = self._bridge
        if overlap < MIN_ESS / 2:
            reason = "the flow's draws barely overlap the chains. Train longer"
            raise Withheld(reason, Cause.UNEVEN_WEIGHTS)
        error = self.standard_error(terms)
        return log_z, terms, variance / error**2 if error else self.draws

    @cached_property
    def _bridge(self) -> Bridge:
        return bridge(self.chunks, self.bins)

    @cached_property
    def _accepted(self) -> np.ndarray:
        return np.sum([chunk["acceptance"].sum(1, dtype=float) for chunk in self.chunks], 0)

    def occupancy(self, state: str) -> float:
        """The share of the draws that lie in the state, whatever their weights."""
        draws = self.bins.chains * self.bins.length
        return sum(int(np.count_nonzero(inside(chunk, state))) for chunk in self.chunks) / draws

    def by_unit(self, terms: np.ndarray) -> np.ndarray:
        """Bins (chain, bin), averaged over the chains that were run together."""
        if self.together == 1:
            return terms
        return terms.reshape(-1, self.together, terms.shape[-1]).mean(1)

    @cached_property
    def _moves(self) -> dict[str, int]:
        """How often a chain entered or left each state."""
        return {state: self._changes(population(state)) for state in self.states}

    def _changes(self, observable: str) -> int:
        changes, last = 0, np.zeros((self.bins.chains, 0), bool)
        for chunk in self.chunks:
            values = np.concatenate([last, chunk[SERIES + observable]], 1)
            changes, last = changes + int(np.count_nonzero(np.diff(values))), values[:, -1:]
        return changes


def _require_agreement(terms: np.ndarray, subject: str) -> None:
    if (r_hat := split_r_hat(terms)) > MAX_R_HAT:
        raise Withheld(
            f"the chains disagree on {subject} (R-hat = {told_apart(r_hat, MAX_R_HAT, 2)}, above "
            f"{MAX_R_HAT}). Take more draws on fewer chains, or train longer"
        )
