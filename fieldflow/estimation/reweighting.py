"""Estimates for one system from samples of another, and free-energy differences between them."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fieldflow import registry
from fieldflow.core.errors import InputError
from fieldflow.core.estimate import Estimate, Withheld
from fieldflow.core.system import Definition
from fieldflow.estimation.chunks import NOTES
from fieldflow.estimation.reweighted import Reweighted
from fieldflow.estimation.samples import Samples


class Reweighting(NamedTuple):
    """What a domain offers as its `reweighting`."""

    reweight: Callable[..., Reweighted]
    """From samples, the new system or None, and the caller's keywords."""
    require_comparable: Callable[[Definition, Definition], None] = lambda start, end: None
    """Raise InputError if the difference of the two log Z is not a change of free energy."""


def reweight(samples: Samples, system: Any = None, **changes: Any) -> Reweighted:
    """The samples as those of another system, or of their own with some of its keys changed."""
    if system is None and not changes:
        raise InputError("give the system to reweight to, or the keys that change")
    if (rules := _rules_of(samples)) is None:
        raise InputError(
            f"a system of the kind {samples.system.definition.kind} cannot be reweighted"
        )
    return rules.reweight(samples, system, **changes)


def free_energy_difference(start: Samples, end: Any = None, **changes: Any) -> Estimate:
    """F(end) - F(start) = ln Z(start) - ln Z(end), each in units of its own kT.

    Given what `reweight` takes, by reweighting, which is the more precise for a small change.
    Given samples, from the two log Z, at any distance.
    """
    if not isinstance(end, Samples):
        moved = reweight(start, end, **changes)
        return moved.free_energy_change(start.change if isinstance(start, Reweighted) else None)
    if changes:
        raise InputError(f"{', '.join(changes)}: give either samples or changes, and not both")
    for rules in filter(None, map(_rules_of, (start, end))):
        rules.require_comparable(start.system.definition, end.system.definition)
    first, second = start.estimate("log_z"), end.estimate("log_z")
    if first.value is None or second.value is None:
        return first if first.reason else second
    errors = np.array([first.error, second.error], dtype=float)
    variance = errors @ errors - 2 * _covariance_of_log_z(start, end, errors)
    return Estimate(first.value - second.value, math.sqrt(max(0.0, variance)))


def _rules_of(samples: Samples) -> Reweighting | None:
    return registry.reweighting_of(samples.system.definition.kind)


def _covariance_of_log_z(start: Samples, end: Samples, errors: np.ndarray) -> float:
    """Samples that share a seed share their random numbers, and so are not independent."""
    seeds = {str(samples.chunks[-1].get(f"{NOTES}seed", "")) for samples in (start, end)}
    if len(seeds) == 2 and "" not in seeds:
        return 0.0
    if start.bins == end.bins:
        with suppress(Withheld):  # the two may pass their checks, and their difference not
            one, other = start.log_z_terms()[1], end.log_z_terms()[1]
            own = start.standard_error(one) ** 2 + start.standard_error(other) ** 2
            return (own - start.standard_error(one - other) ** 2) / 2
    return -float(errors.prod())  # the draws do not pair up, so take the worst
