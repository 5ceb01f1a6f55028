"""How the samplers' estimates become one answer."""

from pathlib import Path

import pytest

import fieldflow as ff
from fieldflow.core.estimate import Cause
from fieldflow.pipeline.advice import advise
from fieldflow.pipeline.methods import MethodResult, checked_methods

FINE, SHORT = ff.Estimate(1.0, 0.01, 10_000), ff.Estimate(1.01, 0.03, 1000)


def failed(cause):
    return ff.Estimate.withheld(f"for {cause}", cause)


def results_of(angles=None, **methods):
    """Each method has the estimates x and y, and took one second."""
    own = {name: MethodResult(1, 1, dict(zip("xy", e, strict=True))) for name, e in methods.items()}
    return ff.Results(Path(), None, checked_methods(own, angles or {}), {})


def test_the_answer_has_the_most_effective_draws_and_not_the_smallest_error():
    narrow = ff.Estimate(1.0, 0.005, 400)  # it has seen a hundredth of the variance
    results = results_of(a=(narrow, SHORT), b=(FINE, failed(Cause.FEW_DRAWS)))
    assert (results.best("x"), results.best("y")) == (("b", FINE), ("a", SHORT))


def test_a_sampler_that_was_caught_out_comes_last_and_is_never_advised():
    results = results_of(neural_is=(FINE, failed(Cause.MISSED_PART)), flow_mcmc=(SHORT, SHORT))
    assert results.best("x") == ("flow_mcmc", SHORT)
    stuck = [failed(Cause.STUCK)] * 2
    alone = results_of(neural_is=(FINE, failed(Cause.MISSED_PART)), hybrid=stuck)
    assert alone.best("x") == ("neural_is", FINE)
    assert advise(alone.methods, None, 1)[0] == "No sampler passed its checks"


def test_a_disagreement_on_one_quantity_bears_on_all():
    results = results_of(a=(FINE, FINE), b=(FINE, ff.Estimate(1.2, 0.01, 1000)), c=(SHORT, SHORT))
    assert "a and b disagree on y" in results.estimates["x"].reason
    assert results.overruled.keys() == {"a", "b", "c"}
    assert advise(results.methods, None, 1)[0] == "No sampler passed its checks"


def test_a_disagreement_is_put_down_to_the_sampler_that_missed_something():
    results = results_of(a=(ff.Estimate(1.3, 0.01, 1e5), failed(Cause.MISSED_PART)), b=(FINE, FINE))
    assert results.estimates == {"x": FINE, "y": FINE}
    assert results.methods["a"].estimates["x"].cause == "disagreement"


def test_an_infinite_variance_holds_for_every_sampler():
    results = results_of(a=(FINE, FINE), b=(SHORT, failed(Cause.DIVERGENCE)))
    assert results.estimates["x"] == FINE
    assert results.methods["a"].estimates["y"].cause == "divergence"


def test_chains_with_no_flow_are_not_trusted_beside_a_lost_mode():
    lost = [failed(Cause.LOST_MODE)] * 2
    assert (
        "found a mode" in results_of(neural_is=lost, local_mcmc=(FINE, FINE)).estimates["x"].reason
    )
    crossed = results_of(neural_is=lost, local_mcmc=(FINE, FINE), flow_mcmc=(SHORT, SHORT))
    assert crossed.best("x") == ("local_mcmc", FINE)


def test_angles_agree_across_the_end_of_their_period():
    ends = {name: (ff.Estimate(x, 0.1, 1000), FINE) for name, x in (("a", 179.95), ("b", -179.95))}
    assert results_of({"x": (-180, 180)}, **ends).complete
    assert not results_of(**ends).complete


@pytest.mark.long
def test_chains_with_no_flow_give_no_log_z_and_have_not_failed():
    chains = ff.local_mcmc(ff.Gaussian(dim=2), draws=16_000, progress=False)
    results = results_of(neural_is=(FINE, FINE), local_mcmc=(chains.estimate("log_z"), FINE))
    assert "local_mcmc failed no check" in advise(results.methods, None, 1)[1]
    short = results_of(a=(FINE, FINE), local_mcmc=(chains.estimate("log_z"), failed(None)))
    assert advise(short.methods, None, 1)[1] == "local_mcmc failed for want of draws"


def test_a_narrow_disagreement_shows_its_digits():
    results = results_of(a=(ff.Estimate(0, 0.6, 1e4), FINE), b=(ff.Estimate(5.002, 0.8, 1e4), FINE))
    assert "by 5.002 standard errors" in results.estimates["x"].reason
