"""One pass over the draws, after which every mean and its error cost next to nothing."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

FEWEST_BINS, FEWEST_BINS_PER_CHAIN = 2**15, 512


class Bins(NamedTuple):
    """Runs of `size` consecutive draws of one chain. Their means have the draws' mean's error."""

    chains: int
    length: int
    size: int
    together: int = 1
    """How many neighbouring chains depend on each other."""

    @classmethod
    def of(cls, chains: int, length: int, unit: int = 1, together: int = 1) -> "Bins":
        """Enough bins to resolve any autocorrelation that the checks allow. No unit is split."""
        wanted = max(FEWEST_BINS_PER_CHAIN, FEWEST_BINS * together // chains)
        return cls(chains, length, unit * max(1, length // (unit * wanted)), together)

    def means(self, pieces: Iterable[np.ndarray], done: int = 0) -> np.ndarray:
        """(..., chain, bin) from consecutive pieces (..., chain, draw), after `done` draws.

        The last bin may be short, so all are scaled alike to keep the overall mean.
        """
        count, sums = math.ceil(self.length / self.size), None
        for piece in pieces:
            if sums is None:
                sums = np.zeros((*piece.shape[:-1], count))
            starts = np.arange(-(done % self.size), piece.shape[-1], self.size).clip(0)
            first = done // self.size
            sums[..., first : first + len(starts)] += np.add.reduceat(piece, starts, -1)
            done += piece.shape[-1]
        assert sums is not None
        sums *= count / self.length
        return sums


class Moments(NamedTuple):
    """Of all the series, under weights whose mean is one."""

    names: Sequence[str]
    means: np.ndarray
    covariance: np.ndarray
    terms: np.ndarray
    """Bins of weight * (value - mean), (series, chain, bin)."""
    weights: np.ndarray
    """Bins of the weights."""

    def rows(self, names: Iterable[str]) -> list[int]:
        return [self.names.index(name) for name in names]


@np.errstate(invalid="ignore", over="ignore")  # a series that is not finite spoils only itself
def moments_of(
    names: Sequence[str],
    pieces: Iterable[tuple[np.ndarray, np.ndarray]],
    bins: Bins,
    unnamed: int = 0,
) -> Moments:
    """From pieces of values (series, chain, draw) with their weights (chain, draw).

    That many `unnamed` series may follow the named ones.
    """
    count = len(names) + unnamed
    origin, products = np.zeros(count), np.zeros((count, count))

    def weighted_pieces() -> Iterable[np.ndarray]:
        for index, (values, weights) in enumerate(pieces):
            if index == 0:  # sums about a typical draw do not cancel
                origin[:] = values.reshape(count, -1)[:, weights.argmax()]
            values -= origin[:, None, None]
            values[:, weights == 0] = 0.0
            weighted = np.concatenate([values * weights, weights[None]])
            products[:] += np.tensordot(weighted[:-1], values, ((1, 2), (1, 2)))
            yield weighted

    binned = bins.means(weighted_pieces())
    terms, weights = binned[:-1], binned[-1]
    offsets = terms.mean((1, 2))
    for series, offset in zip(terms, offsets, strict=True):
        series -= offset * weights
    covariance = products / (bins.chains * bins.length) - np.outer(offsets, offsets)
    return Moments(names, origin + offsets, covariance, terms, weights)
