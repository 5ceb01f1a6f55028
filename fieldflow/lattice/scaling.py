"""The critical point and its exponents from pairs of sizes, by the quotients method.

At the coupling where two sizes have the same Binder cumulant, the ratio of its slopes gives nu, and
the ratio of V <m^2> gives gamma / nu (Ballesteros et al. 1996).
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy  # which loads each submodule on its first use

from fieldflow.core.estimate import Estimate, Withheld
from fieldflow.estimation.multistate import Linearised, combined, error_of
from fieldflow.lattice.curves import SQUARE, Curve

CRITICAL = ("critical_coupling", "critical_binder", "nu", "gamma_over_nu")
CLEAR = 5.0  # errors by which the slopes of two cumulants must differ where they cross
SPLINE_POINTS = 4


class Crossing(NamedTuple):
    sides: tuple[int, int]
    estimates: dict[str, Estimate]


def crossings(curves: Sequence[Curve]) -> list[Crossing]:
    """Of each size with the next. There are none unless the curves differ in size alone."""
    curves = [curve for curve in curves if {"binder", SQUARE} <= curve.lines.keys()]
    shapes = [curve.fixed.get("shape") for curve in curves]
    if None in shapes or len(set(shapes)) < max(2, len(curves)) or len(curves[0].couplings) > 1:
        return []
    others = {tuple(item for item in c.fixed.items() if item[0] != "shape") for c in curves}
    proportions = {tuple(side / max(c.fixed["shape"]) for side in c.fixed["shape"]) for c in curves}
    if len(others) > 1 or len(proportions) > 1:
        return []
    return [_crossing(*pair) for pair in pairwise(sorted(curves, key=lambda c: c.fixed["shape"]))]


def critical_point(found: Sequence[Crossing]) -> dict[str, Estimate]:
    """From the largest pair. Each error includes the change from the pair before it.

    That change is about as large as what corrections to scaling still leave, or larger.
    """
    if len(found) < 2:
        reason = "two sizes cannot show how the crossing drifts with the size. Add a third"
        return dict.fromkeys(CRITICAL, Estimate.withheld(reason))
    answers = {}
    for name in CRITICAL:
        before, last = (crossing.estimates[name] for crossing in found[-2:])
        if last.value is None or before.value is None:
            answers[name] = last if last.reason else before
        else:
            answers[name] = Estimate(
                last.value, math.hypot(last.error or 0, last.value - before.value)
            )
    return answers


def _crossing(small: Curve, large: Curve) -> Crossing:
    sides = min(small.fixed["shape"]), min(large.fixed["shape"])
    try:
        found = _quotients(small, large, math.log(sides[1] / sides[0]))
    except Withheld as failure:
        withheld = Estimate.withheld(f"for the sides {sides[0]} and {sides[1]}, {failure}")
        return Crossing(sides, dict.fromkeys(CRITICAL, withheld))
    estimates = (Estimate(float(own[0]), error_of(own)) for own in found)
    return Crossing(sides, dict(zip(CRITICAL, estimates, strict=True)))


def _quotients(small: Curve, large: Curve, log_ratio: float) -> list[Linearised]:
    units = [curve.lines[SQUARE].shape[1] - 1 for curve in (small, large)]
    # The two sizes have separate units, which share no column.
    first, first_squares = _splines(small, after=units[1])
    second, second_squares = _splines(large, before=units[0])

    def slope_gap(coupling: float) -> Linearised:
        return second(coupling, 1) - first(coupling, 1)

    def clearness(coupling: float) -> float:
        return abs(slope_gap(coupling)[0]) / error_of(slope_gap(coupling))

    low, high = max(first.x[0], second.x[0]), min(first.x[-1], second.x[-1])
    grid = np.linspace(low, high, 1025)
    gaps = np.array([second(g)[0] - first(g)[0] for g in grid]) if low < high else np.zeros(0)
    roots = [g for g, a, b in zip(grid, gaps, gaps[1:], strict=False) if a * b <= 0]
    if not roots:
        raise Withheld("the Binder cumulants do not cross on their curves. Scan more widely")
    if not clearness(root := max(roots, key=clearness)) >= CLEAR:
        raise Withheld("the Binder cumulants cross within their noise. Take more draws")
    shift = (first(root) - second(root)) / slope_gap(root)[0]

    def there(spline: scipy.interpolate.CubicSpline, order: int = 0) -> Linearised:
        """At the crossing, which is itself uncertain."""
        return spline(root, order) + spline(root, order + 1)[0] * shift

    def power(of_small: float, of_large: float) -> float:
        return math.log(of_large / of_small) / log_ratio

    dimension = len(small.fixed["shape"])
    return [
        np.append(root + shift[0], shift[1:]),
        there(second),
        combined(lambda *slopes: 1 / power(*slopes), there(first, 1), there(second, 1)),
        combined(
            lambda *squares: dimension + power(*squares),
            there(first_squares),
            there(second_squares),
        ),
    ]


def _splines(
    curve: Curve, before: int = 0, after: int = 0
) -> list["scipy.interpolate.CubicSpline"]:
    """The cumulant and <m^2>, over the longest stretch of the curve that is not withheld."""
    (couplings,), rows = curve.couplings.values(), (curve.lines["binder"], curve.lines[SQUARE])
    stretches = np.ma.clump_unmasked(np.ma.masked_invalid(rows[0][:, 0]))
    stretch = max(stretches, key=lambda part: part.stop - part.start, default=slice(0))
    if len(couplings[stretch]) < SPLINE_POINTS:
        raise Withheld("neighbouring couplings do not overlap. Scan in smaller steps")
    padded = (np.insert(np.pad(own, ((0, 0), (0, after))), [1] * before, 0, 1) for own in rows)
    return [scipy.interpolate.CubicSpline(couplings[stretch], own[stretch]) for own in padded]
