"""Unnormalised densities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fieldflow.core.flow import Bijection

Target = Callable[[Tensor], Tensor]
"""An unnormalised log density: (batch, dim) -> (batch,), summed in float64."""


def pullback(target: Target, bijection: Bijection) -> Target:
    """The density of z when T(z) follows the target: log p(T z) + log |det dT/dz|."""

    def log_prob(latent: Tensor) -> Tensor:
        points, log_det = bijection(latent)
        return target(points) + log_det

    return log_prob


def flattened(target: Target, temperature: float) -> Target:
    """p^(1 / T), for searching and training. `Ensemble.ladder` gives physical temperatures."""
    return lambda points: target(points) / temperature


def value_and_gradient(target: Target, points: Tensor) -> tuple[Tensor, Tensor]:
    """The log density (batch,) and its gradient (batch, dim), both detached."""
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        log_prob = target(points)
        (gradient,) = torch.autograd.grad(log_prob.sum(), points)
    return log_prob.detach(), gradient


def with_gradient(values: Tensor, columns: Tensor, gradient: Tensor) -> Tensor:
    """Tie values (batch,) to the columns (..., batch) for autograd, given their gradient."""
    return _WithGradient.apply(values, columns, gradient)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, columns: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        refuse_second_derivatives()
        (gradient,) = ctx.saved_tensors
        return None, upstream.to(gradient.dtype) * gradient, None


def refuse_second_derivatives() -> None:
    """For a backward pass that autograd cannot see into. It would take those to be zero."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fieldflow's fast energies and layers have first derivatives only, so "
            "create_graph=True is not supported. Take finite differences of the gradient"
        )


@dataclass
class CountedTarget:
    """A target that counts the configurations it scores."""

    target: Target
    evaluations: int = 0

    def __call__(self, points: Tensor) -> Tensor:
        self.evaluations += len(points)
        return self.target(points)
