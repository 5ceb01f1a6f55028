"""Clusters, correlators, reweighting and the effective potential, against independent answers."""

import math
from dataclasses import replace

import numpy as np
import pyerrors
import pytest
import torch
from helpers import assert_agrees, catalogue, free_field, reference

import fieldflow as ff
from fieldflow.lattice import edge
from fieldflow.lattice.potential import MeanForce

SHAPE, M2 = (4, 10), 0.36


def free(m2=M2, h=0.0, shape=SHAPE):
    return ff.Phi4(shape=shape, convention="standard", m2=m2, lam=0, h=h)


def ring(**couplings):
    return ff.Phi4(shape=(2,), convention="hopping", **couplings)


def on_a_grid(system):
    """The two-site system's density over m (rows) and the difference between its sites."""
    m, half = np.meshgrid(*[np.linspace(-3, 3, 601)] * 2, indexing="ij")
    points = torch.tensor(np.stack([m + half, m - half], -1).reshape(-1, 2))
    return m, system.log_prob(points).exp().numpy().reshape(m.shape)


@pytest.fixture(scope="module")
def free_draws(device):
    system = free(h=0.05)
    return ff.neural_is(system, ff.train(system, steps=60, device=device), draws=60_000)


@pytest.fixture(scope="module")
def critical():
    return ff.local_mcmc(catalogue("lattice_8x8"), draws=256_000, keep_configurations=True)


@pytest.mark.long
@pytest.mark.parametrize(("name", "draws"), [("lattice_14x14", 64_000), ("lattice_8x8x8", 48_000)])
def test_clusters_reproduce_the_references(name, draws):
    samples = ff.local_mcmc(catalogue(name), kernel="cluster", draws=draws)
    for quantity in ("abs_magnetization", "binder", "action_density"):
        assert_agrees(samples.estimate(quantity), *reference(name)[quantity], within=0.005)
    assert_agrees(samples.estimate("schwinger_dyson"), 1, within=0.003)


@pytest.mark.parametrize(
    "system", [ring(kappa=0.2, lam=8, h=0.4), ff.Phi4Chain(sites=2, a=0.3, b=0.2, beta=2)]
)
def test_clusters_with_a_field_or_walls_against_quadrature(system):
    m, density = on_a_grid(system)
    samples = ff.local_mcmc(system, kernel="cluster", draws=200_000)
    for name, values in (("magnetization", m), ("magnetization_squared", m**2)):
        assert_agrees(samples.estimate(name), np.average(values, weights=density), within=0.003)
    assert_agrees(samples.estimate("schwinger_dyson"), 1, within=0.03)


@pytest.mark.long
def test_clusters_do_not_depend_on_the_number_of_threads():
    before, series = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            samples = ff.local_mcmc(catalogue("lattice_14x14"), draws=640, chains=128, device="cpu")
            series.append(samples.series["magnetization"])
    finally:
        torch.set_num_threads(before)
    np.testing.assert_allclose(*series, atol=1e-4)


def test_a_pole_mass_needs_a_plateau():
    """An anharmonic oscillator. On the short ring, its higher levels still contribute."""
    couplings, x = {"m2": -0.3, "lam": 0.05}, np.linspace(-8, 8, 401)
    potential = couplings["m2"] / 2 * x**2 + couplings["lam"] / 4 * x**4
    transfer = np.exp(-((x[:, None] - x) ** 2 + potential[:, None] + potential) / 2)
    *_, first, ground = np.linalg.eigvalsh(transfer)
    keys = {"convention": "standard", "derived": {"twice": "2 * pole_mass"}, **couplings}
    short, long = (ff.local_mcmc(ff.Phi4(shape=(n,), **keys), draws=100_000) for n in (8, 48))
    assert all("no plateau" in short.estimate(name).reason for name in ("pole_mass", "twice"))
    assert not short.estimate("effective_mass.2").reason
    assert_agrees(long.estimate("pole_mass"), math.log(ground / first), within=0.002)


