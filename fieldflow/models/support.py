"""Bounded and periodic coordinates, as functions of unbounded ones."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fieldflow.flows.generic import log_window

Interval = tuple[float | None, float | None]


class Support:
    """One bound makes an exponential, and two a logistic function.

    A periodic coordinate is unrolled, with a smooth window whose copies a period apart add up to
    one. The integral is then that over one period, and any flow will do.
    """

    def __init__(self, bounds: Mapping[int, Interval], periodic: Collection[int]) -> None:
        groups: dict[str, list[tuple[float, ...]]] = {}
        for index, (low, high) in bounds.items():
            if low is not None and high is not None:
                kind, row = "circle" if index in periodic else "between", (low, high - low)
            elif low is not None or high is not None:
                kind, row = "beyond", (high or 0, -1) if low is None else (low, 1)
            else:
                continue
            groups.setdefault(kind, []).append((index, *row))
        self.groups = {
            kind: torch.tensor(rows, dtype=torch.float64).T for kind, rows in groups.items()
        }

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The user's coordinates, and the term that joins their log density."""
        total = points.new_zeros(len(points), dtype=torch.float64)
        for kind, table in self.groups.items():
            index, (start, span) = table[0].long().to(points.device), table[1:].to(points)
            u = points[:, index]
            if kind == "beyond":
                share, term = u.exp(), u
            elif kind == "between":
                share, term = u.sigmoid(), logsigmoid(u) + logsigmoid(-u) + span.log()
            else:
                share = (u / (2 * math.pi) + 0.5) % 1
                term = log_window(u) + (span / (2 * math.pi)).log()
            points = points.index_copy(1, index, start + span * share)
            total = total + term.sum(1)
        return points, total

    def limits(self, dim: int, precision: torch.finfo) -> Tensor:
        """The least and greatest points whose coordinates are told from the bounds, (2, dim).

        Their squares and those of their inverses are finite too. A periodic coordinate has NaN.
        """
        largest = precision.max**0.45
        limits = torch.tensor([[-largest], [largest]], dtype=torch.float64).repeat(1, dim)
        for kind, (index, start, span) in self.groups.items():
            gaps = precision.eps**0.8 * torch.stack([start, start.abs() + span]).abs() / span.abs()
            ends = gaps.clamp(min=1 / largest).log() * gaps.new_tensor([[1], [-1]])
            if kind == "beyond":
                ends[1] = math.log(largest)
            limits[:, index.long()] = math.nan if kind == "circle" else ends
        return limits

    def inverse(self, coordinates: Tensor) -> Tensor:
        """Not finite for a point on or beyond a bound."""
        for kind, table in self.groups.items():
            index, (start, span) = table[0].long().to(coordinates.device), table[1:].to(coordinates)
            share = (coordinates[:, index] - start) / span
            turned = 2 * math.pi * (share % 1 - 0.5)
            u = {"beyond": share.log(), "between": share.logit(), "circle": turned}[kind]
            coordinates = coordinates.index_copy(1, index, u)
        return coordinates
