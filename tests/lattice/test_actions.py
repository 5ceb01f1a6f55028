import numpy as np
import pytest
import torch
from helpers import seeded, starts

import fieldflow as ff
from fieldflow.lattice.kernels import Cluster
from fieldflow.lattice.layers.basis import Basis


def fields(system):
    points = torch.randn(4, system.dim, dtype=torch.float64, generator=seeded())
    return points, system.system.space.configurations(points).numpy()


@pytest.mark.parametrize("sites", [1, 2, 9])
def test_chain_action_as_defined(sites):
    a, b, beta = 0.3, 0.07, 4.0
    system = ff.Phi4Chain(sites=sites, a=a, b=b, beta=beta)
    points, phi = fields(system)
    links = (np.diff(np.pad(phi, [(0, 0), (1, 1)])) ** 2).sum(1)
    potential = ((1 - phi**2) ** 2 / 4 + b * phi).sum(1)
    action = beta * (a * sites / 2 * links + potential / (a * sites))
    np.testing.assert_allclose(system.log_prob(points), -action, rtol=1e-12)


@pytest.mark.parametrize("shape", [(1,), (7,), (2, 5), (3, 1, 4), (2, 3, 2, 3)])
@pytest.mark.parametrize("convention", ["albergo", "hopping", "standard"])
def test_periodic_action_as_defined(shape, convention):
    dims, lam, h = len(shape), 0.6, 0.2
    keys, (j, a, b) = {
        "albergo": ({"m2": -1.5}, (2, 2 * dims - 1.5, lam)),
        "hopping": ({"kappa": 0.3}, (0.6, 1 - 2 * lam, lam)),
        "standard": ({"m2": -1.5}, (1, dims - 0.75, lam / 4)),
    }[convention]
    system = ff.Phi4(shape=shape, convention=convention, lam=lam, h=h, **keys)
    points, phi = fields(system)
    hopping = sum(phi * np.roll(phi, -1, axis + 1) for axis in range(dims))
    action = (-j * hopping + a * phi**2 + b * phi**4 - h * phi).reshape(4, -1).sum(1)
    np.testing.assert_allclose(system.log_prob(points), -action, rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "periodic"), [((5,), False), ((70,), False), ((70,), True), ((4, 3, 2), True)]
)
def test_basis_diagonalises_the_laplacian(shape, periodic):
    basis = Basis(shape, periodic)
    identity = torch.eye(int(np.prod(shape)), dtype=torch.float64)
    modes = basis(identity)[0]
    torch.testing.assert_close(modes @ modes.T, identity)
    waves = modes.reshape(-1, *shape)
    if periodic:
        links = torch.cat([(waves.roll(1, a + 1) - waves).flatten(1) for a in range(len(shape))], 1)
    else:
        links = torch.nn.functional.pad(waves, (1, 1)).diff()
    torch.testing.assert_close(links @ links.T, basis.laplacian().diag())


@pytest.mark.parametrize(
    "system",
    [
        ff.Phi4Chain(sites=3, beta=1, b=0.2),
        ff.Phi4(shape=(2, 3), convention="hopping", kappa=0.1, lam=1, h=0.2),
    ],
)
def test_cluster_flips_sample_the_signs(system):
    sizes = torch.linspace(0.6, 1.2, system.dim, dtype=torch.float64)
    every = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * system.dim) * sizes
    exact = system.log_prob(every).softmax(0)
    flips = Cluster(system.log_prob, step_size=0.0, action=system.action, updates=15)
    drawn = flips.step(flips.start(sizes.expand(40_000, -1)), seeded())[0].position
    shares = (drawn[:, None] == every).all(2).double().mean(0)
    assert ((shares - exact) / (exact / len(drawn)).sqrt()).abs().max() < 4


def test_float32_action_is_accurate_on_a_long_chain():
    system = ff.Phi4Chain(sites=16_384)
    points = starts(system, 4).float()
    assert (system.log_prob(points) - system.log_prob(points.double())).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"convention": "albergo", "m2": 1, "lam": -1}, "cannot be normalised"),
        ({"convention": "standard", "m2": 0, "lam": 0}, "m2 > 0"),
        ({"convention": "hopping", "kappa": 0.25, "lam": 0}, "kappa < 0.25"),
        ({"convention": "hopping", "kappa": -0.1, "lam": 1}, "kappa is negative"),
        ({"convention": "hopping", "m2": 1, "lam": 1}, "takes kappa"),
        ({"convention": "albergo", "m2": 1, "kappa": 1, "lam": 1}, "no kappa"),
    ],
)
def test_bad_couplings_are_refused(keys, cause):
    with pytest.raises(ValueError, match=cause):
        ff.Phi4(shape=(4, 4), **keys)


def test_a_changed_copy_has_its_own_action():
    copy = ff.Phi4Chain(sites=4).model_copy(update={"b": 0.5})
    assert copy.action == ff.Phi4Chain(sites=4, b=0.5).action
