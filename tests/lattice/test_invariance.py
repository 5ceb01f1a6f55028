"""The lattice's own kernels keep exact draws exact. Those come by rejection, on a few sites."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import seeded

import fieldflow as ff
from fieldflow.core.runtime import CPU

CHAINS = 10_000


def phi4(*shape, **keys):
    return ff.Phi4(shape=shape, convention="standard", m2=-1, lam=2, h=0.4, **keys)


def tilted(phi):
    return (0.3 * phi**6 - phi**2 - 0.4 * phi + (phi - phi.roll(1, 1)) ** 2 / 2).sum(1)


CASES = {
    "antiperiodic": (phi4(3, boundary="antiperiodic"), "cluster", 2.0),
    "open-fixed": (phi4(2, 2, boundary=("open", "fixed")), "cluster", 2.0),
    "o2": (phi4(2, components=2), "cluster", 2.0),
    "o3": (phi4(1, components=3, boundary="fixed"), "cluster", 2.0),
    "o2-antiperiodic": (phi4(2, components=2, boundary="antiperiodic"), "cluster", 2.0),
    "fixed-periodic": (phi4(2, 2, boundary=("fixed", "periodic")), "plain_hmc", 0.5),
    "own": (ff.Lattice(shape=(3,), action=tilted), "flipping", 0.6),
    "u1": (ff.U1(shape=(2, 2), beta=1), "winding", 0.8),
}


def exact_draws(system, count):
    reach, generator, found = math.pi if system.kind == "u1" else 2.6, seeded(1), []
    top = None
    while sum(map(len, found)) < count:
        points = reach * (2 * torch.rand(400_000, system.dim, generator=generator).double() - 1)
        log_prob = system.log_prob(points)
        top = top or log_prob.max() + 0.2
        assert log_prob.max() < top
        found.append(points[torch.rand(len(points), generator=generator).log() < log_prob - top])
    return torch.cat(found)[:count]


def worst_deviation(system, kernel):
    """Between moved draws and others that are exact, over every recorded observable."""
    start, others = exact_draws(system, 2 * CHAINS).chunk(2)
    end, log_prob = kernel.moved(start, 8, seeded(2))
    assert (start != end).any(1).double().mean() > 0.9, "the chains must move"
    torch.testing.assert_close(log_prob, system.log_prob(end))
    measure = system.system.observables.measure
    ours, exact = (torch.stack([*measure(x, system.log_prob(x)).values()]) for x in (end, others))
    error = ((ours.var(1) + exact.var(1)) / CHAINS).sqrt() + 1e-12
    return ((ours.mean(1) - exact.mean(1)).abs() / error).max()


@pytest.mark.parametrize("name", CASES)
def test_kernel(name):
    system, kind, step = CASES[name]
    kernel = replace(system.system.kernels.own(CPU)[kind], step_size=step)
    assert worst_deviation(system, kernel) < 4


def test_trap_clusters_that_forget_the_twist():
    system, kind, step = CASES["antiperiodic"]
    kernel = replace(system.system.kernels.own(CPU)[kind], step_size=step, action=phi4(3).action)
    assert worst_deviation(system, kernel) > 8


def test_trap_a_jump_that_only_goes_one_way():
    system, kind, step = CASES["own"]
    kernel = system.system.kernels.own(CPU)[kind]
    one_way = replace(kernel, step_size=step, jump=lambda x, _: x * x.sum(1, keepdim=True).sign())
    assert worst_deviation(system, one_way) > 8
