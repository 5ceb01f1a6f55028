"""Quick versions of scripts/calibrate.py and scripts/hard_cases.py."""

import math

import exact_cases
import hard_cases
import numpy as np
import pytest

import fieldflow as ff


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc])
def test_errors_match_the_scatter_over_seeds(sampler, device):
    case, seeds = exact_cases.free_field(), 40
    flow = ff.train(case.system, steps=20, device=device)
    options = {"chains": 64, "flow_steps": 50} if sampler is ff.flow_mcmc else {}
    runs = (sampler(case.system, flow, draws=6400, seed=seed, **options) for seed in range(seeds))
    deviations = np.array([list(case.deviations(samples).values()) for samples in runs])
    assert np.abs(deviations.mean(0)).max() < 4 / math.sqrt(seeds)
    assert deviations.std(0) == pytest.approx(1, abs=4 / math.sqrt(2 * seeds))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "must_publish"),
    [
        (hard_cases.starting_points_in_one_well, [ff.neural_is, ff.flow_mcmc, ff.annealed]),
        (hard_cases.heavy_tailed_weights, [ff.neutra_mcmc]),
    ],
)
def test_a_hard_case_gives_right_numbers_and_no_wrong_one(make, must_publish):
    sizes = np.abs(hard_cases.deviations(make, seed=0))
    assert not (sizes > hard_cases.TOLERANCE).any()
    for sampler in must_publish:
        assert np.isfinite(sizes[hard_cases.SAMPLERS.index(sampler)]).all(), sampler.__name__


@pytest.mark.slow
@pytest.mark.parametrize("sampler", hard_cases.SAMPLERS)
def test_a_lost_mode_is_withheld_by_that_cause(sampler):
    case, flow, _ = hard_cases.a_lost_mode(seed=0)
    causes = {
        estimate.cause for estimate in sampler(case.system, flow, draws=3200).estimates().values()
    }
    assert causes in ({"lost_mode"}, {"stuck"})
