"""Boundaries, vector fields and domain walls, against exact values and flow-free chains."""

import pickle

import exact_lattices
import numpy as np
import pytest
import torch
from helpers import assert_agrees, catalogue, reference, seeded, slow

import fieldflow as ff
from fieldflow.core.estimate import Withheld

FREE = [
    ((5, 4), ("antiperiodic", "open"), 1, 0.0),
    ((4, 3), ("fixed", "periodic"), 1, 0.1),
    ((4, 4), ("periodic", "periodic"), 2, 0.0),
    ((3, 4), ("open", "periodic"), 4, 0.4),
]


def free(shape, boundary, components=1, h=0.0, m2=0.5):
    keys = {"boundary": boundary, "components": components, "h": h}
    return ff.Phi4(shape=shape, convention="standard", m2=m2, lam=0, **keys)


@pytest.mark.parametrize("boundary", ["periodic", "antiperiodic", "fixed", "open"])
@pytest.mark.parametrize("side", [2, 5, 70])
def test_the_action_and_its_modes_for_each_boundary(boundary, side):
    system = free((side, 3), (boundary, "periodic"))
    matrix = torch.from_numpy(exact_lattices.free_precision(system.shape, system.boundary, 0.5))
    points = torch.randn(4, system.dim, generator=seeded()).double()
    torch.testing.assert_close(system.log_prob(points), -(points @ matrix * points).sum(1) / 2)
    basis = system.action.grid.basis()
    modes = basis(torch.eye(system.dim).double())[0]
    torch.testing.assert_close(modes @ matrix @ modes.T, (system.action.kinetic + 0.5).diag())
    torch.testing.assert_close(basis.inverse(modes)[0], torch.eye(system.dim).double())


@pytest.mark.long
@pytest.mark.parametrize(("shape", "boundary", "components", "h"), FREE)
def test_free_fields(shape, boundary, components, h):
    system = free(shape, boundary, components, h)
    exact = exact_lattices.gaussian(
        exact_lattices.free_precision(shape, boundary, 0.5), components, h
    )
    draws = ff.neural_is(system, ff.train(system, steps=40), draws=20_000)
    chains = ff.local_mcmc(system, kernel="cluster", draws=32_000)
    for name, value in exact.items():
        for samples in [draws] if name == "log_z" else [draws, chains]:
            assert_agrees(samples.estimate(name), value, within=0.015)


def test_longitudinal_and_transverse_correlators_of_a_free_field():
    chains = ff.local_mcmc(free((6, 3), "periodic", 3, h=0.5), kernel="cluster", draws=32_000)
    structure = 1 / (0.5 + 2 - 2 * np.cos(2 * np.pi * np.arange(6) / 6))
    for time, exact in enumerate(np.fft.ifft(structure).real[:4]):
        for part, factor in {"longitudinal_": 1, "transverse_": 1, "": 3}.items():
            assert_agrees(chains.estimate(f"{part}correlator.{time}"), factor * exact, within=0.02)
    assert_agrees(chains.estimate("transverse_pole_mass"), np.arccosh(1.25), within=0.01)


def test_reweighting_does_not_mix_up_the_two_meanings_of_longitudinal():
    moved = ff.reweight(
        ff.local_mcmc(free((4, 4), "periodic", 2), kernel="cluster", draws=8000), h=0.02
    )
    assert_agrees(moved.estimate("magnetization"), 0.04, within=0.01)
    with pytest.raises(ff.InputError, match="was not recorded"):
        moved.estimate("transverse_structure_factor.0")


@pytest.mark.long
def test_an_interacting_vector_field_agrees_with_clusters():
    system = ff.Phi4(shape=(4, 4), convention="albergo", m2=-4, lam=3, components=3)
    draws = ff.neural_is(system, ff.train(system, steps=120), draws=30_000)
    chains = ff.local_mcmc(system, draws=64_000)
    assert "delta_f.minus" not in system.quantities
    for name in (
        "abs_magnetization",
        "binder",
        "longitudinal_correlator.1",
        "transverse_correlator.0",
    ):
        other = chains.estimate(name)
        assert other.error < 0.003
        assert_agrees(draws.estimate(name), other.value, other.error, within=0.003)
    for samples in (draws, chains):
        assert_agrees(samples.estimate("schwinger_dyson"), 1, within=0.005)


