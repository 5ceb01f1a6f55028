"""The compiled couplings and action, against the same in torch."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from helpers import seeded

import fieldflow as ff
from fieldflow.core.target import value_and_gradient
from fieldflow.lattice.layers.coupling import CheckerboardCoupling, DenseCoupling

LAYERS = {
    "dense": lambda: (DenseCoupling([1, 2, 5], [0, 3, 4, 6], 7, tilted=True), 8),
    "periodic": lambda: (CheckerboardCoupling((12, 8), 1, 5, 6, tilted=False), 96),
    "odd side": lambda: (CheckerboardCoupling((5, 3), 0, 5, 4, tilted=True), 15),
    "edges": lambda: (
        CheckerboardCoupling((6, 4), 0, 5, 3, True, False, boundaries=("fixed", "antiperiodic")),
        24,
    ),
}
COUPLINGS = {"convention": "hopping", "kappa": 0.2, "lam": 0.7, "h": 0.3}
SYSTEMS = [
    ff.Phi4Chain(sites=1),
    ff.Phi4Chain(sites=37, b=0.1),
    ff.Phi4(shape=(3, 1, 2), **COUPLINGS),
    ff.Phi4(shape=(4, 2, 3), boundary=("open", "antiperiodic", "fixed"), **COUPLINGS),
    ff.Phi4(shape=(5, 4), components=3, boundary=("fixed", "periodic"), **COUPLINGS),
]


@contextmanager
def in_torch():
    with (
        patch("fieldflow.lattice.layers.coupling.suits_loops", return_value=False),
        patch("fieldflow.lattice.action.suits_loops", return_value=False),
    ):
        yield


def scrambled(layer):
    for seed, weight in enumerate(layer.parameters()):
        weight.data += 0.5 * torch.randn(weight.shape, generator=seeded(seed))
    return layer


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("direction", ["forward", "inverse"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_coupling_and_all_its_gradients(name, direction, threads):
    layer, dim = LAYERS[name]()
    layer = scrambled(layer).double()
    points, mix = 2 * torch.randn(2, 421, dim, dtype=torch.float64, generator=seeded())
    inputs = [points.requires_grad_(), *(w for w in layer.parameters() if w.requires_grad)]

    def results():
        moved, log_det = getattr(layer, direction)(points)
        loss = (moved * mix).sum() + log_det @ mix[:, 0]
        return moved, log_det, *torch.autograd.grad(loss, inputs)

    with patch("torch.get_num_threads", return_value=threads):
        found = results()
    with in_torch():
        torch.testing.assert_close(found, results(), rtol=1e-9, atol=1e-9)


def test_rounding_does_not_add_up_over_the_sites():
    """The loops use series and approximate divisions. A bias in those would shift log Z."""
    layer = scrambled(CheckerboardCoupling((64, 64), 0, 5, 8, tilted=False))
    points = torch.randn(256, 4096, generator=seeded())
    found = layer(points)[1]
    with in_torch():
        errors = found - layer.double()(points.double())[1]
    assert abs(errors.mean()) < 2048 * torch.finfo(torch.float32).eps / 2


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_action_its_terms_and_its_force(system):
    points = torch.randn(21, system.dim, dtype=torch.float64, generator=seeded())

    def results():
        return *value_and_gradient(system.log_prob, points), system.action.terms(points)

    found = results()
    with in_torch():
        torch.testing.assert_close(found, results(), rtol=1e-12, atol=1e-10)


def test_second_derivatives_are_refused_and_not_taken_as_zero():
    layer, dim = LAYERS["dense"]()
    for function in (lambda x: layer(x)[1], ff.Phi4Chain(sites=dim).log_prob):
        with pytest.raises(RuntimeError, match="first derivatives only"):
            torch.autograd.functional.hessian(lambda x, f=function: f(x).sum(), torch.ones(1, dim))


def test_torch_func_goes_round_the_loops():
    system, point = ff.Phi4Chain(sites=3), torch.zeros(3, dtype=torch.float64)
    hessian = torch.func.hessian(lambda x: system.log_prob(x[None])[0])(point)
    assert hessian[0, 1] == pytest.approx(system.action.stiffness)


def test_points_of_the_wrong_size_are_refused():
    layer, dim = LAYERS["periodic"]()
    with pytest.raises(IndexError, match="needs 96 coordinates"):
        layer(torch.zeros(4, dim - 1))
    with pytest.raises(RuntimeError, match="shape"):
        SYSTEMS[-1].action(torch.zeros(4, 5, 4))
