"""Bounded and periodic coordinates, as functions of unbounded ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fieldflow.core.ensemble import Space
from fieldflow.flows.generic import log_window, unrolled

Interval = tuple[float | None, float | None]


@dataclass(frozen=True)
class Support(Space):
    """One bound makes an exponential, and two a logistic function.

    A periodic coordinate is unrolled, with a smooth window whose copies a period apart add up to
    one. The integral is then that over one period, and any flow will do.
    """

    bounds: Mapping[int, Interval]
    periodic: list[int]

    @cached_property
    def groups(self) -> dict[str, Tensor]:
        """By the kind of their bounds, the coordinates' indices, starts and spans."""
        groups: dict[str, list[tuple[float, ...]]] = {}
        for index, (low, high) in self.bounds.items():
            if low is not None and high is not None:
                kind, row = "circle" if index in self.periodic else "between", (low, high - low)
            elif low is not None or high is not None:
                kind, row = "beyond", (high or 0, -1) if low is None else (low, 1)
            else:
                continue
            groups.setdefault(kind, []).append((index, *row))
        return {kind: torch.tensor(rows, dtype=torch.float64).T for kind, rows in groups.items()}

    def redrawn(self, points: Tensor, generator: torch.Generator) -> Tensor:
        """The same configurations, each angle in a new turn. Local steps seldom get there."""
        points = points.clone()
        points[:, self.periodic] = unrolled(points[:, self.periodic], generator)
        return points

    def configurations(self, points: Tensor) -> Tensor:
        return self(points)[0].to(points.dtype)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        points = points.double()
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

    def points(self, configurations: Tensor) -> Tensor:
        """Not finite for a point on or beyond a bound."""
        for kind, table in self.groups.items():
            index, start, span = table.to(configurations)
            index = index.long()
            share = (configurations[:, index] - start) / span
            turned = 2 * math.pi * (share % 1 - 0.5)
            u = {"beyond": share.log(), "between": share.logit(), "circle": turned}[kind]
            configurations = configurations.index_copy(1, index, u)
        return configurations
