"""The default flow for a density of which nothing is known but its modes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from fieldflow.core.flow import Base, Bijection, Composite, Flow
from fieldflow.flows.affine import Rescale
from fieldflow.flows.angles import AngleSplines
from fieldflow.flows.dense import Dense
from fieldflow.flows.given_angles import GivenAngles
from fieldflow.flows.normal import standard_log_prob
from fieldflow.flows.spline import Spline

BINS, SPLINE_REACH = 8, 3.0
# Training seldom sees the tails, so they start too heavy.
FIRST_TAIL_POWER = 1.1
SEAM_SHARPNESS = 48.0  # the window falls by exp(-12) in a quarter of a period


class AffineCouplings(Composite):
    """RealNVP from normflows. The last `context` coordinates only condition it.

    Each pair of layers splits the coordinates by one bit of their index.
    """

    traceable = False
    rate_factor = 2.0

    def __init__(self, dim: int, layers: int, hidden: int, context: int = 0) -> None:
        import normflows as nf  # slow to import

        def network(gain: float) -> nn.Sequential:
            """Smooth, unlike normflows' own, whose kinks leave more of a curved tail uncovered."""
            width = dim + context
            inner = (Dense(width, hidden), nn.SiLU(), Dense(hidden, hidden), nn.SiLU())
            return nn.Sequential(*inner, Dense(hidden, width, gain, silent=True))

        def coupling(layer: int) -> Any:
            bit = layer // 2 % max(1, math.ceil(math.log2(dim)))
            frozen = pad((torch.arange(dim) >> bit) % 2 == layer % 2, (0, context), value=True)
            bounded = nn.Sequential(*network(0.5), nn.Tanh(), nf.utils.ConstScaleLayer(2.0))
            return nf.flows.MaskedAffineFlow(frozen.float(), network(1.0), bounded)

        super().__init__(map(coupling, range(layers if dim > 1 else 0)))
        self.arguments = {"dim": dim, "layers": layers, "hidden": hidden, "context": context}


class Marginals(Bijection):
    """Shapes each coordinate by a spline, then its tails by sinh(power asinh x + skew).

    With several `groups`, a point ends in the one-hot label of the group whose weights it takes.
    """

    rate_factor = 0.3

    def __init__(self, dim: int, groups: int = 0) -> None:
        super().__init__(dim=dim, groups=groups)
        self.dim, rows = dim, max(1, groups)
        self.heights = nn.Parameter(torch.zeros(rows, dim, BINS))
        self.log_slopes = nn.Parameter(torch.zeros(rows, dim, BINS + 1))
        self.tails = nn.Parameter(torch.zeros(rows, dim, 4))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        spline, (log_power, skew, log_scale, shift) = self._terms(z)
        y, log_slope = spline.forward(z[:, : self.dim])
        bent = log_power.exp() * y.asinh() + skew
        x = log_scale.exp() * bent.sinh() + shift
        log_slope = log_slope + log_scale + log_power + _log_cosh(bent) - _log_cosh(y.asinh())
        return torch.cat([x, z[:, self.dim :]], 1), log_slope.sum(1)

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        spline, (log_power, skew, log_scale, shift) = self._terms(x)
        bent = ((x[:, : self.dim] - shift) / log_scale.exp()).asinh()
        straight = (bent - skew) / log_power.exp()
        z, log_slope = spline.inverse(straight.sinh())
        log_slope = log_slope - log_scale - log_power - _log_cosh(bent) + _log_cosh(straight)
        return torch.cat([z, x[:, self.dim :]], 1), log_slope.sum(1)

    def _terms(self, points: Tensor) -> tuple[Spline, tuple[Tensor, ...]]:
        inner = SPLINE_REACH * (2 * pad(self.heights.softmax(2).cumsum(2), (1, 0)) - 1)
        tables = [inner, self.log_slopes.exp(), self.tails]
        if len(self.heights) > 1:
            tables = [torch.tensordot(points[:, self.dim :].detach(), table, 1) for table in tables]
        knots = torch.linspace(-SPLINE_REACH, SPLINE_REACH, BINS + 1, device=points.device)
        knots = knots.to(points.dtype)
        log_power, *rest = tables[2].unbind(2)
        return Spline(knots, *tables[:2]), (log_power + math.log(FIRST_TAIL_POWER), *rest)


