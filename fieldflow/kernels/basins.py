"""How much weight the basin around a walker holds, with no flow and no barrier to cross."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fieldflow.flows.normal import standard_log_prob
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.local import normal_like

STAGES, LOGIT_REACH = 64, 5.0
RETURNS = 3  # from each walker, since one alone is now and then far too high


class Basins(NamedTuple):
    """For each walker, two bounds on the log of the integral of p over its basin."""

    lower: Tensor
    upper: Tensor
    found: Tensor
    """The point that carries the lower bound's weight."""


@torch.no_grad()
def weigh_basins(kernel: PulledBack, trace: Tensor, generator: torch.Generator) -> Basins:
    """From the latest few points (move, walker, dim) of walkers that are at rest.

    Annealing from a Gaussian about the walker to p gives a lower bound, and annealing the walker
    itself back to the Gaussian an upper one (Grosse, Ghahramani and Adams 2015). The chance that
    either is wrong by more than b is below exp(-b).
    """
    latent = kernel.coordinates.inverse(trace.flatten(0, 1))[0].view_as(trace)
    centres, log_prob = latent[: -1 - RETURNS].mean(0).repeat(1 + RETURNS, 1), kernel.inner.target
    noise = normal_like(latent[0], generator)
    position = torch.cat([centres[: len(noise)] + noise, *latent[-RETURNS:]])

    logits = torch.linspace(-LOGIT_REACH, LOGIT_REACH, STAGES + 1, dtype=torch.float64)
    logits[0], logits[-1] = -math.inf, math.inf
    both_ways = torch.stack([logits, *[-logits] * RETURNS], 1).repeat_interleave(trace.shape[1], 1)
    fractions = both_ways.sigmoid().to(trace.device)

    def log_ratio(z: Tensor) -> Tensor:
        return log_prob(z) - standard_log_prob(z - centres)

    def between(fraction: Tensor, z: Tensor) -> Tensor:
        return standard_log_prob(z - centres) + fraction * log_ratio(z)

    total = torch.zeros_like(fractions[0])
    for rise, fraction in zip(fractions.diff(dim=0).abs(), fractions[1:], strict=True):
        total += rise * log_ratio(position)
        stage = replace(kernel.inner, target=partial(between, fraction))
        position, _ = stage.moved(position, kernel.stride, generator)
    lower, returns = total[: len(noise)], total[len(noise) :].view(RETURNS, -1)
    upper = math.log(RETURNS) - (-returns.nan_to_num(*[math.inf] * 3)).logsumexp(0)
    found, _ = kernel.coordinates(position[: len(lower)])
    return Basins(lower.nan_to_num(*[-math.inf] * 3), upper, found)
