"""Small densities with known answers. Each takes (batch, dim)."""

import math

import torch

DATA = torch.tensor([4.1, -3.0, 6.2, 0.5, -5.4, 2.8, -1.7, 7.9], dtype=torch.float64)


def normal(x, width=1.0):
    return -(x / width).square().sum(1) / 2 - x.shape[1] * math.log(width * math.sqrt(2 * math.pi))


def mean_square(x):
    return x.square().mean(1)


def spike_and_slab(x):
    return torch.logaddexp(normal(x), normal(x, 0.2)) - math.log(2)


def student(x):
    return torch.distributions.StudentT(x.new_tensor(2.5)).log_prob(x).sum(1)


def improper(x):
    variance = 1 + torch.exp(2 * x[:, 1:])
    return (-((DATA - x[:, :1]) ** 2) / (2 * variance) - variance.log() / 2).sum(1)


def nan_gradient(x):
    """Finite everywhere, but autograd gives NaN where x_0 < 0."""
    return normal(x) + torch.where(x[:, 0] > 0, x[:, 0].sqrt(), 0.0) / 2


def strip(x):
    """A huge negative number stands for zero density. Start at [0.6, 0]."""
    return torch.where((x[:, 0] > 0.5) & (x[:, 0] < 0.7), normal(x), -1e300)


def half_plane(x):
    """One mode, on a hard edge. log Z is -ln 2."""
    return torch.where(x[:, 0] > x[:, 1], normal(x), -math.inf)


def xy(x):
    """In 16 dimensions, each periodic on [-pi, pi]: the XY model on 4 x 4 sites."""
    angle = x.view(-1, 4, 4)
    return sum((angle - angle.roll(1, axis)).cos() for axis in (1, 2)).sum((1, 2))


def log_gamma(x):
    """In 8 dimensions: skewed, badly scaled and far from the origin. log Z is 8 ln 6 - 8 ln 10."""
    u = (x - 25) / torch.logspace(-2, 0, 8, dtype=x.dtype, device=x.device)
    return (4 * u - u.exp()).sum(1)


def many_well(x):
    """A tilted double well beside a Gaussian, many times over: 2^(dim / 2) modes."""
    wells, rest = x[:, 0::2], x[:, 1::2]
    return (6 * wells**2 - wells**4 + wells / 2 - rest**2 / 2).sum(1)
