"""Groups of particles on the path q^(1 - t) p^t from a flow to its target."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.speedups import Speedups
from fieldflow.core.target import Target
from fieldflow.kernels.local import uniform_like

RESAMPLE_BELOW = 0.5  # of a group, in effective particles
STAGE_ESS = 0.9


class Particles(NamedTuple):
    """Latent points (groups, size, dim), with log p - log q and the weight gathered so far."""

    latent: Tensor
    log_ratio: Tensor
    log_weight: Tensor

    def reweighted(self, rise: float) -> "Particles":
        return self._replace(log_weight=self.log_weight + rise * self.log_ratio)

    def transposed(self) -> "Particles":
        """Groups of one become one group, and the other way round."""
        return Particles(*(field.transpose(0, 1) for field in self))

    def resampled(self, generator: torch.Generator) -> "Particles":
        """Systematically, in the groups that need it. Each keeps its total weight."""
        size = self.log_weight.shape[1]
        shares = self.log_weight.softmax(1)
        needed = shares.square().sum(1, keepdim=True) * RESAMPLE_BELOW * size > 1
        own = torch.arange(size, device=shares.device)
        marks = (own + uniform_like(shares[:, :1], generator)) / size
        chosen = torch.searchsorted(shares.cumsum(1), marks, right=True).clamp(max=size - 1)
        chosen = torch.where(needed, chosen, own)
        mean = self.log_weight.logsumexp(1, keepdim=True) - math.log(size)
        return Particles(
            self.latent.take_along_dim(chosen[..., None], 1),
            self.log_ratio.gather(1, chosen),
            torch.where(needed, mean, self.log_weight),
        )


class AnnealingPath:
    """The path in the flow's latent space, where every density on it is near a unit Gaussian."""

    def __init__(self, target: Target, flow: Flow, speedups: Speedups) -> None:
        flow = copy.deepcopy(flow).requires_grad_(False)
        # A tensor, changed in place, so that neither compiled code nor a graph freezes it.
        self.fraction = torch.zeros((), dtype=torch.float64, device=flow.device)

        def log_prob(latent: Tensor) -> Tensor:
            points, log_det = flow.bijection(latent)
            log_base = flow.base.log_prob(latent)
            return log_base + self.fraction * (target(points) + log_det - log_base)

        self.log_prob = speedups.target(log_prob)


def largest_rise(particles: Particles, most: float) -> float:
    """The rise in t, up to `most`, that costs the weights a tenth of their conditional ESS."""
    log_ratio, log_weight = (field.flatten().cpu() for field in particles[1:])
    alive = (log_ratio + log_weight).isfinite()
    log_ratio, log_share = log_ratio[alive], log_weight[alive].log_softmax(0)
    rises = most * torch.logspace(0, -8, 400, dtype=torch.float64)[:, None]
    first, second = ((log_share + power * rises * log_ratio).logsumexp(1) for power in (1, 2))
    too_far = 2 * first - second < math.log(STAGE_ESS)
    return rises[min(int(too_far.sum()), len(rises) - 1)].item()
