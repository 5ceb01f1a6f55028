"""Densities and observables that were written with no thought of a GPU, or for a GPU alone."""

import math

import normflows
import numpy as np
import pytest
import torch
from helpers import assert_agrees

import fieldflow as ff
from fieldflow.core.target import value_and_gradient

pytestmark = pytest.mark.usefixtures("gpu")

MEAN = torch.tensor([1.0, -2.0], dtype=torch.float64)


def exact(x):
    return -(x - MEAN.to(x.device)).square().sum(1) / 2


def holding_a_tensor(device):
    mean = MEAN.to(device)
    return lambda x: -(x - mean).square().sum(1) / 2


FUNCTIONS = {
    "a tensor on the cpu": lambda: holding_a_tensor("cpu"),
    "a tensor on the gpu": lambda: holding_a_tensor("cuda"),
    "numpy": lambda: lambda x: -np.sum((np.asarray(x) - MEAN.numpy()) ** 2, axis=1) / 2,
    "numpy by hand": lambda: lambda x: -((x.detach().numpy() - MEAN.numpy()) ** 2).sum(1) / 2,
}


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_density_gives_its_values_on_either_device(name, place):
    system = ff.Density(log_prob=FUNCTIONS[name](), dim=2)
    points = torch.linspace(-3, 3, 10, dtype=torch.float64, device=place).view(5, 2)
    torch.testing.assert_close(system.log_prob(points), exact(points))
    assert system.system.ensemble.has_gradient() == name.startswith("a tensor")
    if system.system.ensemble.has_gradient():
        gradient = value_and_gradient(system.log_prob, points)[1]
        torch.testing.assert_close(gradient, MEAN.to(place) - points)


def test_a_function_that_needs_the_cpu_only_at_some_points_loses_none():
    def log_prob(x):
        return exact(x) if (x < 5).all() else holding_a_tensor("cpu")(x)

    system = ff.Density(log_prob=log_prob, dim=2)
    for place in (0.0, 6.0):
        points = torch.full((3, 2), place, dtype=torch.float64, device="cuda")
        torch.testing.assert_close(system.log_prob(points), exact(points))


def test_a_gans_networks_are_copied_to_the_gpu():
    generator, discriminator = torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)
    devices = set()
    generator.register_forward_hook(lambda _, given, result: devices.add(result.device.type))
    system = ff.Density(generator=generator, discriminator=discriminator, dim=2)
    points = torch.linspace(-1, 1, 6, dtype=torch.float64).view(3, 2)
    torch.testing.assert_close(system.log_prob(points.cuda()).cpu(), system.log_prob(points))
    assert devices == {"cpu", "cuda"}
    assert not generator.weight.is_cuda


@pytest.mark.long
def test_observables_and_states_with_a_normflows_model():
    layers = [normflows.flows.AffineConstFlow((2,))]
    system = ff.Density(
        log_prob=holding_a_tensor("cpu"),
        dim=2,
        observables={"square": lambda x: (x - MEAN).square().sum(1)},
        states={"right": lambda x: np.asarray(x)[:, 0] > 1},
        flow=normflows.NormalizingFlow(normflows.distributions.DiagGaussian(2), layers),
    )
    flow = ff.train(system, steps=200)
    assert flow.device.type == "cuda"
    observables = {name: make() for name, make in FUNCTIONS.items()}
    draws = ff.neural_is(system, flow, draws=8000, observables=observables)
    assert_agrees(draws.estimate("log_z"), math.log(2 * math.pi), within=0.02)
    assert_agrees(draws.estimate("square"), 2, within=0.05)
    assert_agrees(draws.estimate("population.right"), 0.5, within=0.02)
    for name in observables:
        assert_agrees(draws.estimate(name), -1, within=0.03)


def test_a_functions_own_error_is_shown_rather_than_the_devices():
    def observable(x):
        return (x[:, :2] - MEAN)[:, 7]

    system = ff.Phi4Chain(sites=4)
    with pytest.raises(IndexError, match="7"):
        ff.local_mcmc(system, draws=64, kernel="mala", observables={"wrong": observable})


def test_a_nan_near_a_mode_is_named_after_the_search_ran_on_the_cpu():
    system = ff.Density(log_prob=lambda x: exact(x) / (x[:, 0] != 1.25) * (x[:, 0] != 1.25), dim=2)
    system.caveats()
    with pytest.raises(ff.InputError, match=r"gave nan at \[ 1.25"):
        system.log_prob(torch.tensor([[1.25, -1.0]], dtype=torch.float64, device="cuda"))
