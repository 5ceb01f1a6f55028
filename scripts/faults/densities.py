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
