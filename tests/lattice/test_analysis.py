"""Autocorrelation times, users' own quantities, and what a scan's points say together."""

import csv
import math

import exact_lattices
import numpy as np
import pymbar
import pytest
from helpers import assert_agrees, catalogue, free_field
from scipy.special import ive

import fieldflow as ff
from fieldflow.core.formulas import derived_from
from fieldflow.core.observables import means_of
from fieldflow.estimation.autocorrelation import integrated_time
from fieldflow.estimation.moments import Bins
from fieldflow.estimation.multistate import Goal, Multistate, combined, error_of
from fieldflow.lattice.curves import Curve
from fieldflow.lattice.observables import BINDER
from fieldflow.lattice.scaling import critical_point, crossings

FREE = "system: {kind: phi4, shape: [4, 4], convention: standard, m2: 1, lambda: 0}\n"
QUICK = "sample: {methods: local_mcmc, draws: 16000, local_mcmc: {kernel: cluster}}\n"


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def run(folder, text, name="run"):
    (folder / "run.yaml").write_text(text)
    return ff.run(folder / "run.yaml", folder / name, quiet=True)


@pytest.mark.parametrize(("memory", "size"), [(0.0, 1), (0.9, 1), (0.9, 7), (0.5, 10)])
def test_autocorrelation_times_and_their_errors(memory, size):
    series = np.random.default_rng(0).normal(size=(60, 8, 5600))
    series[..., 1:] *= math.sqrt(1 - memory**2)
    for step in range(1, 5600):
        series[..., step] += memory * series[..., step - 1]
    bins, exact = Bins(8, 5600, size), (1 + memory) / (2 * (1 - memory))
    times = [integrated_time(bins.means([own - own.mean()]), size, own.var()) for own in series]
    pulls = np.array([time.deviation(exact) for time in times])
    assert abs(pulls.mean()) < 4 / math.sqrt(len(pulls))
    assert 0.6 < pulls.std() < 1.3
    assert max(time.error for time in times) < 0.15 * exact


@pytest.mark.long
def test_pyerrors_finds_the_same_errors_and_times():
    system = catalogue("lattice_8x8")
    chains = ff.local_mcmc(system, draws=32_000, chains=16)
    draws = ff.neural_is(system, ff.train(system, steps=60), draws=8000)
    for samples in (draws, chains):
        exported = samples.to_pyerrors()
        binder = 1 - exported["magnetization_fourth"] / (3 * exported["magnetization_squared"] ** 2)
        binder.gamma_method()
        ours = samples.estimate("binder")
        assert binder.value == pytest.approx(ours.value, abs=ours.error / 10)
        assert binder.dvalue == pytest.approx(ours.error, rel=0.2)
    (theirs,) = binder.e_tauint.values()
    assert chains.autocorrelation_time("binder").value == pytest.approx(theirs, rel=0.03)
    stuck = ff.local_mcmc(ff.Phi4Chain(sites=8), draws=1600)
    assert stuck.autocorrelation_time("magnetization").reason
    with pytest.raises(ff.InputError, match="failed their checks"):
        stuck.to_pyerrors()


@pytest.mark.long
def test_own_quantities_enter_a_scan_with_curves_between_its_points(tmp_path):
    (tmp_path / "mine.py").write_text("def square(phi):\n    return phi.square().mean((1, 2))\n")
    own = ", observables: {square: 'mine.py:square'}"
    own += ", derived: {ratio: square / magnetization_squared}}"
    results = run(tmp_path, FREE.replace("}", own) + QUICK + "scan: {m2: [0.8, 1.2, 1.8]}")
    assert results.complete
    assert (tmp_path / "run/inputs/mine.py").exists()

    def exact(m2):
        square = np.linalg.inv(exact_lattices.free_precision((4, 4), ["periodic"] * 2, m2))[0, 0]
        return {"square": square, "ratio": square * 16 * m2} | free_field((4, 4), m2)

    rows = [*rows_of(tmp_path / "run/scan.csv"), *rows_of(tmp_path / "run/curves.csv")]
    assert len(rows) == 3 + 17
    for row in rows:
        for name in ("square", "ratio", "magnetization_squared", "action_density"):
            value = exact(float(row["m2"]))[name]
            found = ff.Estimate(float(row[name]), float(row[f"{name}_error"]))
            assert_agrees(found, value, within=0.03 * value)
    times = rows_of(tmp_path / "run/points/001/autocorrelation.csv")
    assert {"ratio", "binder", "power.1"} <= {row["observable"] for row in times}
    assert "Bands are from MBAR" in (tmp_path / "run/report.html").read_text()


