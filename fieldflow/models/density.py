"""A user's own density."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor, nn

from fieldflow.core import code
from fieldflow.core.code import Code
from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow
from fieldflow.core.function import BatchFunction
from fieldflow.core.observables import Observables, States, means_of, population
from fieldflow.core.options import Name, NonNegative, Real
from fieldflow.core.runtime import random_stream, seeded_globally
from fieldflow.core.system import System
from fieldflow.core.target import Target
from fieldflow.flows.foreign import as_flow
from fieldflow.flows.generic import Torus
from fieldflow.flows.normal import standard_log_prob
from fieldflow.models.divergence import Divergence, Escape
from fieldflow.models.gradients import mended
from fieldflow.models.model import (
    COVERAGE_WALKERS,
    MOST_MODES_IN_A_FLOW,
    MOST_RECORDED,
    Model,
)
from fieldflow.models.search import Modes, NowhereFinite, Search
from fieldflow.models.support import Interval, Support
from fieldflow.models.survey import Survey

MOST_TWINS, NEAR_SEAM = 1024, math.pi / 2
NO_DENSITY = -1e200  # users write such numbers for -inf
NEAR = 5.0  # standard deviations beyond a mode's typical points

Bound = Annotated[Real | None, BeforeValidator(lambda x: None if x in (math.inf, -math.inf) else x)]


class Density(Model):
    """Any batched log density, (batch, dim) -> (batch,), in torch or NumPy.

    >>> Density(log_prob=lambda x: -x.sum(1), dim=2, bounds=(0, None)).log_prob(torch.zeros(1, 2))
    tensor([-2.], dtype=torch.float64)

    Points are unbounded. The user's functions see the bounded coordinates.
    """

    kind: Literal["python"] = "python"
    function: Code = Field(default=None, alias="log_prob")
    generator: Code = None
    discriminator: Code = None
    starts: Code = Field(default=None, alias="starting_points")
    bounds: tuple[Bound, Bound] | list[tuple[Bound, Bound]] | None = None
    periodic: tuple[NonNegative, ...] = ()
    states: dict[Name, Code] = Field(default_factory=dict)
    flow: Code = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [part is not None for part in (self.function, self.generator, self.discriminator)]
        if given not in ([True, False, False], [False, True, True]):
            raise ValueError("give either log_prob, or a generator and a discriminator")
        if isinstance(self.bounds, list) and len(self.bounds) != self.size:
            raise ValueError(f"bounds: give one pair for all, or {self.size} pairs")
        for low, high in self._intervals.values():
            if low is not None and high is not None and low >= high:
                raise ValueError(f"bounds: {low:g} is not below {high:g}")
        for index in self.periodic:
            if None in self._intervals.get(index, (None,)):
                raise ValueError(f"periodic: coordinate {index}, counted from 0, needs two bounds")
        return self

    def prepare(self) -> None:
        _ = self._log_density, self._rules, self.guesses(), self.own_flow
        super().prepare()

    def build(self) -> System:
        system, space = super().build(), self._support
        ensemble = replace(system.ensemble, space=space)
        return replace(
            system,
            ensemble=replace(ensemble, has_gradient=lambda: self._log_density.differentiable),
            explorer=replace(system.explorer, flaw=self.flaw),
            recipe=replace(system.recipe, own=lambda: self.own_flow),
            kernels=replace(system.kernels, redraw=space.redrawn if self.periodic else None),
            states=States(tuple(self.states), self._in_states) if self.states else States(),
        )

    def measured(self) -> Observables:
        usual = super().measured()
        shares = means_of(*map(population, self.states))
        reported = shares if shares or self.observables else usual.reported
        angles = {
            f"x.{index}": (low, high)
            for index, (low, high) in self._intervals.items()
            if index in self.periodic and index < MOST_RECORDED
            if low is not None and high is not None
        }
        return Observables(usual.measure, reported, usual.optional, angles)

    def log_density(self, points: Tensor) -> Tensor:
        """Far from the modes, where overflows are expected, a failure counts as zero density."""
        precision = torch.finfo(self._log_density.convention.dtype)
        values = mended(self._value_or_nan, points, precision.eps)
        if (failed := values.isnan()).any():
            self._refuse_if_near(points[failed].detach())
        return torch.where(failed, -math.inf, values)

    def flaw(self) -> str | None:
        """Why the density cannot be normalised, if the search shows that."""
        return self.survey.flaw

    def divergence(self, modes: Modes) -> str | None:
        generator = random_stream(0, "divergence", modes.centres.device)

        def target(points: Tensor) -> Tensor:
            """A prior from torch.distributions marks its edge by raising."""
            x, log_jacobian = self._support(points)
            return self._value_or_nan(x, if_raised=-math.inf) + log_jacobian

        search = Search(target, self.size, self._log_density.differentiable, generator)
        precision = torch.finfo(self._log_density.convention.dtype)
        limits = self._support.limits(self.size, precision).to(modes.centres)
        if not (escape := Divergence(search, limits, precision.eps).escape(modes)):
            return None
        return (
            "the density cannot be normalised: it falls too slowly, or not at all, as "
            f"{self._direction(escape)}. Give x.{escape.coordinate} a proper prior, or bounds that "
            "cut that part off"
        )

    def guesses(self) -> Tensor | None:
        if self.starts is None:
            return None
        starts = code.resolve(self.starts)
        starts = code.guarded(starts, "starting_points")() if callable(starts) else starts
        try:
            rows = torch.as_tensor(np.array(starts, dtype=float, ndmin=2))
        except (TypeError, ValueError, RuntimeError):
            raise InputError("starting_points: should be rows of numbers") from None
        if rows.shape[1:] != (self.size,):
            raise InputError(
                f"starting_points: has shape {tuple(rows.shape)}, not (n, {self.size})"
            )
        if not (points := self._support.points(rows)).isfinite().all():
            raise InputError("starting_points: must lie strictly within the bounds")
        return points

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        """Twins get walkers by their weights, since a chain that starts in one stays in it."""
        points = super().starting_points(target, count, generator)
        if self.periodic:
            # The checks' last walkers take one mode each, so that a light twin is still probed.
            modes = self.survey.walkers[0, : count // 2 if count >= COVERAGE_WALKERS else 0]
            points = self._support.redrawn(points, generator)
            points[count - len(modes) :] = modes.to(points)
        return points

    def twins(self, peaks: Tensor) -> Tensor | None:
        """A mode near the seam of a periodic coordinate comes again a turn away."""
        parts = 2.0 ** (peaks[:, list(self.periodic)].abs() > NEAR_SEAM).sum(1)
        if parts.max() > MOST_MODES_IN_A_FLOW or (self.periodic and parts.sum() > MOST_TWINS):
            return None
        points = peaks
        for index in self.periodic:
            twins = points[points[:, index].abs() > NEAR_SEAM]
            twins[:, index] -= 2 * math.pi * twins[:, index].sign()
            points = torch.cat([points, twins])
        return points[len(peaks) :]

    def _flow_for_modes(self, points: Tensor) -> Flow:
        if not self.survey.in_pieces:
            return super()._flow_for_modes(points)
        torus = Torus(self.size, self._support.periodic, hidden=32)
        return torus.flow_for(points.cpu().double())

    def _survey(self, target: Target) -> Survey:
        try:
            return super()._survey(target)
        except NowhereFinite as error:
            # The search takes an exception for zero density. Called directly, it is shown.
            self._log_density(self._support.configurations(error.tried[:1]))
            raise

    @cached_property
    def own_flow(self) -> Flow | None:
        if self.flow is None:
            return None
        model = code.resolve(self.flow)
        if not isinstance(model, nn.Module):
            with seeded_globally(0):
                model = code.guarded(model, "flow")()
        flow = as_flow(model)
        flow.require_dim(self.size)
        return flow

    def _in_states(self, points: Tensor) -> Tensor:
        x = self._support.configurations(points.detach())
        return torch.stack([rule(x) != 0 for rule in self._rules], 1)

    def in_state(self, index: int, points: Tensor) -> Tensor:
        return self._rules[index].where_possible(self._support.configurations(points)).abs() > 0

    def input_files(self) -> list[Path]:
        parts = [self.function, self.generator, self.discriminator, self.starts, self.flow]
        scripts = code.scripts_of([*parts, *self.states.values()])
        return list(dict.fromkeys([*scripts, *super().input_files()]))

    def summary(self) -> str:
        if self.function is None:
            return f"the latent space of {code.label(self.generator)}"
        return f"the density {code.label(self.function)}"

    def describe(self) -> dict[str, str]:
        if "_log_density" not in vars(self):  # describing a system runs none of the user's code
            return super().describe()
        how = "by autograd, and by finite differences wherever that gives NaN"
        gradient = how if self._log_density.differentiable else "none"
        return super().describe() | {"gradient": gradient}

    @property
    def _intervals(self) -> dict[int, Interval]:
        bounds = self.bounds or (None, None)
        pairs = bounds if isinstance(bounds, list) else [bounds] * self.size
        return dict(enumerate(pairs))

    @cached_property
    def _support(self) -> Support:
        return Support((self.size,), self._intervals, sorted(set(self.periodic)))

    @cached_property
    def examples(self) -> tuple[Tensor, Tensor]:
        """A few likely points, and not `dim` of them, so that a mix-up of the axes shows."""
        count, guesses = 3 + (self.size == 3), self.guesses()
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(2, count, self.size, generator=generator, dtype=torch.float64)
        points = 0.3 * noise[0] if guesses is None else guesses[torch.arange(count) % len(guesses)]
        return self._support.configurations(points), self._support.configurations(points + noise[1])

    @cached_property
    def _log_density(self) -> BatchFunction:
        if self.function is not None:
            key = f"log_prob ({code.label(self.function)})"
            return BatchFunction(code.resolve(self.function), key, *self.examples)
        latent = _LatentDensity(code.resolve(self.generator), code.resolve(self.discriminator))
        return BatchFunction(latent, "generator and discriminator", *self.examples)

    @cached_property
    def _rules(self) -> list[BatchFunction]:
        named = self.states.items()
        return [BatchFunction(code.resolve(f), f"states.{n}", *self.examples) for n, f in named]

    def _value_or_nan(self, x: Tensor, if_raised: float = math.nan) -> Tensor:
        """NaN where the user's function fails."""
        finite = x.isfinite().all(1)
        safe = torch.where(finite[:, None], x, self.examples[0][0].to(x))
        values = self._log_density.where_possible(safe, if_raised)
        values = torch.where(values.isposinf(), math.nan, values)
        return torch.where(finite & ~(values < NO_DENSITY), values, -math.inf)

    def _direction(self, escape: Escape) -> str:
        low, high = self._intervals[escape.coordinate]
        # With only an upper bound, the coordinate falls as the point rises.
        rises = (escape.sign > 0) != (low is None and high is not None)
        bound = high if rises else low
        end = f"{'+' if rises else '-'}infinity" if bound is None else f"its bound {bound:g}"
        others = ", ".join(f"x.{index}" for index in escape.companions[:5])
        ridge = f", along a ridge that also moves {others}" if others else ""
        return f"x.{escape.coordinate} goes to {end}{ridge}"

    def _refuse_if_near(self, failed: Tensor) -> None:
        if not self._surveys or self.survey.flaw:
            return
        modes = self.survey.modes
        distance = modes.latent(self._support.points(failed.cpu())).norm(dim=2).amin(0)
        if distance.min() < math.sqrt(self.size) + NEAR:
            x = failed[int(distance.argmin())][None]
            value = self._log_density(x).item()  # or it raises, and the message says where
            place = np.array2string(x[0].cpu().numpy(), precision=4, threshold=12, separator=", ")
            raise InputError(
                f"{self._log_density.key}: gave {value} at {place}, which is near a mode. Where "
                "the density is zero, give bounds or return -inf"
            )


class _LatentDensity(nn.Module):
    """log N(z) + logit D(G(z)) (Che et al. 2020), for a discriminator that returns the logit."""

    def __init__(self, generator: Callable, discriminator: Callable) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.eval()

    def forward(self, z: Tensor) -> Tensor:
        return standard_log_prob(z) + self.discriminator(self.generator(z)).reshape(len(z))
