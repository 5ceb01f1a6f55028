"""What the kernels that take local steps share."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from fieldflow.core.kernel import Kernel
from fieldflow.core.snapshots import names
from fieldflow.core.target import Target


class State(NamedTuple):
    """Many chains: positions (chains, dim) and what is known of the target there."""

    position: Tensor
    log_prob: Tensor
    gradient: Tensor | None = None

    def where(self, taken: Tensor, proposal: "State") -> "State":
        """Move the chains marked `taken`, in every field at once so that none goes stale."""
        gradient = None
        if self.gradient is not None and proposal.gradient is not None:
            gradient = torch.where(taken[:, None], proposal.gradient, self.gradient)
        position = torch.where(taken[:, None], proposal.position, self.position)
        return State(position, torch.where(taken, proposal.log_prob, self.log_prob), gradient)


@dataclass(frozen=True)
class LocalKernel(Kernel):
    """A kernel with a step size, which may be one number or one for each chain, (chains, 1)."""

    target: Target
    step_size: Tensor | float = 0.1

    saved: ClassVar = names("step_size")
    ideal_acceptance: ClassVar[float]
    largest_step: ClassVar[float] = math.inf
    can_be_heated: ClassVar[bool] = True

    def start(self, points: Tensor) -> State:
        return State(points, self.target(points))

    def adapted(self, acceptance: Tensor, fraction: float) -> Self:
        """With a step nearer the ideal, after that fraction of the warm-up.

        This is Robbins-Monro on the step's logarithm. Many chains make each reading precise.
        """
        factor = torch.exp(1.5 * 0.1**fraction * (acceptance.mean(0) - self.ideal_acceptance))
        return replace(self, step_size=(self.step_size * factor).clamp(max=self.largest_step))

    def heated(self, target: Target, temperature: Tensor | float) -> Self:
        """For the target at that multiple of the temperature, which may differ between chains."""
        return replace(self, target=target, step_size=self.step_size * temperature**0.5)

    def jittered_step(self, state: State, generator: torch.Generator) -> Tensor:
        """A step for each chain, (chains, 1). Its spread frees chains from stiff regions."""
        jitter = torch.empty_like(state.position[:, :1]).uniform_(0.3, 1.0, generator=generator)
        return self.step_size * jitter


def normal_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(tensor).normal_(generator=generator)


def uniform_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(tensor).uniform_(generator=generator)


def metropolis(
    state: State, proposal: State, log_ratio: Tensor, generator: torch.Generator
) -> tuple[State, Tensor]:
    """Accept with probability min(1, ratio). A ratio that is NaN is a rejection."""
    acceptance = log_ratio.clamp(max=0).exp().nan_to_num(0.0)
    return state.where(uniform_like(acceptance, generator) < acceptance, proposal), acceptance
