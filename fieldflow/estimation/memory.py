"""Remembering what many estimates of the same samples would each compute again."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import wraps

import numpy as np

from fieldflow.estimation.chunks import CONFIGURATIONS, Chunk


def remembered[Owner, Key: Hashable, Value](
    method: Callable[[Owner, Key], Value],
) -> Callable[[Owner, Key], Value]:
    """Like `cached_property`, for a method of one argument. The values die with their owner."""

    @wraps(method)
    def recall(owner: Owner, key: Key) -> Value:
        known = vars(owner).setdefault(method.__qualname__, {})
        if key not in known:
            known[key] = method(owner, key)
        return known[key]

    return recall


class Remembered(Mapping[str, np.ndarray]):
    """A chunk whose arrays are read or computed only once, but for its large configurations."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, self.known = chunk, dict[str, np.ndarray]()

    def __getitem__(self, key: str) -> np.ndarray:
        if key.endswith(CONFIGURATIONS):
            return self.chunk[key]
        if key not in self.known:
            self.known[key] = self.chunk[key]
        return self.known[key]

    def __contains__(self, key: object) -> bool:
        return key in self.chunk

    def __iter__(self) -> Iterator[str]:
        return iter(self.chunk)

    def __len__(self) -> int:
        return len(self.chunk)
