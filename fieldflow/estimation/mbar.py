"""MBAR for draws at several temperatures (Shirts and Chodera 2008), in passes over chunks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.estimation.chunks import Chunk

LEAST_OVERLAP = 0.01  # in draws. Less leaves the free energies undetermined
MOST_ITERATIONS, TOLERANCE, LEAST_SURPLUS = 100, 1e-9, 1e-13


@dataclass(frozen=True)
class Mbar:
    """Each temperature has the same number of draws."""

    temperatures: np.ndarray
    free_energies: np.ndarray
    """-log Z at each temperature, less that at the first."""
    curvature: np.ndarray
    """The slope of the mean of `shares` in the free energies."""

    def shares(self, energy: np.ndarray) -> np.ndarray:
        """For each temperature, the chance that a draw with this energy was made there."""
        logits = (self.free_energies - energy[..., None] / self.temperatures).T
        odds = np.exp(logits - logits.max(0))
        return np.moveaxis((odds / odds.sum(0)).T, -1, 0)

    @classmethod
    def solved(cls, chunks: Sequence[Chunk]) -> "Mbar":
        """By Newton's method, from an integral of the mean energy over 1 / T."""
        temperatures = np.unique(chunks[0]["temperature"])
        count, energies = len(temperatures), [chunk["energy"].ravel() for chunk in chunks]
        first = chunks[-1]
        means = np.array([first["energy"][first["temperature"] == t].mean() for t in temperatures])
        rises = np.diff(1 / temperatures) * (means[1:] + means[:-1]) / 2
        draws = sum(map(len, energies))

        def moments(free_energies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            mean, second = np.zeros(count), np.zeros((count, count))
            for shares in map(cls(temperatures, free_energies, second).shares, energies):
                mean, second = mean + shares.sum(1) / draws, second + shares @ shares.T / draws
            return mean, second

        with suppress(Withheld):
            found = cls(temperatures, *balanced(moments, 1 / count, np.append(0, rises.cumsum())))
            if np.linalg.eigvalsh(found.curvature[1:, 1:])[0] >= LEAST_OVERLAP / draws:
                return found
        raise Withheld(
            "the energies at neighbouring temperatures do not overlap, or are not finite. Give "
            "closer temperatures, or leave them to the run",
            Cause.UNEVEN_WEIGHTS,
        )


def balanced(
    moments: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    portions: np.ndarray | float,
    free_energies: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The free energies at which each state's mean share is its portion of the draws.

    `moments` gives the means of the shares and of their products. Their curvature is returned too.
    """
    for _ in range(MOST_ITERATIONS):
        mean, second = moments(free_energies)
        curvature = np.diag(mean) - second
        if not np.isfinite(curvature).all():
            break
        # Between groups of states that do not overlap, rounding alone keeps the steps large.
        if np.abs(portions - mean).max() < LEAST_SURPLUS:
            return free_energies, curvature
        step = np.append(0, np.linalg.lstsq(curvature[1:, 1:], (portions - mean)[1:])[0])
        # Far from the solution a full step overshoots, so no gap changes by more than one.
        free_energies = free_energies + step / max(1, np.abs(np.diff(step)).max())
        if np.abs(step).max() < TOLERANCE:
            return free_energies, curvature
    raise Withheld("the states do not overlap", Cause.UNEVEN_WEIGHTS)
