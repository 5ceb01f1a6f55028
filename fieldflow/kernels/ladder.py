"""Choosing a ladder of temperatures, from short chains at many temperatures that never swap."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.system import System
from fieldflow.estimation.angles import component_values
from fieldflow.estimation.chunks import SERIES
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.exchange import Exchange

TRIED = 1.5 ** np.arange(10)
TUNING_MOVES, MOVES = 32, 64
SPACING = 1.1  # of the rungs' energies, in standard deviations: about 44% of swaps then succeed
TRIP_MOVES = 2.5  # between a ladder's round trips, for each of its rungs, at that spacing
MOST_RUNGS = 128


def exchange(system: System, local: PulledBack, temperatures: Tensor) -> Exchange:
    """With the step of the tuned `local` kernel on every rung."""
    steps = float(local.inner.step_size) * torch.ones_like(temperatures)
    every_rung = replace(local, inner=replace(local.inner, step_size=steps))
    return Exchange(system.ensemble, every_rung, temperatures)


@torch.no_grad()
def choose_ladder(
    system: System, local: PulledBack, points: Tensor, generator: torch.Generator
) -> list[float]:
    """The one on which chains from these points should forget most cheaply where they began.

    The rungs are evenly spaced in the integral of the energy's spread over 1 / T. A higher top
    mixes sooner, but takes more rungs, each of which costs a move and lengthens a round trip.
    """
    kernel = exchange(system, local, torch.from_numpy(TRIED).to(points.device))
    state, energies, values = kernel.start(points.repeat_interleave(len(TRIED), 0)), [], []
    for move in range(TUNING_MOVES + MOVES):
        state, acceptance = kernel.moved_locally(state, generator)
        if move < TUNING_MOVES:
            kernel = kernel.adapted(acceptance, move / TUNING_MOVES)
        else:
            energies.append(state.energy.cpu().numpy())
            values.append(_observed(system, *kernel.located(state)))
    series = np.reshape(values, (MOVES, -1, len(points), len(TRIED)))
    spread = np.median(np.std(energies, 0), 0) / TRIED
    length = np.append(0, np.cumsum(spread[1:] + spread[:-1])) * math.log(TRIED[1]) / 2
    rungs = np.nan_to_num(np.ceil(length / SPACING) + 1, nan=np.inf).clip(2, MOST_RUNGS)
    with np.errstate(all="ignore"):
        # The slowest observable's variance between chains and within them gives its time.
        memory = np.nan_to_num(series.mean(0).var(1) / series.var(0).mean(1)).max(0)
        cost = rungs * (MOVES * memory + TRIP_MOVES * rungs)
    top = 1 + int(cost[1:].argmin())
    places = np.linspace(0, length[top], int(rungs[top]))[1:-1]
    marks = np.interp(places, length[: top + 1], np.log(TRIED[: top + 1]))
    return [1.0, *np.exp(marks).tolist(), float(TRIED[top])]


def _observed(system: System, points: Tensor, log_prob: Tensor) -> np.ndarray:
    """Every observable and state, (series, points)."""
    measured = system.observables.measure(points, log_prob)
    chunk = {SERIES + name: row.cpu().numpy() for name, row in measured.items()}
    rows = component_values(chunk, measured, system.observables.angles)
    return np.stack([*rows, *system.states.contain(points).T.cpu().numpy()], dtype=float)
