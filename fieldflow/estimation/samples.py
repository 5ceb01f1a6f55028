"""One estimation API for chains and weighted draws."""

import math
from abc import abstractmethod
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Cause, Estimate, Withheld
from fieldflow.core.observables import POPULATION, Derived, population
from fieldflow.estimation import angles
from fieldflow.estimation.checks import Checked
from fieldflow.estimation.chunks import CONFIGURATIONS, SERIES, kept_draws
from fieldflow.estimation.columns import recorded_behind
from fieldflow.estimation.observables import Observable, StateRule, measured, partitioned
from fieldflow.estimation.propagation import linearise, require_linear
from fieldflow.estimation.surface import Surface, histogram_free_energy
from fieldflow.estimation.tails import require_finite_variance
from fieldflow.estimation.weights import effective_count

if TYPE_CHECKING:
    import xarray

MIN_ESS = 100
MIN_DRAWS_BEHIND_ERROR = 5
CONTRADICTION = 4.0  # standard errors


@dataclass(frozen=True, repr=False, eq=False)
class Samples(Checked):
    """What a sampler recorded, in memory or in a run folder. Arrays have the axes (chain, draw)."""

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
        offered = self.system.observables
        if factor := offered.log_z_multiples.get(name):
            return self._log_z.scaled(factor)
        # An observable of the user's own comes before an optional estimate of the same name.
        optional = {} if name in self.series else offered.optional
        if derived := offered.reported.get(name) or optional.get(name):
            for zero, reason in offered.assumptions.get(name, ()):
                if self._contradict(zero):
                    return Estimate.withheld(reason, Cause.UNMET_ASSUMPTION)
            return self.derive(derived.function, *derived.observables)
        family, dot, state = name.partition(".")
        if dot and family == "delta_f":
            return self.delta_f(state)
        if dot and family in offered.between_states and name not in self.series:
            derived = offered.between_states[family](*self._pair(state))
            return self.derive(derived.function, *derived.observables)
        return self.derive(float, name)

    def estimates(self) -> dict[str, Estimate]:
        """All that a run would report by default."""
        return {name: self.estimate(name) for name in self.system.definition.quantities}

    def derive(self, function: Callable[..., float], *observables: str) -> Estimate:
        """A function of the means of the named observables, with their correlations propagated.

        The mean of an angle is the direction of its mean unit vector.
        """
        self._require_recorded(recorded_behind(observables))
        return self._checked(lambda: self._propagate(function, observables))

    def delta_f(self, state: str, reference: str | None = None) -> Estimate:
        """F(state) - F(reference) in kT. The reference is the first state unless named."""
        states = self._pair(state, reference)
        return self.derive(lambda p, q: math.log(q / p), *map(population, states))

    def measure(self, **observables: Observable) -> Self:
        """The `kept` samples with more observables, measured on their configurations."""
        taken, kept = [*self.series, *self.system.definition.quantities], self.kept
        return replace(kept, chunks=[measured(chunk, observables, taken) for chunk in kept.chunks])

    def with_states(self, **states: StateRule) -> Self:
        """With more states, each given by a rule on the recorded observables. Every draw counts."""
        for name in states.keys() & self.states:
            raise InputError(f"the state name {name!r} is taken. Choose another")
        chunks = [partitioned(chunk, states) for chunk in self.quick_chunks]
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

    def to_xarray(self) -> "xarray.DataTree":
        """In the form that ArviZ reads."""
        from fieldflow.estimation.export import to_xarray

        series = {name: values.astype(float) for name, values in self.series.items()}
        if (kept := self.configurations) is not None and kept.shape[1] == self.bins.length:
            series["configuration"] = kept.numpy()
        return to_xarray(series, self.chunks, self.weights, self.resampled(self.draws), self.fault)

    def to_pyerrors(self) -> dict[str, Any]:
        """Each observable as a `pyerrors.Obs`, with the chains as replicas. It needs pyerrors."""
        from fieldflow.estimation.export import to_pyerrors

        if self.fault:  # pyerrors could not see what is wrong, and would give an error bar
            raise InputError(f"these samples failed their checks: {self.fault}")
        periods = self.system.observables.angles
        return to_pyerrors(self.series, periods, self.weights, self.bins.together, self.group)

    def to_netcdf(self, path: str | PathLike[str]) -> None:
        """Write the same to a file."""
        self.to_xarray().to_netcdf(path, engine="h5netcdf")

    @abstractmethod
    def standard_error(self, terms: np.ndarray) -> float:
        """The error of the mean of these bins, or Withheld if it cannot be trusted."""

    @abstractmethod
    def log_z_terms(self) -> tuple[float, np.ndarray, float]:
        """log Z, bins whose mean has its error, and its effective sample size."""

    def _contradict(self, zero: Derived) -> bool:
        found = self.derive(zero.function, *zero.observables)
        return not found.reason and abs(found.deviation(0)) > CONTRADICTION

    def _pair(self, state: str, reference: str | None = None) -> tuple[str, str]:
        names = self.states
        states = (state, next(iter(names), state) if reference is None else reference)
        for name in states:
            if name not in names:
                known = ", ".join(names) or "none"
                raise InputError(f"there is no state {name!r}. The states are {known}")
        return states

    def _span(self, name: str) -> tuple[float, float]:
        if period := self.system.observables.angles.get(name):
            return period
        ends = [end(c[SERIES + name]) for c in self.chunks for end in (np.nanmin, np.nanmax)]
        return min(ends), max(ends)

    @cached_property
    def _log_z(self) -> Estimate:
        def compute() -> Estimate:
            value, terms, ess = self.log_z_terms()
            return Estimate(value, self.error_with_missed(self.standard_error(terms), 1.0), ess)

        return self._checked(compute, terms=self.system.dim)

    def _require_recorded(self, observables: Iterable[str]) -> None:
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
        for name in recorded_behind(observables):
            self._check_observable(name)
        function, means, series, covariance = self._behind(function, observables)
        value, slopes, terms = self._tangent(function, means, series)
        error = self.standard_error(terms)
        columns = self.columns(*observables)
        if self.coverage and (values := self.coverage.values(columns)) is not None:
            with np.errstate(invalid="ignore"):  # a probe with no weight may have no finite value
                error = self.error_with_missed(error, (values - means) @ slopes)
        if effective_count(np.square(terms / error)) < MIN_DRAWS_BEHIND_ERROR:
            reason = "a handful of draws set its error bar. Take more draws, or train longer"
            raise Withheld(reason, Cause.RARE_EVENTS)
        unit = terms / terms.std()
        require_linear(function, means, (series * unit).mean((1, 2)) * error / terms.std(), error)
        scaled = slopes / error
        return Estimate(value, error, float(scaled @ covariance @ scaled))

    def fluctuations(self, name: str) -> tuple[np.ndarray, float]:
        """Bins (chain, bin) whose mean has the named estimate's error, and one draw's variance."""
        function, observables = self.system.observables.named.get(name, Derived(float, (name,)))
        self._require_recorded(recorded_behind(observables))
        function, means, series, covariance = self._behind(function, observables)
        _, slopes, terms = self._tangent(function, means, series)
        return terms, float(slopes @ covariance @ slopes)

    def _behind(
        self, function: Callable[..., float], observables: tuple[str, ...]
    ) -> tuple[Callable[..., float], np.ndarray, np.ndarray, np.ndarray]:
        """The function as one of columns, with their means, bins and covariance."""
        moments, columns = self.moments_with(*observables), self.columns(*observables)
        rows = moments.rows(columns.names)
        function = angles.of_components(function, observables, columns.periods, moments.means[rows])
        return (
            function,
            moments.means[rows],
            moments.terms[rows],
            moments.covariance[np.ix_(rows, rows)],
        )

    @staticmethod
    def _tangent(
        function: Callable[..., float], means: np.ndarray, series: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        value, slopes = linearise(function, means, series.std((1, 2)) / math.sqrt(series[0].size))
        if not (terms := np.tensordot(slopes, series, 1)).any():
            raise Withheld("it did not vary over the draws, so its error is unknown")
        return value, slopes, terms

    def _check_observable(self, name: str) -> None:
        if name.startswith(POPULATION):
            self.check_state(name.removeprefix(POPULATION))
            return
        moments = self.moments_with(name)
        rows = moments.rows(self.columns(name).names)
        if not np.isfinite(moments.means[rows]).all():
            raise Withheld(f"{name} is not finite at some draws", Cause.ARITHMETIC)
        if name in self.system.observables.angles:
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