def test_only_fields_with_walls_get_them():
    assert catalogue("chain_64_tilted").domains is None
    assert catalogue("lattice_16x8_broken").domains is None
    assert catalogue("lattice_32x4").domains.umbrella is None
    assert catalogue("chain_64_steep").domains.umbrella is not None
    assert pickle.loads(pickle.dumps(catalogue("lattice_32x4").system)).dim == 128


@pytest.mark.long
@pytest.mark.parametrize(
    ("system", "steps"),
    [
        (ff.Phi4Chain(sites=16, a=0.08, beta=4), 150),
        slow(ff.Phi4Chain(sites=128, a=0.02, beta=8), 1000),
        slow(ff.Phi4Chain(sites=64, b=0.1), 1000),
        slow(ff.Phi4Chain(sites=45, a=0.07, beta=12, b=-0.12), 1000),
    ],
)
def test_chains_with_kinks_agree_with_the_transfer_matrix(system, steps):
    flow = ff.train(system, steps=steps)
    assert flow.record.ess > 0.6
    draws = ff.neural_is(system, flow, draws=50_000)
    for name, value in exact_lattices.chain(system.sites, system.a, system.beta, system.b).items():
        assert_agrees(
            draws.estimate(name), value, within=0.15 if name == "susceptibility" else 0.03
        )


@pytest.mark.slow
def test_the_flow_alone_gives_the_susceptibility_of_a_strip():
    system = catalogue("lattice_32x4")
    draws = ff.neural_is(system, ff.train(system, steps=600), draws=100_000)
    for name, known in reference("lattice_32x4").items():
        assert_agrees(draws.estimate(name), *known, within=0.1)


@pytest.mark.long
def test_the_interface_tension_of_a_ring(tmp_path):
    (config := tmp_path / "ring.yaml").write_text(
        "system: {kind: phi4, shape: [8], convention: standard, m2: -1.5, lambda: 0.6}\n"
        "train: {steps: 150}\n"
        "sample: {methods: neural_is, draws: 20000}\n"
        "estimates: interface_tension"
    )
    periodic, twisted = (exact_lattices.ring_log_z(8, -1.5, 0.6, sign) for sign in (1, -1))
    for name in ("periodic", "antiperiodic"):
        results = ff.run(config, tmp_path / name, [f"system.boundary={name}"], quiet=True)
        exact = np.log(8 / np.arctanh(np.exp(twisted - periodic)))
        assert_agrees(results.estimates["interface_tension"], exact, within=0.01)


def test_the_interface_tension_does_not_depend_on_how_many_walls_fit():
    """The longest ring holds several, so a wall's cost is there far below 1 kT."""
    found = []
    for length in (16, 24, 32):
        ring = ff.Phi4(shape=(length,), convention="standard", m2=-1.5, lam=0.6)
        tension = ring.comparisons()["interface_tension"].corrected
        log_z = [exact_lattices.ring_log_z(length, -1.5, 0.6, sign) for sign in (1, -1)]
        found.append(tension(log_z[1] - log_z[0]))
    assert log_z[0] - log_z[1] < 0.5
    assert found == pytest.approx([found[0]] * 3, abs=1e-6)
    with pytest.raises(Withheld, match="no interface"):
        tension(0.01)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"boundary": ("open",)}, "one for all the axes, or 2"),
        ({"shape": (1, 4), "boundary": "antiperiodic"}, "2 to 2048 sites"),
        ({"components": 2, "walls": True}, "several components has none"),
        ({"lam": 0, "m2": 0, "boundary": "open"}, "cannot be normalised"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(ValueError, match=message):
        ff.Phi4(**{"shape": (4, 4), "convention": "standard", "m2": 1, "lam": 1} | keys)
