"""A gradient where autograd has none, as beyond the unused branch of a `torch.where`."""

import torch
from torch import Tensor

from fieldflow.core.target import Target


def mended(target: Target, points: Tensor, epsilon: float) -> Tensor:
    """`target(points)`, with finite differences wherever its value is finite and its slope is not.

    The slope stays a function of the point alone, which is all that HMC and MALA need to be exact.
    """
    if not (points.requires_grad and torch.is_grad_enabled()):
        return target(points)
    points = points.view_as(points)  # so that the hook is not left on the caller's tensor
    if not (values := target(points)).requires_grad:
        return values
    places, inside = points.detach().double(), values.isfinite()
    upstream: dict[str, Tensor] = {}

    def mend(gradient: Tensor) -> Tensor:
        spoiled = ~gradient.isfinite() & inside[:, None]
        gradient = gradient.clone()
        for axis in spoiled.any(0).nonzero()[:, 0].tolist():
            rows = spoiled[:, axis]
            step = torch.zeros_like(places[rows])
            step[:, axis] = epsilon**0.5 * (1 + places[rows, axis].abs())
            with torch.no_grad():
                rise = target(places[rows] + step) - target(places[rows] - step)
            slope = (rise / (2 * step[:, axis])).nan_to_num(0, 0, 0)
            gradient[rows, axis] = (upstream["factors"][rows] * slope).to(gradient)
        return gradient

    values.register_hook(lambda factors: upstream.update(factors=factors))
    points.register_hook(mend)
    return values