@pytest.mark.long
def test_the_free_fields_correlations(free_draws):
    side, mass = SHAPE[1], 2 * math.asinh(math.sqrt(M2) / 2)
    exact = {"correlation_length": M2**-0.5, "pole_mass": mass, "effective_mass.2": mass}
    for k in range(6):
        exact[f"structure_factor.{k}"] = 1 / (M2 + 4 * math.sin(math.pi * k / side) ** 2)
        exact[f"correlator.{k}"] = math.cosh(mass * (k - side / 2)) / (
            2 * math.sinh(mass) * math.sinh(mass * side / 2)
        )
    exact["free_energy_density"] = -free_field(SHAPE, M2, 0.05)["log_z"] / 40
    for name, value in exact.items():
        assert_agrees(free_draws.estimate(name), value, within=0.02)


@pytest.mark.long
def test_the_effective_mass_and_its_error_match_pyerrors(critical):
    fields = critical.configurations.double()
    slices = torch.stack([fields.sum(2), fields.sum(3)])
    products = [(slices * slices.roll(t, 3)).mean((0, 3)) / 8 for t in range(5)]
    theirs = pyerrors.Corr([pyerrors.Obs([p.flatten().numpy()], ["a"]) for p in products])
    theirs = theirs.m_eff("arccosh")[2]
    theirs.gamma_method()
    ours = critical.estimate("effective_mass.2")
    assert ours.value == pytest.approx(theirs.value, abs=0.1 * ours.error)
    assert ours.error == pytest.approx(theirs.dvalue, rel=0.15)


def test_a_mass_from_noise_is_withheld():
    samples = ff.local_mcmc(free(m2=9, shape=(16,)), draws=8000, kernel="mala")
    assert all(samples.estimate(f"effective_mass.{t}").reason for t in (6, 7, 8))


def test_reweighting_weighted_draws(free_draws):
    nearby, exact = free(m2=0.42, h=0.03), free_field(SHAPE, 0.42, 0.03)
    moved = ff.reweight(free_draws, nearby)
    for name, value in exact.items():
        assert_agrees(moved.estimate(name), value, within=0.005)
    change = free_field(SHAPE, M2, 0.05)["log_z"] - exact["log_z"]
    assert_agrees(ff.free_energy_difference(free_draws, nearby), change, within=0.003)


@pytest.mark.long
def test_reweighting_chains_in_the_quartic_coupling(critical):
    other = catalogue("lattice_8x8").model_copy(update={"lam": 6.3})
    moved, direct = ff.reweight(critical, other), ff.local_mcmc(other, draws=256_000, seed=1)
    for name in ("abs_magnetization", "action_density", "correlation_length"):
        known = direct.estimate(name)
        assert_agrees(moved.estimate(name), known.value, known.error, within=0.02)
    back = ff.free_energy_difference(direct, critical.system.definition)
    assert_agrees(ff.free_energy_difference(critical, other), -back.value, back.error, within=0.002)


@pytest.mark.long
def test_poor_overlap_is_withheld_but_two_flows_bridge_it(free_draws, device):
    far = free(m2=3)
    assert "overlap is poor" in ff.free_energy_difference(free_draws, far).reason
    assert "overlap is poor" in ff.reweight(free_draws, far).estimate("binder").reason
    theirs = ff.neural_is(far, ff.train(far, steps=30, device=device), draws=20_000, seed=1)
    exact = free_field(SHAPE, M2, 0.05)["log_z"] - free_field(SHAPE, 3)["log_z"]
    assert_agrees(ff.free_energy_difference(free_draws, theirs), exact, within=0.005)


def test_reweighting_into_a_well_that_was_never_visited_is_withheld():
    one_well, other_well = (ring(kappa=3, lam=1, h=h) for h in (3, -0.3))
    samples = ff.local_mcmc(one_well, draws=20_000)
    assert samples.estimate("magnetization").reason is None
    assert "no draw is like" in ff.reweight(samples, other_well).estimate("magnetization").reason


