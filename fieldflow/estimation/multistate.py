"""MBAR over the draws of several runs, for the distributions between theirs.

Each run stands for its own distribution, whether by chains or by weights. The errors come from
independent units of draws, and carry the uncertainty of the free energies.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads each submodule on its first use

from fieldflow.estimation.chunks import Chunk
from fieldflow.estimation.mbar import balanced
from fieldflow.estimation.moments import Bins
from fieldflow.estimation.propagation import linearise
from fieldflow.estimation.samples import MIN_ESS, Samples

ENOUGH_CHAINS, UNITS = 16, 64  # fewer chains are cut into about that many units in all
DRAWS_AT_ONCE = 2**13
LEAST_OVERLAP = 0.03  # of neighbours in MBAR's overlap matrix (Klimovich, Shirts and Mobley 2015)

Energy = Callable[[Chunk], np.ndarray]
"""A reduced energy at each draw, (chain, draw)."""
Linearised = np.ndarray
"""A value, followed by what each independent unit of draws adds to its error."""


def error_of(linearised: Linearised) -> float:
    return float(np.linalg.norm(linearised[1:]))


def combined(function: Callable[..., float], *arguments: Linearised) -> Linearised:
    rows = np.array(arguments)
    value, slopes = linearise(function, rows[:, 0], np.linalg.norm(rows[:, 1:], axis=1))
    return np.append(value, slopes @ rows[:, 1:])


class Goal(NamedTuple):
    """A distribution at which to estimate."""

    energy: Energy
    observables: Callable[[Chunk], Sequence[np.ndarray]]


class _Sums(NamedTuple):
    """Over one run. The rows are each run's share, and then each goal's weight and observables."""

    means: np.ndarray
    deviations: np.ndarray
    """What each unit adds to their errors, (row, unit)."""
    pulls: np.ndarray
    """The means of the goals' rows times each run's share."""
    squares: np.ndarray
    """The mean square of each goal's weight."""


@dataclass(frozen=True, eq=False)
class Multistate:
    """Each run has its `energy`, and neighbours in the list are neighbours in their couplings."""

    runs: Sequence[Samples]
    energies: Sequence[Energy]
    effective_draws: np.ndarray
    """Of each run, roughly. A poor value only makes the errors larger."""

    def overlap(self, first: int) -> bool:
        """Whether that run and the next have enough in common to say what lies between them."""
        shared = -self._solution[1][first, first + 1]
        return bool(shared / self._portions[first : first + 2].min() >= LEAST_OVERLAP)

    def means(self, goals: Sequence[Goal]) -> np.ndarray:
        """Each observable as `Linearised`, (goal, observable, 1 + units).

        They are NaN for a goal at which too few effective draws remain.
        """
        scales = np.max(
            [self._log_weights(goals, r.chunks[0])[0].max((1, 2)) for r in self.runs], 0
        )
        sums = [self._sums(run, goals, scales) for run in self.runs]
        totals, pulls, squares = (
            np.tensordot(self._portions, [getattr(own, part) for own in sums], 1)
            for part in ("means", "pulls", "squares")
        )
        deviations = np.hstack(
            [p * own.deviations for p, own in zip(self._portions, sums, strict=True)]
        )
        count = len(self.runs)
        # A surplus of the shares lowers the free energies, which raises every weight.
        shifts = np.linalg.lstsq(self._solution[1][1:, 1:], deviations[1:count])[0]
        weighted = np.hstack([totals[count:], deviations[count:] + pulls[:, 1:] @ shifts])
        weighted = weighted.reshape(len(goals), -1, weighted.shape[1])
        weight, ratios = weighted[:, :1], weighted[:, 1:] / weighted[:, :1, :1]
        ratios[..., 1:] -= ratios[..., :1] * weight[..., 1:] / weight[..., :1]
        remaining = self.effective_draws.sum() * weight[:, 0, 0] ** 2 / squares
        return np.where((remaining >= MIN_ESS)[:, None, None], ratios, np.nan)

    def _sums(self, run: Samples, goals: Sequence[Goal], scales: np.ndarray) -> "_Sums":
        bins, done = _units(run), 0
        units: Any = 0.0
        pulls = squares = np.zeros(())
        for chunk in run.quick_chunks:
            log_weights, shares = self._log_weights(goals, chunk)
            weights, own = np.exp(log_weights - scales[:, None, None]), run.weights_of(chunk)
            values = [[np.ones_like(own), *goal.observables(chunk)] for goal in goals]
            squares = squares + (own * weights**2).sum((1, 2))
            step = max(1, DRAWS_AT_ONCE // len(own))
            for part in (np.s_[..., at : at + step] for at in range(0, own.shape[1], step)):
                block = np.array([[value[part] for value in each] for each in values])
                block = np.concatenate(block * (own[part] * weights[part])[:, None])
                pulls = pulls + np.tensordot(block, shares[part], ((1, 2), (1, 2)))
                rows = np.concatenate([own[part][None], own[part] * shares[part], block])
                units, done = units + bins.means([rows], done), done + rows.shape[-1]
        units = units.reshape(len(units), -1)
        means, count = units[1:].mean(1, keepdims=True), units.shape[1]
        deviations = (units[1:] - means * units[0]) / math.sqrt(count * (count - 1))
        return _Sums(means, deviations, pulls / run.draws, squares / run.draws)

    @cached_property
    def _portions(self) -> np.ndarray:
        return self.effective_draws / self.effective_draws.sum()

    @cached_property
    def _solution(self) -> tuple[np.ndarray, np.ndarray]:
        """The free energies and their curvature, from each pair's mean difference of energy."""

        def moments(free_energies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            second = np.zeros((len(self.runs),) * 2)
            for run, portion in zip(self.runs, self._portions, strict=True):
                for chunk in run.quick_chunks:
                    shares = self._mixture(free_energies, chunk)[1].reshape(len(second), -1)
                    second += (
                        portion / run.draws * (shares * run.weights_of(chunk).ravel()) @ shares.T
                    )
            return second.sum(1), second

        means = np.array(
            [[_first_mean(energy, run) for energy in self.energies] for run in self.runs]
        )
        rises = (np.diff(means)[:-1].diagonal() + np.diff(means)[1:].diagonal()) / 2
        return balanced(moments, self._portions, np.append(0, rises.cumsum()))

    def _mixture(self, free_energies: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """The log density of all the runs together, and each run's share of it."""
        offsets = (np.log(self._portions) + free_energies)[:, None, None]
        logits = offsets - np.array([energy(chunk) for energy in self.energies])
        log_density = scipy.special.logsumexp(logits, 0)
        return log_density, np.exp(logits - log_density)

    def _log_weights(self, goals: Sequence[Goal], chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        log_density, shares = self._mixture(self._solution[0], chunk)
        return -np.array([goal.energy(chunk) for goal in goals]) - log_density, shares


def _first_mean(energy: Energy, run: Samples) -> float:
    return float(np.average(energy(run.chunks[0]), weights=run.weights_of(run.chunks[0])))


def _units(run: Samples) -> Bins:
    """Whole chains if there are enough, since they are independent however slowly they mix."""
    chains, length = run.bins.chains, run.bins.length
    pieces = 1 if chains >= ENOUGH_CHAINS else math.ceil(UNITS / chains)
    return Bins(chains, length, run.group * math.ceil(length / (run.group * pieces)))
