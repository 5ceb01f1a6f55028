"""Estimators on synthetic draws whose answers are known."""

import itertools
import math
from dataclasses import astuple, replace

import numpy as np
import pyerrors
import pytest
from arviz_stats.base import array_stats
from helpers import assert_agrees
from scipy.signal import lfilter
from scipy.stats import norm

import fieldflow as ff
from fieldflow.core.estimate import Withheld
from fieldflow.estimation.pooled import pool
from fieldflow.estimation.propagation import linearise
from fieldflow.estimation.weights import Weights
from fieldflow.lattice.correlations import correlation_estimates

SYSTEM = ff.Phi4Chain(sites=1).system


def chunks_of(x, notes, cuts=(), **columns):
    series = {"x": x, "x2": x**2, "population.plus": x > 0, "population.minus": x < 0}
    columns |= {f"series/{name}": values for name, values in series.items()}
    notes = {f"notes/{name}": np.array(value) for name, value in notes.items()}
    return [
        {"notes/rounding": 0, **notes} | {key: values[:, a:b] for key, values in columns.items()}
        for a, b in itertools.pairwise([0, *cuts, None])
    ]


def chains_of(x, **weights):
    return ff.Chains(SYSTEM, chunks_of(x, {}, acceptance=np.ones_like(x), **weights))


def draws_of(x, weights, walkers, cuts=(), population=1):
    """The walkers lie in plus and minus by turns."""
    states = np.resize(np.eye(2, dtype=bool), (len(walkers), 2))
    notes = {"walker_log_weight": walkers, "walker_states": states, "population": population}
    return ff.WeightedDraws(SYSTEM, chunks_of(x, notes, cuts, log_weight=weights))


def correlated(rng, rho=0.8, shape=(32, 2000)):
    """Stationary AR(1) chains with unit variance."""
    noise = rng.normal(size=shape)
    noise[:, 1:] *= math.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise)


def log_weight(x, scale, shift=0.0):
    """For p = exp(3) N(0, 1) and q = N(shift, scale^2)."""
    return 3 - x**2 / 2 + ((x - shift) / scale) ** 2 / 2 + math.log(scale)


def weighted(rng, scale=1.3, shift=0.4, draws=20_000, walkers=None):
    x = shift + scale * rng.normal(size=(1, draws))
    walkers = log_weight(rng.normal(size=64), scale, shift) if walkers is None else walkers
    return draws_of(x, log_weight(x, scale, shift), walkers)


def bridged(rng):
    x = correlated(rng, shape=(16, 600))
    proposals = 0.4 + 1.3 * rng.normal(size=x.shape)
    weights = {"log_weight": x, "flow_log_weight": proposals}
    return chains_of(x, **{name: log_weight(at, 1.3, 0.4) for name, at in weights.items()})


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.long
@pytest.mark.parametrize("make", [weighted, bridged])
def test_errors_match_the_scatter_of_repeats(make, rng):
    deviations = []
    for _ in range(300):
        samples = make(rng)
        variance = samples.derive(lambda x2, x: x2 - x**2, "x2", "x")
        found = [samples.estimate(name) for name in ("x", "log_z", "delta_f.minus")] + [variance]
        deviations.append([e.deviation(v) for e, v in zip(found, (0, 3, 0, 1), strict=True)])
    assert np.abs(np.mean(deviations, 0)).max() < 4 / math.sqrt(300)
    assert np.std(deviations, 0) == pytest.approx(1, abs=4 / math.sqrt(600))


def test_chain_error_matches_theory_and_pyerrors(rng):
    x = correlated(rng, shape=(256, 2000)) + 0.5
    samples = chains_of(x)
    assert samples.estimate("x").error == pytest.approx(math.sqrt(9 / x.size), rel=0.12)
    assert samples.estimate("x").ess == pytest.approx(x.size / 9, rel=0.25)
    theirs = np.log(pyerrors.Obs([(x**2).ravel()], ["a"])) / pyerrors.Obs([x.ravel()], ["a"])
    theirs.gamma_method()
    ours = samples.derive(lambda x2, x: math.log(x2) / x, "x2", "x")
    assert ours.value == pytest.approx(theirs.value)
    assert ours.error == pytest.approx(theirs.dvalue, rel=0.12)


