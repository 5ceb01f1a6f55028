"""The flow's draws and chains as one sample, by two-state MBAR (Shirts and Chodera 2008).

The draws stand for the share a = 1 / (1 + c w) of the density at each point, and the chains for
the rest. The draws' weights w a are then bounded, and the chains carry what the flow lacks.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # which loads each submodule on its first use

from fieldflow.estimation.chains import Chains
from fieldflow.estimation.chunks import NOTES, PROBES, Chunk, Extended
from fieldflow.estimation.columns import Columns
from fieldflow.estimation.moments import Moments
from fieldflow.estimation.weighted import WeightedDraws


def can_pool(draws: WeightedDraws, chains: Chains) -> bool:
    """Whether they have the same observables, and weights from the same flow."""
    first, second = (samples.chunks[-1].get(f"{NOTES}flow") for samples in (draws, chains))
    return bool(first == second) and set(draws.series) == set(chains.series)


def pool(draws: WeightedDraws, chains: Chains) -> "Pooled":
    """c is the ratio of their effective counts, over Z. A poor value only makes errors larger."""
    independent = chains.draws * chains.acceptance / (2 - chains.acceptance)
    log_c = math.log(max(1, independent) / draws.draws) - draws.rough_log_z
    chunks = [_bounded(chunk, log_c) for chunk in draws.chunks]
    bounded = WeightedDraws(draws.system, chunks, added=draws.added)
    return Pooled(chains.system, chains.chunks, chains, bounded, log_c, added=chains.added)


@dataclass(frozen=True, repr=False, eq=False)
class Pooled(Chains):
    """Its chunks are those of the chains. Its bins are the chains', and then the draws'."""

    chains: Chains
    bounded: WeightedDraws
    log_c: float

    @property
    def draws(self) -> int:
        return self.chains.draws + self.bounded.draws

    @property
    def seconds(self) -> float:
        return self.chains.seconds + self.bounded.seconds

    @cached_property
    def acceptance(self) -> float:
        return self.chains.acceptance

    def check(self) -> None:
        if failure := self.chains.failure or self.bounded.failure:
            raise failure

    def state_ess(self, state: str) -> float:
        return self.bounded.state_ess(state)

    def check_state(self, state: str) -> None:
        """Each part carries a share of the state, so each must have come to know it."""
        self.bounded.check_state(state)
        self.chains.check_state(state)
        self.check_state_weights(state)

    def standard_error(self, terms: np.ndarray) -> float:
        layout = self._rest_weights
        held, drawn = np.split(terms.ravel(), [layout.size])
        of_chains = self.chains.standard_error(held.reshape(layout.shape)) * held.size
        return math.hypot(of_chains, self.bounded.standard_error(drawn) * drawn.size) / terms.size

    def log_z_terms(self) -> tuple[float, np.ndarray, float]:
        log_mean, terms, ess = self.bounded.log_z_terms()
        rest = self._rest_share
        joined = _joined(rest / (1 - rest) * (self._rest_weights - 1), terms)
        return log_mean - math.log1p(-rest), joined, ess

    @cached_property
    def rough_log_z(self) -> float:
        return self.log_z_terms()[0]

    def reduced(self, columns: Columns) -> Moments:
        drawn, share = self.bounded.reduced(columns), self._rest_share
        rest = self.chains.moments_under(columns, self._weights_of_rest)
        gap = rest.means - drawn.means
        covariance = (1 - share) * (drawn.covariance + share * np.outer(gap, gap))
        chain_terms = share * (rest.terms + np.multiply.outer(gap, rest.weights - 1))
        terms = _joined(chain_terms, (1 - share) * drawn.terms)
        means = drawn.means + share * gap
        ones = np.ones_like(terms[0])
        return Moments(drawn.names, means, covariance + share * rest.covariance, terms, ones)

    def _left_to_chains(self, chunk: Chunk) -> np.ndarray:
        return scipy.special.expit(self.log_c + chunk["log_weight"])

    @cached_property
    def _rest_share(self) -> float:
        return sum(self._left_to_chains(chunk).sum() for chunk in self.chunks) / self.chains.draws

    def _weights_of_rest(self, chunk: Chunk) -> np.ndarray:
        return self._left_to_chains(chunk) / self._rest_share

    @cached_property
    def _rest_weights(self) -> np.ndarray:
        return self.chains.bins.means(map(self._weights_of_rest, self.chunks))


def _joined(*parts: np.ndarray) -> np.ndarray:
    """Bins (..., chain, bin) of several parts as one row, whose mean is the sum of their means."""
    rows = [part.reshape(*part.shape[:-2], 1, -1) for part in parts]
    total = sum(row.shape[-1] for row in rows)
    return np.concatenate([row * (total / row.shape[-1]) for row in rows], -1)


def _bounded(chunk: Chunk, log_c: float) -> Chunk:
    """With the weights w a. It has no probes, since it need not cover everything."""
    formulas = {"log_weight": lambda c: c["log_weight"] - np.logaddexp(0, log_c + c["log_weight"])}
    return Extended(chunk, formulas, without=(PROBES, f"{NOTES}walker_"))
