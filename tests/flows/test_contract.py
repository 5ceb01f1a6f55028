"""What every flow must satisfy, with random weights."""

import copy
import math
from pkgutil import resolve_name

import normflows as nf
import pytest
import torch
from helpers import catalogue, random_flow, seeded
from made_up_rings import beads

import fieldflow as ff
from fieldflow.flows.storage import known_parts
from fieldflow.lattice.gauge.links import gauge_transformed, plaquettes
from fieldflow.lattice.layers.basis import Basis


def lattice(*shape, walls=False, **keys):
    return ff.Phi4(shape=shape, convention="albergo", m2=-4, lam=5, walls=walls, **keys)


SYSTEMS = {
    "chain-1": ff.Phi4Chain(sites=1),
    "chain-5": ff.Phi4Chain(sites=5),
    "chain-70": ff.Phi4Chain(sites=70),
    "chain-30-tilted": ff.Phi4Chain(sites=30, b=0.02),
    "1": lattice(1),
    "66": lattice(66),
    "8x8": lattice(8, 8),
    "16x6": lattice(16, 6),
    "5x6": lattice(5, 6),
    "7x3": lattice(7, 3),
    "4x1": lattice(4, 1),
    "6x4-tilted": lattice(6, 4, h=0.1),
    "16x16": lattice(16, 16),
    "13x20-tilted": lattice(13, 20, h=0.1),
    "6x2x4": lattice(6, 2, 4),
    "2x3x2x4": lattice(2, 3, 2, 4),
}
PERIODIC = [name for name in SYSTEMS if not name.startswith("chain")]
SYSTEMS |= {
    "open-fixed": lattice(5, 6, boundary=("open", "fixed")),
    "twisted": lattice(18, 15, boundary=("antiperiodic", "open")),
    "o2": lattice(4, 3, components=2),
    "o3-large": lattice(10, 9, components=3, boundary=("periodic", "antiperiodic")),
    "o2-tilted": lattice(4, 4, components=2, h=0.3, boundary="fixed"),
    "own": ff.Lattice(shape=(6, 4), action=lambda phi: (phi**6 + phi * phi.roll(1, 1)).sum((1, 2))),
    "walls-chain": ff.Phi4Chain(sites=20, a=0.1, beta=4),
    "walls-ring": lattice(3, 13, walls=True),
    "walls-twisted": lattice(12, 2, walls=True, boundary=("antiperiodic", "periodic")),
    "walls-open-tilted": lattice(11, walls=True, boundary="open", h=0.05),
}
SYMMETRIC = [name for name in SYSTEMS if not name.endswith("tilted")]
GAUGE = {
    "u1-2x2": ff.U1(shape=(2, 2), beta=1),
    "u1-16x16": ff.U1(shape=(16, 16), beta=7),
    "u1-own": ff.U1(shape=(5, 3), action=lambda links: -2 * plaquettes(links).cos().sum((1, 2))),
}
SYSTEMS |= GAUGE
SYSTEMS["molecule"] = catalogue("alanine_dipeptide")
SYSTEMS["ring"] = beads()
SYSTEMS["generic"] = ff.Banana(dim=4)
SYSTEMS["funnel"] = ff.Funnel(dim=3, beta=2)
SYSTEMS["mixture"] = ff.GaussianMixture(dim=2, separation=8)
SYSTEMS["torus"] = ff.Density(
    log_prob=lambda x: 3 * x[:, 1:].cos().sum(1) - x[:, 0] ** 2,
    dim=7,
    bounds=[(None, None), *[(0, 2 * torch.pi)] * 6],
    periodic=range(1, 7),
)
SYSTEMS["product"] = ff.Density(log_prob=lambda x: (4 * x**2 - x**4).sum(1), dim=6)


def case(name, count=8):
    flow = random_flow(SYSTEMS[name], spread=0.05 if name == "generic" else 0.2)
    return flow, flow.base.sample(count, seeded(1)).detach()


@pytest.mark.long
def test_the_cases_cover_every_part():
    flows = [random_flow(SYSTEMS[name]) for name in SYSTEMS]
    seen = {type(part) for flow in flows for part in (flow.base, *flow.bijection.layers)}
    assert seen == set(map(resolve_name, known_parts().values()))


