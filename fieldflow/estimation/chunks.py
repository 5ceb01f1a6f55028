"""Draws in pieces, so that estimates need no more memory for 1e8 of them than for 1e5.

A chunk holds consecutive draws of every chain. Its keys are those of the `.npz` files in a run
folder, which docs/runs.md lists.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

Chunk = Mapping[str, np.ndarray]

SERIES = "series/"
NOTES = "notes/"  # values that describe the sampler, and have no axis of draws
PROBES = "probes/"  # a table of its own, with one row for each probe
KEPT, CONFIGURATIONS = "kept", "configurations"


def column(chunks: Iterable[Chunk], key: str) -> np.ndarray:
    return np.concatenate([chunk[key] for chunk in chunks], 1)


class Series(Mapping[str, np.ndarray]):
    """Each observable as a (chain, draw) array, joined when it is asked for."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self.names = [key.removeprefix(SERIES) for key in chunks[0] if key.startswith(SERIES)]

    def __getitem__(self, name: str) -> np.ndarray:
        return column(self.chunks, SERIES + name)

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
