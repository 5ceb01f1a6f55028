"""Densities that cannot be normalised, and proper ones that look like them."""

import math

import numpy as np
import pytest
import torch

import fieldflow as ff

DATA = torch.tensor([4.1, -3.0, 6.2, 0.5, -5.4, 2.8, -1.7, 7.9], dtype=torch.float64)
POSITIVE = {"bounds": (0, None)}
UNIFORM = torch.distributions.Uniform(-1000.0, 1000.0)


def flat_log_scale(x):
    variance = 1 + torch.exp(2 * x[:, 1:])
    return (-((DATA - x[:, :1]) ** 2) / (2 * variance) - variance.log() / 2).sum(1)


def two_cases(x):
    """Too few for flat priors on a mean and a standard deviation."""
    return (-(((DATA[:2] - x[:, :1]) / x[:, 1:]) ** 2) / 2 - x[:, 1:].log()).sum(1)


def plateau(x, depth):
    return torch.logaddexp(-(x**2) / 2, x.new_tensor(-depth))


def log_gamma(x):
    u = (x - 25) / torch.logspace(-2, 0, 8, dtype=x.dtype)
    return (4 * u - u.exp()).sum(1)


def funnel(x):
    return -(x[:, 0] ** 2) / 18 - x[:, 1:].square().sum(1) * (-x[:, 0]).exp() / 2 - 4.5 * x[:, 0]


@pytest.mark.parametrize(
    ("dim", "log_prob", "options", "direction"),
    [
        (2, flat_log_scale, {}, "x.1 goes to -infinity"),
        (3, lambda x: plateau(x[:, 2], 500.0) - x[:, :2].square().sum(1), {}, "x.2 goes"),
        (4, lambda x: -2 * x.square().sum(1).log1p(), {}, "infinity"),
        (2, lambda x: plateau(x.sum(1), 30.0) - (x[:, 0] - x[:, 1]) ** 2, {}, "also moves"),
        (2, lambda x: plateau(x[:, 0], 60.0) - (x[:, 1] - x[:, 0] ** 2) ** 2, {}, "also moves"),
        (1, lambda x: -np.log(np.hypot(1, x[:, 0])), {}, "x.0 goes"),
        (1, lambda x: -(x.log() + x)[:, 0], POSITIVE, "x.0 goes to its bound 0"),
        (2, two_cases, {"bounds": [(None, None), (0, None)]}, "infinity"),
        (1, lambda x: (x.log() - (1 - x).log())[:, 0], {"bounds": (0, 1)}, "its bound 1"),
        (1, lambda x: (x - (1 + x.exp()).log())[:, 0], {}, "x.0 goes to +infinity"),
    ],
)
def test_a_divergent_integral_is_named(dim, log_prob, options, direction):
    flaw = ff.Density(log_prob=log_prob, dim=dim, **options).flaw()
    assert "cannot be normalised" in flaw
    assert direction in flaw


@pytest.mark.long
@pytest.mark.parametrize(
    ("dim", "log_prob", "options"),
    [
        (1, lambda x: -0.55 * x.square().log1p().sum(1), {}),
        (10, funnel, {}),
        (8, log_gamma, {}),
        (2, lambda x: flat_log_scale(x) - (x[:, 1] / 1e6) ** 2, {}),
        (2, lambda x: flat_log_scale(x) + UNIFORM.log_prob(x[:, 1]), {}),
        (2, lambda x: torch.where(x[:, 1] > -1e5, flat_log_scale(x), -1e300), {}),
        (1, lambda x: -(0.999 * x.log() + 0.001 * x)[:, 0], POSITIVE),
        (1, lambda x: 0 * x[:, 0], {"bounds": (0, 1), "periodic": [0]}),
        (1, lambda x: (2 * math.pi * x[:, 0]).cos() / 100, {"bounds": (0, 1), "periodic": [0]}),
    ],
)
def test_a_proper_density_raises_no_alarm(dim, log_prob, options):
    assert ff.Density(log_prob=log_prob, dim=dim, **options).flaw() is None


def test_training_on_an_improper_density_ends_cleanly():
    system = ff.Density(log_prob=lambda x: -x.square().sum(1).log1p(), dim=2)
    assert math.isfinite(ff.train(system, steps=30, device="cpu").record.ess)
