"""Flows for two wells must draw the barrier between them, and the tails of each site."""

import pytest
import torch
from helpers import assert_agrees, seeded

import fieldflow as ff
from fieldflow.core.ranks import ALONE
from fieldflow.core.runtime import CPU
from fieldflow.core.snapshots import restore, snapshot
from fieldflow.lattice.layers.tails import QuarticTails
from fieldflow.lattice.umbrella import HIGHEST_LIFT, Umbrella


def wells(*centres, width=0.1):
    noise = torch.randn(len(centres), 400, 1, generator=seeded(0))
    return (torch.tensor(centres)[:, None, None] + width * noise).flatten(end_dim=1)


def test_the_umbrella_lifts_the_barrier_and_leaves_each_well_alone():
    umbrella = Umbrella.between_wells(wells(-0.7, 1.0), is_even=False)
    m = torch.tensor([[-5.0], [-0.7], [-0.6], [0.0], [0.9], [1.0], [5.0]])
    assert umbrella(m).tolist() == [0, 0, 0, HIGHEST_LIFT, 0, 0, 0]


def test_the_umbrella_of_an_even_action_is_even():
    umbrella, m = Umbrella.between_wells(wells(-1.0, 1.0), True), torch.linspace(0, 2, 50)[:, None]
    torch.testing.assert_close(umbrella(m), umbrella(-m), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("centre", "is_even"), [(0.0, True), (0.05, False), (1.0, False)])
def test_one_well_gets_no_umbrella(centre, is_even):
    assert Umbrella.between_wells(wells(centre), is_even) is None


def test_quartic_tails_are_a_bijection_with_the_right_determinant():
    layer = QuarticTails(0.7)
    z = torch.tensor([[0.0, -1e-3, 0.8, -40.0]], dtype=torch.float64)
    x, log_det = layer(z)
    torch.testing.assert_close(x**2 + 0.7 * x**4, z**2)
    torch.testing.assert_close(layer.inverse(x), (z, -log_det))
    jacobian = torch.autograd.functional.jacobian(lambda point: layer(point[None])[0][0], z[0])
    torch.testing.assert_close(log_det[0], jacobian.logdet())


def test_a_checkpoint_of_a_flow_without_the_tails_keeps_its_density():
    system = ff.Phi4(shape=(4, 4), convention="albergo", m2=-4, lam=5)
    old, new = (ff.train(system, steps=3, seed=seed, device="cpu") for seed in (0, 1))
    assert isinstance(old.bijection.layers.pop(-1), QuarticTails)
    restore(new, [snapshot(old)], ALONE, CPU)
    points = torch.randn(5, 16, generator=seeded())
    torch.testing.assert_close(new.log_prob(points), old.log_prob(points))


def test_a_free_field_keeps_its_gaussian_tails():
    flow = ff.train(ff.Phi4(shape=(4, 4), convention="standard", m2=1, lam=0), steps=0)
    assert not any(isinstance(layer, QuarticTails) for layer in flow.modules())


@pytest.mark.long
def test_neural_is_answers_where_domains_form_between_the_wells(device):
    system = ff.Phi4(shape=(8, 8), convention="albergo", m2=-4, lam=4, h=0.02)
    draws = ff.neural_is(system, ff.train(system, steps=200, device=device), draws=100_000)
    clusters = ff.local_mcmc(system, kernel="cluster", draws=200_000)
    for name, within in {"susceptibility": 0.02, "binder": 0.001, "delta_f.minus": 0.02}.items():
        other = clusters.estimate(name)
        assert_agrees(draws.estimate(name), other.value, other.error, within=within)
