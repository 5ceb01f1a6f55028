"""Trained flows and whole samplers against independent answers."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_agrees, free_field, reference, slow

import fieldflow as ff

SAMPLERS = [ff.neural_is, ff.flow_mcmc, ff.neutra_mcmc]
FREE = {"shape": (6, 5), "m2": 0.4, "h": 0.03}


@pytest.fixture(scope="module")
def free(device):
    system = ff.Phi4(convention="standard", lam=0, **FREE)
    return system, ff.train(system, steps=100, seed=0, device=device)


@pytest.fixture(scope="module")
def critical(device):
    system = ff.Phi4(shape=(8, 8), convention="albergo", m2=-4, lam=6.008)
    return system, ff.train(system, steps=300, seed=0, device=device)


@pytest.mark.long
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_tilted_chain(sampler, tilted_chain, chain_flow):
    samples = sampler(tilted_chain, chain_flow, draws=64_000, seed=1)
    for name, known in reference("chain_64_tilted").items():
        assert_agrees(samples.estimate(name), *known, within=0.12 if "delta" in name else 0.01)


@pytest.mark.long
@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc, slow(ff.neutra_mcmc)])
def test_critical_lattice(sampler, critical):
    samples = sampler(*critical, draws=32_000, seed=1)
    for name, known in reference("lattice_8x8").items():
        assert_agrees(samples.estimate(name), *known, within=0.04 if "delta" in name else 0.02)


@pytest.mark.long
@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        (ff.neural_is, {}),
        (ff.flow_mcmc, {"local_steps": 0}),
        (ff.flow_mcmc, {"move": "isir", "candidates": 4, "kernel": "mala", "flow_steps": 3}),
        slow(ff.neutra_mcmc, {"kernel": "elliptical_slice", "chains": 64}),
        slow(ff.neutra_mcmc, {"kernel": "hmc", "leapfrog_steps": 3, "chains": 64}),
    ],
)
def test_free_field(sampler, options, free):
    samples = sampler(*free, draws=20_000, seed=1, **options)
    for name, value in free_field(**FREE).items():
        assert_agrees(samples.estimate(name), value, within=0.01)


@pytest.mark.long
@pytest.mark.parametrize("kernel", ["mala", "hmc", "random_walk", "elliptical_slice"])
def test_free_field_with_no_flow(kernel, device):
    couplings = {"shape": (3, 2), "m2": 0.5, "h": 0.1}
    system = ff.Phi4(convention="standard", lam=0, **couplings)
    samples = ff.local_mcmc(system, kernel=kernel, draws=64_000, seed=1, device=device)
    exact = free_field(**couplings)
    del exact["log_z"]
    for name, value in exact.items():
        assert_agrees(samples.estimate(name), value, within=0.02)
    assert "needs a flow" in samples.estimate("log_z").reason


@pytest.mark.slow
def test_neutra_stuck_in_its_wells_reports_no_magnetization(tilted_chain, chain_flow):
    flow = copy.deepcopy(chain_flow)
    flow.bijection.layers[0].log_widths.data[:, 0] = 1.5  # a wide barrier in latent space
    samples = ff.neutra_mcmc(tilted_chain, flow, draws=6400, chains=32, seed=1)
    estimate = samples.estimate("magnetization")
    assert estimate.value is None
    assert "no chain moved between plus and minus" in estimate.reason


@pytest.mark.long
@pytest.mark.parametrize(("sampler", "reason"), [(ff.neural_is, "lost"), (ff.flow_mcmc, "stuck")])
def test_a_flow_that_lost_a_well_is_caught(sampler, reason, tilted_chain, chain_flow):
    flow = copy.deepcopy(chain_flow)
    flow.base.tilt.data.fill_(-10.0)
    estimates = sampler(tilted_chain, flow, draws=20_000, seed=1).estimates()
    assert all(reason in estimate.reason for estimate in estimates.values())


@pytest.mark.long
def test_a_very_rare_well_has_a_free_energy(device):
    # One site, so quadrature is exact. The wells differ by about 20 kT.
    system = ff.Phi4Chain(sites=1, a=0.1, b=0.05, beta=20)
    phi = np.linspace(-2, 2, 40_000)
    density = np.exp(-20 * (0.1 * phi**2 + 10 * ((1 - phi**2) ** 2 / 4 + 0.05 * phi)))
    exact = np.log(density[phi > 0].sum() / density[phi < 0].sum())
    samples = ff.neural_is(system, ff.train(system, steps=300, device=device))
    assert exact < -15
    assert_agrees(samples.estimate("delta_f.minus"), exact, within=0.04)


@pytest.mark.slow
def test_a_rare_well_whose_edge_holds_much_of_its_weight_is_withheld(device):
    # By a transfer matrix, kinks near m = 0 are 12% of the state, and the flow draws none.
    system = ff.Phi4Chain(sites=64, b=0.1)
    samples = ff.neural_is(system, ff.train(system, steps=200, device=device))
    assert "lies at its edge" in samples.estimate("delta_f.minus").reason
    assert samples.estimate("magnetization").reason is None
    assert system.system.states.edges["plus"]().share == pytest.approx(0.116, rel=0.25)


@pytest.mark.slow
def test_deep_wells_on_every_site_are_not_missed(device):
    system = ff.Phi4(shape=(8,), convention="hopping", kappa=0.1, lam=30)
    phi = np.linspace(-2, 2, 800)
    half = np.exp((59 * phi**2 - 30 * phi**4) / 2)
    transfer = half[:, None] * np.exp(0.2 * np.outer(phi, phi)) * half * (phi[1] - phi[0])
    powers = [np.linalg.matrix_power(transfer, n) for n in range(9)]
    z = powers[8].trace()
    square = np.mean([(phi * powers[n] * phi[:, None] * powers[8 - n]).sum() for n in range(8)]) / z
    flow = ff.train(system, steps=100, device=device)
    draws = ff.neural_is(system, flow, draws=20_000)
    chains = ff.flow_mcmc(system, flow, draws=20_000, chains=64, flow_steps=1)
    assert_agrees(chains.estimate("magnetization_squared"), square, within=0.003)
    for estimate in (draws.estimate("log_z"), chains.estimate("log_z")):
        assert estimate.cause == "uneven_weights" or abs(estimate.deviation(np.log(z))) < 4


@pytest.mark.slow
def test_errors_include_float32_rounding(device):
    couplings = {"shape": (4, 4), "m2": 0.3, "h": 30}
    system = ff.Phi4(convention="standard", lam=0, **couplings)
    samples = ff.neural_is(system, ff.train(system, steps=150, device=device))
    assert_agrees(samples.estimate("log_z"), free_field(**couplings)["log_z"], within=0.003)


@pytest.mark.long
@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc])
def test_users_observables(sampler, free):
    def site_variance(phi):
        return phi.sub_(FREE["h"] / FREE["m2"]).square().mean((1, 2))

    samples = sampler(
        *free, draws=20_000, observables={"variance": site_variance}, keep_configurations=True
    )
    momenta = np.meshgrid(*(2 * np.pi * np.arange(side) / side for side in FREE["shape"]))
    exact = np.mean(1 / (FREE["m2"] + sum(2 - 2 * np.cos(k) for k in momenta)))
    assert_agrees(samples.estimate("variance"), exact, within=0.003)
    later = samples.measure(again=site_variance).estimate("again")
    assert later.value == pytest.approx(samples.estimate("variance").value)
    with pytest.raises(ff.InputError, match="one real number for each"):
        samples.measure(total=torch.sum)
    with pytest.raises(ff.InputError, match="taken"):
        samples.measure(binder=site_variance)


@pytest.mark.long
def test_seeds_decide_the_draws(free):
    first, same, other = (ff.flow_mcmc(*free, draws=2000, seed=seed) for seed in (1, 1, 2**32 + 1))
    assert np.array_equal(first.log_weight, same.log_weight)
    assert not np.array_equal(first.log_weight, other.log_weight)


def test_a_flow_of_another_size_is_refused(free, tilted_chain):
    with pytest.raises(ff.InputError, match="30 dimensions"):
        ff.neural_is(tilted_chain, free[1])