@pytest.mark.long
def test_each_size_has_its_own_formulas_on_its_curve(tmp_path):
    scan = "scan: {shape: [[6, 6], [3, 3]], m2: [1, 1.2]}\n"
    run(tmp_path, FREE + QUICK + scan + "estimates: [susceptibility, correlation_length]")
    rows = rows_of(tmp_path / "run/curves.csv")
    assert len(rows) == 2 * 17
    for row in rows:
        m2 = float(row["m2"])
        exact = {"susceptibility": (1 - 2 / math.pi) / m2, "correlation_length": m2**-0.5}
        for name, value in exact.items():
            found = ff.Estimate(float(row[name]), float(row[f"{name}_error"]))
            assert_agrees(found, value, within=0.02)


@pytest.mark.long
def test_an_angle_goes_to_pyerrors_as_its_cosine_and_sine():
    system = ff.Density(
        log_prob=lambda x: -4 * x[:, 0].cos(), dim=1, bounds=(-math.pi, math.pi), periodic=[0]
    )
    exported = ff.neural_is(system, ff.train(system, steps=20), draws=4000).to_pyerrors()
    assert "x.0" not in exported
    (cosine := exported["cos(x.0)"]).gamma_method()
    assert_agrees(ff.Estimate(cosine.value, cosine.dvalue), -ive(1, 4) / ive(0, 4), within=0.01)


@pytest.mark.long
def test_curves_are_withheld_where_the_points_do_not_overlap(tmp_path):
    run(tmp_path, FREE.replace("4, 4", "8, 8") + QUICK + "scan: {m2: [1, 1.2, 30, 33]}")
    given = [float(row["m2"]) for row in rows_of(tmp_path / "run/curves.csv") if row["binder"]]
    assert len(given) == 14
    assert not [m2 for m2 in given if 1.21 < m2 < 29.9]