def test_error_scales_with_a_tiny_observable(rng):
    x = correlated(rng)
    assert chains_of(1e-20 * x).estimate("x").error == pytest.approx(
        1e-20 * chains_of(x).estimate("x").error, rel=1e-6, abs=0
    )


def test_chains_in_opposite_wells_are_withheld(rng):
    x = 0.05 * correlated(rng) + np.resize([1, -1], (32, 1))
    assert "no chain moved between plus and minus" in chains_of(x).estimate("x").reason


def test_one_stuck_chain_is_enough(rng):
    x = 1 + 0.05 * correlated(rng)
    x[0, :900] *= -1
    assert "stuck" in chains_of(x).estimate("x").reason


def test_chains_that_disagree_within_a_state_are_withheld(rng):
    x = 10 + correlated(rng) + rng.normal(size=(32, 1))
    assert "R-hat" in chains_of(x).estimate("x").reason


def test_an_unvisited_state_withholds_only_its_free_energy(rng):
    samples = chains_of(10 + correlated(rng))
    assert "minus had 0 independent visits" in samples.estimate("delta_f.minus").reason
    assert_agrees(samples.estimate("x"), 10, within=0.02)


def test_few_draws_are_withheld(rng):
    assert "too short" in chains_of(correlated(rng, shape=(32, 10))).estimate("x").reason
    assert "effective draws" in weighted(rng, draws=50).estimate("log_z").reason


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_finds_a_known_tail(shape, rng):
    log_weights = shape * rng.exponential(size=(20, 10_000))
    ours = Weights.of(log_weights, log_weights.size).pareto_k()
    assert ours == pytest.approx(shape, abs=0.15)
    whole = np.exp(log_weights).reshape(1, -1)
    assert ours == pytest.approx(array_stats.pareto_khat(whole, r_eff=1.0, tail="right"))


def test_estimates_do_not_depend_on_where_chunks_end(rng):
    x, cuts = correlated(rng, shape=(8, 30_011)), (1, 700, 12_345)
    at = {"log_weight": log_weight(x, 1.3), "flow_log_weight": log_weight(1.3 * x[::-1], 1.3)}
    flat, flat_weights = 1.3 * x.reshape(1, -1), log_weight(1.3 * x.reshape(1, -1), 1.3)
    for whole, cut in (
        (chains_of(x, **at), chains_of(x, cuts=cuts, **at)),
        (draws_of(flat, flat_weights, x[0, :8]), draws_of(flat, flat_weights, x[0, :8], cuts)),
    ):
        assert cut.bins.size > 1
        assert cut.estimate("x2").value == pytest.approx(np.mean(cut.weights * cut.series["x2"]))
        for name in ("x2", "log_z", "delta_f.minus"):
            assert astuple(cut.estimate(name))[:3] == pytest.approx(
                astuple(whole.estimate(name))[:3]
            )
        np.testing.assert_allclose(
            cut.surface("x", limits=(-3, 3))[1:], whole.surface("x", limits=(-3, 3))[1:]
        )


def test_heavy_tails_are_withheld(rng):
    x, weights = rng.normal(size=(1, 10**6)), 0.8 * rng.exponential(size=(1, 10**6))
    weights = np.logaddexp(weights, 4.0)
    samples = draws_of(x, weights, weights[0, :64])
    assert "Pareto k" in samples.estimate("x").reason


