"""Users' own actions: what is found in them, and the answers that they give."""

import exact_lattices
import numpy as np
import pytest
import torch
from helpers import assert_agrees, catalogue, reference, seeded

import fieldflow as ff

MODEL = """
def action(phi, m2, lam):
    links = sum((phi.roll(1, axis) - phi) ** 2 for axis in (1, 2))
    return (links + m2 * phi**2 + lam * phi**4).sum((1, 2))
"""
SPATIAL = [
    "shift along axis 0",
    "shift along axis 1",
    "reflection of axis 0",
    "reflection of axis 1",
]
SWAP, MIRROR = "swap of axes 0 and 1", "Z2 symmetry"
DISORDER = torch.rand(6, 6, generator=seeded()).double()


def with_term(term):
    def action(phi):
        links = sum((phi.roll(1, axis) - phi) ** 2 for axis in (1, 2))
        return (links - 2 * phi**2 + phi**4 + term(phi)).sum((1, 2))

    return ff.Lattice(shape=(6, 6), action=action)


@pytest.mark.parametrize(
    ("term", "symmetries"),
    [
        (lambda phi: phi**6, [MIRROR, *SPATIAL, SWAP]),
        (lambda phi: 1e-5 * phi, [*SPATIAL, SWAP]),
        (lambda phi: 0.1 * phi * phi.roll(1, 1), [MIRROR, *SPATIAL]),
        (lambda phi: 0.1 * phi * phi.roll((1, 1), (1, 2)), [MIRROR, *SPATIAL[:2], SWAP]),
        (lambda phi: DISORDER * phi**2, [MIRROR]),
        (lambda phi: DISORDER * phi, []),
    ],
)
def test_only_true_symmetries_are_found(term, symmetries):
    assert list(with_term(term).action.symmetries) == symmetries


@pytest.mark.parametrize("boundary", ["periodic", "antiperiodic", "fixed", "open"])
def test_boundaries_and_spectrum_are_those_of_the_built_in_action(boundary):
    known = ff.Phi4(
        shape=(7, 4), convention="albergo", m2=-4, lam=6, boundary=(boundary, "periodic")
    )
    found = ff.Lattice(shape=(7, 4), action=known.action).action
    assert found.grid == known.action.grid
    assert found.is_uniform == known.action.is_uniform
    kinetic = known.action.kinetic
    torch.testing.assert_close(found.kinetic, kinetic - kinetic.min(), atol=0.01, rtol=0)
    torch.testing.assert_close(found.free_spectrum, known.action.free_spectrum, atol=0, rtol=0.25)


def test_walkers_start_in_each_of_three_wells():
    system = ff.Lattice(
        shape=(4, 4), action=lambda phi: (20 * phi**2 * (phi**2 - 4) ** 2).sum((1, 2))
    )
    assert sorted(system.action.wells) == pytest.approx([-2, 0, 2], abs=0.08)


@pytest.mark.long
def test_wells_that_are_not_mirror_images_are_both_weighed():
    """By the symmetry phi -> 3 - phi, which is not among those that are tried, m averages 1.5."""

    def action(phi):
        links = sum((phi.roll(1, axis) - phi) ** 2 for axis in (1, 2))
        return (links + phi**2 * (phi - 3) ** 2).sum((1, 2))

    system = ff.Lattice(shape=(4, 4), action=action)
    draws = ff.neural_is(system, ff.train(system, steps=300), draws=20_000)
    assert_agrees(draws.estimate("magnetization"), 1.5, within=0.03)


@pytest.mark.long
def test_there_is_no_correlation_length_along_an_axis_that_is_not_periodic():
    known = ff.Phi4(shape=(6, 2), convention="standard", m2=1, lam=0, boundary=("open", "periodic"))
    chains = ff.local_mcmc(ff.Lattice(shape=(6, 2), action=known.action), draws=6400, chains=64)
    assert "no correlator in time" in chains.estimate("correlation_length").reason
    assert_agrees(chains.estimate("magnetization_squared"), 1 / 12, within=0.005)


