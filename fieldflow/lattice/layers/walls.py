"""A field's profile along one axis, drawn by bisection so that it can hold walls anywhere.

The profile is nearly a Markov chain: between two known slices, little else matters. So each step
draws the midpoints of all the gaps from their nearest known slices, with one network. Where the
gaps are wider than a wall, a midpoint may lie in either well, and its density is a table. In
narrower gaps it is close to Gaussian, and a coupling serves.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.special import erfinv, ndtr, ndtri

from fieldflow.core.flow import Bijection, Composite
from fieldflow.core.indexing import take
from fieldflow.flows.spline import Spline
from fieldflow.lattice.compiled.formulas import bounded
from fieldflow.lattice.layers.basis import SEAM_SIGNS, Basis, Boundary
from fieldflow.lattice.layers.coupling import EVEN_TERMS, ODD_TERMS, Coupling, ParityNet

NEAREST = 2  # the known slices that are read on each side
TABLE_UNITS, MIDPOINT_UNITS = 16, 6
BINS, WAVES = 40, 8
SPAN = 1.5  # of the normal distribution in whose quantiles a table is kept
WIDE, WIDE_AT_A_WALL = 0.7, 0.4  # spreads of a slice about its prediction
SOFTEST_PULL = 0.55  # a table starts no surer of its well than a Gaussian of this spread
UNIFORM_SHARE = 1e-5  # of each table, so that no value is ever out of reach
EDGE = 1e-15  # the nearest that a probability comes to 0 or 1


class Walls(Bijection):
    """Makes the modes that are softest across `axis` from a profile along it.

    The first `tables` steps of the bisection use tables. Profiles have unit mean square.
    """

    def __init__(
        self, shape: Sequence[int], axis: int, tables: int, tilted: bool, **geometry: Any
    ) -> None:
        super().__init__(shape=list(shape), axis=axis, tables=tables, tilted=tilted, **geometry)
        side, boundary = shape[axis], Basis(shape, **geometry).boundaries[axis]
        self.line = Basis([side], boundaries=[boundary])
        self.modes = nn.Buffer(torch.arange(side) * math.prod(shape[axis + 1 :]), persistent=False)
        self.scale = nn.Buffer(torch.ones(side, 1))
        self.steps = Composite(
            (Table if step < tables else Midpoints)(context, tilted)
            for step, context in enumerate(bisection(side, boundary))
        )

    def match(self, profiles: Tensor, spectrum: Tensor) -> Self:
        """Start from these profiles, (points, slices), and give modes in units of `spectrum`."""
        size = profiles.square().mean().sqrt()
        self.scale.copy_((size / spectrum[self.modes])[:, None])
        for step in self.steps.layers:
            step.match((profiles / size).T.float())
        return self

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        profiles, log_det = self.steps(take(z.T, self.modes).T)
        modes = self.line.transform(profiles.T, inverse=True) * self.scale
        return z.T.index_copy(0, self.modes, modes).T, log_det + self.scale.double().log().sum()

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        profiles = self.line.transform(take(x.T, self.modes) / self.scale)
        latent, log_det = self.steps.inverse(profiles.T)
        z = x.T.index_copy(0, self.modes, latent.T).T
        return z, log_det - self.scale.double().log().sum()


class Context(nn.Module):
    """What the `active` slices may read: the nearest `known` ones, and the mean of all those."""

    def __init__(self, active: list[int], known: list[int], side: int, boundary: Boundary) -> None:
        super().__init__()
        after = torch.tensor([bisect.bisect(known, place) for place in active])
        ranks = after[:, None] + torch.arange(-NEAREST, NEAREST)
        places = torch.tensor(known or [0])
        turns = ranks.div(len(places), rounding_mode="floor").abs()
        signs = bool(known) * SEAM_SIGNS[boundary] ** turns
        nearest = torch.bucketize(torch.arange(side), (places[1:] + places[:-1]) / 2)
        shares = bool(known) * places[nearest].bincount(minlength=side) / side
        self.active = nn.Buffer(torch.tensor(active), persistent=False)
        self.sources = nn.Buffer(places[ranks % len(places)].flatten(), persistent=False)
        self.signs = nn.Buffer(signs[..., None], persistent=False)
        self.shares = nn.Buffer(shares, persistent=False)

    def forward(self, columns: Tensor) -> Tensor:
        """(active, inputs, batch), from (slices, batch)."""
        near = take(columns, self.sources).unflatten(0, (len(self.active), -1)) * self.signs
        return torch.cat([near, (self.shares[None] @ columns).expand(len(near), 1, -1)], 1)

    def regression(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs' weights that best predict the active slices, and the residuals' size."""
        inputs, values = self(columns)[:, :-1].mT.flatten(0, 1), columns[self.active].flatten()
        weights = torch.linalg.pinv(inputs.double(), rtol=1e-4).to(values) @ values
        return pad(weights, (0, 1)), (values - inputs @ weights).square().mean().sqrt()

    def may_have_two_peaks(self, columns: Tensor) -> bool:
        """Whether the slices are hard to predict, if only where the neighbours differ in sign."""
        inputs, (weights, spread) = self(columns), self.regression(columns)
        across_a_wall = inputs[:, NEAREST - 1] * inputs[:, NEAREST] < 0
        there = (columns[self.active] - weights @ inputs)[across_a_wall].square().mean().sqrt()
        return bool(spread > WIDE or there > max(WIDE_AT_A_WALL, 1.25 * spread))


