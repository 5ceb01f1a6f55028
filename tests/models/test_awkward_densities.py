"""Skew, hard edges, seams and broken gradients."""

import itertools
import math
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_agrees, starts
from scipy.integrate import quad
from scipy.special import digamma, iv, ive
from scipy.stats import norm

import fieldflow as ff
from fieldflow.core.target import value_and_gradient

SCRIPT = ROOT / "scripts" / "faults" / "densities.py"
faults = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


class Quick(ff.Density):
    """With fewer walkers for the checks, which take most of the time of a short run."""

    coverage_walkers = property(lambda self: 256)


def solved(system, steps, sampler=ff.neural_is, **options):
    return sampler(system, ff.train(system, steps=steps, device="cpu", **options), draws=8000)


def on_circles(log_prob, angles, others=0, low=0.0, **keys):
    bounds = [(low, low + 2 * math.pi)] * angles + [(None, None)] * others
    periodic = list(range(angles))
    return Quick(log_prob=log_prob, dim=angles + others, bounds=bounds, periodic=periodic, **keys)


@pytest.mark.long
def test_skewed_factors_far_from_the_origin_give_their_answers():
    samples = solved(Quick(log_prob=faults.log_gamma, dim=8), 60, ff.flow_mcmc)
    assert_agrees(samples.estimate("log_z"), 8 * math.log(0.6), within=0.01)
    assert_agrees(samples.estimate("x.0"), 25 + 0.01 * digamma(4), within=2e-4)


@pytest.mark.parametrize(
    ("powers", "origin", "dim", "gradient"),
    [((-4, 0), 25, 8, True), ((-3, 3), -300, 8, True), ((-3, 1), 1000, 4, False)],
)
def test_a_skewed_mode_is_found_at_any_scale_and_origin(powers, origin, dim, gradient):
    scales = torch.logspace(*powers, dim, dtype=torch.float64)

    def log_prob(x):
        u = ((x if gradient else x.detach()) - origin) / scales
        return (4 * u - u.exp()).sum(1)

    modes = ff.Density(log_prob=log_prob, dim=dim).survey.modes
    assert len(modes) == 1
    assert ((modes.peaks[0] - origin) / scales - math.log(4)).abs().max() < 0.1
    assert (modes.matrices[0].norm(dim=0) / scales / 0.533).log().abs().max() < 0.3


@pytest.mark.long
def test_differences_stand_in_where_autograd_gives_nan():
    system = Quick(log_prob=faults.nan_gradient, dim=2)
    points = torch.tensor([[-1.5, 0.5], [1.0, 2.0]], dtype=torch.float64)
    factors = points.new_tensor([3.0, -1.0])
    _, gradient = value_and_gradient(lambda x: factors * system.log_prob(x), points)
    np.testing.assert_allclose(gradient, [[4.5, -1.5], [0.75, 2.0]], atol=1e-6)
    assert "finite differences" in system.describe()["gradient"]

    assert len(system.survey.modes) == 1
    z, first = (
        quad(lambda x, n=n: x**n * norm.pdf(x) * math.exp(max(x, 0) ** 0.5 / 2), -9, 9)[0]
        for n in (0, 1)
    )
    assert_agrees(solved(system, 30).estimate("log_z"), math.log(z), within=0.005)
    assert_agrees(ff.local_mcmc(system, draws=3200).estimate("x.0"), first / z, within=0.04)


@pytest.mark.long
def test_a_strip_runs_from_its_starting_point(tmp_path):
    (config := tmp_path / "run.yaml").write_text(
        f"system: {{kind: python, log_prob: '{SCRIPT}:strip', dim: 2, starting_points: [0.6, 0]}}\n"
        "train: {steps: 60}\nsample: {draws: 8000, methods: [neural_is]}"
    )
    log_z = ff.run(config, tmp_path / "run", quiet=True).estimates["log_z"]
    assert_agrees(log_z, math.log(norm.cdf(0.7) - norm.cdf(0.5)), within=0.01)


