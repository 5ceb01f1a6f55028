"""The basins that a run has found, as states that are numbered by their weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch

from fieldflow.core.basins import NOWHERE, Basins, Finder
from fieldflow.core.estimate import Cause, Estimate
from fieldflow.core.observables import population
from fieldflow.estimation.chunks import Series
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.archives import Archive, write_archive

BASINS = "basins.npz"
MOST_LISTED = 200
RAREST = 1e-3  # of the largest basin's weight
MAJOR = 0.01  # a basin with this share is listed even if its estimates are withheld
SELDOM_LEFT = (Cause.FEW_DRAWS, Cause.FEW_VISITS, Cause.RARE_EVENTS)
STEP = 1e-6  # relative, for a slope


@dataclass(frozen=True)
class FoundStates:
    finder: Finder
    basins: Basins
    listed: tuple[int, ...] = ()
    """The basins that have a name, the heaviest first."""

    @classmethod
    def among(cls, finder: Finder, samples: Samples) -> Self:
        kept = samples.kept
        assert kept.configurations is not None
        weights = torch.from_numpy(kept.weights).flatten().nan_to_num(0, 0, 0)
        return cls(finder, finder.find(kept.configurations.flatten(0, 1), weights))

    @classmethod
    def stored(cls, finder: Finder | None, folder: Path) -> Self | None:
        if not (finder and (folder / BASINS).exists()):
            return None
        arrays = Archive(folder / BASINS)
        basins = Basins(*(arrays[field.name] for field in fields(Basins)))
        return cls(finder, basins, tuple(arrays["listed"].tolist()))

    def store(self, folder: Path) -> None:
        write_archive(folder / BASINS, vars(self.basins) | {"listed": np.array(self.listed, int)})

    @property
    def names(self) -> list[str]:
        return [f"{self.finder.noun}_{number + 1}" for number in range(len(self.listed))]

    @property
    def quantities(self) -> list[str]:
        differences = (f"delta_f.{name}" for name in self.names[1:])
        return [*self.finder.of_marked, *differences, *map(population, self.names)]

    @property
    def marked(self) -> str | None:
        return dict(zip(self.listed, self.names, strict=True)).get(int(self.basins.marked))

    def applied[S: Samples](self, samples: S) -> S:
        """The samples with these states."""
        rule, pairs = _Membership(self.basins), zip(self.names, self.listed, strict=True)
        rules = {name: partial(rule, basin) for name, basin in pairs}
        return samples.with_states(**rules)

    def listed_by(self, samples: Samples) -> Self:
        """Minor basins that these samples cannot weigh stay with the unassigned weight."""
        shares = np.zeros(len(self.basins.configurations))
        for chunk in samples.chunks:
            basins = self.basins.of(Series([chunk])).ravel()
            weights = np.nan_to_num(samples.weights_of(chunk)).ravel()
            shares += np.bincount(basins - NOWHERE, weights, len(shares) + 1)[1:] / samples.draws
        order, marked = np.argsort(-shares, kind="stable").tolist(), int(self.basins.marked)
        heavy = [basin for basin in order[:MOST_LISTED] if shares[basin] >= RAREST * shares.max()]
        trial = replace(self, listed=tuple(heavy))
        judge = trial.applied(samples)

        def is_weighed(name: str) -> bool:
            return not (judge.estimate(population(name)).reason or judge.delta_f(name).reason)

        minor = (
            pair for pair in zip(heavy[1:], trial.names[1:], strict=True) if shares[pair[0]] < MAJOR
        )
        kept = {*heavy} - {basin for basin, name in minor if not is_weighed(name)} | {marked}
        return replace(self, listed=tuple(basin for basin in order if basin in kept))

    def sorted_by(self, answers: Mapping[str, Estimate]) -> Self:
        """The answers may come from other samplers than the one that made the list."""
        shares = [
            answers[name].value if name in answers else None for name in map(population, self.names)
        ]
        if None in shares:
            return self
        pairs = sorted(zip(shares, self.listed, strict=True), key=lambda pair: -(pair[0] or 0))
        return replace(self, listed=tuple(basin for _, basin in pairs))

    def estimate(self, samples: Samples, name: str) -> Estimate:
        """Of samples that have these states."""
        if (function := self.finder.of_marked.get(name)) and self.marked:
            share = self.estimate(samples, population(self.marked))
            if share.value is None or share.error is None:
                return share
            slope = (function(share.value * (1 - STEP)) - function(share.value)) / STEP
            error = abs(slope) * share.error / share.value
            return Estimate(function(share.value), error, share.ess)
        if is_of_found_state(name, self.finder) and name.partition(".")[2] not in self.names:
            reason = f"the run lists only {len(self.listed)} {self.finder.noun}s"
            return Estimate.withheld(reason, Cause.FEW_VISITS)
        estimate = samples.estimate(name)
        if estimate.cause in SELDOM_LEFT and name == population(self.names[0]):
            return _nearly_whole(samples, self.names[0]) or estimate
        return estimate

    def write(self, folder: Path, estimate: Callable[[str], Estimate]) -> list[str]:
        """Write the domain's files, and return what the run should say."""
        self.finder.write(folder, self.basins, list(self.listed), estimate)
        shares, noun = [estimate(population(name)).value for name in self.names], self.finder.noun
        rest = max(0.0, 1 - sum(share or 0 for share in shares))
        count = f"{len(shares)} {noun}{'s are' if len(shares) > 1 else ' is'} listed"
        lines = [f"{count}, and {100 * rest:.2f}% of the weight is unassigned"] * all(shares)
        return lines + [f"the pose lies in {self.marked}"] * bool(self.marked)


@dataclass
class _Membership:
    """All the states' rules see one chunk and then the next, so they share its assignment."""

    basins: Basins
    latest: tuple[object, np.ndarray] | None = None

    def __call__(self, basin: int, recorded: Mapping[str, np.ndarray]) -> np.ndarray:
        if self.latest is None or self.latest[0] is not recorded:
            self.latest = recorded, self.basins.of(recorded)
        return self.latest[1] == basin

    def __reduce__(self) -> tuple[type, tuple[Basins]]:
        return _Membership, (self.basins,)


def _nearly_whole(samples: Samples, state: str) -> Estimate | None:
    """If too few draws left a state for the usual error, all that lies outside it is the error.

    That is what the draws found there, what they may have missed, and one more effective draw.
    """
    rest = max(0.0, 1 - samples.share(state))
    ess = samples.estimate(samples.series.names[0]).ess
    if rest > MAJOR or not ess:
        return None
    missed = samples.coverage.missed_weight.shift if samples.coverage else 0.0
    return Estimate(1 - rest, rest + missed + 1 / ess, ess)


def is_of_found_state(quantity: str, finder: Finder | None) -> bool:
    noun, _, number = quantity.partition(".")[2].rpartition("_")
    is_numbered = finder is not None and noun == finder.noun and number.isdecimal()
    return is_numbered or (finder is not None and quantity in finder.of_marked)