def bisection(side: int, boundary: Boundary) -> Iterator[Context]:
    """The steps, coarsest first. The slices of one step have equal gaps on their two sides."""
    known: list[int] = []
    origin = -1 if boundary == "fixed" else 0  # a wall, or the first slice
    if origin == 0:
        yield Context([0], known, side, boundary)
        known = [0]
    for level in reversed(range((side - 1 - origin).bit_length())):
        by_gap = defaultdict(list)
        for place in range(origin + 2**level, side, 2 ** (level + 1)):
            is_last = place + 2**level >= side
            has_no_end = is_last and (boundary == "open" or place + 2**level > side)
            by_gap[has_no_end].append(place)
        for active in by_gap.values():
            yield Context(active, known, side, boundary)
            known = sorted(known + active)


def _network(hidden: int, odd: int, even: int, tilted: bool) -> ParityNet:
    """The two nearest slices matter most."""
    weights = torch.tensor([0.3] * (NEAREST - 1) + [1.0, 1.0] + [0.3] * NEAREST)
    net = ParityNet(weights.diag(), hidden, odd, even, tilted)
    net.weight.data *= 2
    return net


class Midpoints(Coupling):
    """A coupling about the linear prediction of each slice."""

    def __init__(self, context: Context, tilted: bool) -> None:
        super().__init__()
        self.context, self.active = context, nn.Buffer(context.active, persistent=False)
        self.net = _network(MIDPOINT_UNITS, ODD_TERMS, EVEN_TERMS, tilted)
        self.weights = nn.Buffer(torch.zeros(2 * NEAREST + 1))
        self.spread = nn.Buffer(torch.ones(()))

    def match(self, columns: Tensor) -> None:
        weights, spread = self.context.regression(columns)
        self.weights.copy_(weights)
        self.spread.copy_(spread)

    def terms(self, columns: Tensor) -> Sequence[Tensor]:
        inputs = self.context(columns)
        centre, shift, log_scale, log_slope, log_width = bounded(self.net(inputs)).unbind(1)
        log_scale = log_scale + self.spread.log()
        # The centre then only places the bend, and does not move the mean.
        mean = self.weights @ inputs + self.spread * shift + log_scale.expm1() * centre
        return centre, mean, log_scale, log_slope, log_width