@pytest.mark.parametrize("population", [4, 8, 64])
@pytest.mark.parametrize("centre", [0.7, 2.0])
def test_whole_numbers_of_visits_are_no_heavy_tail(population, centre, rng):
    x = rng.normal(centre, size=(1, 512 * population))
    samples = draws_of(x, 0.02 * rng.normal(size=x.shape), np.zeros(64), population=population)
    exact = math.log(norm.cdf(centre) / norm.cdf(-centre))
    assert_agrees(samples.delta_f("minus"), exact, within=0.2)


@pytest.mark.parametrize("cause", ["weights", "copies"])
def test_a_heavy_tail_within_one_state_of_populations_is_withheld(cause, rng):
    """Resampling turns a large weight into many copies."""
    population = {"weights": 8, "copies": 1024}[cause]
    sizes = 1 + rng.pareto(1.0, size=(4000, 1))
    inside = np.arange(population) < (sizes if cause == "copies" else np.full_like(sizes, 2))
    weights = np.where(inside, np.log(sizes) * (cause == "weights") - 20, 0.0)
    weights += 0.02 * rng.normal(size=weights.shape)
    x = np.where(inside, -1.0, 1.0).reshape(1, -1)
    samples = draws_of(x, weights.reshape(1, -1), np.full(64, -20.0), population=population)
    assert samples.fault is None
    assert samples.doubtful_states == ["minus"]


def test_a_lost_mode_is_withheld_despite_a_perfect_ess(rng):
    samples = weighted(rng, scale=1, shift=0, walkers=np.resize([3.0, 40.0], 64))
    assert samples.ess > 0.999
    assert "lost a mode" in samples.estimate("x").reason


def test_a_rare_state_has_its_own_coverage_check(rng):
    x = rng.normal(2, 1, size=(1, 20_000))
    samples = draws_of(x, np.where(x < 0, -30.0, 0.0), np.resize([0.0, -15.0], 64))
    assert "within the state minus" in samples.estimate("delta_f.minus").reason
    assert samples.estimate("x").reason is None
    profile = samples.surface("x", bins=4, limits=(-2, 2))
    assert np.isnan(profile.value).tolist() == [True, True, False, False]


def test_thinning_does_not_hide_a_fault(rng):
    samples = weighted(rng)
    (chunk,) = samples.chunks
    chunk["log_weight"][0, 1] = 30
    chunk["kept"] = np.arange(20_000)[None] % 2 == 0
    chunk["configurations"] = chunk["series/x"][:, ::2, None]
    assert "effective draws" in samples.measure(y=lambda x: x[:, 0]).estimate("y").reason


def test_a_nan_weight_is_not_dropped(rng):
    samples = weighted(rng)
    samples.chunks[0]["log_weight"][0, 7] = np.nan
    assert "not finite" in samples.estimate("x").reason
    assert samples.ess == 0


def test_a_function_outside_its_domain_is_withheld(rng):
    assert "fails" in weighted(rng).derive(lambda x2: math.log(-x2), "x2").reason


def test_unknown_names_are_errors(rng):
    for name in ("y", "delta_f.other"):
        with pytest.raises(ff.InputError):
            weighted(rng).estimate(name)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.2344, 0.056, "1.234(56)"),
        (-118.94411, 0.000996, "-118.9441(10)"),
        (12.34, 1.26, "12.3(1.3)"),
        (12345.6, 123.0, "12346(123)"),
        (-1e-9, 0.01, "0.000(10)"),
    ],
)
def test_printing(value, error, text):
    assert str(ff.Estimate(value, error)) == text


@pytest.mark.parametrize(
    "make", [lambda t: t(2.5) ** 2, lambda t: t(1.0), lambda t: -1 / t(30) ** 2]
)
def test_an_observable_with_no_finite_variance_is_withheld(make, rng):
    x = make(lambda freedom: rng.standard_t(freedom, (1, 50_000)))
    assert "no finite variance" in draws_of(x, 0 * x, np.zeros(64)).estimate("x").reason