@pytest.mark.long
def test_a_gaussian_with_no_symmetry_at_all():
    """Anisotropy, a diagonal link, random masses and a field."""
    sites = torch.eye(20).double().view(20, 5, 4)
    precision = exact_lattices.free_precision((5, 4), ("periodic", "open"), 0.2)
    diagonal = (sites - sites.roll((1, 1), (1, 2))).flatten(1).numpy()
    precision += 0.4 * diagonal @ diagonal.T + np.diag(DISORDER.flatten()[:20])
    matrix = torch.from_numpy(precision)

    def action(phi):
        return (phi.flatten(1) @ matrix * phi.flatten(1)).sum(1) / 2 - 0.1 * phi.sum((1, 2))

    system = ff.Lattice(shape=(5, 4), action=action)
    draws = ff.neural_is(system, ff.train(system, steps=100), draws=20_000)
    chains = ff.local_mcmc(system, draws=16_000, chains=64)
    for name, value in exact_lattices.gaussian(precision, h=0.1).items():
        for samples in [draws] if name == "log_z" else [draws, chains]:
            assert_agrees(samples.estimate(name), value, within=0.01)
    assert_agrees(draws.estimate("schwinger_dyson"), 1, within=0.01)


@pytest.mark.long
def test_a_run_gives_what_phi4_does_and_is_read_without_running_the_code(tmp_path):
    known = catalogue("lattice_8x8")
    (tmp_path / "model.py").write_text(MODEL + f"\nopen({str(tmp_path / 'ran')!r}, 'a').close()\n")
    (tmp_path / "run.yaml").write_text(
        "system: {kind: lattice, shape: [8, 8], action: 'model.py:action',\n"
        f"  parameters: {{m2: -4, lam: {known.lam}}}}}\n"
        "train: {steps: 150}\n"
        "sample: {methods: [neural_is, flow_mcmc], draws: 20000}"
    )
    results = ff.run(tmp_path / "run.yaml", tmp_path / "run", quiet=True)
    assert results.flow.ess > 0.8
    assert results.quantities == list(known.quantities)
    for name, value in reference("lattice_8x8").items():
        assert_agrees(results.estimates[name], *value, within=0.03)

    (tmp_path / "ran").unlink()
    run = ff.load_run(tmp_path / "run")
    draws = run.samples["neural_is"]
    assert draws.estimates() == results.methods["neural_is"].estimates
    assert draws.estimate("correlation_length").error < 0.03
    assert "Configurations" in ff.write_report(tmp_path / "run").read_text()
    assert not (tmp_path / "ran").exists()

    nearby = known.model_copy(update={"lam": known.lam + 0.3})
    moved, chains = ff.reweight(draws, lam=nearby.lam), ff.local_mcmc(nearby)
    for name in ("magnetization_squared", "action_density", "schwinger_dyson"):
        other = chains.estimate(name)
        assert_agrees(moved.estimate(name), other.value, other.error, within=0.005)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda phi: -(phi**4).sum((1, 2)), "It must give S and not -S"),
        (lambda phi: ((phi - phi.roll(1, 1)) ** 2).sum((1, 2)), "the whole field grows"),
        (lambda phi: (phi**2).sum(1), "one real number for each"),
        (lambda phi: (phi**2 + phi * phi.roll(1, 0)).sum((1, 2)), "depends on the others"),
        (lambda phi: np.sum(np.asarray(phi) ** 2, (1, 2)), "Write it in torch"),
        (lambda phi: (phi**2 - phi.log()).sum((1, 2)), "finite everywhere"),
        (lambda phi, mass: (mass * phi**2).sum((1, 2)), "missing 1 required .* 'mass'"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ff.InputError, match=message):
        ff.train(ff.Lattice(shape=(4, 4), action=action), steps=0)


def antiferromagnet(phi):
    """Its uniform well at zero is metastable, and the staggered ones hold 98% of Z."""
    return (2 * (phi + phi.roll(1, 1)) ** 2 + phi**2 * (phi**2 - 4) ** 2 / 2 - phi**2 / 4).sum(1)


def test_staggered_wells_count_only_if_they_compete():
    (well,) = ff.Lattice(shape=(8,), action=antiferromagnet).action.staggered_wells
    assert well.tolist() == pytest.approx([2, -2] * 4, rel=0.05)
    assert not with_term(lambda phi: -20 * phi**2).action.staggered_wells


@pytest.mark.long
def test_a_staggered_phase_behind_a_barrier_is_weighed():
    x, step = np.linspace(-3, 3, 601, retstep=True)
    pairs = torch.cartesian_prod(*[torch.tensor(x)] * 2)  # a ring of two has each link twice
    transfer = step * np.exp(-antiferromagnet(pairs).numpy() / 2).reshape(len(x), -1)
    system = ff.Lattice(shape=(8,), action=antiferromagnet)
    draws = ff.neural_is(system, ff.train(system, steps=400), draws=20_000)
    exact = np.log((np.linalg.eigvalsh(transfer) ** 8).sum())
    assert_agrees(draws.estimate("log_z"), exact, within=0.02)
