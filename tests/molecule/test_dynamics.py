"""The dynamics kernel keeps the exact distribution, at its own temperature and when heated."""

import math
from dataclasses import replace

import exact_cases
import pytest
import torch
from helpers import catalogue, seeded, starts

from fieldflow.core.runtime import CPU
from fieldflow.core.target import value_and_gradient
from fieldflow.molecule.coordinates import Coordinates

CHAINS = 20_000
BEADS = exact_cases.four_beads().system


def exact_draws(temperature):
    """The beads' coordinates are independent, so each is drawn from its own density on a grid."""
    ensemble = BEADS.system.ensemble.ladder([temperature])
    reference, generator, columns = BEADS.mechanics.coordinates.reference, seeded(1), []
    for column, reach in enumerate([math.pi, 0.8, 0.8, 0.06, 0.06, 0.06]):
        points = reference.repeat(4000, 1)
        points[:, column] += reach * torch.linspace(-1, 1, 4001)[:-1]
        chosen = torch.multinomial(
            ensemble.log_prob(points).softmax(0), CHAINS, True, generator=generator
        )
        columns.append(points[chosen, column])
    return torch.stack(columns, 1), ensemble.log_prob


def worst_drift(temperature):
    """Of the means and variances of the coordinates, in standard errors."""
    start, target = exact_draws(temperature)
    kernel = replace(BEADS.system.kernels.own(CPU)["dynamics"], step_size=0.008, leapfrog_steps=9)
    end, _ = kernel.heated(target, temperature).moved(start, 12, seeded(2))
    assert (start != end).any(1).double().mean() > 0.9, "the chains must move"
    both = torch.stack([start, end])
    both = torch.cat([both[..., :1].cos(), both[..., 1:] - start[:, 1:].mean(0)], 2)
    change = torch.cat([both, both.square()], 2).diff(dim=0)[0]
    return (change.mean(0) / change.std(0)).abs().max() * math.sqrt(CHAINS)


@pytest.mark.long
@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_exact_draws_stay_exact(temperature):
    assert worst_drift(temperature) < 4


@pytest.mark.long
def test_trap_a_test_that_keeps_the_jacobian(monkeypatch):
    log_jacobian = Coordinates.log_jacobian
    step = type(BEADS.system.kernels.own(CPU)["dynamics"]).step

    def without_it(kernel, state, generator):
        def target(points):
            return kernel.target(points) + log_jacobian(BEADS.mechanics.coordinates, points)

        doubled = replace(kernel, target=target)
        return step(doubled, doubled.start(state.position), generator)

    monkeypatch.setattr(type(BEADS.system.kernels.own(CPU)["dynamics"]), "step", without_it)
    assert worst_drift(2.5) > 8


def test_hot_dynamics_keeps_stereocentres_and_amides():
    molecule = catalogue("alanine_dipeptide")
    hot = molecule.system.ensemble.ladder([12.0]).log_prob
    kernel = replace(molecule.system.kernels.own(CPU)["dynamics"], step_size=0.0008)
    start = starts(molecule, 32)
    end, _ = kernel.heated(hot, 12.0).moved(start, 60, seeded())
    mechanics = molecule.mechanics.like(end)
    assert mechanics.stereo(mechanics.coordinates(end)).all()
    omega = molecule.system.observables.measure(end, molecule.log_prob(end))["omega_1"]
    assert 90 < omega.abs().min() < 130, "the amides should have reached their limit"
    assert value_and_gradient(molecule.log_prob, end)[1].isfinite().all()
