"""When training with no budget ends."""

import math

from fieldflow.training.schedule import GLANCE, WINDOW, Schedule


def last_step(mismatch, has_light_tail=lambda: True, **options):
    """And the learning rate's factor there, for a mismatch that is a function of the step."""
    schedule, step = Schedule(None, None, **options), 0
    while schedule.progress(step, 0)[0] < 1:
        rate, step = schedule.rate_factor(step, 0), step + 1
        if step % GLANCE == 0:
            middles = range(step - WINDOW + GLANCE // 2, step, GLANCE)
            schedule.observe(
                step, 0, [mismatch(n) if n > 0 else math.nan for n in middles], has_light_tail
            )
    return step, rate


def falling(step):
    return min(1, 5 / step)


def test_more_draws_are_worth_more_training():
    few, many = (last_step(falling, sampling_steps=cost) for cost in (10, 100_000))
    assert few[0] == 150 < many[0] / 3
    assert few[1] < 0.03


def test_a_poor_flow_trains_until_it_stalls_however_few_the_draws():
    assert last_step(lambda step: 0.3)[0] == 5 * WINDOW


def test_a_hot_target_does_not_count():
    assert last_step(lambda step: 0.01, hottest=3.0)[0] == 300 + 2 * GLANCE


def test_a_good_start_is_watched_before_it_is_left():
    assert last_step(lambda step: 0.07 / (1 + step / 100), sampling_steps=100_000)[0] > 300


def test_a_good_flow_trains_on_until_its_weights_have_a_light_tail():
    assert last_step(falling, iter([False] * 4 + [True]).__next__)[0] == 150 + 4 * GLANCE
