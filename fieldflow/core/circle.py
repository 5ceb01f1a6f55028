"""Differences of angles, in radians."""

import math

from torch import Tensor
from torch.nn.functional import pad


def wrap(angle: Tensor) -> Tensor:
    """To [-pi, pi]. Unlike a remainder, this leaves small angles all their digits."""
    return angle.sub((angle.detach() / math.tau).round(), alpha=math.tau)


def widest_gap(angles: Tensor, others: Tensor) -> Tensor:
    """Over the last axis, which may be empty."""
    return pad(wrap(angles - others).abs(), (0, 1)).amax(-1)
