"""Estimates from replica exchange. Every rung's draws count, with their MBAR weights."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fieldflow.core.estimate import Cause, Withheld, failure_of
from fieldflow.estimation.chains import MAX_R_HAT, Chains
from fieldflow.estimation.chunks import (
    CONFIGURATIONS,
    NOTES,
    PROBES,
    Chunk,
    Extended,
    column,
)
from fieldflow.estimation.columns import Columns
from fieldflow.estimation.coverage import Coverage
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.mbar import Mbar
from fieldflow.estimation.moments import Moments
from fieldflow.estimation.statistics import split_r_hat


@dataclass(frozen=True, repr=False, eq=False)
class Ladders(Chains):
    """Each chain is one replica, followed through its swaps. Whole ladders are independent."""

    @cached_property
    def temperatures(self) -> np.ndarray:
        return np.unique(self.chunks[0]["temperature"])

    @property
    def together(self) -> int:
        return len(self.temperatures)

    @cached_property
    def round_trips(self) -> int:
        """How often a replica went from the coldest rung to the hottest and back."""
        trips = 0
        for path in column(self.chunks, "temperature"):
            ends = path[np.isin(path, self.temperatures[[0, -1]])]
            trips += max(0, int((np.diff(ends) < 0).sum()) - bool(len(ends) and ends[0] > 1))
        return trips

    @cached_property
    def cold(self) -> Chains:
        """The draws on the coldest rung alone, as ordinary chains."""
        chunks = [self._coldest(chunk) for chunk in self.chunks]
        return Chains(self.system, chunks, added=self.added)

    @cached_property
    def mbar(self) -> Mbar:
        return Mbar.solved(self.chunks)

    @cached_property
    def coverage(self) -> Coverage | None:
        return self.cold.coverage

    def check(self) -> None:
        """Swaps make a ladder look mixed long before it is, so each replica is judged by itself."""
        _ = self.mbar
        super().check()
        replicas = self.moments_under(
            self.columns(*self.series), lambda c: np.ones_like(c["energy"])
        )
        for name, terms in zip(replicas.names, replicas.terms, strict=True):
            if (r_hat := split_r_hat(terms)) > MAX_R_HAT:
                raise Withheld(
                    f"the replicas have not forgotten where they began: they disagree on {name} "
                    f"(R-hat = {told_apart(r_hat, MAX_R_HAT, 2)}, above {MAX_R_HAT}) after "
                    f"{self.round_trips:,} round trips. Take more draws, or use fewer chains",
                    Cause.STUCK,
                )

    def weights_of(self, chunk: Chunk) -> np.ndarray:
        if self._unsolved:  # every estimate is withheld, but the draws can still be shown
            return self.together * (chunk["temperature"] == 1.0)
        return self.together * self.mbar.shares(chunk["energy"])[0]

    def log_z_terms(self) -> tuple[float, np.ndarray, float]:
        log_z, terms, ess = self.cold.log_z_terms()
        return log_z, terms.repeat(self.together, 0), ess

    def reduced(self, columns: Columns) -> Moments:
        """The free energies are estimates too, and their noise moves every weighted mean."""
        if self._unsolved:
            return self.moments_under(columns)
        both = self.moments_under(columns, also=self._hot_shares)
        own = len(both.names)
        slopes = np.linalg.solve(self.mbar.curvature[1:, 1:], both.covariance[own:, :own]).T
        terms = both.terms[:own] + np.tensordot(slopes, self._surplus, 1)
        return Moments(
            both.names, both.means[:own], both.covariance[:own, :own], terms, both.weights
        )

    def _hot_shares(self, chunk: Chunk) -> np.ndarray:
        return self.mbar.shares(chunk["energy"])[1:]

    @cached_property
    def _surplus(self) -> np.ndarray:
        return self.bins.means(self._hot_shares(c) - 1 / self.together for c in self.chunks)

    @cached_property
    def _unsolved(self) -> bool:
        return failure_of(lambda: self.mbar) is not None

    def _coldest(self, chunk: Chunk) -> Chunk:
        def on_rung(key: str, chunk: Chunk) -> np.ndarray:
            is_cold = chunk["temperature"] == 1.0
            if key == CONFIGURATIONS:
                is_cold = is_cold[:, chunk["kept"][0]]
            place = is_cold.reshape(-1, self.together, is_cold.shape[1]).argmax(1)
            replica = place + self.together * np.arange(len(place))[:, None]
            return chunk[key][replica, np.arange(place.shape[1])]

        keys = (key for key in chunk if not key.startswith((NOTES, PROBES)))
        return Extended(chunk, {key: partial(on_rung, key) for key in keys})
