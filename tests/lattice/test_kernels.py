"""The compiled HMC and MALA, against the same kernels in torch and against exact answers."""

import pytest
import torch
from helpers import free_field, seeded

import fieldflow as ff
from fieldflow.kernels.hmc import HMC
from fieldflow.lattice import leapfrog

SYSTEMS = [
    ff.Phi4Chain(sites=1),
    ff.Phi4Chain(sites=9, b=0.1),
    ff.Phi4(shape=(3, 1, 2), convention="hopping", kappa=0.2, lam=0.7, h=0.3),
    ff.Phi4(shape=(4, 5), convention="albergo", m2=-4, lam=6),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("system", SYSTEMS)
def test_the_same_momenta_give_the_same_trajectory(system, dtype, monkeypatch):
    points, momenta = torch.randn(2, 7, system.dim, dtype=dtype, generator=seeded())
    monkeypatch.setattr("fieldflow.kernels.hmc.normal_like", lambda *_: momenta)
    monkeypatch.setattr(leapfrog, "normal", lambda *_: momenta.T.numpy().copy())
    plain, step = HMC(system.log_prob, leapfrog_steps=3), torch.full((7, 1), 0.03, dtype=dtype)
    found = []
    for kernel in (plain, system.faster_hmc(plain)):
        end, heating = kernel.trajectory(kernel.start(points), step, seeded())
        found.append((end.position, end.log_prob.to(dtype), heating.to(dtype)))
    tolerance = 300 * torch.finfo(dtype).eps
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kernel", ["plain_mala", "plain_hmc"])
def test_a_free_field(kernel, device):
    system = ff.Phi4(shape=(3, 4), convention="standard", m2=2, lam=0, h=0.1)
    chains = ff.local_mcmc(system, kernel=kernel, draws=200_000, chains=100, device=device)
    exact = free_field(system.shape, 2, 0.1)
    for name in ("magnetization", "magnetization_squared", "action_density"):
        estimate = chains.estimate(name)
        assert abs(estimate.deviation(exact[name])) < 4
        assert estimate.error < 0.003
