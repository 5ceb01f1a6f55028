"""U(1) gauge theory, against its exact solution."""

import csv

import exact_lattices
import pytest
import torch
from helpers import assert_agrees, reference, seeded

import fieldflow as ff
from fieldflow.core.circle import wrap
from fieldflow.lattice.gauge import links as geometry
from fieldflow.lattice.gauge.u1 import USUAL_LOOPS


def wilson(links, beta):
    first, second = links[:, 0], links[:, 1]
    return -beta * (first + second.roll(-1, 1) - first.roll(-1, 2) - second).cos().sum((1, 2))


def improved(links):
    """With rectangles of two plaquettes, so that the plaquettes are no longer independent."""
    flux = geometry.plaquettes(links)
    rectangles = sum((flux + flux.roll(1, axis)).cos() for axis in (1, 2))
    return -(5 * flux.cos() - 0.25 * rectangles).sum((1, 2))


def test_the_geometry():
    links = 2 * torch.randn(3, 2, 5, 4, generator=seeded()).double()
    fluxes = wrap(geometry.plaquettes(links))
    rebuilt = geometry.links_from(fluxes, geometry.free_angles(links))
    assert wrap(rebuilt - links).abs().max() < 1e-12
    torch.testing.assert_close(ff.U1(shape=(5, 4), beta=2).action(links), wilson(links, 2))
    unit = wrap(geometry.plaquettes(geometry.instanton((5, 4))[None]))
    torch.testing.assert_close(unit, torch.full_like(unit, 2 * torch.pi / 20))

    def at(axis, *steps):
        return links[:, axis].roll([-step for step in steps], (1, 2))

    out = at(0, 0, 0) + at(0, 1, 0) + at(1, 2, 0) + at(1, 2, 1) + at(1, 2, 2)
    back = at(1, 0, 0) + at(1, 0, 1) + at(1, 0, 2) + at(0, 0, 3) + at(0, 1, 3)
    (loop,) = geometry.wilson_loops(fluxes, ((2, 3),))
    torch.testing.assert_close(loop, (out - back).cos().mean((1, 2)))


@pytest.mark.parametrize(("shape", "beta"), [((2, 3), 1), ((4, 4), 7), ((6, 8), 0), ((16, 16), 7)])
def test_the_flow_gives_the_exact_values(shape, beta, device):
    system = ff.U1(shape=shape, beta=beta)
    flow = ff.train(system, device=device)
    assert flow.record.steps == 0
    assert flow.record.ess > 0.9
    draws = ff.neural_is(system, flow, draws=30_000)
    exact = exact_lattices.u1(system.volume, beta, USUAL_LOOPS)
    for name in system.quantities:
        if name in exact:
            within = 0.04 * exact[name] if name == "topological_susceptibility" else 0.005
            assert_agrees(draws.estimate(name), exact[name], within=within)


@pytest.mark.long
@pytest.mark.parametrize("sampler", ["flow_mcmc", "neutra_mcmc", "local_mcmc"])
def test_chains_give_the_distribution_of_the_charge(sampler):
    system = ff.U1(shape=(6, 5), beta=2)
    flow = [] if sampler == "local_mcmc" else [ff.train(system)]
    chains = getattr(ff, sampler)(system, *flow, draws=19_200, chains=64)
    found, exact = ff.charge_distribution(chains), exact_lattices.u1_charges(30, 2)
    for charge in (-1, 0, 1):
        assert_agrees(found[charge], exact[charge], within=0.015)
    assert_agrees(chains.estimate("plaquette"), exact_lattices.u1(30, 2)["plaquette"], within=0.003)


def test_a_frozen_charge_is_withheld_by_that_name():
    chains = ff.local_mcmc(ff.U1(shape=(8, 8), beta=12), kernel="hmc", draws=1600)
    assert all("topological charge is frozen" in own.reason for own in chains.estimates().values())


@pytest.mark.long
def test_a_users_action_agrees_with_chains_that_have_no_flow():
    system = ff.U1(shape=(6, 8), action=improved)
    flow = ff.train(system, steps=100)
    assert flow.record.ess > 0.8
    draws = ff.neural_is(system, flow, draws=20_000)
    chains = ff.local_mcmc(system, draws=25_600, chains=128)
    for name, within in {"plaquette": 3e-4, "topological_susceptibility": 2e-4}.items():
        other = chains.estimate(name)
        assert other.error < 3 * within
        assert_agrees(draws.estimate(name), other.value, other.error, within=within)


@pytest.mark.parametrize("keys", [{"beta": 2}, {"action": wilson, "parameters": {"beta": 2}}])
def test_reweighting_in_beta(keys):
    system, exact = ff.U1(shape=(4, 4), **keys), exact_lattices.u1(16, 2.3)
    draws = ff.neural_is(system, ff.train(system, steps=0), draws=20_000, keep_configurations=True)
    moved = ff.reweight(draws, beta=2.3)
    for name in ("log_z", "plaquette", "topological_susceptibility"):
        assert_agrees(moved.estimate(name), exact[name], within=0.005)


def test_a_susceptibility_that_rests_on_a_few_changes_of_the_charge_is_withheld():
    chains = ff.local_mcmc(ff.U1(shape=(6, 6), beta=13), draws=6400, chains=64)
    assert (
        "topological_charge_squared changed" in chains.estimate("topological_susceptibility").reason
    )
    assert_agrees(chains.estimate("plaquette"), exact_lattices.u1(36, 13)["plaquette"], within=5e-4)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda links: -links.cos().sum((1, 2, 3)), "when the gauge is changed"),
        (lambda links: geometry.plaquettes(links).square().sum((1, 2)), "when a whole turn"),
    ],
)
def test_an_action_that_is_no_gauge_action_is_refused(action, message):
    with pytest.raises(ff.InputError, match=message):
        ff.U1(shape=(4, 4), action=action).prepare()


@pytest.mark.long
def test_a_run(tmp_path):
    config = tmp_path / "u1.yaml"
    config.write_text("system: {kind: u1, shape: [16, 16], beta: 7}\nsample: {draws: 16000}")
    results = ff.run(config, tmp_path / "run", quiet=True)
    assert results.complete
    for name, (value, _) in reference("u1_16x16").items():
        assert_agrees(results.estimates[name], value, within=0.001)
    with (tmp_path / "run/curves/neural_is/topological_charge.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if row["charge"] == "0")
    found = ff.Estimate(float(row["probability"]), float(row["error"]))
    assert_agrees(found, exact_lattices.u1_charges(256, 7)[0], within=0.005)
    assert "Topological charge" in ff.write_report(tmp_path / "run").read_text()
