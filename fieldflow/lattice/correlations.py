"""Two-point functions along the longest side of a periodic lattice, which plays the part of time.

Each draw records the power |sum_x phi(x) exp(i p t)|^2 / V at every momentum p = 2 pi k / T. All
else is a function of its mean, so errors carry the correlations between times.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.estimate import Withheld
from fieldflow.core.observables import Derived

LONGEST_CORRELATOR = 256
MOMENTA_BEYOND = 9  # that a longer side still records


def momenta(shape: tuple[int, ...]) -> int:
    side = max(shape)
    return side // 2 + 1 if side <= LONGEST_CORRELATOR else MOMENTA_BEYOND


def powers(fields: Tensor) -> dict[str, Tensor]:
    """Of fields (batch, *shape), averaged over the axes that are as long as the longest."""
    shape = fields.shape[1:]
    slices = [
        fields.movedim(axis + 1, 1)[..., None].sum(tuple(range(2, len(shape) + 2)))
        for axis, side in enumerate(shape)
        if side == max(shape)
    ]
    spectrum = torch.view_as_real(torch.fft.rfft(torch.stack(slices)))
    power = spectrum.square().sum(3).mean(0) / shape.numel()
    return {f"power.{k}": power[:, k] for k in range(momenta(shape))}


def correlation_estimates(shape: tuple[int, ...]) -> dict[str, Derived]:
    side, count = max(shape), momenta(shape)
    inputs = ("magnetization", *(f"power.{k}" for k in range(count)))

    def of_structure(function: Callable[[np.ndarray], float]) -> Derived:
        def connected(m: float, *power: float) -> float:
            return function(np.array([power[0] - math.prod(shape) * m**2, *power[1:]]))

        return Derived(connected, inputs)

    functions: dict[str, Callable[[np.ndarray], float]] = {
        f"structure_factor.{k}": partial(np.take, indices=k) for k in range(count)
    }
    if side > 1:
        functions["correlation_length"] = partial(_second_moment_length, side)
    if 1 < side <= LONGEST_CORRELATOR:
        functions |= {f"correlator.{t}": partial(_correlator, side, t) for t in range(count)}
        functions |= {f"effective_mass.{t}": partial(_mass, side, [t]) for t in range(1, count)}
        functions["pole_mass"] = partial(_mass, side, list(range(max(1, side // 4), count)))
    return {name: of_structure(function) for name, function in functions.items()}


def _second_moment_length(side: int, structure: np.ndarray) -> float:
    if not structure[0] > structure[1]:
        raise Withheld(
            "the structure factor does not fall from zero momentum to the next, so it gives no "
            "length. The length may be too short to show above the noise. Take more draws"
        )
    return math.sqrt(structure[0] / structure[1] - 1) / (2 * math.sin(math.pi / side))


def _correlator(side: int, time: int, structure: np.ndarray) -> float:
    return float(np.fft.irfft(structure, side)[time])


def _mass(side: int, times: list[int], structure: np.ndarray) -> float:
    """The m for which cosh(m (t - T / 2)) has the correlator's curvature over these times."""
    correlator = np.fft.irfft(structure, side)
    around = np.roll(correlator, 1) + np.roll(correlator, -1)
    if not (cosh := around[times].sum() / (2 * correlator[times].sum())) > 1:
        span = f"times {times[0]} to {times[-1]}" if len(times) > 1 else f"time {times[0]}"
        raise Withheld(
            f"the correlator does not curve like a cosh at {span}, so it gives no mass. It may "
            "have decayed into its noise there. Take more draws, or use an earlier effective_mass"
        )
    return math.acosh(cosh)