def test_the_effective_potential_across_a_high_barrier(device):
    system = ring(kappa=3, lam=1, h=0.3)
    m, density = on_a_grid(system)
    exact = -np.log(density.sum(1))[60:541:15] / 2
    found = ff.effective_potential(system, limit=2.4, steps=150, device=device)
    np.testing.assert_allclose(found.m, m[60:541:15, 0], atol=1e-12)
    assert exact[16] - exact.min() > 10
    assert found.reason is None
    assert (np.abs(found.value - (exact - exact.min())) <= 4 * found.error).all()
    assert found.error.max() < 0.02


@pytest.mark.slow
def test_the_effective_potential_matches_a_histogram(critical):
    found = ff.effective_potential(critical.system.definition, limit=0.32, steps=600)
    histogram = critical.surface("magnetization", bins=17, limits=(-0.34, 0.34))
    gap = 64 * found.value[::2] - histogram.value
    error = np.hypot(64 * found.error[::2], histogram.error)
    assert np.abs((gap - np.average(gap, weights=error**-2)) / error).max() < 4
    assert error.max() < 0.06


@pytest.mark.slow
def test_weights_carried_from_a_smaller_lattice_beat_a_fresh_start(device):
    small = ff.Phi4(shape=(16, 16), convention="albergo", m2=-4, lam=5)
    large = small.model_copy(update={"shape": (20, 20)})
    flow = ff.train(small, steps=120, walkers=32, device=device)
    points = ff.local_mcmc(large, draws=512, keep_configurations=True).configurations.flatten(0, 1)
    flows = (ff.train(large, flow=f, steps=15, walkers=32, device=device) for f in (flow, None))
    carried, fresh = (f.log_prob(points.flatten(1).to(device)).mean() for f in flows)
    assert carried > fresh + 3
    assert large.model_copy(update={"shape": (64, 64)}).system.recipe.smaller().shape == (32, 32)


@pytest.mark.long
def test_a_free_energy_difference_allows_for_a_shared_seed(device):
    """With the same random numbers and nearly the same flow, most of the error cancels."""
    flow, nearby = ff.train(free(), steps=5, device=device), free(m2=0.37)
    exact = free_field(SHAPE, M2)["log_z"] - free_field(SHAPE, 0.37)["log_z"]
    start = ff.neural_is(free(), flow, draws=8000)
    errors = []
    for options in ({}, {"seed": 1}, {"draws": 7000}):
        found = ff.free_energy_difference(
            start, ff.neural_is(nearby, flow, **{"draws": 8000} | options)
        )
        assert_agrees(found, exact, within=0.03)
        errors.append(found.error)
    paired, independent, unpaired = errors
    assert 2 * paired < independent < unpaired


@pytest.mark.long
def test_reweighting_keeps_a_state_in_doubt(tilted_chain, chain_flow):
    draws = ff.neural_is(tilted_chain, chain_flow, draws=20_000)
    log_weight, rare = draws.chunks[0]["log_weight"], draws.chunks[0]["series/population.plus"]
    log_weight[rare] += np.random.default_rng(0).exponential(size=rare.sum()) - 8
    moved = ff.reweight(replace(draws), ff.Phi4Chain(sites=64, b=0.0101))
    assert moved.doubtful_states == ["plus"]
    profile = moved.surface("magnetization", bins=2, limits=(-1, 1))
    assert np.isnan(profile.value).tolist() == [False, True]


@pytest.mark.long
def test_an_edge_whose_run_has_not_converged_is_withheld(monkeypatch):
    forces = MeanForce.forces
    monkeypatch.setattr(MeanForce, "forces", lambda job: forces(job) + np.arange(2)[:, None, None])
    monkeypatch.setattr(edge, "STEPS", (21,))
    system = ff.Phi4Chain(sites=4, b=0.021)
    draws = ff.neural_is(system, ff.train(system, steps=150, device="cpu"), draws=20_000)
    assert "did not converge" in draws.estimate("delta_f.minus").reason
    assert draws.estimate("magnetization").reason is None
