"""What a sampler recorded, and its weighted means before any check."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fieldflow.core.observables import population
from fieldflow.core.system import System
from fieldflow.estimation.chunks import CONFIGURATIONS, NOTES, SERIES, Chunk, Series, column, inside
from fieldflow.estimation.columns import Columns
from fieldflow.estimation.memory import Remembered, remembered
from fieldflow.estimation.moments import Bins, Moments, moments_of
from fieldflow.estimation.weights import Weights

OfChunk = Callable[[Chunk], np.ndarray]

MOST_REMEMBERED = 2**21  # draws


@dataclass(frozen=True, repr=False, eq=False)
class Record(ABC):
    """Draws in memory or in a run folder. Arrays have the axes (chain, draw)."""

    system: System
    chunks: Sequence[Chunk]
    added: tuple[str, ...] = field(default=(), kw_only=True)
    """The states that `with_states` has named."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.draws:,} draws of {', '.join(self.series)}>"

    @cached_property
    def series(self) -> Series:
        """Each observable at each draw. `population.STATE` is that state's indicator."""
        return Series(self.chunks)

    @property
    def states(self) -> tuple[str, ...]:
        return (*self.system.states.names, *self.added)

    @property
    def weights(self) -> np.ndarray:
        """The weight of each draw, with a mean of one."""
        return np.concatenate([self.weights_of(chunk) for chunk in self.chunks], 1)

    @abstractmethod
    def weights_of(self, chunk: Chunk) -> np.ndarray: ...

    @property
    def draws(self) -> int:
        return self.bins.chains * self.bins.length

    @property
    def seconds(self) -> float:
        return float(self._note("seconds"))

    @property
    def configurations(self) -> Tensor | None:
        """Those of the draws in `kept`, (chain, draw, *shape)."""
        chunks = [chunk for chunk in self.chunks if CONFIGURATIONS in chunk]
        return torch.from_numpy(column(chunks, CONFIGURATIONS)) if chunks else None

    def resampled(self, count: int) -> np.ndarray:
        """Flat indices of that many draws that all count alike, by systematic resampling.

        The draws are in random order, so the offset need not be random.
        """
        cumulative = np.cumsum(self.weights)
        return np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])

    @property
    def group(self) -> int:
        """How many consecutive draws were made together. Such a group is the independent unit."""
        return 1

    @property
    def together(self) -> int:
        """How many neighbouring chains were run together, and so depend on each other."""
        return 1

    @cached_property
    def bins(self) -> Bins:
        shapes = [chunk[SERIES + self.series.names[0]].shape for chunk in self.chunks]
        return Bins.of(shapes[0][0], sum(length for _, length in shapes), self.group, self.together)

    @remembered
    def share(self, state: str) -> float:
        """The state's population, with no check. It is exactly zero if no draw was there."""
        if not any(inside(chunk, state).any() for chunk in self.chunks):
            return 0.0
        return max(0.0, self._mean(population(state)))

    @remembered
    def weights_in(self, state: str | None) -> Weights:
        """Those of the single draws in a state, or of all."""
        pieces = (
            weights[inside(chunk, state) if state else ...]
            for chunk, weights in zip(self.chunks, self._weights_by_chunk, strict=True)
        )
        with np.errstate(divide="ignore"):
            return Weights.of(map(np.log, pieces), self.draws)

    @cached_property
    def moments(self) -> Moments:
        """Of the series that were recorded, from one pass that they all share."""
        return self.reduced(self.columns(*self._in_shared_pass))

    def moments_with(self, *observables: str) -> Moments:
        """Moments that include these observables.

        An estimate needs few of perhaps hundreds of added states, so those get their own pass.
        """
        if all(name in self._in_shared_pass for name in observables):
            return self.moments
        if (latest := vars(self).get("_latest")) is None or latest[0] != observables:
            # A state's checks ask for the same moments several times in a row.
            latest = vars(self)["_latest"] = observables, self.reduced(self.columns(*observables))
        return latest[1]

    def columns(self, *observables: str) -> Columns:
        return Columns.of(observables, self.system.observables.angles, self._mean)

    def reduced(self, columns: Columns) -> Moments:
        """Their moments, with terms that hold every source of error."""
        return self.moments_under(columns)

    def moments_under(
        self, columns: Columns, weights_of: OfChunk | None = None, also: OfChunk | None = None
    ) -> Moments:
        """`also` gives more series, (series, chain, draw), which follow the named ones."""

        def values(chunk: Chunk) -> np.ndarray:
            return np.stack([*columns.values(chunk), *(also(chunk) if also else ())], dtype=float)

        weights = map(weights_of, self.chunks) if weights_of else self._weights_by_chunk
        pieces = zip(map(values, self.chunks), weights, strict=True)
        unnamed = len(also(self.chunks[-1])) if also else 0
        return moments_of(columns.names, pieces, self.bins, unnamed)

    @cached_property
    def fits_in_memory(self) -> bool:
        """Whether the draws are so few that arrays over all of them may be remembered."""
        return self.bins.chains * self.bins.length <= MOST_REMEMBERED

    @cached_property
    def quick_chunks(self) -> Sequence[Chunk]:
        """The chunks, for a caller that will read the same arrays many times."""
        return list(map(Remembered, self.chunks)) if self.fits_in_memory else self.chunks

    @property
    def _weights_by_chunk(self) -> Iterable[np.ndarray]:
        return self._all_weights if self.fits_in_memory else map(self.weights_of, self.chunks)

    @cached_property
    def _all_weights(self) -> list[np.ndarray]:
        return [self.weights_of(chunk) for chunk in self.chunks]

    @cached_property
    def _in_shared_pass(self) -> dict[str, None]:
        added = set(map(population, self.added))
        return dict.fromkeys(name for name in self.series if name not in added)

    def _mean(self, observable: str) -> float:
        moments = self.moments_with(observable)
        return float(moments.means[moments.rows([observable])[0]])

    def _note(self, name: str) -> np.ndarray:
        return self.chunks[-1][NOTES + name]
