"""One estimation API for chains and weighted draws."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Cause, Estimate, Withheld, failure_of
from fieldflow.core.observables import POPULATION, population
from fieldflow.core.system import System
from fieldflow.estimation import angles
from fieldflow.estimation.chunks import (
    CONFIGURATIONS,
    NOTES,
    SERIES,
    Chunk,
    Series,
    column,
    inside,
    kept_draws,
)
from fieldflow.estimation.coverage import Coverage
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.edges import RARE, require_edge
from fieldflow.estimation.moments import Bins, Moments, moments_of
from fieldflow.estimation.observables import Observable, StateRule, measured, partitioned
from fieldflow.estimation.probes import Reach, reach_of, stored_probes, weigh_probes
from fieldflow.estimation.propagation import linearise, require_linear
from fieldflow.estimation.surface import Surface, histogram_free_energy
from fieldflow.estimation.tails import require_finite_variance
from fieldflow.estimation.weights import effective_count

if TYPE_CHECKING:
    import xarray

OfChunk = Callable[[Chunk], np.ndarray]

MIN_ESS = 100
MIN_VISITS = 25
MIN_DRAWS_BEHIND_ERROR = 5


@dataclass(frozen=True, repr=False, eq=False)
class Samples(ABC):
    """What a sampler recorded, in memory or in a run folder. Arrays have the axes (chain, draw)."""

    system: System
    chunks: Sequence[Chunk]
    inherited_failure: Withheld | None = field(default=None, kw_only=True)
    """That of the samples from which these were thinned, which thinning could hide."""
    added: tuple[str, ...] = field(default=(), kw_only=True)
    """The states that `with_states` has named."""

    remedy: ClassVar[str]
    """For a missed part to which local steps lead."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.draws:,} draws of {', '.join(self.series)}>"

    @cached_property
    def series(self) -> Series:
        """Each observable at each draw. `population.STATE` is that state's indicator."""
        return Series(self.chunks)

    @property
    def states(self) -> tuple[str, ...]:
        return (*self.system.states.names, *self.added)

    @property
    def weights(self) -> np.ndarray:
        """The weight of each draw, with a mean of one."""
        return np.concatenate([self.weights_of(chunk) for chunk in self.chunks], 1)

    @property
    def draws(self) -> int:
        return self.bins.chains * self.bins.length

    @property
    def seconds(self) -> float:
        return float(self._note("seconds"))

    @property
    def configurations(self) -> Tensor | None:
        """Those of the draws in `kept`, (chain, draw, *shape)."""
        chunks = [chunk for chunk in self.chunks if CONFIGURATIONS in chunk]
        return torch.from_numpy(column(chunks, CONFIGURATIONS)) if chunks else None

    @property
    def kept(self) -> Self:
        """These samples, thinned to the draws whose configurations were kept."""
        chunks = [kept_draws(chunk) for chunk in self.chunks if CONFIGURATIONS in chunk]
        if not chunks:
            raise InputError(
                "no configurations were kept. Sample with keep_configurations=True, or with "
                "sample.configurations in a config"
            )
        return replace(self, chunks=chunks, inherited_failure=self.failure)

    def estimate(self, name: str) -> Estimate:
        """One that the system offers by name, or the mean of a recorded observable."""
        if factor := self.system.observables.log_z_multiples.get(name):
            return self._log_z.scaled(factor)
        # An observable of the user's own comes before an optional estimate of the same name.
        optional = {} if name in self.series else self.system.observables.optional
        if derived := {**optional, **self.system.observables.reported}.get(name):
            return self.derive(derived.function, *derived.observables)
        if name.startswith("delta_f."):
            return self.delta_f(name.removeprefix("delta_f."))
        return self.derive(float, name)

    def estimates(self) -> dict[str, Estimate]:
        return {name: self.estimate(name) for name in self.system.definition.quantities}

    def derive(self, function: Callable[..., float], *observables: str) -> Estimate:
        """A function of the means of the named observables, with their correlations propagated.

        The mean of an angle is the direction of its mean unit vector.
        """
        self._require_recorded(observables)
        return self._checked(lambda: self._propagate(function, observables))

    def delta_f(self, state: str, reference: str | None = None) -> Estimate:
        """F(state) - F(reference) in kT. The reference is the first state unless named."""
        names = self.states
        states = (state, next(iter(names), state) if reference is None else reference)
        for name in states:
            if name not in names:
                known = ", ".join(names) or "none"
                raise InputError(f"there is no state {name!r}. The states are {known}")
        return self.derive(lambda p, q: math.log(q / p), *map(population, states))

    def measure(self, **observables: Observable) -> Self:
        """The `kept` samples with more observables, measured on their configurations."""
        taken, kept = [*self.series, *self.system.definition.quantities], self.kept
        return replace(kept, chunks=[measured(chunk, observables, taken) for chunk in kept.chunks])

    def with_states(self, **states: StateRule) -> Self:
        """With more states, each given by a rule on the recorded observables. Every draw counts."""
        for name in states.keys() & self.states:
            raise InputError(f"the state name {name!r} is taken. Choose another")
        chunks = [partitioned(chunk, states) for chunk in self.chunks]
        return replace(self, chunks=chunks, added=(*self.added, *states))

    def surface(
        self, *observables: str, bins: int = 36, limits: tuple[float, float] | None = None
    ) -> Surface:
        """The free energy along some observables. It is NaN if the samples failed their checks.

        By default an angle's bins span its period, and any other observable's span its draws.
        """
        self._require_recorded(observables)
        keys = [SERIES + name for name in observables]
        doubtful = [SERIES + population(state) for state in self.doubtful_states]
        pieces = (
            ([chunk[key] for key in keys], self.weights_of(chunk), [chunk[key] for key in doubtful])
            for chunk in (() if self.fault else self.chunks)
        )
        edges = [np.linspace(*(limits or self._span(name)), bins + 1) for name in observables]
        coverage = None if self.fault else self.coverage
        missed = coverage.histogram(observables, edges) if coverage else 0.0
        return histogram_free_energy(pieces, self.bins, edges, missed)

    def resampled(self, count: int) -> np.ndarray:
        """Flat indices of that many draws that all count alike, by systematic resampling.

        The draws are in random order, so the offset need not be random.
        """
        cumulative = np.cumsum(self.weights)
        return np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])

    def to_xarray(self) -> "xarray.DataTree":
        """In the form that ArviZ reads."""
        from fieldflow.estimation.export import to_xarray

        series = {name: values.astype(float) for name, values in self.series.items()}
        if (kept := self.configurations) is not None and kept.shape[1] == self.bins.length:
            series["configuration"] = kept.numpy()
        return to_xarray(series, self.chunks, self.weights, self.resampled(self.draws), self.fault)

    def to_netcdf(self, path: str | PathLike[str]) -> None:
        self.to_xarray().to_netcdf(path, engine="h5netcdf")

    @property
    def fault(self) -> str | None:
        """Why every estimate is withheld, if it is."""
        return str(self.failure) if self.failure else None

    @cached_property
    def failure(self) -> Withheld | None:
        if self.inherited_failure:
            return self.inherited_failure
        if (flaw := self.chunks[-1].get(f"{NOTES}flaw")) is not None:
            return Withheld(str(flaw[0]), Cause(flaw[1]))
        return failure_of(self.check) or failure_of(self._check_every_state_was_reached)

    @abstractmethod
    def check(self) -> None:
        """Raise Withheld for a fault that spoils every estimate."""

    @cached_property
    def coverage(self) -> Coverage | None:
        """None for a sampler that has no flow."""
        system, states = self.system, self.system.states.names
        if (probes := stored_probes(self.chunks, states)) is None:
            return None
        known = set(system.definition.quantities) - system.observables.angles.keys()
        landmarks = [name for name in self.series if name in known]
        populations = {state: self.share(state) for state in states}
        weighed = weigh_probes(probes, self.reach, self.rough_log_z, self.draws, populations)
        return Coverage(probes, *weighed, self.draws, self.remedy, landmarks)

    @property
    def rough_log_z(self) -> float:
        """With no check, as a scale for the weights."""
        raise NotImplementedError

    @cached_property
    def reach(self) -> Reach:
        return reach_of(self.chunks, self.system.states.names, self.bins.chains)

    @property
    def doubtful_states(self) -> list[str]:
        """Those that were visited, but with weights that cannot be trusted."""
        visited = filter(self.share, self.states)
        return [name for name in visited if failure_of(partial(self.check_state_weights, name))]

    def share(self, state: str) -> float:
        """The state's population, with no check. It is exactly zero if no draw was there."""
        (row,) = self.moments.rows([population(state)])
        visited = any(inside(chunk, state).any() for chunk in self.chunks)
        return max(0.0, float(self.moments.means[row])) if visited else 0.0

    @abstractmethod
    def state_ess(self, state: str) -> float:
        """The effective number of draws in a state."""

    @abstractmethod
    def weights_of(self, chunk: Chunk) -> np.ndarray: ...

    @abstractmethod
    def standard_error(self, terms: np.ndarray) -> float:
        """The error of the mean of these bins, or Withheld if it cannot be trusted."""

    @abstractmethod
    def log_z_terms(self) -> tuple[float, np.ndarray, float]:
        """log Z, bins whose mean has its error, and its effective sample size."""

    def check_state(self, state: str) -> None:
        """Raise Withheld for a fault that spoils one state's population."""
        if (visits := self.state_ess(state)) < MIN_VISITS:
            raise Withheld(
                f"the state {state} had {told_apart(visits, MIN_VISITS)} independent visits, and "
                f"{MIN_VISITS} are needed. Take more draws. If it is a rare well, neural_is "
                "reaches it best",
                Cause.FEW_VISITS,
            )
        self.check_state_weights(state)
        if (edge := self.system.states.edges.get(state)) and self.share(state) <= RARE:
            require_edge(edge(), state, self.chunks, self.weights_of, visits)

    def check_state_weights(self, state: str) -> None:
        """A rare state's weights are all small, so they need a look of their own."""
        if self.coverage:
            self.coverage.require_state(state, self.share(state), self.state_ess(state))

    def error_with_missed(self, error: float, influence: np.ndarray | float) -> float:
        """For an estimate to which each probe would add that `influence`, times its share."""
        return self.coverage.widened(error, influence) if self.coverage else error

    @property
    def group(self) -> int:
        """How many consecutive draws were made together. Such a group is the independent unit."""
        return 1

    @property
    def together(self) -> int:
        """How many neighbouring chains were run together, and so depend on each other."""
        return 1

    @cached_property
    def bins(self) -> Bins:
        shapes = [chunk[SERIES + self.series.names[0]].shape for chunk in self.chunks]
        return Bins.of(shapes[0][0], sum(length for _, length in shapes), self.group, self.together)

    @cached_property
    def moments(self) -> Moments:
        return self.moments_under(self.weights_of)

    def moments_under(self, weights_of: OfChunk, also: OfChunk | None = None) -> Moments:
        """`also` gives more series, (series, chain, draw), which follow the named ones."""
        names, periods = self.series.names, self.system.observables.angles

        def values(chunk: Chunk) -> np.ndarray:
            more = also(chunk) if also else ()
            return np.stack([*angles.component_values(chunk, names, periods), *more], dtype=float)

        pieces = ((values(chunk), weights_of(chunk)) for chunk in self.chunks)
        unnamed = len(also(self.chunks[-1])) if also else 0
        return moments_of(angles.components(names, periods), pieces, self.bins, unnamed)

    def _check_every_state_was_reached(self) -> None:
        """A state that walkers entered and all left is rare, and not out of reach."""
        entered = self.chunks[-1].get(f"{NOTES}entered", itertools.repeat(True))
        for state, by_walkers in zip(self.system.states.names, entered, strict=False):
            if not by_walkers and not self.share(state):
                raise Withheld(
                    f"no walker or draw reached the state {state}, so it may hold any share of the "
                    "weight. Start from a point or a structure inside it, or remove that state",
                    Cause.UNREACHED_STATE,
                )

    def _span(self, name: str) -> tuple[float, float]:
        if period := self.system.observables.angles.get(name):
            return period
        ends = [end(c[SERIES + name]) for c in self.chunks for end in (np.nanmin, np.nanmax)]
        return min(ends), max(ends)

    def _note(self, name: str) -> np.ndarray:
        return self.chunks[-1][NOTES + name]

    @cached_property
    def _log_z(self) -> Estimate:
        def compute() -> Estimate:
            value, terms, ess = self.log_z_terms()
            return Estimate(value, self.error_with_missed(self.standard_error(terms), 1.0), ess)

        return self._checked(compute, terms=self.system.dim)

    def _require_recorded(self, observables: tuple[str, ...]) -> None:
        for name in observables:
            if name not in self.series:
                raise InputError(
                    f"{name!r} was not recorded. The observables are {', '.join(self.series)}"
                )

    def _checked(self, compute: Callable[[], Estimate], terms: int = 0) -> Estimate:
        """Also add rounding, which shifts every draw alike and so shows if the flow is exact."""
        if self.failure:
            return self.failure.as_estimate()
        try:
            estimate = compute()
        except Withheld as failure:
            return failure.as_estimate()
        assert estimate.value is not None and estimate.error is not None
        rounding = float(self._note("rounding")) * (abs(estimate.value) + terms)
        return replace(estimate, error=math.hypot(estimate.error, rounding))

    def _propagate(self, function: Callable[..., float], observables: tuple[str, ...]) -> Estimate:
        """The delta method: the error of f is that of the mean of its linearisation."""
        moments, periods = self.moments, self.system.observables.angles
        rows = moments.rows(angles.components(observables, periods))
        for name in observables:
            self._check_observable(name)
        means, series = moments.means[rows], moments.terms[rows]
        function = angles.of_components(function, observables, periods, means)
        value, slopes = linearise(function, means, series.std((1, 2)) / math.sqrt(series[0].size))
        terms = np.tensordot(slopes, series, 1)
        if not terms.any():
            raise Withheld("it did not vary over the draws, so its error is unknown")
        error = self.standard_error(terms)
        if self.coverage and (values := self.coverage.values(observables, periods)) is not None:
            error = self.error_with_missed(error, (values - means) @ slopes)
        if effective_count(np.square(terms / error)) < MIN_DRAWS_BEHIND_ERROR:
            reason = "a handful of draws set its error bar. Take more draws, or train longer"
            raise Withheld(reason, Cause.RARE_EVENTS)
        unit = terms / terms.std()
        require_linear(function, means, (series * unit).mean((1, 2)) * error / terms.std(), error)
        scaled, covariance = slopes / error, moments.covariance[np.ix_(rows, rows)]
        return Estimate(value, error, float(scaled @ covariance @ scaled))

    def _check_observable(self, name: str) -> None:
        moments = self.moments
        rows = moments.rows(angles.components([name], self.system.observables.angles))
        if name.startswith(POPULATION):
            self.check_state(name.removeprefix(POPULATION))
        elif not np.isfinite(moments.means[rows]).all():
            raise Withheld(f"{name} is not finite at some draws", Cause.ARITHMETIC)
        elif name in self.system.observables.angles:
            means, terms = moments.means[rows], moments.terms[rows]
            angles.require_direction(name, means, terms, self.standard_error)
        elif name not in self._light_tailed:
            pieces = ((chunk[SERIES + name], self.weights_of(chunk)) for chunk in self.chunks)
            require_finite_variance(name, moments.terms[rows], pieces)

    @cached_property
    def _light_tailed(self) -> Container[str]:
        system = self.system
        if not system.observables.have_light_tails:
            return ()
        return system.observables.measure(torch.ones(1, system.dim), torch.zeros(1)).keys()
