"""Chains started from exact draws must stay exact, with large steps and an imperfect flow."""

import math

import pytest
import torch
from helpers import random_flow, seeded

import fieldflow as ff
from fieldflow.core.target import pullback
from fieldflow.kernels.choice import KERNELS
from fieldflow.kernels.compositions import Cycle, PulledBack
from fieldflow.kernels.elliptical_slice import EllipticalSlice
from fieldflow.kernels.hmc import HMC
from fieldflow.kernels.independence import Independence, independence_moves
from fieldflow.kernels.local import State
from fieldflow.kernels.proposals import Proposals, Weighted

CHAINS, STEPS, BETA = 20_000, 20, 2.0
MEAN = torch.tensor([0.2, -0.1, 0.0], dtype=torch.float64)
SCALE = torch.tensor([0.5, 0.9, 0.7], dtype=torch.float64)
LARGE_STEP = {
    "mala": 1.4,
    "crank_nicolson": 1.5,
    "hmc": 0.8,
    "random_walk": 1.5,
    "elliptical_slice": 5.0,
}


def target(x):
    return -BETA * ((x - MEAN) / (SCALE * math.sqrt(BETA))).square().sum(1) / 2


@pytest.fixture(scope="module")
def flow():
    system = ff.Phi4(shape=(3,), convention="standard", m2=0.7, lam=0, h=0.1)
    return random_flow(system, spread=0.15).requires_grad_(False)


@pytest.fixture
def exact():
    return MEAN + SCALE * torch.randn(CHAINS, 3, dtype=torch.float64, generator=seeded(1))


def worst_deviation(start, end):
    """Of the first, second and fourth moments, in standard errors of at most 0.07."""
    assert (start != end).any(1).double().mean() > 0.9, "the chains must move"
    u = (end - MEAN) / SCALE
    moments = torch.stack([u, (u**2 - 1) / math.sqrt(2), (u**4 - 3) / math.sqrt(96)])
    return moments.mean(1).abs().max() * math.sqrt(CHAINS)


def run_kernel(name, density, start):
    kernel, generator = KERNELS[name](density, LARGE_STEP[name]), seeded(2)
    state = kernel.start(start)
    for _ in range(STEPS):
        state, _ = kernel.step(state, generator)
    return state.position


def run_neutra(name, flow, start, pull=pullback):
    latent = run_kernel(name, pull(target, flow.bijection), flow.bijection.inverse(start)[0])
    return flow.bijection(latent)[0]


def run_flow_mcmc(move, name, flow, start):
    preconditioner = ff.Phi4Chain(sites=3, beta=1, a=0.5).system.kernels.preconditioner()
    kernel = KERNELS[name or "mala"](pullback(target, preconditioner), LARGE_STEP[name or "mala"])
    jumps = Independence(Proposals(target, flow), move, fresh_draws=1 if move == "imh" else 3)
    cycle = Cycle(jumps, 2, PulledBack(kernel, preconditioner), moves=bool(name))
    ((_, visits),) = cycle.run(cycle.start(start), STEPS // 2, seeded(2))
    return visits.points[-2 * CHAINS : -CHAINS]  # the first jump after a local step


@pytest.mark.parametrize("name", KERNELS)
def test_local_kernel(name, exact):
    assert worst_deviation(exact, run_kernel(name, target, exact)) < 4


@pytest.mark.parametrize("name", KERNELS)
def test_neutra(name, flow, exact):
    assert worst_deviation(exact, run_neutra(name, flow, exact)) < 4


@pytest.mark.parametrize("name", [None, *KERNELS])
@pytest.mark.parametrize("move", ["imh", "isir"])
def test_flow_mcmc(move, name, flow, exact):
    assert worst_deviation(exact, run_flow_mcmc(move, name, flow, exact)) < 4


def test_trap_temperature_applied_twice(flow, exact):
    def tempered_again(density, bijection):
        return lambda z: BETA * pullback(density, bijection)(z)

    assert worst_deviation(exact, run_neutra("mala", flow, exact, tempered_again)) > 8


def test_trap_log_determinant_with_the_wrong_sign(flow, exact, monkeypatch):
    forward = flow.bijection.forward
    monkeypatch.setattr(flow.bijection, "forward", lambda z: (forward(z)[0], -forward(z)[1]))
    assert worst_deviation(exact, run_neutra("random_walk", flow, exact)) > 8
    assert worst_deviation(exact, run_flow_mcmc("imh", "mala", flow, exact)) > 8


def test_trap_stale_flow_density(flow, exact, monkeypatch):
    move, log_q = PulledBack.moved, [flow.log_prob(exact)]

    def remember_then_move(self, points, steps, generator):
        log_q.append(flow.log_prob(points))
        return move(self, points, steps, generator)

    monkeypatch.setattr(PulledBack, "moved", remember_then_move)
    monkeypatch.setattr(Proposals, "weigh", lambda _, x, lp: Weighted(x, lp, lp - log_q[-1]))
    assert worst_deviation(exact, run_flow_mcmc("imh", "mala", flow, exact)) > 8


def test_trap_slice_that_keeps_its_gaussian(exact, monkeypatch):
    monkeypatch.setattr(EllipticalSlice, "log_likelihood", lambda _, state: state.log_prob)
    assert worst_deviation(exact, run_kernel("elliptical_slice", target, exact)) > 8


def test_trap_stale_gradient(exact, monkeypatch):
    where = State.where
    monkeypatch.setattr(
        State, "where", lambda old, *args: where(old, *args)._replace(gradient=old.gradient)
    )
    assert worst_deviation(exact, run_kernel("hmc", target, exact)) > 8


@pytest.mark.parametrize("name", KERNELS)
def test_a_nan_density_is_a_rejection(name, exact):
    def holed(x):
        return torch.where(x[:, 0] > 1, torch.nan, target(x))

    end = run_kernel(name, holed, exact[exact[:, 0] < 1][:500])
    assert (end[:, 0] <= 1).all()


@pytest.mark.parametrize("move", ["imh", "isir"])
def test_a_nan_weight_is_never_chosen(move):
    current = Weighted(torch.zeros(100, 1), torch.zeros(100), torch.zeros(100))
    log_weight = torch.tensor([0.0, torch.nan, 0.0]).repeat(100 if move == "imh" else 300)
    offered = Weighted(log_weight[:, None] + 1, log_weight, log_weight)
    visited, moved = independence_moves(move, current, offered, 3, seeded())
    assert visited.points.isfinite().all()
    assert moved.any()


@pytest.mark.parametrize("scale", [0.01, 10.0])
def test_warm_up_finds_the_step_size(scale):
    kernel = HMC(lambda x: -0.5 * (x / scale).square().sum(1))
    start = kernel.start(scale * torch.randn(256, 50, generator=seeded()))
    kernel, state = kernel.warmed_up(start, 200, seeded(1))
    assert kernel.step(state, seeded(2))[1].mean() == pytest.approx(0.8, abs=0.08)
