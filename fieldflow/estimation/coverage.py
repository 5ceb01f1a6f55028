"""What a sampler has missed, judged by probes: points that owe nothing to its flow.

A probe is missed, for one estimate, if its weight is beyond all that the sampler reached and a
single draw there would move that estimate by more than its error. The missed probes, each with
its share of p, say how far the estimate is off.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.core.observables import population
from fieldflow.estimation.chunks import SERIES, Chunk, inside
from fieldflow.estimation.columns import Columns, recorded_behind
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.probes import CROSSING, SEARCH, WALKERS

MOST_MISSED = 0.02  # of the whole or of a state. Beyond it, all their estimates are withheld
MOST_SHIFT = 2.0  # in errors. A smaller shift is added to the error


class Missed(NamedTuple):
    """What the missed probes from one source would do to an estimate."""

    shift: float = 0.0
    noise: float = 0.0
    """The standard error of the shift, from the few walkers that it may rest on."""
    shares: np.ndarray = np.zeros(0)
    """Of p, for each probe. It is zero for those that were not missed."""
    source: str = WALKERS


@dataclass(frozen=True)
class Coverage:
    """A sampler's probes, one row each."""

    probes: Chunk
    log_leverage: np.ndarray
    """The part of a mean that one draw there would hold, or -inf where the sampler reached."""
    shares: np.ndarray
    is_counted: np.ndarray
    """Whether that share of p comes from counting walkers, which is noisy, or from annealing."""
    is_stranded: np.ndarray
    """Whether the probe's walker spends most of its time far beyond the sampler's reach."""
    draws: float
    remedy: str
    landmarks: Sequence[str]
    """Observables by which to say where a missed part lies."""

    @cached_property
    def missed_weight(self) -> Missed:
        return self.missed(1.0, self.draws**-0.5)

    def require_whole(self) -> None:
        if self.missed_weight.shift > MOST_MISSED:
            raise self._failure(self.missed_weight)

    def require_state(self, state: str, share: float, ess: float) -> None:
        if SERIES + population(state) not in self.probes:  # release 0.4.0 stored no observables
            return
        error = 1 / math.sqrt(max(1, ess))
        missed = self.missed(inside(self.probes, state) / share, error)
        if missed.shift > MOST_MISSED and missed.shift - 2 * missed.noise > error:
            failure = self._failure(missed, share)
            raise Withheld(f"within the state {state}, {failure}", failure.cause)

    def widened(self, error: float, influence: np.ndarray | float) -> float:
        """An estimate's error with room for what was missed, or Withheld if that surely matters."""
        missed = self.missed(influence, error)
        if not missed.shift - 2 * missed.noise <= MOST_SHIFT * error:
            # The whole part, where it shows, gives every estimate the same reason.
            raise self._failure(self.missed_weight if self.missed_weight.shift else missed)
        return math.hypot(error, missed.shift + missed.noise)

    def values(self, columns: Columns) -> np.ndarray | None:
        """(probe, component), or None if the probes were stored without one of these."""
        if all(SERIES + name in self.probes for name in recorded_behind(columns.observables)):
            return np.stack([*columns.values(self.probes)], 1, dtype=float)
        return None

    def histogram(
        self, observables: Sequence[str], edges: Sequence[np.ndarray]
    ) -> np.ndarray | float:
        """The missed probability in each bin."""
        values, missed = self.values(Columns(observables, {}, {})), self.missed_weight
        if values is None or not missed.shift:
            return 0.0
        return np.histogramdd(values, edges, weights=missed.shares)[0]

    @np.errstate(all="ignore")
    def missed(self, influence: np.ndarray | float, error: float) -> Missed:
        """By the source that shows the most, for an estimate that is the mean of `influence`."""
        is_missed = self.log_leverage + np.log(np.abs(influence)) > np.log(error)
        found, walker = [Missed()], self.probes["walker"]
        for source in np.unique(self.probes["source"][is_missed]):
            shares = self.shares * (is_missed & (self.probes["source"] == source))
            parts = np.where(shares > 0, shares * influence, 0.0)
            noise = np.linalg.norm(np.bincount(walker, parts * self.is_counted))
            found.append(Missed(abs(float(parts.sum())), float(noise), shares, str(source)))
        return max(found, key=lambda missed: missed.shift)

    def _failure(self, missed: Missed, whole: float = 1.0) -> Withheld:
        share = missed.shares.sum()
        percent = float(f"{100 * share / max(whole, share):.2g}")
        part = f"about {percent:g}% of the weight{self._place(missed)}"
        if missed.source == SEARCH:
            reason = f"replica exchange finds {part}, which the draws miss. Train longer"
            return Withheld(reason, Cause.MISSED_PART)
        if missed.source not in (WALKERS, CROSSING):
            return Withheld(
                f"the draws break the {missed.source}: the flow has lost a mode that holds the "
                f"images of {part}. Train afresh, and longer",
                Cause.LOST_MODE,
            )
        if missed.shares[self.is_stranded].sum() > share / 2:
            reason = f"the flow has lost a mode with {part}. Train longer"
            return Withheld(reason, Cause.LOST_MODE)
        return Withheld(f"the draws miss {part}. {self.remedy}", Cause.MISSED_PART)

    @np.errstate(all="ignore")
    def _place(self, missed: Missed) -> str:
        """In words, by the observable in which the missed part differs most from the rest."""
        rest, places = self.shares * (missed.shares == 0), [(0.0, "")]
        for name in self.landmarks if rest.any() else ():
            if (values := self.values(Columns([name], {}, {}))) is not None:
                there, usual = (np.average(values[:, 0], weights=w) for w in (missed.shares, rest))
                spread = np.sqrt(np.average(np.square(values[:, 0] - usual), weights=self.shares))
                found, other = told_apart(there, usual, 3, "g"), told_apart(usual, there, 3, "g")
                words = f", where {name} averages {found} and not {other}"
                places.append((np.nan_to_num(abs(there - usual) / spread), words))
        return max(places, key=lambda place: place[0])[1]
