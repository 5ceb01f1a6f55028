"""One seed of scripts/known_faults.py, with shorter runs, and the same faults from Python."""

import copy
import math

import known_faults
import pytest
import torch
from helpers import ROOT, assert_agrees, reference

import fieldflow as ff
from fieldflow.estimation.pooled import can_pool

MOLECULES = ROOT.parent / "shared" / "molecules"
STRIP = reference("lattice_32x4")


def run(name, out, *changes):
    """No method may be wrong."""
    results = known_faults.run(name, 0, out, MOLECULES, "device=cpu", *changes)
    for method in results.methods.values():
        assert known_faults.largest_deviation(name, results, method.estimates) < 4
    return results


@pytest.fixture(scope="module")
def strip(tmp_path_factory):
    return ff.load_run(run("strip_quick", tmp_path_factory.mktemp("strip")).folder)


@pytest.mark.long
def test_the_strip_gives_its_answers_by_adding_chains(strip):
    bounds = {"log_z": 0.003, "magnetization_squared": 0.006, "binder": 4e-4, "susceptibility": 0.3}
    for name, within in bounds.items():
        assert_agrees(strip.results.estimates[name], *STRIP[name], within=within)
        pooled = strip.results.methods["pooled"].estimates[name]
        assert_agrees(pooled, *STRIP[name], within=within)
    assert "added flow_mcmc" in strip.results.notes[0]
    assert strip.results.advice[0].startswith("Use flow_mcmc")
    assert "pooled" in ff.write_report(strip.folder.path).read_text()
    assert ff.combine(strip.samples, ["binder"])["binder"] == strip.results.estimates["binder"]


@pytest.mark.long
def test_the_flows_draws_on_the_strip_are_judged_quantity_by_quantity(strip):
    draws = strip.samples["neural_is"]
    assert_agrees(draws.estimate("delta_f.minus"), 0, within=0.02)
    assert draws.estimate("binder").cause == "missed_part"
    assert "Use flow_mcmc" in draws.estimate("binder").reason

    def wall(phi):
        return phi.mean((1, 2)).abs().neg().exp()

    later = draws.measure(wall=wall)
    nearby = ff.reweight(draws, strip.system.model_copy(update={"kappa": 0.2901}))
    assert later.estimate("wall").cause == nearby.estimate("binder").cause == "missed_part"
    assert nearby.measure(wall=wall).estimate("wall").cause == "missed_part"
    barrier = draws.surface("abs_magnetization", bins=10, limits=(0, 2.5)).value
    assert math.isnan(barrier[4]) and barrier[7] == 0


@pytest.mark.long
def test_only_samples_of_one_flow_are_pooled(strip):
    draws, chains = strip.samples["neural_is"], strip.samples["flow_mcmc"]
    other = ff.neural_is(strip.system, ff.train(strip.system, steps=0, device="cpu"), draws=100)
    assert can_pool(draws, chains)
    assert not can_pool(other, chains)


@pytest.mark.slow
def test_neutra_is_caught_missing_the_strips_walls(strip):
    chains = ff.neutra_mcmc(strip.system, strip.flow, draws=32_000, chains=64)
    assert chains.estimate("susceptibility").reason
    assert chains.coverage.missed_weight.shift > 0.003


@pytest.mark.slow
def test_a_slab_with_no_peak_of_its_own(tmp_path):
    changes = "train.steps=150", "sample={draws: 20000, methods: [neural_is, flow_mcmc]}"
    answers = run("spike_and_slab", tmp_path, *changes).estimates
    assert_agrees(answers["log_z"], 0, within=0.005)
    assert_agrees(answers["square"], 0.52, within=0.01)


@pytest.mark.long
def test_a_mean_with_no_finite_variance_is_withheld_by_that_name(tmp_path):
    results = run("student", tmp_path, "train.steps=100", "sample.draws=100000")
    assert "no finite variance" in results.estimates["square"].reason
    assert_agrees(results.estimates["log_z"], 0, within=0.005)


@pytest.mark.slow
def test_more_modes_than_a_search_can_list(tmp_path):
    changes = "train.steps=200", "sample={draws: 20000, methods: [neural_is, flow_mcmc]}"
    results = run("many_well", tmp_path, *changes)
    assert_agrees(results.estimates["log_z"], 164.695675, within=0.01)
    assert any("too many modes to list" in note for note in results.notes)


@pytest.mark.long
def test_a_density_that_cannot_be_normalised_is_withheld_by_that_name(tmp_path):
    results = run("improper", tmp_path, "train.steps=20", "sample.draws=2000")
    assert "cannot be normalised" in ff.load_run(results.folder).samples["neural_is"].fault


@pytest.mark.slow
@pytest.mark.skipif(not MOLECULES.is_dir(), reason="the third-party files are absent")
@pytest.mark.parametrize(("name", "within"), [("nevirapine", 0.05), ("methylcyclohexane", 0.05)])
def test_rings_give_their_free_energies(name, within, tmp_path):
    changes = "train.steps=600", "sample={draws: 20000, methods: [neural_is]}"
    results = run(name, tmp_path, *changes)
    for quantity, known in results.reference.items():
        assert_agrees(results.estimates[quantity], *known, within=within)


def two_modes(log_odds, **keys):
    """The second is far away, and the search is told of it."""

    def log_prob(x):
        return torch.logaddexp(-x.square().sum(1) / 2, log_odds - (x - 12).square().sum(1) / 2)

    return ff.Density(log_prob=log_prob, dim=6, starting_points=[[0] * 6, [12] * 6], **keys)


@pytest.fixture(scope="module")
def one_mode_flow():
    return ff.train(ff.Density(log_prob=lambda x: -x.square().sum(1) / 2, dim=6), steps=30)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc, ff.neutra_mcmc])
def test_a_basin_that_the_flow_lacks_counts_by_its_weight(sampler, one_mode_flow):
    """Walkers start in both modes, whatever their weights."""
    light = sampler(two_modes(-18), one_mode_flow, draws=16_000)
    assert_agrees(light.estimate("log_z"), 3 * math.log(2 * math.pi), within=0.005)
    assert_agrees(light.estimate("x.0"), 0, within=0.03)
    assert sampler(two_modes(-3), one_mode_flow, draws=16_000).estimate("x.0").reason


@pytest.mark.long
def test_a_named_state_that_nothing_reached_puts_all_in_doubt(one_mode_flow):
    def log_z(edge):
        states = {"near": lambda x: x[:, 0] < edge, "far": lambda x: x[:, 0] > edge}
        system = ff.Density(log_prob=lambda x: -x.square().sum(1) / 2, dim=6, states=states)
        return ff.neural_is(system, one_mode_flow, draws=4000).estimate("log_z")

    assert "no walker or draw reached the state far" in log_z(40).reason
    assert_agrees(log_z(7), 3 * math.log(2 * math.pi), within=0.005)


@pytest.mark.long
def test_draws_that_break_a_symmetry_are_withheld():
    class OneWell(ff.Phi4Chain):
        def starting_points(self, *arguments):
            points = super().starting_points(*arguments)
            return points * points.sum(1, keepdim=True).sign()

    tilted = ff.train(ff.Phi4Chain(sites=16, b=1e-6), steps=60, device="cpu")
    system, lopsided = OneWell(sites=16), copy.deepcopy(tilted)
    lopsided.base.tilt.data.fill_(10.0)
    assert_agrees(ff.neural_is(system, tilted, draws=8000).delta_f("minus"), 0, within=0.04)
    assert "break the Z2 symmetry" in ff.neural_is(system, lopsided, draws=8000).fault
