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
from fieldflow.core.system import System
from fieldflow.estimation.angles import (
    component_values,
    components,
    of_components,
    require_direction,
)
from fieldflow.estimation.chunks import (
    CONFIGURATIONS,
    NOTES,
    SERIES,
    Chunk,
    Series,
    column,
    kept_draws,
)
from fieldflow.estimation.coverage import Coverage
from fieldflow.estimation.digits import told_apart
from fieldflow.estimation.moments import Bins, Moments, moments_of
from fieldflow.estimation.observables import Observable, measured
from fieldflow.estimation.probes import (
    Reach,
    log_weights_beyond,
    reach_of,
    shares_of,
    stored_probes,
)
from fieldflow.estimation.propagation import linearise, require_linear
from fieldflow.estimation.surface import Surface, histogram_free_energy
from fieldflow.estimation.tails import require_finite_variance
from fieldflow.estimation.weights import effective_count

if TYPE_CHECKING:
    import xarray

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

    remedy: ClassVar[str]
    """For a missed part to which local steps lead."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.draws:,} draws of {', '.join(self.series)}>"

    @cached_property
    def series(self) -> Series:
        """Each observable at each draw. `population.STATE` is that state's indicator."""
        return Series(self.chunks)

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
        """One of `system.quantities` or `system.optional`, or the mean of a recorded observable."""
        if factor := self.system.log_z_multiples.get(name):
            return self._log_z.scaled(factor)
        # An observable of the user's own comes before an optional estimate of the same name.
        optional = {} if name in self.series else self.system.optional
        if derived := (optional | self.system.reported).get(name):
            return self.derive(derived.function, *derived.observables)
        if name.startswith("delta_f."):
            return self.delta_f(name.removeprefix("delta_f."))
        return self.derive(float, name)

    def estimates(self) -> dict[str, Estimate]:
        return {name: self.estimate(name) for name in self.system.quantities}

    def derive(self, function: Callable[..., float], *observables: str) -> Estimate:
        """A function of the means of the named observables, with their correlations propagated.

        The mean of an angle is the direction of its mean unit vector.
        """
        self._require_recorded(observables)
        return self._checked(lambda: self._propagate(function, observables))

    def delta_f(self, state: str, reference: str | None = None) -> Estimate:
        """F(state) - F(reference) in kT. The reference is the first state unless named."""
        names = self.system.state_names
        states = (state, next(iter(names), state) if reference is None else reference)
        for name in states:
            if name not in names:
                known = ", ".join(names) or "none"
                raise InputError(f"there is no state {name!r}. The states are {known}")
        return self.derive(lambda p, q: math.log(q / p), *(f"population.{s}" for s in states))

    def measure(self, **observables: Observable) -> Self:
        """The `kept` samples with more observables, measured on their configurations."""
        taken, kept = [*self.series, *self.system.quantities], self.kept
        return replace(kept, chunks=[measured(chunk, observables, taken) for chunk in kept.chunks])

    def surface(
        self, *observables: str, bins: int = 36, limits: tuple[float, float] = (-180, 180)
    ) -> Surface:
        """The free energy along some observables. It is NaN if the samples failed their checks."""
        self._require_recorded(observables)
        doubtful = [f"{SERIES}population.{state}" for state in self.doubtful_states]
        pieces = (
            (
                [chunk[SERIES + name] for name in observables],
                self.weights_of(chunk),
                np.any([chunk[key] for key in doubtful], 0),
            )
            for chunk in (() if self.fault else self.chunks)
        )
        edges = [np.linspace(*limits, bins + 1)] * len(observables)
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

        return to_xarray(self)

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
        states, quantities = self.system.state_names, self.system.quantities
        if (probes := stored_probes(self.chunks, states)) is None:
            return None
        log_z, log_draws = self.rough_log_z, math.log(self.draws)
        log_leverage = log_weights_beyond(probes, self.reach) - log_z - log_draws
        populations = {state: self.share(state) for state in states}
        shares = shares_of(probes, log_leverage > -log_draws / 2, log_z, populations)
        landmarks = [n for n in self.series if n in quantities and n not in self.system.angles]
        return Coverage(probes, log_leverage, *shares, self.draws, self.remedy, landmarks)

    @property
    def rough_log_z(self) -> float:
        """With no check, as a scale for the weights."""
        raise NotImplementedError

    @cached_property
    def reach(self) -> Reach:
        return reach_of(self.chunks, self.system.state_names, self.bins.chains)

    @property
    def doubtful_states(self) -> list[str]:
        """Those that were visited, but with weights that cannot be trusted."""
        visited = filter(self.share, self.system.state_names)
        return [name for name in visited if failure_of(partial(self.check_state_weights, name))]

    def share(self, state: str) -> float:
        """The state's population, with no check. It is exactly zero if no draw was there."""
        (row,) = self.moments.rows([key := f"population.{state}"])
        visited = any(chunk[SERIES + key].any() for chunk in self.chunks)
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
        self.system.check_state(self, state)

    def check_state_weights(self, state: str) -> None:
        """A rare state's weights are all small, so they need a look of their own."""
        if self.coverage:
            self.coverage.require_state(state, self.share(state), self.state_ess(state))

    def error_with_missed(self, error: float, influence: np.ndarray | float) -> float:
        """For an estimate to which each probe would add that `influence`, times its share."""
        return self.coverage.widened(error, influence) if self.coverage else error

    @property
    def population(self) -> int:
        """How many consecutive draws were made together."""
        return 1

    @cached_property
    def bins(self) -> Bins:
        shapes = [chunk[SERIES + self.series.names[0]].shape for chunk in self.chunks]
        return Bins.of(shapes[0][0], sum(length for _, length in shapes), self.population)

    @cached_property
    def moments(self) -> Moments:
        return self.moments_under(self.weights_of)

    def moments_under(self, weights_of: Callable[[Chunk], np.ndarray]) -> Moments:
        names, periods = self.series.names, self.system.angles
        pieces = (
            (np.stack([*component_values(chunk, names, periods)], dtype=float), weights_of(chunk))
            for chunk in self.chunks
        )
        return moments_of(components(names, periods), pieces, self.bins)

    def _check_every_state_was_reached(self) -> None:
        """A state that walkers entered and all left is rare, and not out of reach."""
        entered = self.chunks[-1].get(f"{NOTES}entered", itertools.repeat(True))
        for state, by_walkers in zip(self.system.state_names, entered, strict=False):
            if not by_walkers and not self.share(state):
                raise Withheld(
                    f"no walker or draw reached the state {state}, so it may hold any share of the "
                    "weight. Start from a point or a structure inside it, or remove that state",
                    Cause.UNREACHED_STATE,
                )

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
        moments, periods = self.moments, self.system.angles
        rows = moments.rows(components(observables, periods))
        for name in observables:
            self._check_observable(name)
        means, series = moments.means[rows], moments.terms[rows]
        function = of_components(function, observables, periods, means)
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
        scaled = slopes / error
        return Estimate(
            value, error, float(scaled @ moments.covariance[np.ix_(rows, rows)] @ scaled)
        )

    def _check_observable(self, name: str) -> None:
        moments = self.moments
        rows = moments.rows(components([name], self.system.angles))
        if name.startswith("population."):
            self.check_state(name.removeprefix("population."))
        elif not np.isfinite(moments.means[rows]).all():
            raise Withheld(f"{name} is not finite at some draws", Cause.ARITHMETIC)
        elif name in self.system.angles:
            require_direction(name, moments.means[rows], moments.terms[rows], self.standard_error)
        elif name not in self._light_tailed:
            pieces = ((chunk[SERIES + name], self.weights_of(chunk)) for chunk in self.chunks)
            require_finite_variance(name, moments.terms[rows], pieces)

    @cached_property
    def _light_tailed(self) -> Container[str]:
        system = self.system
        if not system.has_light_tails:
            return ()
        return system.observe(torch.ones(1, system.dim), torch.zeros(1)).keys()
