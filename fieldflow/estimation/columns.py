"""The series of numbers whose means stand for some observables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fieldflow.core.observables import POPULATION, TIMES
from fieldflow.estimation.angles import Periods, component_values, components
from fieldflow.estimation.chunks import SERIES, Chunk


class Columns(NamedTuple):
    """An angle has two columns, and an `excess` in a state has one that no chunk stores."""

    observables: Sequence[str]
    periods: Periods
    centres: Mapping[str, float]
    """For each excess, the mean from which it is measured."""

    @classmethod
    def of(
        cls, observables: Sequence[str], periods: Periods, mean: Callable[[str], float]
    ) -> "Columns":
        centres = {name: mean(name.partition(TIMES)[0]) for name in observables if _is_excess(name)}
        return cls(observables, periods, centres)

    @property
    def names(self) -> list[str]:
        return components(self.observables, self.periods)

    def values(self, chunk: Chunk) -> Iterator[np.ndarray]:
        for name in self.observables:
            if name in self.centres:
                values, members = (chunk[SERIES + factor] for factor in recorded_behind([name]))
                yield np.where(members, values - self.centres[name], 0.0)
            else:
                yield from component_values(chunk, [name], self.periods)


def recorded_behind(observables: Iterable[str]) -> list[str]:
    """The recorded series that these observables need, each named once."""
    factors = (name.split(TIMES, 1) if _is_excess(name) else [name] for name in observables)
    return list(dict.fromkeys(name for names in factors for name in names))


def _is_excess(name: str) -> bool:
    return TIMES + POPULATION in name
