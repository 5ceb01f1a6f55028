"""The synthetic targets of "On Sampling with Approximate Transport Maps". Each has log Z = 0."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from fieldflow.core.flow import Bijection, Composite, Flow
from fieldflow.core.observables import States, means_of
from fieldflow.core.options import Positive, Real
from fieldflow.core.system import System
from fieldflow.core.target import Target
from fieldflow.flows.affine import Whitening
from fieldflow.flows.normal import StandardNormal, standard_log_prob
from fieldflow.models.funnel_map import FunnelMap
from fieldflow.models.model import Dimension, Model

Paired = Annotated[Dimension, Field(multiple_of=2)]
AtLeastTwo = Annotated[Dimension, Field(ge=2)]

EXACT_FUNNEL = FunnelMap(math.sqrt(3), 1.0)
# Beside a flow of a chosen quality, local moves must not be handed a better map.
NO_PRECONDITIONER = Composite([])


class Solved(Model):
    """A target from which exact draws can be had."""

    has_unknown_modes: ClassVar[bool] = False

    @abstractmethod
    def transport(self, noise: Tensor) -> Tensor:
        """Exact draws from standard normal ones."""

    def exact(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        device = generator.device if generator else None
        noise = torch.randn(
            count, self.size, generator=generator, dtype=torch.float64, device=device
        )
        return self.transport(noise)

    def guesses(self) -> Tensor:
        return torch.zeros(1, self.size)

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        return self.exact(count, generator)


class Gaussian(Solved):
    """Variances log-spaced over `variances`, with the first and last axes turned by pi / 4.

    With `t`, its flow is analytic: too narrow at 0, exact at 1 / 2 and too wide at 1.
    """

    kind: Literal["gaussian"] = "gaussian"
    size: AtLeastTwo = Field(alias="dim")
    variances: tuple[Positive, Positive] = (0.1, 10.0)
    t: Annotated[Real, Field(ge=0, le=1)] | None = None

    @cached_property
    def _exact_map(self) -> Whitening:
        low, high = map(math.log10, self.variances)
        turn = torch.eye(self.size, dtype=torch.float64)
        turn[[0, 0, -1, -1], [0, -1, 0, -1]] = turn.new_tensor([1, -1, 1, 1]) / math.sqrt(2)
        covariance = turn * torch.logspace(low, high, self.size, dtype=torch.float64) @ turn.T
        return Whitening.of(torch.zeros(self.size), torch.linalg.cholesky(covariance).T)

    def log_density(self, points: Tensor) -> Tensor:
        latent = points @ self._exact_map.inverse_matrix.to(points)
        return standard_log_prob(latent) - float(self._exact_map.log_det)

    def transport(self, noise: Tensor) -> Tensor:
        return noise @ self._exact_map.matrix.to(noise)

    def preconditioner(self) -> Bijection:
        return super().preconditioner() if self.t is None else NO_PRECONDITIONER

    def build_flow(self, points: Tensor) -> Flow:
        if self.t is None:
            return super().build_flow(points)
        plain = math.sqrt(self.variances[self.t > 0.5]) * torch.eye(self.size).double()
        matrix = torch.lerp(self._exact_map.matrix, plain, abs(2 * self.t - 1))
        return Flow(StandardNormal(self.size), [Whitening.of(torch.zeros(self.size), matrix)])

    def summary(self) -> str:
        return "a Gaussian with variances from {:g} to {:g}".format(*self.variances)


class Funnel(Solved):
    """x_1 has variance 3, and the others exp(x_1). `beta` gives an analytic flow, exact at 1."""

    kind: Literal["funnel"] = "funnel"
    size: AtLeastTwo = Field(alias="dim")
    beta: Positive | None = None

    def log_density(self, points: Tensor) -> Tensor:
        latent, log_det = EXACT_FUNNEL.inverse(points)
        return standard_log_prob(latent) + log_det

    def transport(self, noise: Tensor) -> Tensor:
        return EXACT_FUNNEL(noise)[0]

    def preconditioner(self) -> Bijection:
        return super().preconditioner() if self.beta is None else NO_PRECONDITIONER

    def build_flow(self, points: Tensor) -> Flow:
        if self.beta is None:
            return super().build_flow(points)
        return Flow(StandardNormal(self.size), [FunnelMap(EXACT_FUNNEL.width, self.beta)])

    def summary(self) -> str:
        return "Neal's funnel"


class Banana(Solved):
    """In pairs, x = 10 z and y = z' + 0.02 (x^2 - 100)."""

    kind: Literal["banana"] = "banana"
    size: Paired = Field(alias="dim")

    def log_density(self, points: Tensor) -> Tensor:
        x, y = points[:, ::2], points[:, 1::2]
        latent = torch.cat([x / 10, y - 0.02 * (x.square() - 100)], 1)
        return standard_log_prob(latent) - x.shape[1] * math.log(10)

    def transport(self, noise: Tensor) -> Tensor:
        x = 10 * noise[:, ::2]
        return torch.stack([x, noise[:, 1::2] + 0.02 * (x.square() - 100)], 2).flatten(1)

    def summary(self) -> str:
        return "bananas"


class GaussianMixture(Solved):
    """Four equal unit Gaussians, at +-a on each half of the coordinates.

    a is `separation`, by default 0.591 sqrt(2 ln dim). The states are named by the halves' signs.
    """

    kind: Literal["mixture"] = "mixture"
    size: Paired = Field(alias="dim")
    separation: Positive | None = None

    def guesses(self) -> Tensor:
        signs = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]], dtype=torch.float64)
        a = self.separation or 0.591 * math.sqrt(2 * math.log(self.size))
        return a * signs.repeat_interleave(self.size // 2, 1)

    def log_density(self, points: Tensor) -> Tensor:
        gaps = points - self.guesses().to(points)[:, None]
        return standard_log_prob(gaps.flatten(0, 1)).view(4, -1).logsumexp(0) - math.log(4)

    def transport(self, noise: Tensor) -> Tensor:
        """The modes take turns."""
        return noise + self.guesses().to(noise)[torch.arange(len(noise)) % 4]

    def build(self) -> System:
        observables = replace(self.measured(), reported=means_of("x.0", "log_prob"))
        states = States(("plus_plus", "plus_minus", "minus_plus", "minus_minus"), _quadrants)
        return replace(super().build(), observables=observables, states=states)

    def summary(self) -> str:
        return "a mixture of four Gaussians"


def _quadrants(points: Tensor) -> Tensor:
    first, second = (points.unflatten(1, (2, -1)).sum(2) < 0).long().T
    return (2 * first + second)[:, None] == torch.arange(4, device=points.device)
