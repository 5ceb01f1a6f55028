"""A flow is a base distribution and a bijection."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fieldflow.core.errors import InputError

GOOD_ESS = 0.5


class Part(nn.Module):
    """A piece of a flow. `arguments` holds the JSON values that rebuild it from a file."""

    traceable = True
    """Whether it is torch operations alone, and never waits for the device."""
    compile_payback = 0.0
    """Seconds by which it delays the point at which compiling a flow repays itself."""
    has_loops = False
    """Whether numba's loops do its work on a CPU, where compiling would then slow it down."""
    rate_factor = 1.0
    """Of the learning rate, for the weights within it."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments


class Bijection(Part):
    """An invertible map of (batch, dim) tensors, with the conventions of normflows.

    `forward` goes from latent to data. Each direction returns the image and its own
    log-determinant, of shape (batch,).
    """

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class Composite(Bijection):
    """Bijections applied in order, with their log-determinants added in float64."""

    def __init__(self, layers: Iterable[Bijection]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        total = z.new_zeros(len(z), dtype=torch.float64)
        for layer in self.layers:
            z, log_det = layer(z)
            total = total + log_det
        return z, total

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        total = x.new_zeros(len(x), dtype=torch.float64)
        for layer in reversed(self.layers):
            x, log_det = layer.inverse(x)
            total = total + log_det
        return x, total


class Base(Part):
    """A normalised latent distribution."""

    dim: int

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        raise NotImplementedError

    def log_prob(self, z: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class TrainingRecord:
    """What training did. `ess` is the effective fraction of fresh draws after the last step."""

    ess: float
    train_seconds: float
    target_evaluations: int
    steps: int
    skipped_steps: int
    stopped_by: str


class Flow(nn.Module):
    """The distribution q of T(z), for z from the base."""

    def __init__(self, base: Base, layers: Iterable[Bijection]) -> None:
        super().__init__()
        self.base = base
        self.bijection = Composite(layers)
        self.record: TrainingRecord | None = None
        self.replicas: dict[str, Tensor] = {}
        """Where its training's search for folds ended, if there was one."""
        self.verified = False

    @property
    def dim(self) -> int:
        return self.base.dim

    @property
    def dtype(self) -> torch.dtype:
        return self._any_weight.dtype

    @property
    def device(self) -> torch.device:
        return self._any_weight.device

    @property
    def is_good(self) -> bool:
        """Whether its training left weights so even that most of its draws count."""
        return bool(self.record and self.record.ess >= GOOD_ESS)

    @property
    def traceable(self) -> bool:
        return all(getattr(part, "traceable", True) for part in self.modules() if part is not self)

    @property
    def _any_weight(self) -> Tensor:
        return next(t for t in chain(self.parameters(), self.buffers()) if t.is_floating_point())

    def require_dim(self, dim: int) -> None:
        if self.dim != dim:
            raise InputError(
                f"flow: it has {self.dim} dimensions and the system has {dim}. "
                "Train a flow for this system"
            )

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Map latent points to data, and return those with their log density."""
        x, log_det = self.bijection(z)
        return x, self.base.log_prob(z) - log_det

    def sample(self, count: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw points (count, dim) with their log density (count,)."""
        return self(self.base.sample(count, generator))

    def log_prob(self, x: Tensor) -> Tensor:
        """The normalised log density of points (batch, dim)."""
        z, log_det = self.bijection.inverse(x)
        return self.base.log_prob(z) + log_det
