"""Modes that a climb does not reach: those without a peak, and those inside named states."""

import math

import pytest
import torch
from helpers import assert_agrees, seeded, starts
from scipy.stats import norm

import fieldflow as ff
from fieldflow.core.errors import Outdated
from fieldflow.kernels.walkers import settle_walkers


def normal(x, width=1.0):
    return -(x / width).square().sum(1) / 2 - x.shape[1] * math.log(width * math.sqrt(2 * math.pi))


def mixture(dim, parts, gradient=True, **options):
    """Of normals, each given by its weight, width and centre."""

    def log_prob(x):
        x = x if gradient else x.detach()
        each = [math.log(weight) + normal(x - centre, width) for weight, width, centre in parts]
        return torch.stack(each).logsumexp(0)

    return ff.Density(log_prob=log_prob, dim=dim, **options)


@pytest.mark.slow
def test_a_spike_and_slab_gives_its_answers():
    observables = {"square": lambda x: x.square().mean(1)}
    system = mixture(20, [(0.5, 1.0, 0), (0.5, 0.2, 0)], observables=observables)
    flow = ff.train(system, steps=60, device="cpu")
    for sampler in (ff.neural_is, ff.flow_mcmc):
        samples = sampler(system, flow, draws=12_800)
        assert_agrees(samples.estimate("log_z"), 0, within=0.01)
        assert_agrees(samples.estimate("square"), 0.52, within=0.01)


@pytest.mark.long
@pytest.mark.parametrize(
    ("dim", "parts", "gradient"),
    [
        (2, [(0.9, 1e-3, 0.002), (0.1, 1.0, 0)], True),
        (60, [(0.95, 1.0, 0), (0.05, 2.0, 0)], True),
        (12, [(0.99, 30.0, 7), (0.01, 0.1, 7)], False),
        (16, [(0.5, 0.1, 3.05), (0.3, 0.01, 3.05), (0.2, 1.0, 3)], True),
    ],
)
def test_each_nested_component_has_its_mode_and_its_walkers(dim, parts, gradient):
    system = mixture(dim, parts, gradient)
    assert len(system.survey.modes) == len(parts)
    points = starts(system, 32 * len(parts))
    for index, (weight, width, centre) in enumerate(parts):
        assert system.survey.modes.log_masses[index] == pytest.approx(math.log(weight), abs=0.1)
        squares = ((points[index :: len(parts)] - centre) / width).square()
        assert abs(squares.mean() - 1) < 4 * math.sqrt(2 / squares.numel())


@pytest.mark.parametrize(
    ("dim", "log_prob"),
    [
        (10, lambda x: -x.square().log1p().sum(1)),
        (10, lambda x: -6.5 * x.square().sum(1).log1p()),
        (8, ff.Banana(dim=8).log_prob),
        (2, ff.Funnel(dim=2).log_prob),
    ],
)
def test_heavy_and_curved_tails_are_not_taken_for_modes(dim, log_prob):
    assert len(ff.Density(log_prob=log_prob, dim=dim).survey.modes) == 1


@pytest.mark.long
def test_a_checkpoint_for_other_modes_is_known_to_be_outdated():
    one, two = mixture(8, [(1, 1.0, 0)]), mixture(8, [(0.5, 1.0, 0), (0.5, 0.1, 0)])
    stored = one.system.recipe.build(torch.zeros(1, 8)).state_dict()
    with pytest.raises(Outdated, match="now finds other modes"):
        two.system.recipe.build(torch.zeros(1, 8)).load_state_dict(stored)


@pytest.mark.long
def test_a_mode_hidden_in_a_named_state_is_found_however_light():
    centre = torch.tensor([14.0, 0, 0, 0, 0, 0])
    states = {"near": lambda x: x[:, 0] < 10, "far": lambda x: x[:, 0] > 10}
    system = mixture(6, [(1, 1.0, 0), (math.exp(-30), 0.5, centre)], states=states)
    samples = ff.neural_is(system, ff.train(system, steps=60, device="cpu"), draws=16_000)
    exact = -math.log(math.exp(-30) + norm.sf(10))
    assert_agrees(samples.estimate("delta_f.far"), exact, within=0.1)


@pytest.mark.long
@pytest.mark.parametrize("gradient", [True, False])
def test_only_a_state_that_is_shown_to_be_a_tail_gets_a_starting_point(gradient):
    states = {
        "tail": lambda x: x[:, 0] > 8,
        "oblique": lambda x: x.sum(1) < -8 * math.sqrt(20),
        "far": lambda x: x[:, 1] > 13,
        "given": lambda x: x[:, 2] > 30,
        "empty": lambda x: x[:, 0] > math.inf,
    }
    start = [0, 0, 40] + [0] * 17
    system = mixture(20, [(1, 1.0, 0)], gradient, states=states, starting_points=start)
    points = starts(system, 64)
    assert system.system.states.contain(points).any(0).tolist() == [True, True, False, True, False]
    settled, *_ = settle_walkers(system.system, system.log_prob, 64, torch.float64, seeded())
    assert settled.abs().max() < 5
