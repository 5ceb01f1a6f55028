"""Deciding which method draws next, and how much, in a run to a precision."""

import math

from fieldflow.pipeline.config import SampleConfig
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.verdicts import POOLED, was_caught_out

# Aiming past the goal makes it rare to stop on an error that came out low by chance.
MARGIN = 1.15
LARGEST_GROWTH = 30  # a first error bar is too rough to aim farther from
GROWTH_WHILE_WITHHELD, MOST_WHILE_WITHHELD = 4, 16
PLAIN, LEAST_COST_RATIO = "neural_is", 1.5


def next_draws(results: Results, sample: SampleConfig) -> tuple[str, int] | None:
    """A method and its new total, or None if the goals are met or out of reach.

    This depends on the draws alone, and not on their timing, so a resumed run decides alike.
    """
    for name in results.imprecise:
        method, answer = results.best(name)
        if method and answer.error:
            if method != POOLED and _plain_draws_are_quicker(results, name, method):
                method = PLAIN
            error = results.passed(name)[method][1]
            growth = min(LARGEST_GROWTH, MARGIN * (error / sample.errors[name]) ** 2)
            most = sample.max_draws
            if method == POOLED:  # its members take turns
                members = {"neural_is", "flow_mcmc", "hybrid"} & results.methods.keys()
                method = _shortest(results, sorted(members))
        else:
            method = _shortest(results, [name for name in results.methods if name != POOLED])
            growth = GROWTH_WHILE_WITHHELD
            most = min(sample.max_draws, MOST_WHILE_WITHHELD * sample.draws)
        if (draws := results.methods[method].draws) < most:
            return method, min(most, math.ceil(draws * growth))
    return None


def _plain_draws_are_quicker(results: Results, name: str, best: str) -> bool:
    """They cost a fraction of any chain's, so they may be somewhat less efficient."""
    passed, methods = results.passed(name), results.methods
    if PLAIN not in passed or was_caught_out(methods[PLAIN].estimates):
        return False
    plain, other = (passed[method][1] ** 2 * methods[method].draws for method in (PLAIN, best))
    return passed[PLAIN][1] > results.errors[name] and plain < LEAST_COST_RATIO * other


def _shortest(results: Results, methods: list[str]) -> str:
    return min(methods, key=lambda method: results.methods[method].draws)
