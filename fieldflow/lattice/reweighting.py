"""Estimates for one theory from samples of another, and free-energy differences between them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np
import torch

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Cause, Estimate, Withheld
from fieldflow.core.runtime import random_stream
from fieldflow.core.system import System
from fieldflow.estimation.chunks import NOTES, SERIES, Chunk
from fieldflow.estimation.coverage import MOST_MISSED, Coverage
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.observables import Observable
from fieldflow.estimation.samples import MIN_ESS, Samples
from fieldflow.estimation.weights import Weights
from fieldflow.kernels.walkers import FILL_EVERY_MODE, settle_walkers
from fieldflow.lattice.action import TERMS, Action
from fieldflow.lattice.field import ScalarField

MIN_OVERLAP = 0.1  # the share of the effective draws that must survive
FAVOURED = 2.0  # in log p, over the mean change
LARGEST_LOG_FACTOR = 300.0


def reweight(samples: Samples, system: System) -> "Reweighted":
    """The samples as those of the same lattice at other couplings."""
    source = samples.system
    if not isinstance(source, ScalarField) or not isinstance(system, ScalarField):
        raise InputError("only lattice fields can be reweighted")
    if isinstance(samples, Reweighted):
        return reweight(samples.base, system)
    if (source.action.shape, source.action.periodic) != (
        system.action.shape,
        system.action.periodic,
    ):
        raise InputError("reweighting changes the couplings, and needs the same lattice")
    generator = random_stream(0, "reweight", torch.device("cpu"))
    walkers, *_ = settle_walkers(system, system.log_prob, FILL_EVERY_MODE, torch.float64, generator)
    walker_tilt = (system.log_prob(walkers) - source.log_prob(walkers)).numpy()
    chunks = [_Tilted(chunk, source.action, system.action) for chunk in samples.chunks]
    return Reweighted(system, chunks, samples, walker_tilt, system.in_states(walkers).numpy())


def free_energy_difference(start: Samples, end: Samples | System) -> Estimate:
    """F(end) - F(start) = ln Z(start) - ln Z(end).

    Given a system, by reweighting, which is the more precise for nearby couplings. Given samples,
    from the two log Z, at any distance.
    """
    if isinstance(end, System):
        return reweight(start, end).free_energy_change()
    first, second = start.estimate("log_z"), end.estimate("log_z")
    if first.value is None or second.value is None:
        return first if first.reason else second
    errors = np.array([first.error, second.error], dtype=float)
    variance = errors @ errors - 2 * _covariance_of_log_z(start, end, errors)
    return Estimate(first.value - second.value, math.sqrt(max(0.0, variance)))


def _covariance_of_log_z(start: Samples, end: Samples, errors: np.ndarray) -> float:
    """Samples that share a seed share their random numbers, and so are not independent."""
    seeds = {str(samples.chunks[-1].get(f"{NOTES}seed", "")) for samples in (start, end)}
    if len(seeds) == 2 and "" not in seeds:
        return 0.0
    if start.bins == end.bins:
        with suppress(Withheld):  # the two may pass their checks, and their difference not
            one, other = start.log_z_terms()[1], end.log_z_terms()[1]
            own = start.standard_error(one) ** 2 + start.standard_error(other) ** 2
            return (own - start.standard_error(one - other) ** 2) / 2
    return -float(errors.prod())  # the draws do not pair up, so take the worst


@dataclass(frozen=True, repr=False, eq=False)
class Reweighted(Samples):
    base: Samples
    walker_tilt: np.ndarray
    """The change of log p at walkers in every mode of the new theory."""
    walker_states: np.ndarray

    def free_energy_change(self) -> Estimate:
        def compute() -> Estimate:
            error = self.standard_error(self._change_terms)
            if self.coverage:  # what both theories lack alike leaves their ratio as it is
                change = self._log_mean_tilt - self.coverage.probes["tilt"]
                error = self.coverage.widened(error, -np.expm1(change.clip(max=LARGEST_LOG_FACTOR)))
            return Estimate(-self._log_mean_tilt, error)

        return self._checked(compute)

    def check(self) -> None:
        if self.base.failure:
            raise self.base.failure
        # A well that the old theory never visits shows in no weight, but it does in the walkers.
        largest = max(chunk["tilt"].max() for chunk in self.chunks)
        limit = max(largest, self._log_mean_tilt + math.log(self.draws) / 2)
        if (share := np.mean(~(self.walker_tilt <= limit))) > MOST_MISSED:
            raise _poor_overlap(f"no draw is like {share:.0%} of the new walkers")
        # Nor may the new theory favour a well in which the old draws fail their checks.
        favoured = self.walker_tilt > self._log_mean_tilt + FAVOURED
        for state, inside in zip(self.system.state_names, self.walker_states.T, strict=True):
            if state in self.base.doubtful_states and (favoured & inside).any():
                raise _poor_overlap(f"the draws do not cover the state {state}")
        self._require_overlap(None)
        if self.coverage:
            self.coverage.require_whole()

    @cached_property
    def coverage(self) -> Coverage | None:
        """The old probes, each weighing what the new theory makes of it."""
        old, source = self.base.coverage, self.base.system
        if old is None or SERIES + TERMS[0] not in old.probes:
            return None
        assert isinstance(source, ScalarField) and isinstance(self.system, ScalarField)
        probes = _Tilted(old.probes, source.action, self.system.action)
        change = np.minimum(probes["tilt"] - self._log_mean_tilt, LARGEST_LOG_FACTOR)
        shares, log_leverage = old.shares * np.exp(change), old.log_leverage + change
        return replace(old, probes=probes, shares=shares, log_leverage=log_leverage)

    @property
    def kept(self) -> Self:
        return replace(super().kept, base=self.base.kept)

    def measure(self, **observables: Observable) -> Self:
        """On the samples beneath, whose probes then have the observables too."""
        return cast(Self, reweight(self.base.measure(**observables), self.system))

    @property
    def population(self) -> int:
        return self.base.population

    def weights_of(self, chunk: Chunk) -> np.ndarray:
        return np.exp(self._log_weight(chunk, tilted=True) - self._log_mean_tilt)

    def standard_error(self, terms: np.ndarray) -> float:
        return self.base.standard_error(terms)

    def state_ess(self, state: str) -> float:
        old, new = (self._weights(state, tilted) for tilted in (False, True))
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
    def _new(self) -> Weights:
        return self._weights(None, tilted=True)

    @property
    def _log_mean_tilt(self) -> float:
        return self._new.log_mean

    @cached_property
    def _change_terms(self) -> np.ndarray:
        return self.bins.means(self.weights_of(c) - self.base.weights_of(c) for c in self.chunks)

    def _require_overlap(self, state: str | None) -> None:
        old, new = (self._weights(state, tilted) for tilted in (False, True))
        if new.effective < max(MIN_OVERLAP * old.effective, 0 if state else MIN_ESS):
            left = new.effective / old.effective
            raise _poor_overlap(
                f"{told_apart(100 * left, 100 * MIN_OVERLAP, 1)}% of the effective draws remain",
                state,
            )
        if tail := new.heavy_tail():
            raise _poor_overlap(tail, state)

    def _log_weight(self, chunk: Chunk, tilted: bool) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.base.weights_of(chunk)) + (chunk["tilt"] if tilted else 0)

    def _weights(self, state: str | None, tilted: bool) -> Weights:
        pieces = (
            self._log_weight(chunk, tilted)[chunk[f"{SERIES}population.{state}"] if state else ...]
            for chunk in self.chunks
        )
        return Weights.of(pieces, self.draws)


def _poor_overlap(sign: str, state: str | None = None) -> Withheld:
    within = f"within the state {state}, " if state else ""
    reason = f"{within}the overlap is poor: {sign}. Sample nearer to these couplings"
    return Withheld(reason, Cause.UNEVEN_WEIGHTS)


@dataclass(frozen=True, eq=False)
class _Tilted(Mapping[str, np.ndarray]):
    """A chunk with the new theory's action, and the change of log p as `tilt`."""

    chunk: Chunk
    old: Action
    new: Action

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in ("tilt", f"{SERIES}action_density"):
            return self.chunk[key]
        terms = [self.chunk[SERIES + name] for name in TERMS]
        new = self.new.density(*terms)
        return self.new.volume * (self.old.density(*terms) - new) if key == "tilt" else new

    def __iter__(self) -> Iterator[str]:
        return iter([*self.chunk, "tilt"])

    def __len__(self) -> int:
        return len(self.chunk) + 1
