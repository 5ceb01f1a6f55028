"""Samples of one system, weighted so that they stand for another."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fieldflow.core.estimate import Cause, Estimate, Withheld
from fieldflow.core.system import System
from fieldflow.estimation.chunks import Chunk, inside
from fieldflow.estimation.coverage import MOST_MISSED, Coverage
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.ladders import Ladders
from fieldflow.estimation.observables import Observable, StateRule
from fieldflow.estimation.samples import MIN_ESS, Samples
from fieldflow.estimation.weights import Weights

TILT = "tilt"  # the change of log p at each draw
MIN_OVERLAP = 0.1  # the share of the effective draws that must survive
FAVOURED = 2.0  # in log p, over the mean change
LARGEST_LOG_FACTOR = 300.0


class Change(NamedTuple):
    """From the system that was sampled to another."""

    system: System
    tilted: Callable[[Chunk], Chunk]
    """Adds `TILT` to draws, probes or walkers, and replaces the observables that change."""
    needs: str
    """A key that `tilted` reads. Probes that were stored without it are left out."""
    walkers: Chunk | None
    """Points in every mode, with their observables and states as the old system records them."""
    remedy: str
    """For a poor overlap."""


def as_drawn(samples: Samples) -> Samples:
    """The samples to which a change applies."""
    if isinstance(samples, Reweighted):
        return samples.base
    if isinstance(samples, Ladders):  # the errors of its own weights hold for its own system alone
        return replace(samples.cold, inherited_failure=samples.failure)
    return samples


@dataclass(frozen=True, repr=False, eq=False)
class Reweighted(Samples):
    """Its errors are of the same kind as those of its `base`, whose checks it must pass too."""

    base: Samples
    change: Change

    @classmethod
    def of(cls, base: Samples, change: Change) -> Self:
        chunks = list(map(change.tilted, base.quick_chunks))
        return cls(change.system, chunks, base, change, added=base.added)

    def free_energy_change(self, since: Change | None = None) -> Estimate:
        """ln Z(before) - ln Z(after), where before is the base, or an earlier change of it."""
        before = self.of(self.base, since) if since else None

        def compute() -> Estimate:
            if before and before.failure:
                raise before.failure
            terms = self._change_terms - (before._change_terms if before else 0.0)
            error = self.standard_error(terms)
            if self.coverage:  # what both systems lack alike leaves their ratio as it is
                with np.errstate(invalid="ignore"):
                    ratio = (before._probe_gains if before else 0.0) - self._probe_gains
                error = self.coverage.widened(error, -np.expm1(ratio.clip(max=LARGEST_LOG_FACTOR)))
            return Estimate((before._log_mean_tilt if before else 0.0) - self._log_mean_tilt, error)

        return self._checked(compute)

    def check(self) -> None:
        if self.base.failure:
            raise self.base.failure
        if not self._log_mean_tilt < math.inf:
            raise Withheld("the new energy is not a number at some draws", Cause.ARITHMETIC)
        if self._log_mean_tilt == -math.inf:
            raise self._poor_overlap("the new energy is infinite at every draw")
        if self.change.walkers is not None:
            self._require_walkers_covered(self.change.tilted(self.change.walkers))
        self._require_overlap(None)
        if self.coverage:
            self.coverage.require_whole()

    @cached_property
    def coverage(self) -> Coverage | None:
        """The old probes, each weighing what the new system makes of it."""
        if self._probes is None or (old := self.base.coverage) is None:
            return None
        gains = np.minimum(np.nan_to_num(self._probe_gains, nan=np.inf), LARGEST_LOG_FACTOR)
        shares, log_leverage = old.shares * np.exp(gains), old.log_leverage + gains
        return replace(old, probes=self._probes, shares=shares, log_leverage=log_leverage)

    @property
    def kept(self) -> Self:
        return replace(self.of(self.base.kept, self.change), inherited_failure=self.failure)

    def measure(self, **observables: Observable) -> Self:
        """On the samples beneath, whose probes then have the observables too."""
        return self.of(self.base.measure(**observables), self.change)

    def with_states(self, **states: StateRule) -> Self:
        """The rules see the observables of the samples beneath, as they were recorded."""
        return self.of(self.base.with_states(**states), self.change)

    @property
    def group(self) -> int:
        return self.base.group

    @property
    def rough_log_z(self) -> float:
        return self.base.rough_log_z + self._log_mean_tilt

    def weights_of(self, chunk: Chunk) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.exp(self._log_weight(chunk) - self._log_mean_tilt)

    def standard_error(self, terms: np.ndarray) -> float:
        return self.base.standard_error(terms)

    def state_ess(self, state: str) -> float:
        old, new = self.base.weights_in(state), self.weights_in(state)
        return self.base.state_ess(state) * new.effective / max(old.effective, 1)

    def check_state(self, state: str) -> None:
        self.base.check_state(state)
        super().check_state(state)

    def check_state_weights(self, state: str) -> None:
        self.base.check_state_weights(state)
        super().check_state_weights(state)
        self._require_overlap(state)

    def log_z_terms(self) -> tuple[float, np.ndarray, float]:
        log_z, terms, ess = self.base.log_z_terms()
        return log_z + self._log_mean_tilt, terms + self._change_terms, ess

    @cached_property
    def _log_mean_tilt(self) -> float:
        return Weights.of(map(self._log_weight, self.chunks)).log_mean

    @cached_property
    def _change_terms(self) -> np.ndarray:
        return self.bins.means(self.weights_of(c) - self.base.weights_of(c) for c in self.chunks)

    @cached_property
    def _probes(self) -> Chunk | None:
        old = self.base.coverage
        return self.change.tilted(old.probes) if old and self.change.needs in old.probes else None

    @cached_property
    def _probe_gains(self) -> np.ndarray:
        """The change of the normalised log density at each probe."""
        assert self._probes is not None
        return self._probes[TILT] - self._log_mean_tilt

    @np.errstate(divide="ignore", invalid="ignore")
    def _log_weight(self, chunk: Chunk) -> np.ndarray:
        """A draw that had no weight gets none, though its tilt may not be a number."""
        old = self.base.weights_of(chunk)
        return np.where(old == 0, -np.inf, np.log(old) + chunk[TILT])

    def _require_walkers_covered(self, walkers: Chunk) -> None:
        # A well that the old system never visits shows in no weight, but it does in the walkers.
        tilts = (chunk[TILT][self.base.weights_of(chunk) > 0] for chunk in self.chunks)
        largest = max(tilt.max(initial=-np.inf) for tilt in tilts)
        limit = max(largest, self._log_mean_tilt + math.log(self.draws) / 2)
        if (share := np.mean(~(walkers[TILT] <= limit))) > MOST_MISSED:
            raise self._poor_overlap(f"no draw is like {share:.0%} of the new walkers")
        # Nor may the new system favour a well in which the old draws fail their checks.
        favoured = walkers[TILT] > self._log_mean_tilt + FAVOURED
        for state in self.system.states.names:
            if (favoured & inside(walkers, state)).any() and self.base.is_doubtful(state):
                raise self._poor_overlap(f"the draws do not cover the state {state}")

    def _require_overlap(self, state: str | None) -> None:
        old, new = self.base.weights_in(state), self.weights_in(state)
        if new.effective < MIN_OVERLAP * old.effective:
            left = told_apart(100 * new.effective / old.effective, 100 * MIN_OVERLAP, 1)
            raise self._poor_overlap(f"{left}% of the effective draws remain", state)
        if state is None and new.effective < MIN_ESS:
            left = told_apart(new.effective, MIN_ESS)
            raise self._poor_overlap(f"{left} effective draws remain, and {MIN_ESS} are needed")
        if tail := new.heavy_tail():
            raise self._poor_overlap(tail, state)

    def _poor_overlap(self, sign: str, state: str | None = None) -> Withheld:
        within = f"within the state {state}, " if state else ""
        reason = f"{within}the overlap is poor: {sign}. {self.change.remedy}"
        return Withheld(reason, Cause.UNEVEN_WEIGHTS)
