"""Draws in pieces, so that estimates need no more memory for 1e8 of them than for 1e5.

A chunk holds consecutive draws of every chain. Its keys are those of the `.npz` files in a run
folder, which docs/runs.md lists.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fieldflow.core.observables import population

Chunk = Mapping[str, np.ndarray]

SERIES = "series/"
NOTES = "notes/"  # values that describe the sampler, and have no axis of draws
PROBES = "probes/"  # a table of its own, with one row for each probe
KEPT, CONFIGURATIONS = "kept", "configurations"


def column(chunks: Iterable[Chunk], key: str, axis: int = 1) -> np.ndarray:
    return np.concatenate([chunk[key] for chunk in chunks], axis)


def inside(chunk: Chunk, state: str) -> np.ndarray:
    """Whether each draw lies in the state."""
    return chunk[SERIES + population(state)]


@dataclass(frozen=True, eq=False)
class Extended(Mapping[str, np.ndarray]):
    """A chunk with some arrays added or replaced. Each is computed when it is asked for."""

    chunk: Chunk
    formulas: Mapping[str, Callable[[Chunk], np.ndarray]]
    without: tuple[str, ...] = ()
    """The beginnings of keys that are left out."""

    def __getitem__(self, key: str) -> np.ndarray:
        return self.formulas[key](self.chunk) if key in self.formulas else self.chunk[key]

    def __contains__(self, key: object) -> bool:
        is_there = key in self.formulas or key in self.chunk
        return is_there and not str(key).startswith(self.without)

    def __iter__(self) -> Iterator[str]:
        keys = dict.fromkeys([*self.chunk, *self.formulas])
        return (key for key in keys if not key.startswith(self.without))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Series(Mapping[str, np.ndarray]):
    """Each observable as a (chain, draw) array, joined when it is asked for."""

    def __init__(self, chunks: Sequence[Chunk], table: str = "") -> None:
        self.chunks, self.prefix = chunks, table + SERIES
        self.names = [k.removeprefix(self.prefix) for k in chunks[0] if k.startswith(self.prefix)]

    def __getitem__(self, name: str) -> np.ndarray:
        return column(self.chunks, self.prefix + name, -1)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def kept_draws(chunk: Chunk) -> dict[str, np.ndarray]:
    """The chunk without the draws whose configurations were not kept."""
    kept = chunk[KEPT][0]
    whole = {key for key in chunk if key.startswith((NOTES, PROBES)) or key == CONFIGURATIONS}
    return {key: chunk[key] if key in whole else chunk[key][:, kept] for key in chunk}
