"""The compiled HMC and MALA, against the same kernels in torch and against exact answers."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import free_field, seeded
from numpy.random import SFC64

import fieldflow as ff
from fieldflow.kernels.hmc import HMC
from fieldflow.lattice.compiled import leapfrog, noise
from fieldflow.lattice.kernels import FieldHMC

SYSTEMS = [
    ff.Phi4Chain(sites=1),
    ff.Phi4Chain(sites=37, b=0.1, beta=1),
    ff.Phi4(shape=(1,), convention="standard", m2=1, lam=1),
    ff.Phi4(shape=(3, 1, 2), convention="hopping", kappa=0.2, lam=0.7, h=0.3),
    ff.Phi4(shape=(4, 5), convention="albergo", m2=-4, lam=6),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("system", SYSTEMS)
def test_the_same_random_numbers_give_the_same_step(system, dtype):
    """The compiled kernel draws its momenta itself, so torch's kernel is given those."""
    chains, seed = 6 * leapfrog.CHAINS_AT_ONCE + 5, 7
    points = 0.3 * torch.randn(chains, system.dim, dtype=dtype, generator=seeded())
    cuts = range(leapfrog.CHAINS_AT_ONCE, chains, leapfrog.CHAINS_AT_ONCE)
    states = np.hsplit(noise.streams(seed, 1, chains)[0], cuts)
    blocks = [noise.normal(part.copy(), system.dim).reshape(system.dim, -1) for part in states]
    momenta = torch.from_numpy(np.hstack(blocks)).T.to(dtype)
    step = 1.5 / (system.action.kinetic.max().item() + system.action.mass_squared) ** 0.5
    found = []
    with (
        patch("fieldflow.kernels.hmc.normal_like", return_value=momenta),
        patch("fieldflow.lattice.kernels._seed", return_value=seed),
    ):
        for kind in (HMC, partial(FieldHMC, action=system.action)):
            kernel = kind(system.log_prob, step, leapfrog_steps=3)
            state, acceptance = kernel.step(kernel.start(points), seeded())
            found.append((state.position, state.log_prob.to(dtype), acceptance.to(dtype)))
    assert 0 < (state.position != points).any(1).sum() < chains
    tolerance = 300 * torch.finfo(dtype).eps
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)


def test_many_steps_at_once_keep_each_state_with_its_density():
    system = SYSTEMS[-1]
    kernel = FieldHMC(system.log_prob, 0.35, action=system.action)
    start = kernel.start(0.3 * torch.randn(70, system.dim, generator=seeded()))
    states, visits = zip(*kernel.run(start, 40, seeded()), strict=True)
    for state in states:
        torch.testing.assert_close(
            state.log_prob, system.log_prob(state.position), rtol=0, atol=1e-4
        )
    points, log_prob, acceptance = map(torch.cat, zip(*(v[:3] for v in visits), strict=True))
    torch.testing.assert_close(log_prob, system.log_prob(points), rtol=0, atol=1e-4)
    moved = (torch.cat([start.position, points]).view(41, 70, -1).diff(dim=0) != 0).any(2)
    error = (acceptance * (1 - acceptance)).sum().sqrt() / moved.numel()
    assert abs(moved.double().mean() - acceptance.mean()) < 4 * error < 0.04


def test_random_words_are_those_of_numpy():
    states = noise.streams(0, 1, 5)[0]
    first = states.copy()
    found = np.vstack([noise.random_words(states, length) for length in (30, 70)])
    for state, words in zip(first.T, found.T, strict=True):
        bits = SFC64()
        bits.state = bits.state | {"state": {"state": state}}
        assert (words == bits.random_raw(100)).all()


def test_normal_numbers_are_those_of_box_muller_in_float64():
    states = noise.streams(0, 1, 32)[0]
    sizes, turns = noise.random_words(states.copy(), 10_000).view(np.uint32).reshape(2, -1)
    radius = np.sqrt(-2 * np.log((sizes % 2**31 + 0.5) / 2**31))
    angle = 2 * np.pi * turns / 2**32
    found = noise.normal(states, 20_000).reshape(2, -1)
    # Near a radius of zero, it is the square that float32 holds to its last digits.
    np.testing.assert_allclose((found**2).sum(0), radius**2, rtol=2e-6, atol=2e-7)
    wide = radius > 0.1
    exact = radius * np.stack([np.sin(angle), np.cos(angle)])
    np.testing.assert_allclose(found[:, wide], exact[:, wide], atol=3e-6)


@pytest.mark.parametrize("kernel", ["plain_mala", "plain_hmc"])
def test_a_free_field(kernel, device):
    system = ff.Phi4(shape=(3, 4), convention="standard", m2=2, lam=0, h=0.1)
    chains = ff.local_mcmc(system, kernel=kernel, draws=200_000, chains=100, device=device)
    exact = free_field(system.shape, 2, 0.1)
    for name in ("magnetization", "magnetization_squared", "action_density"):
        estimate = chains.estimate(name)
        assert abs(estimate.deviation(exact[name])) < 4
        assert estimate.error < 0.003


@pytest.mark.parametrize("kernel", ["plain_mala", "plain_hmc", "cluster"])
def test_chains_start_at_rest_where_the_zero_mode_is_slow(kernel):
    """Half of the starting points are mirrored, to a side that has almost no weight."""
    system = ff.Phi4(shape=(8, 8), convention="standard", m2=1e-3, lam=0, h=0.01)
    chains = ff.local_mcmc(system, kernel=kernel, draws=256, chains=256, device="cpu")
    m = chains.series["magnetization"]
    assert abs(m.mean() - 10) < 4 * m.std() / 16 < 1.2
