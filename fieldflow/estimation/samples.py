"""One estimation API for chains and weighted draws."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Estimate, Withheld
from fieldflow.core.system import System
from fieldflow.estimation.chunks import (
    CONFIGURATIONS,
    NOTES,
    SERIES,
    Chunk,
    Series,
    column,
    kept_draws,
)
from fieldflow.estimation.moments import Bins, Moments, moments_of
from fieldflow.estimation.observables import Observable, evaluate
from fieldflow.estimation.propagation import linearise, require_linear
from fieldflow.estimation.surface import Surface, histogram_free_energy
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
    inherited_fault: str | None = field(default=None, kw_only=True)
    """That of the samples from which these were thinned, which thinning could hide."""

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
        return replace(self, chunks=chunks, inherited_fault=self.fault)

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
        """A function of the means of the named observables, with their correlations propagated."""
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
        taken, kept, chunks = [*self.series, *self.system.quantities], self.kept, []
        for chunk in kept.chunks:
            configurations = torch.from_numpy(chunk[CONFIGURATIONS])
            measured = evaluate(observables, configurations.flatten(0, 1), taken)
            layout = configurations.shape[:2]
            series = {SERIES + name: row.view(layout).numpy() for name, row in measured.items()}
            chunks.append({**chunk, **series})
        return replace(kept, chunks=chunks)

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
        return histogram_free_energy(pieces, self.bins, edges)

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

    @cached_property
    def fault(self) -> str | None:
        """Why every estimate is withheld, if it is."""
        return self.inherited_fault or self.find_fault()

    @abstractmethod
    def find_fault(self) -> str | None: ...

    @property
    def doubtful_states(self) -> list[str]:
        """Those that were visited, but with weights that cannot be trusted."""
        return []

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
                f"the state {state} had {visits:.0f} independent visits, and {MIN_VISITS} are "
                "needed. Take more draws. If it is a rare well, neural_is reaches it best"
            )
        self.system.check_state(self, state)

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
        pieces = (
            (
                np.stack([chunk[SERIES + n] for n in self.series], dtype=float),
                self.weights_of(chunk),
            )
            for chunk in self.chunks
        )
        return moments_of(self.series.names, pieces, self.bins)

    def _note(self, name: str) -> np.ndarray:
        return self.chunks[-1][NOTES + name]

    @cached_property
    def _log_z(self) -> Estimate:
        def compute() -> Estimate:
            value, terms, ess = self.log_z_terms()
            return Estimate(value, self.standard_error(terms), ess)

        return self._checked(compute, terms=self.system.dim)

    def _require_recorded(self, observables: tuple[str, ...]) -> None:
        for name in observables:
            if name not in self.series:
                raise InputError(
                    f"{name!r} was not recorded. The observables are {', '.join(self.series)}"
                )

    def _checked(self, compute: Callable[[], Estimate], terms: int = 0) -> Estimate:
        """Also add rounding, which shifts every draw alike and so shows if the flow is exact."""
        if self.fault:
            return Estimate.withheld(self.fault)
        try:
            estimate = compute()
        except Withheld as fault:
            return Estimate.withheld(str(fault))
        assert estimate.value is not None and estimate.error is not None
        rounding = float(self._note("rounding")) * (abs(estimate.value) + terms)
        return replace(estimate, error=math.hypot(estimate.error, rounding))

    def _propagate(self, function: Callable[..., float], observables: tuple[str, ...]) -> Estimate:
        """The delta method: the error of f is that of the mean of its linearisation."""
        moments, rows = self.moments, self.moments.rows(observables)
        for name, mean in zip(observables, moments.means[rows], strict=True):
            if name.startswith("population."):
                self.check_state(name.removeprefix("population."))
            if not np.isfinite(mean):
                raise Withheld(f"{name} is not finite at some draws")
        series = moments.terms[rows]
        errors = series.std((1, 2)) / math.sqrt(series[0].size)
        value, slopes = linearise(function, moments.means[rows], errors)
        terms = np.tensordot(slopes, series, 1)
        if not terms.any():
            raise Withheld("it did not vary over the draws, so its error is unknown")
        error = self.standard_error(terms)
        if effective_count(np.square(terms / error)) < MIN_DRAWS_BEHIND_ERROR:
            raise Withheld("a handful of draws set its error bar. Take more draws, or train longer")
        unit = terms / terms.std()
        one_error = (series * unit).mean((1, 2)) * error / terms.std()
        require_linear(function, moments.means[rows], one_error, error)
        scaled = slopes / error
        return Estimate(
            value, error, float(scaled @ moments.covariance[np.ix_(rows, rows)] @ scaled)
        )
