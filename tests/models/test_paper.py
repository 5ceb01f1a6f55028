"""The paper's targets and measures."""

import math

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_agrees, reference, seeded
from scipy import stats

import fieldflow as ff
from fieldflow.models.tables import read_table

GERMAN_CREDIT = ROOT.parent / "shared/data/german.data-numeric"


@pytest.mark.parametrize("system", [ff.Gaussian(dim=8, t=0.5), ff.Funnel(dim=8, beta=1)])
def test_the_analytic_flows_are_exact_at_the_stated_quality(system):
    points, log_q = ff.train(system).sample(100, seeded())
    torch.testing.assert_close(system.log_prob(points), log_q)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "steps", "log_prob"),
    [
        (ff.Gaussian(dim=4, t=0.6), 0, -2 * math.log(2 * math.pi * math.e)),
        (ff.Funnel(dim=4), 400, -2 * math.log(2 * math.pi * math.e) - math.log(3) / 2),
        (ff.Banana(dim=2), 300, -math.log(20 * math.pi * math.e)),
        (
            ff.GaussianMixture(dim=16, separation=3),
            30,
            -8 * math.log(2 * math.pi * math.e) - math.log(4),
        ),
    ],
    ids=["gaussian", "funnel", "banana", "mixture"],
)
def test_synthetic_targets_by_the_hybrid_sampler(system, steps, log_prob):
    exact = system.log_prob(system.exact(40_000, seeded()))
    assert_agrees(ff.Estimate(exact.mean().item(), exact.std().item() / 200), log_prob, within=0.02)
    samples = ff.hybrid(system, ff.train(system, steps=steps), draws=12_800, chains=64)
    assert_agrees(samples.estimate("log_z"), 0, within=0.02)
    assert_agrees(samples.estimate("log_prob"), log_prob, within=0.06)


def test_sliced_distances_match_scipy_and_see_a_stuck_chain():
    exact = torch.randn(50_000, 1, generator=seeded()).double()
    chains = torch.randn(2, 1000, 1, generator=seeded(1)).double()
    chains[1] = chains[1].abs()
    found = ff.sliced_distances(chains, exact, directions=4)
    theirs = [stats.ks_2samp(chain[:, 0], exact[:, 0]).statistic for chain in chains]
    np.testing.assert_allclose(found.kolmogorov_smirnov, theirs, atol=2e-3)
    assert found.total_variation[0] < 0.08
    assert found.total_variation[1] == pytest.approx(0.5, abs=0.01)


@pytest.mark.long
def test_the_mixing_bound_of_a_gaussian():
    system = ff.Gaussian(dim=16, variances=(1, 1))
    flow = ff.train(ff.Gaussian(dim=16, variances=(1.21, 1.21), t=0.5))
    bound = ff.mixing_bound(system, flow)
    assert bound.radius == pytest.approx(stats.chi.ppf(0.99, 16), rel=0.05)
    assert bound.lipschitz == pytest.approx((1 - 1 / 1.21) * bound.radius, rel=0.05)
    assert bound.acceptance == pytest.approx(2 * stats.f.cdf(1 / 1.21, 16, 16), abs=0.01)
    assert 1.5 < bound.autocorrelation_time < 4


def test_the_logistic_density_against_scipy(tmp_path):
    (tmp_path / "data").write_text("0 5 1\n2 7 2\n4 6 2\n")
    system = ff.SparseLogistic(data=tmp_path / "data")
    point = torch.randn(1, 7, generator=seeded()).double()
    beta, scales = point[0, :3].numpy(), point[0, 3:].exp().numpy()
    chance = 1 / (
        1 + np.exp([[1, 1, -1], [0, -1, -1], [-1, 0, -1]] @ (beta * scales[:3] * scales[3]))
    )
    prior = (
        stats.norm.logpdf(beta).sum()
        + (stats.gamma.logpdf(scales, 0.5, scale=2) + np.log(scales)).sum()
    )
    assert system.log_prob(point).item() == pytest.approx(
        prior + stats.bernoulli.logpmf([0, 1, 1], chance).sum()
    )


@pytest.mark.slow
@pytest.mark.skipif(not GERMAN_CREDIT.exists(), reason="the German credit data is not at hand")
def test_german_credit_against_nuts():
    system = ff.SparseLogistic(data=GERMAN_CREDIT)
    samples = ff.local_mcmc(system, draws=12_800, chains=16, leapfrog_steps=24, precision="float32")
    for name, known in reference("german_credit").items():
        assert_agrees(samples.estimate(name), *known, within=0.03)


@pytest.mark.parametrize(
    "text",
    [
        "  1.5 2\n 3   4 \n\n",
        "\ufeffage,class\r\n1.5,2\r\n3,4\r\n",
        '"the age";"class"\n1.5;2\n3;4\n;\n',
        '"age, years",class,\n1.5,2,\n3,4,\n',
        "# notes\nâge\tclass\n1.5\t2\n3\t4",
    ],
)
def test_tables_as_people_save_them(text, tmp_path):
    (tmp_path / "table").write_text(text, encoding="utf-8")
    assert read_table(tmp_path / "table", "data").tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("1,5;2\n3;4", "line 1: .*decimals with a point"),
        ("1 2\n3 NaN", "line 2: 'NaN' is not a finite number"),
        ("1,2\n3,", "line 2: '' is not"),
        ("1 2\n3 4 5", "line 2: has 3 columns"),
        (",age,class\n0,1,2", "index"),
        ("amount,class\n1,250.5,1\n2,400,2", "line 2: has 3 columns, and line 1 has 2"),
    ],
)
def test_bad_tables_are_refused_by_cause(text, message, tmp_path):
    (tmp_path / "table").write_text(text)
    with pytest.raises(ff.InputError, match=message):
        read_table(tmp_path / "table", "data")


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", "#NV", "#WERT!", "#¡REF!", "#N/B", "#####"])
@pytest.mark.parametrize("row", ["{0} 2 3", "1 2 {0}", "{0} {0} {0}", '"{0}" 2 3'])
@pytest.mark.parametrize("line", [1, 3])
def test_a_spreadsheets_error_is_no_comment(separator, cell, row, line, tmp_path):
    rows = ["1 2 3", "4 5 6"]
    rows.insert(line - 1, row.format(cell))
    (tmp_path / "table").write_text("\n".join(rows).replace(" ", separator), encoding="utf-8")
    with pytest.raises(ff.InputError, match=f"line {line}: '{cell}' is a spreadsheet's error"):
        read_table(tmp_path / "table", "data")


@pytest.mark.parametrize(
    "comment",
    ["#", "########", "### Data ###", "#age,class", "#1.5,2", "# #N/A,2", "#TODO"],
)
def test_comments_are_still_passed_over(comment, tmp_path):
    (tmp_path / "table").write_text(f"{comment}\n1.5,2\n{comment}\n3,4\n")
    assert read_table(tmp_path / "table", "data").tolist() == [[1.5, 2], [3, 4]]
