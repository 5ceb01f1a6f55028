"""Distributions on one space: log p_k = log J - u_k, for a Jacobian J and reduced energies u_k."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Potential = Callable[[Tensor], Tensor]
"""An energy in units of kT: configurations (batch, *shape) -> (batch,), in float64."""


@dataclass(frozen=True)
class Space:
    """Maps the flat points (batch, dim) that samplers move to the configurations that users see.

    This one only reshapes. Methods follow the device and dtype of what they are given.
    """

    shape: tuple[int, ...]
    """That of one configuration."""

    @property
    def dim(self) -> int:
        return math.prod(self.shape)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """The configurations, and log J in float64. That is None if it is always zero."""
        return self.configurations(points), None

    def configurations(self, points: Tensor) -> Tensor:
        return points.reshape(-1, *self.shape)

    def points(self, configurations: Tensor) -> Tensor:
        return configurations.flatten(1)


@dataclass(frozen=True)
class Ensemble:
    """One space and K potentials, such as nearby couplings or a ladder of temperatures.

    The first potential is the one that is sampled. An ordinary run has no other.
    """

    space: Space
    potentials: tuple[Potential, ...]
    traceable: bool = True
    """Whether they are torch operations alone, and never wait for the device."""
    has_gradient: Callable[[], bool] = lambda: True
    """A function, because it may have to run the user's code to find out."""

    def log_prob(self, points: Tensor) -> Tensor:
        """The unnormalised log density of the first potential, (batch,)."""
        configurations, log_jacobian = self.space(points)
        return _log_density(log_jacobian, self.potentials[0](configurations))

    def log_probs(self, points: Tensor) -> Tensor:
        """That of each potential, (K, batch)."""
        configurations, log_jacobian = self.space(points)
        return _log_density(log_jacobian, torch.stack([u(configurations) for u in self.potentials]))

    def under(self, umbrella: Potential) -> "Ensemble":
        """The first potential alone, with the umbrella added to its log density."""
        first = self.potentials[0]
        return replace(self, potentials=(lambda x: first(x) - umbrella(x),))

    def ladder(self, temperatures: Iterable[Tensor | float]) -> "Ensemble":
        """The first potential at these multiples of its temperature. The Jacobian is not heated.

        A tensor gives each point of a batch its own temperature.
        """
        return replace(self, potentials=tuple(_heated(self.potentials[0], t) for t in temperatures))


def _heated(potential: Potential, temperature: Tensor | float) -> Potential:
    return lambda configurations: potential(configurations) / temperature


def _log_density(log_jacobian: Tensor | None, energy: Tensor) -> Tensor:
    if log_jacobian is None:
        return -energy
    # Outside the space the energy may be anything, and must give neither NaN nor a force.
    log_prob = log_jacobian - energy
    return torch.where(log_prob.isfinite(), log_prob, -math.inf)
