"""How far each chain's draws are from exact ones, along random directions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.estimation.samples import Samples

BINS = 16


class SlicedDistances(NamedTuple):
    """For each chain, the mean over the directions."""

    total_variation: np.ndarray
    kolmogorov_smirnov: np.ndarray


def sliced_distances(
    draws: Samples | Tensor,
    exact: Tensor,
    directions: int = 128,
    seed: int = 0,
    chains: int | None = None,
) -> SlicedDistances:
    """Of kept samples or a tensor (chain, draw, ...), from exact draws (count, ...).

    The total variation is over 16 bins that hold equal shares of the exact draws. `chains` cuts
    weighted draws into that many parts. Both distances have a floor at any finite length, so
    compare with those of other exact draws.
    """
    weights = torch.from_numpy(draws.kept.weights) if isinstance(draws, Samples) else None
    points = draws.kept.configurations if isinstance(draws, Samples) else draws
    assert points is not None
    if points.shape[2:] != exact.shape[1:]:
        raise InputError(
            f"draws of shape {tuple(points.shape)} are not (chain, draw) of the exact ones' "
            f"{tuple(exact.shape[1:])}"
        )
    exact = exact.flatten(1).double().cpu()
    points = points.double().cpu().reshape(chains or len(points), -1, exact.shape[1])
    weights = torch.ones(points.shape[:2]) if weights is None else weights.view(points.shape[:2])
    shares = weights.double() / weights.sum(1, keepdim=True)

    axes = torch.randn(directions, exact.shape[1], generator=torch.Generator().manual_seed(seed))
    variation, smirnov = [], []
    for axis in axes.double():
        ranks = torch.searchsorted((exact @ axis).sort().values, points @ axis) / len(exact)
        bins = (BINS * ranks).long().clamp(max=BINS - 1)
        masses = shares.new_zeros(len(shares), BINS).scatter_add(1, bins, shares)
        variation.append((masses - 1 / BINS).abs().sum(1) / 2)
        ranks, order = ranks.sort(1)
        steps = shares.gather(1, order)
        above = steps.cumsum(1) - ranks
        smirnov.append(torch.maximum(above, steps - above).amax(1))
    return SlicedDistances(*(torch.stack(d).mean(0).numpy() for d in (variation, smirnov)))
