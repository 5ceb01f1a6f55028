"""One estimation API for chains and weighted draws."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Estimate
from fieldflow.core.system import System
from fieldflow.estimation.surface import Surface, histogram_free_energy
from fieldflow.estimation.weights import effective_count

Observable = Callable[[Tensor], Tensor]
"""A function of configurations, (batch, *shape) -> (batch,)."""

MIN_ESS = 100
MIN_VISITS = 25
MIN_DRAWS_BEHIND_ERROR = 5


class Withheld(Exception):
    """A check failed. The message gives the reason and what to try."""


@dataclass(frozen=True, kw_only=True)
class Samples(ABC):
    """What a sampler recorded. Every array has the axes (chain, draw)."""

    system: System
    series: Mapping[str, np.ndarray]
    """Each observable at each draw. `population.STATE` is that state's indicator."""
    configurations: Tensor | None
    rounding: float
    """The relative precision of the arithmetic that made the draws."""
    seconds: float

    @property
    def draws(self) -> int:
        return next(iter(self.series.values())).size

    def estimate(self, name: str) -> Estimate:
        """One of `system.quantities`, or the mean of a recorded observable."""
        if name == "log_z":
            return self._checked(self._log_z, terms=self.system.dim)
        if name in self.system.reported:
            function, observables = self.system.reported[name]
            return self.derive(function, *observables)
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
        states = (state, names[0] if reference is None else reference)
        for name in states:
            if name not in names:
                raise InputError(f"there is no state {name!r}. The states are {', '.join(names)}")
        return self.derive(lambda p, q: math.log(q / p), *(f"population.{s}" for s in states))

    def measure(self, **observables: Observable) -> Self:
        """These samples with more observables, measured on the kept configurations."""
        if self.configurations is None:
            raise InputError(
                "no configurations were kept. Sample with keep_configurations=True, "
                "or give the sampler observables={name: function}"
            )
        taken, layout = [*self.series, *self.system.quantities], self.configurations.shape[:2]
        measured = evaluate(observables, self.configurations.flatten(0, 1), taken)
        series = {name: values.view(layout).numpy() for name, values in measured.items()}
        return replace(self, series={**self.series, **series})

    def surface(
        self, *observables: str, bins: int = 36, limits: tuple[float, float] = (-180, 180)
    ) -> Surface:
        """The free energy along some observables. It is NaN if the samples failed their checks."""
        self._require_recorded(observables)
        weights = np.zeros_like(self.weights) if self.fault else self.weights
        with np.errstate(invalid="ignore"):
            return histogram_free_energy(
                [self.series[n] for n in observables], weights, bins, limits
            )

    @property
    @abstractmethod
    def fault(self) -> str | None:
        """Why every estimate is withheld, if it is."""

    @property
    @abstractmethod
    def weights(self) -> np.ndarray:
        """The weight of each draw, with a mean of one."""

    @abstractmethod
    def state_ess(self, state: str) -> float:
        """The effective number of draws in a state."""

    @abstractmethod
    def _standard_error(self, terms: np.ndarray) -> float:
        """The error of the terms' mean, or Withheld if it cannot be trusted."""

    def _check_state(self, state: str) -> None:
        """Raise Withheld for a fault that spoils one state's population."""
        if (visits := self.state_ess(state)) < MIN_VISITS:
            raise Withheld(
                f"the state {state} had {visits:.0f} independent visits, and {MIN_VISITS} are "
                "needed. Take more draws. If it is a rare well, neural_is reaches it best"
            )

    def _weighted(self, values: np.ndarray) -> np.ndarray:
        """Terms whose plain mean estimates the expectation of these values."""
        return self.weights * np.where(self.weights > 0, values, 0.0)

    @abstractmethod
    def _log_z(self) -> Estimate: ...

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
        rounding = self.rounding * (abs(estimate.value) + terms)
        return replace(estimate, error=math.hypot(estimate.error, rounding))

    def _propagate(self, function: Callable[..., float], observables: tuple[str, ...]) -> Estimate:
        """The delta method: the error of f is that of the mean of its linearisation."""
        series = [self._usable(name) for name in observables]
        means = np.array([self._weighted(values).mean() for values in series])
        centred = [values - mean for values, mean in zip(series, means, strict=True)]
        spreads = np.array([self._weighted(values).std() for values in centred])
        value, slopes = _linearise(function, means, spreads / math.sqrt(self.draws))
        linear = sum(slope * values for slope, values in zip(slopes, centred, strict=True))
        terms = self._weighted(np.asarray(linear))
        if not terms.any():
            raise Withheld("it did not vary over the draws, so its error is unknown")
        error = self._standard_error(terms)
        if effective_count(np.square(terms / error)) < MIN_DRAWS_BEHIND_ERROR:
            raise Withheld("a handful of draws set its error bar. Take more draws, or train longer")
        ess = self._weighted(np.square(linear / error)).mean()
        return Estimate(value, error, float(ess))

    def _usable(self, name: str) -> np.ndarray:
        if name.startswith("population."):
            self._check_state(name.removeprefix("population."))
        values = self.series[name].astype(np.float64, copy=False)
        if not np.isfinite(self._weighted(values)).all():
            raise Withheld(f"{name} is not finite at some draws")
        return values


def evaluate(
    observables: Mapping[str, Observable], configurations: Tensor, taken: Container[str]
) -> dict[str, Tensor]:
    """Users' observables on a batch of configurations, under names that are not `taken`."""
    measured = {}
    for name, function in observables.items():
        if name in taken:
            raise InputError(f"the observable name {name!r} is taken. Choose another")
        # A copy, so that a function that works in place cannot change the chains.
        values = torch.as_tensor(function(configurations.clone()))
        if values.shape != configurations.shape[:1] or values.is_complex():
            raise InputError(
                f"the observable {name!r} gave {values.dtype} of shape {tuple(values.shape)} for "
                f"configurations of shape {tuple(configurations.shape)}. "
                "It must give one real number for each configuration"
            )
        measured[name] = values.detach().to(torch.float64, copy=True)
    return measured


def _linearise(
    function: Callable[..., float], means: np.ndarray, errors: np.ndarray
) -> tuple[float, np.ndarray]:
    """Value and gradient. Differences, unlike autograd, work for any Python function."""
    steps = np.maximum(0.01 * errors, 1e-9 * np.abs(means)) + np.finfo(float).tiny
    try:
        value = float(function(*means))
        rises = [float(function(*means + d)) - float(function(*means - d)) for d in np.diag(steps)]
    except (ArithmeticError, ValueError) as error:
        raise Withheld(f"the function fails at the means {means}: {error}") from None
    if not np.isfinite([value, *rises]).all():
        raise Withheld(f"the function is not finite at the means {means}")
    return value, np.array(rises) / (2 * steps)