@pytest.mark.parametrize("name", SYSTEMS)
def test_inverse(name):
    flow, z = case(name, 64)
    x, log_det = flow.bijection(z)
    back, inverse_log_det = flow.bijection.inverse(x)
    torch.testing.assert_close(back, z, atol=1e-8, rtol=0)
    torch.testing.assert_close(inverse_log_det, -log_det, atol=1e-7, rtol=0)
    torch.testing.assert_close(flow.log_prob(x), flow(z)[1], atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", SYSTEMS)
def test_log_determinant_matches_autograd(name):
    flow, z = case(name, 3)
    for direction, points in ((flow.bijection, z), (flow.bijection.inverse, flow(z)[0].detach())):
        jacobian = torch.autograd.functional.jacobian(lambda p, f=direction: f(p)[0].sum(0), points)
        expected = jacobian.transpose(0, 1).slogdet().logabsdet
        torch.testing.assert_close(direction(points)[1], expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", [name for name in SYSTEMS if name.startswith(("walls", "u1"))])
def test_far_tails_of_flows_that_pass_through_probabilities(name):
    """Beyond eight standard deviations those round to 0 or 1, so only the density must hold."""
    flow, z = case(name)
    z *= torch.logspace(0.5, 3, len(z))[:, None]
    for dtype in (torch.float64, torch.float32):
        assert flow.to(dtype)(z.to(dtype))[0].isfinite().all()
        assert flow.log_prob(z.to(dtype)).isfinite().all()


@pytest.mark.parametrize("name", [n for n in SYSTEMS if not n.startswith(("walls", "u1"))])
def test_tails(name):
    flow, z = case(name)
    angles = (
        flow.bijection.layers[0].count if name in ("molecule", "ring") else 0
    )  # a circle has no tails
    z[:, angles:] *= torch.logspace(0.5, 1.3, len(z))[:, None]
    x, _ = flow.bijection(z)
    torch.testing.assert_close(flow.bijection.inverse(x)[0], z, atol=1e-4, rtol=1e-4)
    assert flow.float().log_prob((1 if name == "funnel" else 1000) * z.float()).isfinite().all()


@pytest.mark.parametrize("name", SYMMETRIC)
def test_z2_equivariance(name):
    flow, z = case(name)
    (x, log_q), (mirrored, mirrored_log_q) = flow(z), flow(-z)
    torch.testing.assert_close(mirrored, -x, atol=1e-10, rtol=0)
    torch.testing.assert_close(mirrored_log_q, log_q, atol=1e-10, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("name", ["o2", "o3-large"])
def test_rotation_equivariance(name):
    (flow, z), count = case(name), SYSTEMS[name].components
    rotation = torch.linalg.qr(torch.randn(count, count, generator=seeded()).double()).Q

    def rotated(points):
        return (points.unflatten(1, (-1, count)) @ rotation).flatten(1)

    (x, log_q), (moved, moved_log_q) = flow(z), flow(rotated(z))
    torch.testing.assert_close(moved, rotated(x), atol=1e-10, rtol=0)
    torch.testing.assert_close(moved_log_q, log_q, atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", GAUGE)
def test_gauge_invariance_of_the_density(name):
    flow, z = case(name)
    x, log_q = flow(z)
    links = SYSTEMS[name].system.space.configurations(x)
    phases = 9 * torch.randn(links[:, 0].shape, generator=seeded()).double()
    moved = gauge_transformed(links, phases).flatten(1)
    torch.testing.assert_close(flow.log_prob(moved), log_q, atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", PERIODIC)
def test_translation_equivariance_under_the_stated_shifts(name):
    system = SYSTEMS[name]
    flow, z = case(name)
    basis = Basis(system.shape, periodic=True)
    x, log_q = flow(z)
    for axis, step in enumerate(system.flow_shifts):

        def shifted(points, axis=axis, step=step):
            return system.system.space.configurations(points).roll(step, axis + 1).flatten(1)

        moved, moved_log_q = flow(basis(shifted(basis(z)[0]))[0])
        torch.testing.assert_close(moved, shifted(x), atol=1e-8, rtol=0)
        torch.testing.assert_close(moved_log_q, log_q, atol=1e-8, rtol=0)


def test_stated_shifts():
    assert lattice(14, 8).flow_shifts == (2, 2)
    assert lattice(16, 5, 2).flow_shifts == (4, 5, 2)
    assert lattice(32, 32).flow_shifts == (32, 32)


def assert_mean_is_one(log_ratio):
    ratio = log_ratio.detach().exp()
    assert abs(ratio.mean() - 1) < 4 * ratio.std() / math.sqrt(len(ratio)) < 0.01


def test_a_tilted_base_draws_from_its_own_density():
    base = random_flow(SYSTEMS["chain-30-tilted"]).base
    base.tilt.data.fill_(0.2)
    z = base.sample(100_000, seeded())
    assert_mean_is_one(-0.5 * (z.square().sum(1) + 30 * math.log(2 * math.pi)) - base.log_prob(z))


@pytest.mark.slow
@torch.no_grad()
def test_a_mixture_draws_from_its_own_density():
    points, log_q = random_flow(SYSTEMS["mixture"], spread=0.03).sample(100_000, seeded())
    assert_mean_is_one(SYSTEMS["mixture"].log_prob(points) - log_q)


@pytest.mark.long
@torch.no_grad()
def test_a_product_draws_from_its_own_density():
    base = random_flow(SYSTEMS["product"], spread=0.1).base
    z, narrower = base.sample(200_000, seeded()), copy.deepcopy(base)
    narrower.log_widths -= 0.1
    narrower.logits[:, ::2] += 0.3
    assert_mean_is_one(narrower.log_prob(z) - base.log_prob(z))


@pytest.mark.parametrize("name", ["chain-5", "8x8"])
def test_layers_work_in_a_normflows_model(name):
    flow, z = case(name)
    base = nf.distributions.DiagGaussian(flow.dim, trainable=False)
    model = nf.NormalizingFlow(base, list(flow.bijection.layers)).double()
    x, log_q = flow(z)
    torch.testing.assert_close(model.log_prob(x), log_q, atol=1e-7, rtol=0)


@pytest.mark.slow
def test_storage_grows_as_the_volume():
    for system in (ff.Phi4Chain(sites=4096), lattice(4096), lattice(64, 64)):
        flow = random_flow(system)
        assert max(t.numel() for t in (*flow.parameters(), *flow.buffers())) < 20 * system.dim


@pytest.mark.slow
def test_compiled_passes_match_eager_ones():
    flow, z = case("4x1")
    points = flow(z)[0].detach().requires_grad_()
    inputs = [points, *(weight for weight in flow.parameters() if weight.requires_grad)]
    traced = torch.compile(flow.log_prob, backend="aot_eager", fullgraph=True)
    eager, compiled = (
        torch.autograd.grad(f(points).sum(), inputs) for f in (flow.log_prob, traced)
    )
    torch.testing.assert_close(compiled, eager)