@pytest.mark.parametrize(
    ("make", "mean"),
    [
        (lambda z, u: z**4, 3),
        (lambda z, u: np.exp(z), math.exp(0.5)),
        (lambda z, u: z + 30 * (u < 0.004), 0.12),
        (lambda z, u: np.where(u < 0.01, 10 * z, z) ** 2, 1.99),
    ],
)
def test_a_long_tail_with_a_finite_variance_is_not(make, mean, rng):
    x = make(rng.normal(size=(1, 100_000)), rng.random((1, 100_000)))
    assert_agrees(draws_of(x, 0 * x, np.zeros(64)).estimate("x"), mean, within=0.07)


def test_the_mean_of_an_angle_is_its_direction(rng):
    turning = replace(SYSTEM, observables=replace(SYSTEM.observables, angles={"x": (-180, 180)}))

    def mean(x):
        samples = draws_of((x + 180) % 360 - 180, 0 * x, np.zeros(64))
        return replace(samples, system=turning).estimate("x")

    across_the_end = mean(rng.normal(170, 30, (1, 10_000)))
    assert_agrees(across_the_end, 170, within=0.35)
    assert across_the_end.error > 0.25
    assert "no mean direction" in mean(rng.uniform(-180, 180, (1, 10_000))).reason


@pytest.mark.long
def test_pooling_gives_true_errors_where_the_draws_lack_a_mode(rng):
    """p is N(0, 1) with 3% of it moved to 9. The flow is N(0, 1.2^2)."""

    def at(x):
        density = np.logaddexp(norm.logpdf(x) + math.log(0.97), norm.logpdf(x, 9) + math.log(0.03))
        return density - norm.logpdf(x, scale=1.2)

    deviations = []
    for _ in range(200):
        drawn = 1.2 * rng.normal(size=(1, 8000))
        x = correlated(rng, 0.5, (8, 500)) + 9 * (rng.random((8, 500)) < 0.03)
        pooled = pool(draws_of(drawn, at(drawn), np.zeros(64)), chains_of(x, log_weight=at(x)))
        exact = {"x": 0.27, "log_z": 0, "delta_f.minus": math.log(0.515 / 0.485)}
        deviations.append([pooled.estimate(name).deviation(value) for name, value in exact.items()])
    assert np.abs(np.mean(deviations, 0)).max() < 4 / math.sqrt(200)
    assert np.std(deviations, 0) == pytest.approx(1, abs=4 / math.sqrt(400))


def test_pooling_needs_the_chains_to_know_a_rare_state_too(rng):
    drawn, x = rng.normal(size=(1, 8000)), 5 + correlated(rng, 0.5, (8, 500))
    draws = draws_of(drawn, np.where(drawn < 0, -14.0, 0.0), np.full(64, -14.0))
    assert draws.delta_f("minus").reason is None
    assert pool(draws, chains_of(x, log_weight=0 * x)).delta_f("minus").cause == "few_visits"


def test_a_check_that_fails_narrowly_shows_the_digits_that_fail(rng, monkeypatch):
    monkeypatch.setattr("fieldflow.estimation.chains.split_r_hat", lambda terms: 1.05004)
    assert "R-hat = 1.05004, above 1.05" in chains_of(10 + correlated(rng)).estimate("x").reason
    nearly_flat = draws_of(rng.normal(size=(1, 100)), np.linspace(0, 0.1, 100)[None], np.zeros(64))
    assert "leave 99.9 effective draws, and 100 are" in nearly_flat.estimate("x").reason


@pytest.mark.parametrize(
    ("name", "cause"),
    [("pole_mass", "does not curve like a cosh"), ("correlation_length", "does not fall")],
)
def test_a_mass_or_length_that_cannot_be_formed_says_why(name, cause):
    function, _ = correlation_estimates(8, 8)[name]
    with pytest.raises(Withheld, match=cause):
        linearise(function, np.array([0, 1, 1.1, 1.3, 1, 1]), np.full(6, 0.1))
