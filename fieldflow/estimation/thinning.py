"""Fewer draws, for a function of configurations that is too slow to apply to all that were kept."""

import math
from dataclasses import replace

import numpy as np

from fieldflow.estimation.chunks import KEPT, NOTES, PROBES
from fieldflow.estimation.samples import Samples

CHAIN_LENGTH, FEWEST_CHAINS = 200, 4  # shorter chains fail the test of R-hat by chance


def thinned(samples: Samples, most: int) -> Samples:
    """At most that many of the `kept` draws, evenly spaced, unless that is under one a chain.

    Draws that were made together stay together. Of many chains only the first few are taken, so
    that each stays long enough to be checked.
    """
    kept = samples.kept
    if kept.draws <= most:
        return kept
    chains, length, group = kept.bins.chains, kept.bins.length, kept.group
    chains = min(chains, max(FEWEST_CHAINS, math.ceil(most / length), most // CHAIN_LENGTH))
    groups, wanted = length // group, max(1, most // (chains * group))
    is_chosen = np.zeros(groups, bool)
    is_chosen[np.arange(wanted) * groups // wanted] = True
    ends = np.cumsum([chunk[KEPT].shape[1] for chunk in kept.chunks])
    pieces = np.split(is_chosen.repeat(group), ends[:-1])

    # One chunk with the latest probes, since some chunks would be left with no draws.
    joined = {k: c[k] for c in kept.chunks for k in c if k.startswith(PROBES)}
    last = kept.chunks[-1]
    joined |= {key: last[key] for key in last if key.startswith(NOTES)}
    for key in (key for key in last if not key.startswith((NOTES, PROBES))):
        parts = zip(kept.chunks, pieces, strict=True)
        joined[key] = np.concatenate([chunk[key][:chains, piece] for chunk, piece in parts], 1)
    return replace(kept, chunks=[joined])
