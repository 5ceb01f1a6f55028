"""Two-point functions along one side of a lattice, which plays the part of time.

Each draw records the power |sum_x phi(x) exp(i p t)|^2 / V at every momentum p = 2 pi k / T. All
else is a function of its mean, so errors carry the correlations between times.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.estimate import Withheld
from fieldflow.core.observables import Assumption, Derived, Observables

LONGEST_CORRELATOR = 256
MOMENTA_BEYOND = 9  # that a longer side still records
LONGITUDINAL, TRANSVERSE = "longitudinal_", "transverse_"
MASS_OF_A_PART = re.compile(f"({LONGITUDINAL}|{TRANSVERSE}).*(mass|length)")
POLE_MASS, DRIFT = "pole_mass", "pole_mass_drift"
NO_PLATEAU = (
    "the effective mass has no plateau from T / 4 to T / 2, so heavier states still contribute "
    "there. Use a longer time axis, or fit the correlator"
)


def with_correlations(
    usual: Observables,
    shape: tuple[int, ...],
    axes: Sequence[int],
    components: int = 1,
    is_symmetric: bool = True,
) -> Observables:
    """Averaged over these `axes`, which are all as long.

    A vector field also has parts along and across a direction. That is the external field's, or
    each draw's own magnetization if the action `is_symmetric`.
    """
    volume, length = math.prod(shape), shape[axes[0]]
    # The two directions have series of their own, so that reweighting cannot mix them up.
    count, series = _momenta(length), "power_about_m" if is_symmetric else "power"

    def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        slices = torch.stack([_slice_sums(points, shape, axis) for axis in axes])
        powers = {"": _power(slices)}
        if components > 1:
            along = _along_their_mean(slices) if is_symmetric else slices[:, :, :1]
            powers[LONGITUDINAL] = _power(along)
            powers[TRANSVERSE] = (powers[""] - powers[LONGITUDINAL]) / (components - 1)
        return usual.measure(points, log_prob) | {
            f"{part}{series if part else 'power'}.{k}": column
            for part, power in powers.items()
            for k, column in enumerate(power.T[:count] / volume)
        }

    optional = {**usual.optional, **correlation_estimates(volume, length)}
    if components > 1:
        mean = "abs_magnetization" if is_symmetric else "magnetization"
        optional |= correlation_estimates(volume, length, LONGITUDINAL, mean, series)
        optional |= correlation_estimates(volume, length, TRANSVERSE, None, series)
        if is_symmetric:  # the parts then lack a zero mode of their own, which a mass would need
            optional = {
                name: own for name, own in optional.items() if not MASS_OF_A_PART.match(name)
            }
    assumptions = {
        name.replace(DRIFT, POLE_MASS): (Assumption(optional.pop(name), NO_PLATEAU),)
        for name in list(optional)
        if name.endswith(DRIFT)
    }
    return replace(usual, measure=measure, optional=optional, assumptions=assumptions)


def correlation_estimates(
    volume: int,
    side: int,
    part: str = "",
    mean: str | None = "magnetization",
    series: str = "power",
) -> dict[str, Derived]:
    """Each is connected: it leaves out the square of that `mean`."""
    count = _momenta(side)
    inputs = (*(f"{part}{series}.{k}" for k in range(count)), *filter(None, [mean]))

    def of_structure(function: Callable[[np.ndarray], float]) -> Derived:
        def connected(*means: float) -> float:
            structure = np.array(means[:count])
            structure[0] -= volume * means[-1] ** 2 if mean else 0.0
            return function(structure)

        return Derived(connected, inputs)

    functions: dict[str, Callable[[np.ndarray], float]] = {
        f"structure_factor.{k}": partial(np.take, indices=k) for k in range(count)
    }
    if side > 1:
        functions["correlation_length"] = partial(_second_moment_length, side)
    if 1 < side <= LONGEST_CORRELATOR:
        functions |= {f"correlator.{t}": partial(_correlator, side, t) for t in range(count)}
        functions |= {f"effective_mass.{t}": partial(_mass, side, [t]) for t in range(1, count)}
        window = list(range(max(1, side // 4), count))
        functions[POLE_MASS] = partial(_mass, side, window)
        if len(window) > 1:
            functions[DRIFT] = partial(_drift, side, window)
    return {part + name: of_structure(function) for name, function in functions.items()}


def _momenta(side: int) -> int:
    return side // 2 + 1 if side <= LONGEST_CORRELATOR else MOMENTA_BEYOND


def _slice_sums(points: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """(batch, components, time). The batch stays innermost in memory, where the sums vectorise."""
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    fields = points.T.reshape(before, shape[axis], after, -1, len(points))
    fields = fields.sum(0) if before > 1 else fields[0]
    return (fields.sum(1) if after > 1 else fields[:, 0]).permute(2, 1, 0)


def _along_their_mean(slices: Tensor) -> Tensor:
    direction = torch.nn.functional.normalize(slices.sum(3, keepdim=True), dim=2)
    return (slices * direction).sum(2, keepdim=True)


def _power(slices: Tensor) -> Tensor:
    """From (axes, batch, components, time) to (batch, momenta), summed over the components."""
    modes = torch.fft.rfft(slices)
    return (modes.real.square() + modes.imag.square()).sum((0, 2)) / len(slices)


def _second_moment_length(side: int, structure: np.ndarray) -> float:
    if not structure[0] > structure[1]:
        raise Withheld(
            "the structure factor does not fall from zero momentum to the next, so it gives no "
            "length. The length may be too short to show above the noise. Take more draws"
        )
    return math.sqrt(structure[0] / structure[1] - 1) / (2 * math.sin(math.pi / side))


def _correlator(side: int, time: int, structure: np.ndarray) -> float:
    return float(np.fft.irfft(structure, side)[time])


def _curvature(side: int, times: list[int], structure: np.ndarray) -> tuple[float, float]:
    """Sums over these times whose ratio is cosh(m), for a correlator cosh(m (t - T / 2))."""
    correlator = np.fft.irfft(structure, side)
    around = np.roll(correlator, 1) + np.roll(correlator, -1)
    return around[times].sum(), 2 * correlator[times].sum()


def _drift(side: int, times: list[int], structure: np.ndarray) -> float:
    """Zero if both halves of these times give one mass. A product stays linear in the noise."""
    half = len(times) // 2
    early, late = (_curvature(side, part, structure) for part in (times[:half], times[half:]))
    return early[0] * late[1] - late[0] * early[1]


def _mass(side: int, times: list[int], structure: np.ndarray) -> float:
    if not (cosh := np.divide(*_curvature(side, times, structure))) > 1:
        span = f"times {times[0]} to {times[-1]}" if len(times) > 1 else f"time {times[0]}"
        raise Withheld(
            f"the correlator does not curve like a cosh at {span}, so it gives no mass. It may "
            "have decayed into its noise there. Take more draws, or use an earlier effective_mass"
        )
    return math.acosh(cosh)
