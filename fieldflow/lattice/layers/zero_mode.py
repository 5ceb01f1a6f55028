"""The maps that give the softest mode its wells, or its ring of them."""

import math

import scipy  # which loads each submodule on its first use
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.special import erfinv, ndtr

from fieldflow.core.flow import Bijection
from fieldflow.flows.spline import Spline
from fieldflow.lattice.layers.bend import lengths, stretched

# The knots' span in standard deviations of a well. Its inner tail, towards the barrier, is heavy.
INNER_REACH, OUTER_REACH = 8.0, 4.0
# Training seldom sees the tails, so they start too heavy: this share of a well is twice as wide.
WIDE_SHARE = 0.02
# Wells that lie apart get more, so that training sees the fields between them from its first step.
WIDE_SHARE_APART, APART = 0.3, 2.0


class ZeroMode(Bijection):
    """A spline on coordinate 0 that fixes zero. It is odd, unless `tilted` frees its two halves.

    The knots stay where `match` puts them, and training moves probability between them. That
    keeps a narrow well far from zero as easy to learn as a broad one.
    """

    def __init__(self, bins: int, tilted: bool) -> None:
        super().__init__(bins=bins, tilted=tilted)
        halves = 2 if tilted else 1
        self.knots = nn.Buffer(torch.linspace(0, OUTER_REACH, bins + 1).repeat(halves, 1))
        self.log_widths = nn.Parameter(self.knots.diff().log())
        self.log_slopes = nn.Parameter(torch.zeros(halves, bins + 1))

    def match(self, values: Tensor) -> "ZeroMode":
        """Start from the Gaussian wells that have the moments of these values."""
        halves = [values[values > 0], values[values < 0]] if len(self.knots) == 2 else [values]
        for row, half in enumerate(halves):
            self.start_from(_two_wells(half, self.arguments["bins"]), row)
        return self

    def start_from(self, spline: Spline, row: int = 0) -> None:
        self.knots[row] = spline.x
        self.log_widths.data[row] = spline.z.diff().log()
        self.log_slopes.data[row] = spline.slope.log()

    def tables(self) -> Tensor:
        """The fields of a `Spline`, (3, halves, knots)."""
        latent_knots = pad(self.log_widths.exp().cumsum(1), (1, 0))
        return torch.stack([latent_knots, self.knots, self.log_slopes.exp()])

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        sign, spline = self._half(z)
        size, log_det = spline.forward(sign * z[:, 0])
        return torch.cat([(sign * size)[None], z.T[1:]]).T, log_det

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        sign, spline = self._half(x)
        size, log_det = spline.inverse(sign * x[:, 0])
        return torch.cat([(sign * size)[None], x.T[1:]]).T, log_det

    def _half(self, points: Tensor) -> tuple[Tensor, Spline]:
        negative, tables = points[:, 0].signbit(), self.tables()
        if len(self.knots) == 2:
            tables = torch.where(negative[:, None], tables[:, 1:], tables[:, :1])
        return 1 - 2 * negative.to(points.dtype), Spline(*tables.unbind())


class RadialMode(Bijection):
    """The same spline on the length of the first `components` coordinates.

    If `tilted`, they are first shifted along the field, so that their direction favours it.
    """

    def __init__(self, bins: int, components: int, tilted: bool) -> None:
        super().__init__(bins=bins, components=components, tilted=tilted)
        self.components, self.radial = components, ZeroMode(bins, tilted=False)
        self.shift = nn.Parameter(torch.zeros(()), requires_grad=tilted)
        self.first = nn.Buffer(torch.eye(components, 1), persistent=False)

    def match(self, vectors: Tensor) -> "RadialMode":
        """Start from the moments of these vectors, (points, components)."""
        length, shift = vectors.norm(dim=1), 0.0
        if self.shift.requires_grad:
            cosine = (vectors[:, 0] / length).mean().item()
            shift = cosine * math.sqrt((self.components - cosine**2) / (1 - cosine**2))
        self.shift.data.fill_(shift)
        self.radial.start_from(_shell(length, self.components, shift, self.arguments["bins"]))
        return self

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        vectors = z.T[: self.components] + self.shift * self.first
        length = lengths(vectors)
        moved, log_det = stretched(vectors, length, *Spline(*self.radial.tables()).forward(length))
        return torch.cat([moved, z.T[self.components :]]).T, log_det[0]

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        vectors = x.T[: self.components]
        length = lengths(vectors)
        moved, log_det = stretched(vectors, length, *Spline(*self.radial.tables()).inverse(length))
        return torch.cat([moved - self.shift * self.first, x.T[self.components :]]).T, log_det[0]


def _shell(length: Tensor, components: int, shift: float, bins: int) -> Spline:
    """The map from the length of a shifted normal vector to one whose square is gamma distributed.

    That is exact for a free field, and a thin shell for an ordered one.
    """
    square, width = length.square(), length.std().item()
    last = length.mean().item() + OUTER_REACH * width
    first = max(length.mean().item() - INNER_REACH * width, last / bins)
    x = torch.linspace(first, last, bins, dtype=torch.float64).numpy()
    order, share, density = (square.mean() ** 2 / square.var()).item(), 0.0, 0.0
    for weight, own in ((1 - WIDE_SHARE, order), (WIDE_SHARE, max(order / 4, components / 2))):
        squares = scipy.stats.gamma(own, scale=square.mean().item() / own)
        share, density = share + weight * squares.cdf(x**2), density + weight * squares.pdf(x**2)
    latent = scipy.stats.ncx2(components, shift**2)
    z = latent.ppf(share) ** 0.5
    slope = latent.pdf(z**2) * z / (density * x)
    spline = Spline(*(pad(torch.from_numpy(values), (1, 0)) for values in (z, x, slope)))
    spline.slope[0] = x[0] / z[0]
    return spline


def _two_wells(values: Tensor, bins: int) -> Spline:
    """The positive half of the map from N(0, 1) to equal Gaussians at +-mean."""
    second, fourth = values.square().mean().item(), values.pow(4).mean().item()
    mean = max(0.0, (3 * second**2 - fourth) / 2) ** 0.25
    width = math.sqrt(max(second - mean**2, 1e-12 * second))
    last = mean + OUTER_REACH * width
    first = max(mean - INNER_REACH * width, min(last / bins, width))
    x = pad(torch.linspace(first, last, bins, dtype=torch.float64), (1, 0))
    wide = WIDE_SHARE_APART if mean > APART * width else WIDE_SHARE
    shares = x.new_tensor([[1 - wide], [wide]])
    widths = x.new_tensor([[width], [2 * width]])
    near, far = (x - mean) / widths, (-x - mean) / widths
    z = math.sqrt(2) * erfinv((shares * (ndtr(near) - ndtr(far))).sum(0))
    density = (shares / widths * (torch.exp(-(near**2) / 2) + torch.exp(-(far**2) / 2))).sum(0)
    slope = 2 * torch.exp(-(z**2) / 2) / density
    # The true slope across a deep barrier is beyond float32; the first bin spreads evenly over it.
    slope[0] = torch.minimum(slope[0], 2 * x[1] / z[1])
    return Spline(z, x, slope)