@pytest.mark.long
def test_paired_keys_and_parameters_of_a_users_action(tmp_path):
    (tmp_path / "model.py").write_text("def action(phi, k):\n    return k * phi.square().sum(1)\n")
    results = run(
        tmp_path,
        "system: {kind: lattice, action: 'model.py:action'}\n"
        "sample: {methods: local_mcmc, draws: 6400, local_mcmc: {chains: 64}}\n"
        "scan: {shape: [[3], [5], [5]], parameters: {k: [0.5, 1.0, 1.4]}}\n"
        "paired: [shape, parameters.k]\n"
        "estimates: magnetization_squared",
    )
    assert [tuple(values.values()) for values, _ in results.points] == [
        ((3,), 0.5),
        ((5,), 1.0),
        ((5,), 1.4),
    ]
    rows = [*rows_of(tmp_path / "run/scan.csv"), *rows_of(tmp_path / "run/curves.csv")]
    assert len(rows) == 3 + 17
    for row in rows:
        found = ff.Estimate(*(float(row[f"magnetization_squared{end}"]) for end in ("", "_error")))
        assert_agrees(found, 1 / (2 * float(row["parameters.k"]) * int(row["shape"])), within=0.015)
    assert ff.resume(tmp_path / "run", quiet=True).rows() == results.rows()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FREE + "scan: {m2: [1, 2], h: [0, 1, 2]}\npaired: [m2, h]", "m2 has 2 and h has 3"),
        (FREE + "scan: {m2: [1, 2]}\npaired: [m2, h]", "two or more of the keys under scan"),
        (FREE.replace("}", ", derived: {binder: 2 * magnetization}}"), "name binder is taken"),
        (FREE.replace("}", ", derived: {x: 2 * magnetisation}}"), "magnetisation is not one of"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(ff.InputError, match=message):
        run(tmp_path, text)


@pytest.mark.parametrize(
    "formula", ["x if x else 1", "[x]", "x +", "'a' * x", "sqrt(x, x)", "1 + 2"]
)
def test_a_formula_is_only_arithmetic(formula):
    with pytest.raises(ValueError, match=r"is not a formula|is not one of|names no observable"):
        derived_from(formula, means_of("x"))


def gaussian_runs(precisions, seed):
    """Chains of independent draws of one site, with their energies."""
    rng, system = (
        np.random.default_rng(seed),
        ff.Phi4(shape=(1,), convention="standard", m2=1, lam=0),
    )
    squares = [rng.chisquare(8, (32, 100)) / precision for precision in precisions]
    chunks = ({"series/x": own, "acceptance": np.ones_like(own)} for own in squares)
    return [ff.Chains(system.system, [chunk]) for chunk in chunks], squares


@pytest.mark.long
def test_mbar_agrees_with_pymbar_and_with_the_spread_of_repeats():
    def goal(precision):
        return Goal(
            lambda chunk: precision * chunk["series/x"] / 2, lambda chunk: [chunk["series/x"]]
        )

    precisions, found = [1, 2.5, 7], []
    for seed in range(150):
        runs, squares = gaussian_runs(precisions, seed)
        states = Multistate(runs, [goal(own).energy for own in precisions], np.full(3, 3200.0))
        found.append(states.means([goal(4)])[0, 0])
    pulls = np.array([(own[0] - 8 / 4) / error_of(own) for own in found])
    assert abs(pulls.mean()) < 4 / math.sqrt(150)
    assert abs(pulls.std() - 1) < 4 / math.sqrt(300)
    x = np.ravel(squares)
    peer = pymbar.MBAR(np.outer(precisions, x) / 2, [3200] * 3).compute_expectations(x, 2 * x[None])
    assert found[-1][0] == pytest.approx(peer["mu"][0], rel=1e-6)
    assert np.mean([*map(error_of, found)]) == pytest.approx(peer["sigma"][0], rel=0.05)


def made_up_curve(side, rng, critical=0.3, nu=0.8, gamma_over_nu=1.6):
    """One that scales exactly, with noise that is the same all along it."""
    couplings = critical + np.linspace(-1, 1.3, 17) * side ** (-1 / nu)
    x = (couplings - critical) * side ** (1 / nu)
    square = side ** (gamma_over_nu - 2) * np.exp(x / 2)
    means = {
        "magnetization_squared": square,
        "magnetization_fourth": square**2 * (2 - np.tanh(x / 2)),
    }
    noisy = {}
    for index, (name, mean) in enumerate(means.items()):
        parts = 0.001 * mean[:, None] * np.stack([x * 0 + 1, x], 1)
        units = np.pad(parts, ((0, 0), (2 * index, 2 - 2 * index)))
        noisy[name] = np.column_stack([mean + parts @ rng.normal(size=2), units])
    rows = zip(noisy["magnetization_fourth"], noisy["magnetization_squared"], strict=True)
    binder = np.array([combined(BINDER.function, *row) for row in rows])
    return Curve({"shape": (side, side)}, {"g": couplings}, noisy | {"binder": binder})


@pytest.mark.long
def test_the_critical_point_of_made_up_curves_and_its_errors():
    exact = {"critical_coupling": 0.3, "critical_binder": 1 / 3, "nu": 0.8, "gamma_over_nu": 1.6}
    rng = np.random.default_rng(0)
    repeats = [crossings([made_up_curve(side, rng) for side in (8, 16, 24)]) for _ in range(60)]
    for name, value in exact.items():
        pulls = np.array([found[-1].estimates[name].deviation(value) for found in repeats])
        assert abs(pulls.mean()) < 4 / math.sqrt(60)
        assert abs(pulls.std() - 1) < 4 / math.sqrt(120)
        assert_agrees(critical_point(repeats[0])[name], value, within=0.1)
    assert "Add a third" in critical_point(repeats[0][:1])["nu"].reason
    apart = crossings([made_up_curve(8, rng), made_up_curve(16, rng, critical=0.9)])
    assert "do not cross" in apart[0].estimates["nu"].reason


@pytest.mark.long
def test_a_scan_over_sizes_finds_the_ising_exponents(tmp_path):
    results = run(
        tmp_path,
        "system: {kind: phi4, convention: hopping, lambda: 1}\n"
        "sample: {methods: local_mcmc, draws: 48000}\n"
        "scan: {shape: [[6, 6], [12, 12], [24, 24]], kappa: [0.333, 0.345]}",
    )
    exact = {"nu": (1, 0.15), "gamma_over_nu": (1.75, 0.1)}
    for name, (value, within) in exact.items():
        assert_agrees(results.analysis[name], value, within=within)
    assert len(rows_of(tmp_path / "run/crossings.csv")) == 2
    assert ff.load_run(tmp_path / "run").scan.analysis == results.analysis
    assert "Collapse" in (tmp_path / "run/report.html").read_text()
