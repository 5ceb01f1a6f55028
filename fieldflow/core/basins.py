"""States that nobody has named: the basins that a run finds among its own draws."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.circle import widest_gap
from fieldflow.core.estimate import Estimate

SHARPNESS = 8.0  # the curvature of a typical basin along one angle, in kT / rad^2
REACH = math.radians(90)  # a point farther from its minimum in any angle is in no basin
NOWHERE = -1
SCORES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Basins:
    """Regions about the minima of the energy, in the space of some recorded angles.

    They rest on the energy alone. The draws only suggest where to look for a minimum.
    """

    observables: np.ndarray
    """The names of the angles."""
    period: np.ndarray
    """A whole turn, in the unit in which they are recorded."""
    centres: np.ndarray
    """The angles of each minimum in radians, (minima, angles)."""
    depths: np.ndarray
    """The reduced energy of each minimum."""
    owners: np.ndarray
    """The basin of each minimum. Those that are equivalent, or very close, share one."""
    configurations: np.ndarray
    """One for each basin."""
    marked: np.ndarray
    """The basin that the user has asked about, or NOWHERE."""

    def of(self, recorded: Mapping[str, np.ndarray]) -> np.ndarray:
        """The basin of each draw, or NOWHERE."""
        shape = recorded[next(iter(recorded))].shape
        columns = np.reshape([recorded[name] for name in self.observables], (-1, math.prod(shape)))
        return (
            self.at(torch.from_numpy(columns.T * (math.tau / self.period))).numpy().reshape(shape)
        )

    def at(self, angles: Tensor) -> Tensor:
        """The same for angles in radians, (batch, angles)."""
        minimum, gap = nearest(
            angles, torch.from_numpy(self.centres), torch.from_numpy(self.depths)
        )
        return torch.from_numpy(self.owners)[minimum].where(gap < REACH, NOWHERE)


def nearest(angles: Tensor, centres: Tensor, depths: Tensor) -> tuple[Tensor, Tensor]:
    """For each point the minimum whose well is lowest there, and the largest angle between them."""

    def on_circles(angles: Tensor) -> Tensor:
        return torch.cat([angles.cos(), angles.sin()], 1).float()

    wells, offsets = SHARPNESS * on_circles(centres).T, (depths.min() - depths).float()
    parts = on_circles(angles).split(max(1, SCORES_AT_ONCE // len(centres)))
    chosen = torch.cat([torch.addmm(offsets, part, wells).max(1).indices for part in parts])
    return chosen, widest_gap(angles, centres[chosen])


@dataclass(frozen=True)
class Finder:
    """How a system's basins are found and written. They are named NOUN_1, NOUN_2 and so on."""

    noun: str
    observables: tuple[str, ...]
    """Those that the draws must have."""
    find: Callable[[Tensor, Tensor], Basins]
    """From configurations and their weights."""
    write: Callable[[Path, Basins, list[int], Callable[[str], Estimate]], None]
    """Takes the run folder, the basins that are listed, and what gives an estimate by name."""
    of_marked: Mapping[str, Callable[[float], float]] = field(default_factory=dict)
    """Estimates by name, as functions of the marked basin's population."""
