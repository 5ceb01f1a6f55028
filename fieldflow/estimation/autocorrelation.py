"""Integrated autocorrelation times, by Wolff's Gamma method (Comput. Phys. Commun. 156, 143)."""

import math

import numpy as np

from fieldflow.core.estimate import Estimate, Withheld

WINDOW_FACTOR = 2.0  # Wolff's S: the slowest time, over the integrated one


def integrated_time(terms: np.ndarray, draws_per_bin: float, variance: float) -> Estimate:
    """In draws, from bins (chain, bin) about the mean of all chains, and one draw's variance.

    It is 1/2 for independent draws. The error is that of Madras and Sokal (1988).
    """
    length, lags = terms.shape[1], np.arange(terms.shape[1] // 2)
    power = np.abs(np.fft.rfft(terms, 2 * length)) ** 2
    covariance = np.fft.irfft(power.mean(0))[lags] / (length - lags)
    sums = covariance.cumsum() - covariance[0] / 2
    # The window ends where the noise that it adds outgrows the tail that it leaves out.
    ratio = np.maximum(sums[1:] / covariance[0], 0.5 + 1e-9)
    slowest = WINDOW_FACTOR / np.log((2 * ratio + 1) / (2 * ratio - 1))
    is_wide = np.exp(-lags[1:] / slowest) < slowest / np.sqrt(lags[1:] * terms.size)
    if not (is_wide.any() and sums[window := 1 + is_wide.argmax()] > 0):
        raise Withheld("the chains are too short to show where its autocorrelation ends")
    time = float(sums[window] * draws_per_bin / variance)
    return Estimate(time, time * math.sqrt((4 * window + 2) / terms.size))
