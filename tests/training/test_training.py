import itertools

import pytest
import torch
from helpers import seeded, trainer_for
from torch.nn.utils import parameters_to_vector

import fieldflow as ff
from fieldflow.core import job
from fieldflow.lattice.action import Action
from fieldflow.training.objective import excess, forward_kl_factors
from fieldflow.training.optimizer import GuardedAdam
from fieldflow.training.rare_states import RareStates

SMALL = ff.Phi4(shape=(2, 2), convention="standard", m2=1, lam=0)


def test_training_learns_the_wells_and_their_weights(chain_flow):
    assert chain_flow.record.ess > 0.9
    assert chain_flow.record.skipped_steps == 0
    plus = (chain_flow.sample(20_000)[0].mean(1) > 0).double().mean()
    assert plus.item() == pytest.approx(0.0415, abs=0.015)


@pytest.mark.long
def test_a_step_budget_is_reproducible_and_leaves_global_state_alone():
    before = torch.get_rng_state()
    flows = [ff.train(SMALL, steps=5, seed=seed, device="cpu") for seed in (3, 3, 4)]
    first, same, other = (parameters_to_vector(flow.parameters()) for flow in flows)
    assert torch.equal(first, same)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())
    assert (flows[0].record.steps, flows[0].record.stopped_by) == (5, "steps")


def test_a_time_budget_ends_training(monkeypatch):
    monkeypatch.setattr(job, "monotonic", itertools.count().__next__)
    record = ff.train(SMALL, seconds=20, steps=1000).record
    assert record.stopped_by == "seconds"
    assert 0 < record.steps < 20


@pytest.mark.long
def test_with_no_budget_training_ends_by_itself():
    record = ff.train(SMALL).record
    assert record.stopped_by == "plateau"
    assert record.ess > 0.99


def test_every_scored_configuration_is_counted(monkeypatch):
    scored, action = [], Action.__call__
    monkeypatch.setattr(Action, "__call__", lambda s, x: scored.append(len(x)) or action(s, x))
    assert ff.train(SMALL, steps=5).record.target_evaluations == sum(scored)


@pytest.mark.long
def test_training_goes_on_from_a_copy_of_a_flow(tilted_chain, chain_flow, device):
    before = parameters_to_vector(chain_flow.parameters()).clone()
    nearby = ff.Phi4Chain(sites=64, b=0.02)
    carried, fresh = (ff.train(nearby, flow=f, steps=40, device=device) for f in (chain_flow, None))
    assert carried.record.ess > fresh.record.ess + 0.1
    assert torch.equal(before, parameters_to_vector(chain_flow.parameters()))


def test_non_finite_steps_are_skipped_and_counted():
    broken = False
    trainer = trainer_for(SMALL)
    trainer.target = lambda x: SMALL.log_prob(x) * (torch.nan if broken else 1)
    trainer.step(0.01)
    before, broken = parameters_to_vector(trainer.flow.parameters()), True
    trainer.step(0.01)
    trainer.step(0.01)
    assert torch.equal(before, parameters_to_vector(trainer.flow.parameters()))
    broken = False
    trainer.step(0.01)
    after = parameters_to_vector(trainer.flow.parameters())
    assert after.isfinite().all()
    assert not torch.equal(before, after)
    assert trainer.optimizer.skipped == 2


def test_the_optimizer_is_adam_on_tame_gradients():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    guarded, adam = (
        GuardedAdam(torch.nn.ParameterList([ours])),
        torch.optim.Adam([theirs], 0.05, betas=(0.9, 0.99)),
    )
    for _ in range(20):
        theirs.grad = theirs.detach().clone()
        guarded.step(ours.detach().clone(), 0.05)
        adam.step()
    torch.testing.assert_close(ours, theirs)


def test_pooled_gradient_is_that_of_the_forward_kl():
    # p = N(0, 1) and q = N(mu, 1): KL(p || q) = mu^2 / 2.
    mu, generator = 0.7, seeded()
    gradients = []
    for _ in range(20):
        x = torch.randn(2, 5000, generator=generator) + torch.tensor([[0.0], [mu]])
        x = x.flatten()
        factors = forward_kl_factors(excess(5 - x**2 / 2 + (x - mu) ** 2 / 2))
        gradients.append(factors @ (x - mu))
    error = torch.stack(gradients).std() / 20**0.5
    assert abs(torch.stack(gradients).mean() - mu) < 4 * error < 0.02


@pytest.mark.parametrize("factor", [1, 0.2])
def test_a_rare_state_that_holds_few_walkers_is_lifted_to_its_share(factor):
    walkers = torch.tensor([[1.0] * 4] * 122 + [[-1.0] * 4] * 6)
    log_weight = torch.where(walkers[:, 0] > 0, 0.0, -12.0).double()
    rare = RareStates(SMALL.system, walkers, factor)
    bias, _ = rare.bias(walkers, log_weight, rare.log_mass)
    share = (log_weight + bias).softmax(0)[-6:].sum()
    assert share.item() == pytest.approx(factor * SMALL.system.recipe.rare_share, rel=0.03)