class Mixture(Base):
    """A weighted sum of flows, one for each mode, which share one network.

    No smooth bijection can split a Gaussian into modes that are far apart, so the split is made
    here in the base. Draws are differentiable in the weights of their own mode.
    """

    def __init__(self, dim: int, modes: int, layers: int, hidden: int) -> None:
        super().__init__(dim=dim, modes=modes, layers=layers, hidden=hidden)
        self.dim = dim
        self.logits = nn.Parameter(torch.zeros(modes))
        couplings = AffineCouplings(dim, layers, hidden, modes)
        self.shapes = Composite([couplings, Marginals(dim, modes)])
        self.centres = nn.Buffer(torch.zeros(modes, dim, dtype=torch.float64))
        self.matrices = nn.Buffer(torch.eye(dim, dtype=torch.float64).repeat(modes, 1, 1))
        self.inverses = nn.Buffer(self.matrices.clone())
        self.log_dets = nn.Buffer(torch.zeros(modes, dtype=torch.float64))

    def match(self, centres: Tensor, matrices: Tensor, log_masses: Tensor) -> "Mixture":
        """Start from the Gaussians centre + z matrix, of which none is left without draws."""
        self.centres.copy_(centres)
        self.matrices.copy_(matrices)
        self.inverses.copy_(matrices.inverse())
        self.log_dets.copy_(matrices.slogdet().logabsdet)
        self.logits.data.copy_((log_masses.softmax(0) + 0.1 / len(centres)).log())
        return self

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        mode = torch.multinomial(self.logits.detach().softmax(0), count, True, generator=generator)
        labels = self.logits.new_ones(len(self.logits)).diag()[mode]
        noise = labels.new_empty(count, self.dim).normal_(generator=generator)
        shaped = self.shapes(torch.cat([noise, labels], 1))[0][:, : self.dim]
        return (shaped @ self.matrices + self.centres[:, None])[mode, torch.arange(count)]

    def log_prob(self, z: Tensor) -> Tensor:
        shaped = (z - self.centres[:, None]) @ self.inverses
        labels = z.new_ones(len(self.logits)).diag()[:, None].expand(-1, len(z), -1)
        noise, log_det = self.shapes.inverse(torch.cat([shaped, labels], 2).flatten(0, 1))
        each = (standard_log_prob(noise[:, : self.dim]) + log_det).view(-1, len(z))
        return (each + (self.logits.log_softmax(0) - self.log_dets)[:, None]).logsumexp(0)


class Product(Base):
    """Independent coordinates, each a mixture of a few Gaussians.

    It has a mode for every combination of the coordinates' wells, far more than could be listed.
    """

    def __init__(self, dim: int, components: int) -> None:
        super().__init__(dim=dim, components=components)
        self.dim = dim
        self.logits, self.means, self.log_widths = (
            nn.Parameter(torch.zeros(dim, components)) for _ in range(3)
        )

    def match(self, points: Tensor) -> "Product":
        """Spread each coordinate's Gaussians over its values, from the least to the greatest."""
        ranks = torch.linspace(0, len(points) - 1, self.means.shape[1]).long()
        self.means.data.copy_(points.sort(0).values[ranks].T)
        return self

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        chosen = torch.multinomial(
            self.logits.detach().softmax(1), count, True, generator=generator
        )
        noise = self.means.new_empty(chosen.shape).normal_(generator=generator)
        return (self.means.gather(1, chosen) + self.log_widths.gather(1, chosen).exp() * noise).T

    def log_prob(self, z: Tensor) -> Tensor:
        gaps = (z[..., None] - self.means) / self.log_widths.exp()
        each = self.logits.log_softmax(1) - self.log_widths - gaps.square() / 2
        return each.logsumexp(2).sum(1, dtype=torch.float64) - self.dim * math.log(2 * math.pi) / 2