class Table(Bijection):
    """A network gives each slice's log density on a grid, and a spline is its integral.

    `forward` passes no gradient to the weights. Moving a draw says nothing about how often a wall
    should come, so they learn from the density alone.
    """

    def __init__(self, context: Context, tilted: bool) -> None:
        super().__init__()
        self.context, self.tilted = context, tilted
        self.net = _network(TABLE_UNITS, WAVES, WAVES, tilted)
        self.knots = nn.Buffer(torch.linspace(-1, 1, BINS + 1))
        self.prior = nn.Buffer(torch.zeros(BINS + 1))
        self.waves = nn.Buffer(torch.zeros(2 * WAVES, BINS + 1))
        self.pull = nn.Buffer(torch.zeros(2 * NEAREST + 1, BINS + 1))

    def match(self, columns: Tensor) -> None:
        """Start from a smoothed histogram, pulled towards the neighbours' well.

        Half of the knots go where the values are.
        """
        places = _squeezed(columns[self.context.active].flatten()[: 2**14].double())
        places = torch.cat([places, -places])
        even = torch.linspace(-1, 1, len(places), dtype=torch.float64)
        knots = torch.cat([places, even]).quantile(torch.linspace(0, 1, BINS + 1).double())
        knots = (knots - knots.flip(0)) / 2
        nearness = (-0.5 * ((knots[:, None] - places) / (0.3 * places.abs().std())) ** 2).exp()
        within = (-0.5 * (knots / places.abs().mean()) ** 8).exp()  # a floor between the wells
        density = nearness.mean(1) + 0.02 * nearness.mean(1).max() * (within + 1e-4)
        order = torch.arange(1, WAVES + 1)[:, None]
        waves = [(math.pi * (order - 0.5) * knots).sin(), (math.pi * order * knots).cos()]
        weights, spread = self.context.regression(columns)
        values = (math.sqrt(2) * SPAN * erfinv(knots)).clamp(-1.2, 1.2)
        self.pull.copy_(weights[:, None] * values / spread.clamp(min=SOFTEST_PULL) ** 2)
        self.knots.copy_(knots)
        self.prior.copy_((density + density.flip(0)).log())
        self.waves.copy_(torch.cat([3 * wave / order for wave in waves]))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        columns, active = z.T.contiguous(), self.context.active
        fixed = {name: weight.detach() for name, weight in self.net.named_parameters()}
        latent = take(columns, active).double()
        place, log_slope = self._spline(columns, fixed).inverse(ndtr(latent))
        value = math.sqrt(2) * SPAN * erfinv(place.clamp(EDGE - 1, 1 - EDGE))
        log_det = log_slope + _log_ratio(latent, value)
        return columns.index_copy(0, active, value.to(z.dtype)).T, log_det.sum(0)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        columns, active = x.T.contiguous(), self.context.active
        value = take(columns, active).double()
        uniform, log_slope = self._spline(columns, {}).forward(_squeezed(value))
        latent = ndtri(uniform.clamp(EDGE, 1 - EDGE))
        log_det = log_slope - _log_ratio(latent, value)
        return columns.index_copy(0, active, latent.to(x.dtype)).T, log_det.sum(0)

    def _spline(self, columns: Tensor, weights: dict[str, Tensor]) -> Spline:
        """With knots (active, batch, knots), and these weights in place of the network's own."""
        inputs, knots = self.context(columns), self.knots.double()
        series = torch.cat([torch.func.functional_call(self.net, weights, inputs), inputs], 1)
        logits = self.prior + series.mT @ torch.cat([self.waves, self.pull])
        density = logits.softmax(-1).double() + UNIFORM_SHARE / BINS
        areas = pad((density[..., 1:] + density[..., :-1]) * (knots.diff() / 2), (1, 0)).cumsum(-1)
        total = areas[..., -1:].reciprocal()
        return Spline(knots, areas * total, density * total)


def _squeezed(values: Tensor) -> Tensor:
    """From the real line to (-1, 1)."""
    return torch.erf(values / (math.sqrt(2) * SPAN))


def _log_ratio(latent: Tensor, value: Tensor) -> Tensor:
    """The log slope of ndtr at the latent, less that of `_squeezed` at the value."""
    return 0.5 * ((value / SPAN).square() - latent.square()) + math.log(SPAN / 2)
