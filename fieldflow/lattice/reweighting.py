"""Estimates for one theory from samples of another, and free-energy differences between them."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, cast

import numpy as np
import torch

from fieldflow.core.ensemble import Ensemble
from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Cause, Estimate, Withheld
from fieldflow.core.runtime import CPU, random_stream
from fieldflow.core.system import Definition
from fieldflow.estimation.chunks import NOTES, SERIES, Chunk, Extended, inside
from fieldflow.estimation.coverage import MOST_MISSED, Coverage
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.ladders import Ladders
from fieldflow.estimation.observables import Observable, StateRule
from fieldflow.estimation.samples import MIN_ESS, Samples
from fieldflow.estimation.weights import Weights
from fieldflow.kernels.walkers import FILL_EVERY_MODE, settle_walkers
from fieldflow.lattice.action import TERMS, Action
from fieldflow.lattice.field import ScalarField

MIN_OVERLAP = 0.1  # the share of the effective draws that must survive
FAVOURED = 2.0  # in log p, over the mean change
LARGEST_LOG_FACTOR = 300.0


def reweight(samples: Samples, system: Definition) -> "Reweighted":
    """The samples as those of the same lattice at other couplings."""
    if isinstance(samples, Reweighted):
        return reweight(samples.base, system)
    if isinstance(samples, Ladders):  # the errors of its own weights hold at its couplings alone
        samples = replace(samples.cold, inherited_failure=samples.failure)
    new, old = _action(system), _action(samples.system.definition)
    if new.grid != old.grid:
        raise InputError("reweighting changes the couplings, and needs the same lattice")
    generator, built = random_stream(0, "reweight", CPU), system.system
    walkers, *_ = settle_walkers(built, built.log_prob, FILL_EVERY_MODE, torch.float64, generator)
    before, after = Ensemble(built.space, (old, new)).log_probs(walkers).numpy()
    chunks = [_tilted(chunk, old, new) for chunk in samples.chunks]
    members = built.states.contain(walkers).numpy()
    return Reweighted(built, chunks, samples, after - before, members, added=samples.added)


def _action(system: Definition) -> Action:
    if not isinstance(system, ScalarField):
        raise InputError("only lattice fields can be reweighted")
    return system.action


def free_energy_difference(start: Samples, end: Samples | Definition) -> Estimate:
    """F(end) - F(start) = ln Z(start) - ln Z(end).

    Given a system, by reweighting, which is the more precise for nearby couplings. Given samples,
    from the two log Z, at any distance.
    """
    if isinstance(end, Definition):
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
        for state, members in zip(self.system.states.names, self.walker_states.T, strict=True):
            if state in self.base.doubtful_states and (favoured & members).any():
                raise _poor_overlap(f"the draws do not cover the state {state}")
        self._require_overlap(None)
        if self.coverage:
            self.coverage.require_whole()

    @cached_property
    def coverage(self) -> Coverage | None:
        """The old probes, each weighing what the new theory makes of it."""
        old = self.base.coverage
        if old is None or SERIES + TERMS[0] not in old.probes:
            return None
        actions = (_action(samples.system.definition) for samples in (self.base, self))
        probes = _tilted(old.probes, *actions)
        change = np.minimum(probes["tilt"] - self._log_mean_tilt, LARGEST_LOG_FACTOR)
        shares, log_leverage = old.shares * np.exp(change), old.log_leverage + change
        return replace(old, probes=probes, shares=shares, log_leverage=log_leverage)

    @property
    def kept(self) -> Self:
        return replace(super().kept, base=self.base.kept)

    def measure(self, **observables: Observable) -> Self:
        """On the samples beneath, whose probes then have the observables too."""
        return cast(Self, reweight(self.base.measure(**observables), self.system.definition))

    def with_states(self, **states: StateRule) -> Self:
        return cast(Self, reweight(self.base.with_states(**states), self.system.definition))

    @property
    def group(self) -> int:
        return self.base.group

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
            self._log_weight(chunk, tilted)[inside(chunk, state) if state else ...]
            for chunk in self.chunks
        )
        return Weights.of(pieces, self.draws)


def _poor_overlap(sign: str, state: str | None = None) -> Withheld:
    within = f"within the state {state}, " if state else ""
    reason = f"{within}the overlap is poor: {sign}. Sample nearer to these couplings"
    return Withheld(reason, Cause.UNEVEN_WEIGHTS)


def _tilted(chunk: Chunk, old: Action, new: Action) -> Chunk:
    """With the new theory's action, and the change of log p as `tilt`."""

    def density(action: Action, chunk: Chunk) -> np.ndarray:
        return action.density(*(chunk[SERIES + name] for name in TERMS))

    def tilt(chunk: Chunk) -> np.ndarray:
        return new.grid.volume * (density(old, chunk) - density(new, chunk))

    return Extended(chunk, {f"{SERIES}action_density": partial(density, new), "tilt": tilt})