class Torus(Base):
    """A density with no seams in its `periodic` coordinates, and the others given those.

    Each angle is unrolled with the window that the target has too, so the two cancel in a weight.
    """

    traceable = False

    def __init__(self, dim: int, periodic: list[int], hidden: int) -> None:
        super().__init__(dim=dim, periodic=periodic, hidden=hidden)
        self.dim, self.count = dim, len(periodic)
        order = periodic + [index for index in range(dim) if index not in periodic]
        self.order = nn.Buffer(torch.tensor(order), persistent=False)
        self.directions = nn.Buffer(torch.zeros(self.count, dtype=torch.float64))
        self.widths = nn.Buffer(torch.ones(self.count, dtype=torch.float64))
        self.angles = AngleSplines(self.count, 0, hidden)
        others = dim - self.count
        self.tails = Composite([Marginals(others)] if others else [])
        self.others = Composite([GivenAngles(dim, self.count, 2 * hidden, 4)] if others else [])

    def flow_for(self, points: Tensor) -> Flow:
        """With its scales from these points. A narrow angle is spread over the splines' bins."""
        angles = points[:, self.order[: self.count]]
        mean = torch.polar(torch.ones_like(angles), angles).mean(0)
        self.directions.copy_(mean.angle())
        self.widths.copy_((2 * (-2 * mean.abs().log()).clamp(min=1e-24).sqrt()).clamp(max=1))
        centre, scale = points.mean(0), points.std(0)
        centre[self.order[: self.count]], scale[self.order[: self.count]] = 0, 1
        spread, _ = _squeezed(angles - self.directions, 1 / self.widths)
        self.angles.match(spread)
        return Flow(self, [Rescale.of(scale, centre)])

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        noise = self.widths.new_empty(count, self.dim).normal_(generator=generator)
        shaped = torch.cat([noise[:, : self.count], self.tails(noise[:, self.count :])[0]], 1)
        shaped = self.others(self.angles(shaped)[0])[0]
        angles = self.directions + _squeezed(shaped[:, : self.count].detach(), self.widths)[0]
        parts = [unrolled(angles, generator), shaped[:, self.count :]]
        return torch.cat(parts, 1)[:, self.order.argsort()]

    def log_prob(self, z: Tensor) -> Tensor:
        angles, others = z[:, self.order].tensor_split([self.count], 1)
        spread, log_slope = _squeezed(angles - self.directions, 1 / self.widths)
        shaped, given_angles = self.others.inverse(torch.cat([spread, others], 1))
        noise, of_angles = self.angles.inverse(shaped)
        straight, of_tails = self.tails.inverse(noise[:, self.count :])
        total = standard_log_prob(noise[:, : self.count]) + standard_log_prob(straight)
        return total + of_angles + given_angles + of_tails + (log_slope + log_window(angles)).sum(1)


def log_window(angles: Tensor) -> Tensor:
    """A smooth window on -pi to pi, whose copies a period apart add up to one."""
    turns = angles / (2 * math.pi) + 0.5
    return logsigmoid(SEAM_SHARPNESS * turns) + logsigmoid(SEAM_SHARPNESS * (1 - turns))


def unrolled(angles: Tensor, generator: torch.Generator | None) -> Tensor:
    """The same angles, each in a turn drawn by the window: a period blurred by logistic noise."""
    blur = torch.empty_like(angles).uniform_(generator=generator).logit(1e-15) / SEAM_SHARPNESS
    return angles + 2 * math.pi * (blur - angles / (2 * math.pi)).round()


def _squeezed(angles: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The smooth map of the circle whose slope at zero is `factor`, and the log of its slope."""
    sine, cosine = factor * (angles / 2).sin(), (angles / 2).cos()
    return 2 * sine.atan2(cosine), (factor / (sine.square() + cosine.square())).log()


def _log_cosh(x: Tensor) -> Tensor:
    return torch.logaddexp(x, -x) - math.log(2)
