"""Replica exchange against exact answers, and MBAR against pymbar and the scatter of repeats."""

import itertools
import math
from dataclasses import replace

import exact_cases
import numpy as np
import pytest
import torch
from helpers import assert_agrees, free_field, numbers, seeded
from scipy.signal import lfilter

import fieldflow as ff
from fieldflow.core.ensemble import Ensemble, Space
from fieldflow.core.flow import Composite
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.exchange import Exchange
from fieldflow.kernels.hmc import HMC
from fieldflow.pipeline.supervisor import Supervisor

TEMPERATURES = np.array([1.0, 1.5, 2.25, 3.4])
DIM = 12


class Radial(Space):
    """The radius of a point in three dimensions, whose Jacobian must not be heated."""

    def __call__(self, points):
        return points, 2 * points[:, 0].clamp(min=0).log()


def after_exchange():
    """Each rung's worst moment, in standard errors, after starting from exact draws."""
    ladders, temperatures = 20_000, torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64)
    ensemble = Ensemble(Radial((1,)), (lambda r: r[:, 0] ** 2 / 2,))
    local = PulledBack(HMC(ensemble.log_prob, torch.full((3,), 0.7), 2), Composite([]))
    kernel, generator = Exchange(ensemble, local, temperatures), seeded(1)
    noise = torch.randn(ladders, 3, 3, dtype=torch.float64, generator=generator)
    state = kernel.start((noise.norm(dim=2) * temperatures.sqrt()).view(-1, 1))
    for _ in range(10):
        state, _ = kernel.step(state, generator)
    assert (state.label != torch.arange(3)).double().mean() > 0.5, "the replicas must swap"
    squares = state.points[..., 0] ** 2 / temperatures
    return ((squares.mean(0) - 3) / math.sqrt(6 / ladders)).abs().max()


def test_exchange_leaves_every_rung_exact():
    assert after_exchange() < 4


def test_trap_swaps_that_see_the_jacobian(monkeypatch):
    scored = Exchange._scored

    def fused(*arguments):
        state = scored(*arguments)
        return state._replace(energy=-state.log_prob)

    monkeypatch.setattr(Exchange, "_scored", fused)
    assert after_exchange() > 8


def harmonic_ladders(rng, ladders=8, length=1500, rho=0.7):
    """Correlated draws of u = x^2 / 2. Each replica steps through the rungs in turn."""
    shape = (ladders * len(TEMPERATURES), length)
    noise = rng.normal(size=(DIM, *shape))
    noise[..., 1:] *= math.sqrt(1 - rho**2)
    unit = lfilter([1], [1, -rho], noise)
    temperature = TEMPERATURES[np.add.outer(*map(np.arange, shape)) % len(TEMPERATURES)]
    energy = temperature * np.square(unit).sum(0) / 2
    chunk = {"energy": energy, "temperature": temperature, "acceptance": np.ones(shape)}
    chunk |= {"series/u": energy, "series/tail": 1.0 * (energy > DIM)}
    parts = [{k: v[:, a:b] for k, v in chunk.items()} for a, b in ((0, 700), (700, None))]
    system = replace(ff.Gaussian(dim=2).system)
    return ff.Ladders(system, [part | {"notes/rounding": np.array(0)} for part in parts])


