import itertools

import pytest
import torch
from helpers import catalogue, random_flow, seeded
from torch.nn.utils import parameters_to_vector

import fieldflow as ff
from fieldflow.core.target import pullback
from fieldflow.kernels.hmc import HMC
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.tuning import KERNELS, warm_up
from fieldflow.kernels.walkers import LocalMoves
from fieldflow.samplers.flow_mcmc import FlowKernel
from fieldflow.training import schedule
from fieldflow.training.objective import excess, forward_kl_factors
from fieldflow.training.optimizer import GuardedAdam
from fieldflow.training.trainer import Trainer

SMALL = ff.Phi4(shape=(2, 2), convention="standard", m2=1, lam=0)


def trainer_for(system, target, device="cpu"):
    flow = random_flow(system, spread=0.02).to(device, torch.float32)
    walkers = system.starting_points(system.log_prob, 16, seeded()).to(device, torch.float32)
    preconditioner = system.preconditioner().to(walkers)
    moves = LocalMoves(HMC(pullback(system.log_prob, preconditioner)), preconditioner)
    return Trainer(system, target, flow, walkers, moves, seeded())


def test_training_learns_the_wells_and_their_weights(chain_flow):
    assert chain_flow.record.ess > 0.9
    assert chain_flow.record.skipped_steps == 0
    plus = (chain_flow.sample(20_000)[0].mean(1) > 0).double().mean()
    assert plus.item() == pytest.approx(0.0415, abs=0.015)


def test_a_step_budget_is_reproducible_and_leaves_global_state_alone():
    before = torch.get_rng_state()
    flows = [ff.train(SMALL, steps=5, seed=seed, device="cpu") for seed in (3, 3, 4)]
    first, same, other = (parameters_to_vector(flow.parameters()) for flow in flows)
    assert torch.equal(first, same)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())
    assert (flows[0].record.steps, flows[0].record.stopped_by) == (5, "steps")


def test_a_time_budget_ends_training(monkeypatch):
    monkeypatch.setattr(schedule, "monotonic", itertools.count().__next__)
    record = ff.train(SMALL, seconds=20, steps=1000).record
    assert record.stopped_by == "seconds"
    assert 0 < record.steps < 20


def test_with_no_budget_training_ends_by_itself():
    record = ff.train(SMALL).record
    assert record.stopped_by == "plateau"
    assert record.ess > 0.99


def test_every_scored_configuration_is_counted(monkeypatch):
    scored, log_prob = [], ff.Phi4.log_prob
    monkeypatch.setattr(ff.Phi4, "log_prob", lambda s, x: scored.append(len(x)) or log_prob(s, x))
    assert ff.train(SMALL, steps=5).record.target_evaluations == sum(scored)


def test_non_finite_steps_are_skipped_and_counted():
    broken = False
    trainer = trainer_for(SMALL, lambda x: SMALL.log_prob(x) * (torch.nan if broken else 1))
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
    guarded, adam = GuardedAdam([ours]), torch.optim.Adam([theirs], 0.05, betas=(0.9, 0.99))
    for _ in range(20):
        ours.grad, theirs.grad = ours.detach().clone(), theirs.detach().clone()
        guarded.step(0.05)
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


@pytest.mark.parametrize(
    "system",
    [
        ff.Phi4Chain(sites=70, b=0.01),
        ff.Phi4(shape=(6, 5), convention="albergo", m2=-4, lam=5, h=0.1),
        catalogue("proline_dipeptide"),
    ],
)
def test_steps_never_leave_the_device(system):
    """The meta device holds no values, so a stray CPU tensor or a wait for one fails."""
    trainer = trainer_for(system, system.log_prob, "meta")
    outputs = [trainer.step(0.01)]
    proposals = Proposals(system.log_prob, trainer.flow)
    chains = proposals.weigh(trainer.walkers, trainer.walker_log_prob)
    for move, candidates in (("imh", 1), ("isir", 3)):
        sampler = FlowKernel(proposals, trainer.moves, move, candidates, 2, 1)
        outputs.extend(sampler.sweep(chains, seeded())[0])
    for kind in KERNELS.values():
        kernel = kind(pullback(system.log_prob, trainer.flow.bijection))
        outputs.append(warm_up(kernel, kernel.start(trainer.walkers), 1, seeded())[0].step_size)
    outputs.extend(system.observe(chains.points, chains.log_prob).values())
    assert all(output.is_meta for output in outputs)