@pytest.mark.long
def test_a_mode_on_a_hard_edge_is_one_mode():
    system = Quick(log_prob=faults.half_plane, dim=2)
    assert len(system.survey.modes) == 1
    assert_agrees(solved(system, 60).estimate("log_z"), -math.log(2), within=0.01)


@pytest.mark.parametrize(
    ("inside", "slope", "modes"),
    [
        (lambda x: x[:, 0] > x[:, 1] + 3, 1, 1),
        (lambda x: (x.diff() > 0).all(1), 1, 1),
        (lambda x: x.norm(dim=1) < 2, 0, 1),
        (lambda x: x[:, 0].abs() > 1, 1, 2),
    ],
)
def test_only_a_gap_parts_modes_on_edges(inside, slope, modes):
    system = ff.Density(
        log_prob=lambda x: torch.where(inside(x), slope * faults.normal(x), -math.inf), dim=3
    )
    assert len(system.survey.modes) == modes


def xy_log_z(coupling):
    """On 4 x 4 sites, as a sum over conserved integer currents n, each of weight I_n(coupling)."""
    rows = np.array(list(itertools.product(range(-3, 4), repeat=4)))
    bessel, z = iv(np.arange(30), coupling), 0.0
    for total in range(-4, 5):
        upward = rows[rows.sum(1) == total]
        sideways = (upward[:, None] - upward).cumsum(2)
        transfer = sum(bessel[abs(sideways + loop)].prod(2) for loop in range(-5, 6))
        z += np.trace(np.linalg.matrix_power(transfer * bessel[abs(upward)].prod(1), 4))
    return math.log(z) + 16 * math.log(2 * math.pi)


@pytest.mark.slow
def test_the_xy_model_agrees_with_its_character_expansion():
    samples = solved(on_circles(faults.xy, 16, low=-math.pi), 200, learning_rate=0.05)
    assert_agrees(samples.estimate("log_z"), xy_log_z(1), within=0.02)
    energy = (xy_log_z(1.001) - xy_log_z(0.999)) / 0.002
    assert_agrees(samples.estimate("log_prob"), energy, within=0.1)


@pytest.mark.slow
def test_broad_and_narrow_angles_on_their_seams_with_another_coordinate():
    kappa = torch.tensor([2.0, 2, 5, 30, 1000, 1000], dtype=torch.float64)

    def log_prob(x):
        other = (x[:, 6:] - 50 - 0.01 * x[:, :1].cos()) / 0.01
        return (kappa * (x[:, :6].cos() - 1)).sum(1) + faults.normal(other)

    system = on_circles(log_prob, 6, others=1)
    samples = solved(system, 50)
    assert system.survey.in_pieces
    exact = np.log(2 * math.pi * ive(0, kappa.numpy())).sum() + math.log(0.01)
    assert_agrees(samples.estimate("log_z"), exact, within=0.01)
    assert_agrees(samples.estimate("x.6"), 50 + 0.01 * iv(1, 2) / iv(0, 2), within=3e-4)


@pytest.mark.long
def test_chains_start_on_each_side_of_a_seam_by_its_weight():
    """The window tilts the two sides in opposite ways, so equal numbers would shift the mean."""
    observables = {"offset": lambda x: 20 * (x - 0.35).sin().mean(1)}
    system = on_circles(lambda x: 400 * (x - 0.35).cos().sum(1), 2, observables=observables)
    assert_agrees(ff.local_mcmc(system, draws=6400, chains=64).estimate("offset"), 0, within=0.025)
    probes = starts(system, system.system.explorer.walkers)
    assert len((probes > 0).unique(dim=0)) == 4


def test_an_exception_at_every_point_of_the_search_is_shown():
    def log_prob(x):
        if closed:
            raise OSError("the table is closed")
        return faults.normal(x)

    closed, system = False, ff.Density(log_prob=log_prob, dim=2)
    system.prepare()
    closed = True
    with pytest.raises(ff.InputError, match=r"raised OSError at .*line \d+: the table is closed"):
        ff.train(system, steps=1)
