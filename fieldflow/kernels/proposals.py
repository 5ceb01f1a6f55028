"""Draws from a flow, weighed against the target."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.kernel import joined
from fieldflow.core.runtime import batch_size
from fieldflow.core.speedups import EAGER, Speedups
from fieldflow.core.target import Target


class Weighted(NamedTuple):
    """Points (..., dim) with the target's log p and the log weight log p - log q, (...)."""

    points: Tensor
    log_prob: Tensor
    log_weight: Tensor

    def take(self, index: Tensor | slice) -> "Weighted":
        return Weighted(self.points[index], self.log_prob[index], self.log_weight[index])

    @staticmethod
    def join(parts: "list[Weighted]") -> "Weighted":
        return Weighted(*map(joined, zip(*parts, strict=True)))


class Proposals:
    """Draws and weighs in batches of the size that suits the device, with no gradients."""

    def __init__(self, target: Target, flow: Flow, speedups: Speedups = EAGER) -> None:
        self.target, self.flow = target, flow
        self.batch = batch_size(flow.dim, flow.device)
        self._push = speedups.function(self._push_eagerly)
        self._log_q = speedups.function(flow.log_prob)

    def _push_eagerly(self, latent: Tensor) -> Weighted:
        points, log_q = self.flow(latent)
        log_prob = self.target(points)
        return Weighted(points, log_prob, log_prob - log_q)

    @torch.no_grad()
    def push(self, latent: Tensor) -> Weighted:
        """The weighted images of latent points."""
        return self._push(latent)

    @torch.no_grad()
    def weigh(self, points: Tensor, log_prob: Tensor) -> Weighted:
        """Weigh points that did not come from the flow."""
        return Weighted(points, log_prob, log_prob - self._log_q(points))

    def batches(self, count: int, generator: torch.Generator) -> Iterator[Weighted]:
        for done in range(0, count, self.batch):
            yield self.push(self.flow.base.sample(min(self.batch, count - done), generator))

    def draw(self, count: int, generator: torch.Generator) -> Weighted:
        return Weighted.join(list(self.batches(count, generator)))
