"""The geometry of link angles (batch, 2, L0, L1), where links[:, mu, x] goes from x along mu."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fieldflow.core.circle import wrap


def plaquettes(links: Tensor) -> Tensor:
    """The angle round each square, (batch, L0, L1), before it is wrapped."""
    first, second = links.unbind(1)
    return (first - first.roll(-1, 2)) + (second.roll(-1, 1) - second)


def links_from(fluxes: Tensor, free: Tensor) -> Tensor:
    """The links that have these plaquettes (batch, L0, L1), given V + 1 `free` angles.

    Those are the first links of every row but the last, the second links of the first row, and one
    link of the last row. The last plaquette is not read: the others fix it. Volume is kept.
    """
    rows, columns = fluxes.shape[1:]
    inner, edge, corner = free.split([(rows - 1) * columns, columns, 1], 1)
    inner = inner.unflatten(1, (rows - 1, columns))
    rises = fluxes[:, :-1] - inner + inner.roll(-1, 2)
    second = wrap(torch.cat([edge[:, None], rises], 1).cumsum(1))
    steps = second[:, 0] - second[:, -1] - fluxes[:, -1]
    last = wrap(torch.cat([corner, steps[:, :-1]], 1).cumsum(1))
    return torch.stack([torch.cat([inner, last[:, None]], 1), second], 1)


def free_angles(links: Tensor) -> Tensor:
    """Those that `links_from` takes."""
    return torch.cat([links[:, 0, :-1].flatten(1), links[:, 1, 0], links[:, 0, -1, :1]], 1)


def instanton(shape: tuple[int, ...]) -> Tensor:
    """The smoothest links with one unit of charge, (2, L0, L1)."""
    volume = math.prod(shape)
    even = torch.full((1, *shape), math.tau / volume, dtype=torch.float64)
    return links_from(even, even.new_zeros(1, volume + 1))[0]


def gauge_transformed(links: Tensor, phases: Tensor) -> Tensor:
    """By a phase at each site, (batch, L0, L1)."""
    return links + torch.stack([phases - phases.roll(-1, axis) for axis in (1, 2)], 1)


def wilson_loops(fluxes: Tensor, sizes: tuple[tuple[int, int], ...]) -> list[Tensor]:
    """For each rectangle, the mean over its places of the cosine of the flux through it."""
    if not sizes:
        return []
    rows, columns = fluxes.shape[1:]
    longest, widest = map(max, zip(*sizes, strict=True))
    around = pad(fluxes[:, None], (0, widest - 1, 0, longest - 1), "circular")[:, 0]
    along = pad(around.cumsum(1), (0, 0, 1, 0))
    strips = {
        r: pad((along[:, r : r + rows] - along[:, :rows]).cumsum(2), (1, 0)) for r, _ in sizes
    }
    return [
        mean_cosine(strips[r][..., t : t + columns] - strips[r][..., :columns]) for r, t in sizes
    ]


def mean_cosine(angles: Tensor) -> Tensor:
    """Over the lattice, in float64. 1 - cos keeps the digits that a cosine near 1 would lose."""
    halves = (angles / 2).sin().square().sum(2).sum(1, dtype=torch.float64)
    return 1 - halves * (2 / angles[0].numel())
