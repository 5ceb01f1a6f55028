"""An autoregressive density on angles."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu
from torch.special import ndtr, ndtri

from fieldflow.core.circle import wrap
from fieldflow.core.flow import Bijection
from fieldflow.flows.dense import HARMONICS, harmonics
from fieldflow.flows.spline import Spline

BINS = 72
WAVES = 14
UNIFORM_SHARE = 1e-4  # of each conditional, so that no angle is ever out of reach


class AngleSplines(Bijection):
    """Maps the leading coordinates from normal variables to angles, by periodic splines.

    Each of the first `chained` angles depends on those before it. The `rotors` that follow
    depend on all of those and have exactly threefold densities. A network gives
    each log density as a Fourier series, and the spline is its distribution function.

    `forward` passes no gradient to the weights. Moving a draw says nothing about how much
    probability its basin should hold, so they learn from the density alone.
    """

    def __init__(self, chained: int, rotors: int, hidden: int) -> None:
        super().__init__(chained=chained, rotors=rotors, hidden=hidden)
        self.chained, self.count = chained, chained + rotors
        source = torch.arange(chained).repeat_interleave(2 * HARMONICS)
        visible = (source < torch.arange(self.count)[:, None]).float()
        mask = visible / visible.sum(1, keepdim=True).clamp(min=1).sqrt()
        self.mask = nn.Buffer(mask[..., None], persistent=False)

        knots = torch.linspace(-math.pi, math.pi, BINS + 1, dtype=torch.float64)
        order = torch.arange(1, WAVES + 1)[:, None]
        frequency = torch.tensor([1] * chained + [3] * rotors)[:, None, None] * order
        amplitude = (frequency <= WAVES) / order
        waves = [amplitude * wave(frequency * knots[:-1]) for wave in (torch.cos, torch.sin)]
        self.waves = nn.Buffer(torch.cat(waves, 1), persistent=False)
        self.prior = nn.Buffer(torch.zeros(self.count, 1, BINS))

        shapes = [(len(source), hidden), (hidden, hidden), (hidden, 2 * WAVES)]
        self.weights = nn.ParameterList(torch.randn(self.count, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(self.count, 1, shape[1]) for shape in shapes)
        self.weights[-1].data.zero_()

    def match(self, angles: Tensor) -> "AngleSplines":
        """Start from a smoothed histogram of each angle, (points, angles)."""
        grid = torch.linspace(-math.pi, math.pi, BINS + 1)[:-1]
        for index, values in enumerate(angles.T):
            fold = 1 if index < self.chained else 3
            kernel = (40 / fold**2 * ((fold * (values[:, None] - grid)).cos() - 1)).exp().mean(0)
            self.prior[index, 0] = (kernel + 0.01 * kernel.mean()).log()
        return self

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        latent = z[:, : self.count].T.double()
        parameters = [parameter.detach() for parameter in (*self.weights, *self.biases)]
        groups = [slice(index, index + 1) for index in range(self.chained)]
        groups += [slice(self.chained, self.count)] * (self.count > self.chained)
        angles, log_det = z[:, :0], _log_normal(latent).sum(0)
        for group in groups:
            so_far = pad(angles, (0, self.chained - angles.shape[1]))
            prior = self.starting_density(so_far, group, is_learning=False)
            spline = self._spline(harmonics(so_far), prior, group, parameters)
            angle, log_slope = spline.inverse(ndtr(latent[group]))
            angles, log_det = torch.cat([angles, angle.T.to(z)], 1), log_det + log_slope.sum(0)
        return torch.cat([angles, z[:, self.count :]], 1), log_det

    def inverse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        angles = wrap(x[:, : self.count].T.double())
        chained, every = x[:, : self.chained], slice(None)
        prior = self.starting_density(chained, every, is_learning=True)
        spline = self._spline(harmonics(chained), prior, every, [*self.weights, *self.biases])
        uniform, log_density = spline.forward(angles)
        latent = ndtri(uniform.clamp(1e-15, 1 - 1e-15))
        z = torch.cat([latent.T.to(x), x[:, self.count :]], 1)
        return z, (log_density - _log_normal(latent)).sum(0)

    def starting_density(self, angles: Tensor, group: slice, is_learning: bool) -> Tensor:
        """The log densities to which the network adds, (angles, batch or one, bins)."""
        return self.prior[group]

    def _spline(
        self, features: Tensor, prior: Tensor, group: slice, parameters: list[Tensor]
    ) -> Spline:
        """The distribution function of each angle in the group, (angles, batch, knots)."""
        first, second, last, *biases = (parameter[group] for parameter in parameters)
        scale = second.shape[1] ** -0.5
        inputs = features.expand(len(first), -1, -1)
        hidden = silu(torch.baddbmm(biases[0], inputs, first * self.mask[group]))
        hidden = hidden + silu(torch.baddbmm(biases[1], hidden, second, alpha=scale))
        series = torch.baddbmm(biases[2], hidden, last, alpha=scale)
        share = torch.baddbmm(prior, series, self.waves[group]).softmax(-1).double()
        share = share + UNIFORM_SHARE / BINS
        share = torch.cat([share, share[..., :1]], -1) / share.sum(-1, keepdim=True)
        cumulative = share.cumsum(-1) - (share + share[..., :1]) / 2
        knots = torch.linspace(-math.pi, math.pi, BINS + 1, dtype=share.dtype, device=share.device)
        return Spline(knots, cumulative, share * (BINS / (2 * math.pi)))


def _log_normal(z: Tensor) -> Tensor:
    return -0.5 * (z.square() + math.log(2 * math.pi))