def test_mbar_agrees_with_pymbar():
    from pymbar import MBAR

    samples = harmonic_ladders(np.random.default_rng(0), rho=0)
    energy, temperature = (
        np.concatenate([chunk[key] for chunk in samples.chunks], 1).ravel()
        for key in ("energy", "temperature")
    )
    energy = energy[temperature.argsort()]
    theirs = MBAR(energy / TEMPERATURES[:, None], [len(energy) // 4] * 4)
    np.testing.assert_allclose(samples.mbar.free_energies, theirs.f_k, atol=1e-6)
    np.testing.assert_allclose(theirs.f_k, -DIM / 2 * np.log(TEMPERATURES), atol=0.05)
    expected, found = theirs.compute_expectations(energy), samples.estimate("u")
    assert found.value == pytest.approx(expected["mu"][0], rel=1e-6)
    # The draws are independent, as pymbar assumes.
    assert found.error == pytest.approx(expected["sigma"][0], rel=0.2)


@pytest.mark.long
def test_errors_match_the_scatter_of_correlated_repeats():
    from scipy.stats import gamma

    rng, exact = np.random.default_rng(1), {"u": DIM / 2, "tail": gamma.sf(DIM, DIM / 2)}
    repeats = [harmonic_ladders(rng, ladders=16, length=800) for _ in range(80)]
    for name, value in exact.items():
        deviations = [samples.estimate(name).deviation(value) for samples in repeats]
        assert 0.75 < np.sqrt(np.mean(np.square(deviations))) < 1.25


def two_wells(gap):
    """The light well holds a quarter of the weight."""
    return ff.Density(
        log_prob=lambda x: torch.logaddexp(
            *(h - (x - c).square().sum(1) / 2 for h, c in ((0, gap), (math.log(3), -gap)))
        ),
        dim=2,
    )


@pytest.mark.slow
def test_it_finds_a_ladder_that_crosses_where_local_steps_do_not():
    system = two_wells(4)
    assert "disagree" in ff.local_mcmc(system, draws=3200).fault
    samples = ff.tempering(system, draws=16_000)
    assert_agrees(samples.estimate("x.0"), -2, within=0.2)
    assert samples.round_trips > 100
    assert samples.estimate("log_z").cause == "no_flow"
    _, value, error = samples.surface("x.0", bins=2, limits=(-10, 10))
    assert abs(value[1] - math.log(3)) < 4 * math.hypot(*error) < 0.6


@pytest.mark.long
def test_a_ladder_that_is_too_cool_is_withheld():
    """No state is named, and the replicas swap freely within each well."""
    samples = ff.tempering(two_wells(9), draws=3200, temperatures=[1, 1.5])
    assert samples.round_trips > 100
    assert "disagree on x.0" in samples.fault


@pytest.mark.long
def test_a_distant_mode_among_more_modes_than_ladders_is_not_left_out():
    centres = torch.tensor([[6.0 * (i % 5), 6.0 * (i // 5)] for i in range(19)] + [[400.0, 0.0]])
    heights = -0.01 * torch.tensor([*range(19), 8.5])  # the distant one is the tenth heaviest

    def log_prob(x):
        return (heights - (x[:, None] - centres).square().sum(2) / 2).logsumexp(1)

    system = ff.Density(log_prob=log_prob, dim=2, starting_points=centres.tolist())
    assert "disagree" in ff.tempering(system, draws=3200, temperatures=[1, 2, 4, 9]).fault


@pytest.mark.long
def test_rungs_that_do_not_overlap_are_withheld_by_that_name():
    samples = ff.tempering(ff.Phi4Chain(sites=256), draws=800, temperatures=[1, 30])
    assert "do not overlap" in samples.estimate("magnetization").reason


@pytest.mark.long
def test_a_run_with_a_flow_gives_log_z_and_resumes_exactly(tmp_path, monkeypatch):
    (config := tmp_path / "run.yaml").write_text(
        "system: {kind: phi4, shape: [3, 2], convention: standard, m2: 0.5, lambda: 0, h: 0.1}\n"
        "train: {steps: 20}\n"
        "sample: {methods: [neural_is, tempering], draws: 6400, tempering: {kernel: mala}}"
    )
    results, exact = ff.run(config, tmp_path / "whole", quiet=True), free_field((3, 2), 0.5, 0.1)
    for name, value in exact.items():
        assert_agrees(results.methods["tempering"].estimates[name], value, within=0.03)
    assert results.methods["tempering"].draws == 6400
    assert "round trips" in ff.write_report(tmp_path / "whole").read_text()

    nearby = ff.Phi4(shape=(3, 2), convention="standard", m2=0.55, lam=0, h=0.1)
    moved = ff.reweight(ff.load_run(tmp_path / "whole").samples["tempering"], nearby)
    assert_agrees(moved.estimate("log_z"), free_field((3, 2), 0.55, 0.1)["log_z"], within=0.03)

    looks = itertools.count(1)
    monkeypatch.setattr(Supervisor, "_alarms", lambda _: (15 * (next(looks) == 400), False))
    with pytest.raises(ff.Stopped, match="tempering at"):
        ff.run(config, tmp_path / "broken", quiet=True)
    ff.resume(tmp_path / "broken", quiet=True)
    assert numbers(tmp_path / "broken") == numbers(tmp_path / "whole")


@pytest.mark.slow
def test_a_molecule_against_quadrature():
    case = exact_cases.four_beads()
    samples = ff.tempering(case.system, draws=24_000, temperatures=[1, 1.7, 3])
    for name, value in case.means.items():
        assert_agrees(samples.estimate(name), value, within=0.015 * value)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"temperatures": [300, 400]}, "rise from 1"), ({"kernel": "cluster"}, "other temperatures")],
)
def test_options_that_cannot_be_followed(options, words):
    with pytest.raises(ValueError, match=words):
        ff.tempering(ff.Phi4Chain(sites=4), **options)
