"""A user's own density."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor, nn

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow
from fieldflow.core.options import File, Name, NonNegative, OneOrMore, Real
from fieldflow.core.runtime import random_stream, seeded_globally
from fieldflow.core.system import Derived, mean_of
from fieldflow.core.target import Target
from fieldflow.flows.foreign import as_flow
from fieldflow.flows.generic import Torus, unrolled
from fieldflow.flows.normal import standard_log_prob
from fieldflow.models import code
from fieldflow.models.code import Code
from fieldflow.models.divergence import Divergence, Escape
from fieldflow.models.function import BatchFunction
from fieldflow.models.gradients import mended
from fieldflow.models.model import MOST_MODES_IN_A_FLOW, MOST_RECORDED, Model, Survey
from fieldflow.models.search import Modes, NowhereFinite, Search
from fieldflow.models.support import Interval, Support

MOST_TWINS, NEAR_SEAM = 1024, math.pi / 2
NO_DENSITY = -1e200  # users write such numbers for -inf
NEAR = 5.0  # standard deviations beyond a mode's typical points

Bound = Annotated[Real | None, BeforeValidator(lambda x: None if x in (math.inf, -math.inf) else x)]


class Density(Model):
    """Any batched log density, (batch, dim) -> (batch,), in torch or NumPy.

    >>> Density(log_prob=lambda x: -x.sum(1), dim=2, bounds=(0, None)).log_prob(torch.zeros(1, 2))
    tensor([-2.], dtype=torch.float64)

    Points are unbounded. The user's functions and `configurations` see the bounded coordinates.
    """

    kind: Literal["python"] = "python"
    function: Code = Field(default=None, alias="log_prob")
    generator: Code = None
    discriminator: Code = None
    starts: Code = Field(default=None, alias="starting_points")
    bounds: tuple[Bound, Bound] | list[tuple[Bound, Bound]] | None = None
    periodic: tuple[NonNegative, ...] = ()
    observables: dict[Name, Code] = Field(default_factory=dict)
    states: dict[Name, Code] = Field(default_factory=dict)
    flow: Code = None
    files: Annotated[tuple[File, ...], OneOrMore] = ()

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
        for name in self.observables.keys() & {"log_z", "log_prob"}:
            raise ValueError(f"observables: the name {name} is taken. Choose another")
        for file in self.files:
            if not file.is_file():
                raise ValueError(f"files: there is no file {file}")
        return self

    def prepare(self) -> None:
        _ = self._log_density, self._measures, self.guesses(), self.own_flow

    def log_prob(self, points: Tensor) -> Tensor:
        """Far from the modes, where overflows are expected, a failure counts as zero density."""
        precision = torch.finfo(self._log_density.convention.dtype)
        values = mended(self._log_prob_or_nan, points, precision.eps)
        if (failed := values.isnan()).any():
            self._refuse_if_near(points[failed].detach().double())
        return torch.where(failed, -math.inf, values)

    def flaw(self) -> str | None:
        return self.survey.flaw

    def divergence(self, modes: Modes) -> str | None:
        generator = random_stream(0, "divergence", modes.centres.device)
        # A prior from torch.distributions marks its edge by raising.
        target = partial(self._log_prob_or_nan, if_raised=-math.inf)
        search = Search(target, self.size, self.differentiable, generator)
        precision = torch.finfo(self._log_density.convention.dtype)
        limits = self._support.limits(self.size, precision).to(modes.centres)
        if not (escape := Divergence(search, limits, precision.eps).escape(modes)):
            return None
        return (
            "the density cannot be normalised: it falls too slowly, or not at all, as "
            f"{self._direction(escape)}. Give x.{escape.coordinate} a proper prior, or bounds that "
            "cut that part off"
        )

    @property
    def angles(self) -> dict[str, tuple[float, float]]:
        return {
            f"x.{index}": (low, high)
            for index, (low, high) in self._intervals.items()
            if index in self.periodic and index < MOST_RECORDED
            if low is not None and high is not None
        }

    @property
    def differentiable(self) -> bool:
        return self._log_density.differentiable

    def configurations(self, points: Tensor) -> Tensor:
        return self._support(points)[0]

    def points(self, configurations: Tensor) -> Tensor:
        return self._support.inverse(super().points(configurations))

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
        if not (points := self.points(rows)).isfinite().all():
            raise InputError("starting_points: must lie strictly within the bounds")
        return points

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        """Twins get walkers by their weights, since a chain that starts in one stays in it."""
        points = super().starting_points(target, count, generator)
        if angles := sorted(set(self.periodic)):
            # The checks' last walkers take one mode each, so that a light twin is still probed.
            modes = self.survey.walkers[0, : count // 2 if count >= self.coverage_walkers else 0]
            points[:, angles] = unrolled(points[:, angles], generator)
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
        torus = Torus(self.size, sorted(set(self.periodic)), hidden=32)
        return torus.flow_for(points.cpu().double())

    def _survey(self, target: Target, device: torch.device) -> Survey:
        try:
            return super()._survey(target, device)
        except NowhereFinite as error:
            # The search takes an exception for zero density. Called directly, it is shown.
            self._log_density(self.configurations(error.tried[:1]))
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

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(self.states)

    def in_states(self, points: Tensor) -> Tensor:
        if not self.states:
            return super().in_states(points)
        x = self.configurations(points.detach())
        return torch.stack([self._measures[f"states.{name}"](x) != 0 for name in self.states], 1)

    def in_state(self, index: int, points: Tensor) -> Tensor:
        state = self._measures[f"states.{self.state_names[index]}"]
        return state.where_possible(self.configurations(points)).abs() > 0

    def observe(self, points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        x, term = self._support(points)
        own = {name: self._measures[f"observables.{name}"](x) for name in self.observables}
        return own | super().observe(points, log_prob - term)

    @property
    def reported(self) -> dict[str, Derived]:
        names = [*self.observables, *(f"population.{state}" for state in self.states)]
        return {name: mean_of(name) for name in names} or super().reported

    def input_files(self) -> list[Path]:
        parts = [self.function, self.generator, self.discriminator, self.starts, self.flow]
        named = map(code.reference, [*parts, *self.observables.values(), *self.states.values()])
        scripts = dict.fromkeys(reference.path for reference in named if reference)
        found = (file for script in scripts for file in code.local_imports(script))
        return list(dict.fromkeys([*found, *self.files]))

    def summary(self) -> str:
        if self.function is None:
            return f"the latent space of {code.label(self.generator)}"
        return f"the density {code.label(self.function)}"

    def describe(self) -> dict[str, str]:
        if "_log_density" not in vars(self):  # describing a system runs none of the user's code
            return super().describe()
        how = "by autograd, and by finite differences wherever that gives NaN"
        return super().describe() | {"gradient": how if self.differentiable else "none"}

    @property
    def _intervals(self) -> dict[int, Interval]:
        pairs = (
            self.bounds
            if isinstance(self.bounds, list)
            else [self.bounds or (None, None)] * self.size
        )
        return dict(enumerate(pairs))

    @cached_property
    def _support(self) -> Support:
        return Support(self._intervals, self.periodic)

    @cached_property
    def _probes(self) -> tuple[Tensor, Tensor]:
        """A few likely points, and not `dim` of them, so that a mix-up of the axes shows."""
        count, guesses = 3 + (self.size == 3), self.guesses()
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(2, count, self.size, generator=generator, dtype=torch.float64)
        points = 0.3 * noise[0] if guesses is None else guesses[torch.arange(count) % len(guesses)]
        return self.configurations(points), self.configurations(points + noise[1])

    @cached_property
    def _log_density(self) -> BatchFunction:
        if self.function is not None:
            key = f"log_prob ({code.label(self.function)})"
            return BatchFunction(code.resolve(self.function), key, *self._probes)
        latent = _LatentDensity(code.resolve(self.generator), code.resolve(self.discriminator))
        return BatchFunction(latent, "generator and discriminator", *self._probes)

    @cached_property
    def _measures(self) -> dict[str, BatchFunction]:
        groups = {"observables": self.observables, "states": self.states}
        named = {f"{group}.{n}": f for group, own in groups.items() for n, f in own.items()}
        return {key: BatchFunction(code.resolve(f), key, *self._probes) for key, f in named.items()}

    def _log_prob_or_nan(self, points: Tensor, if_raised: float = math.nan) -> Tensor:
        """NaN where the user's function fails."""
        coordinates, term = self._support(points.double())
        finite = coordinates.isfinite().all(1)
        values = self._log_density.where_possible(
            torch.where(finite[:, None], coordinates, self._probes[0][0].to(coordinates)), if_raised
        )
        values = torch.where(values.isposinf(), math.nan, values + term)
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

    def _refuse_if_near(self, points: Tensor) -> None:
        if not self._surveys or self.survey.flaw:
            return
        modes = self.survey.modes
        distance = modes.latent(points.to(modes.centres)).norm(dim=2).amin(0)
        if distance.min() < math.sqrt(self.size) + NEAR:
            x = self.configurations(points[int(distance.argmin())][None])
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
