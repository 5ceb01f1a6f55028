"""A few walkers that show where a system's modes are, without a run on it."""

import torch
from torch import Tensor

from fieldflow.core.runtime import CPU, random_stream
from fieldflow.core.system import System
from fieldflow.kernels.walkers import FILL_EVERY_MODE, settle_walkers


def scouts(system: System) -> Tensor:
    """Points at rest in every mode, in float64 on the CPU. They are the same each time."""
    generator = random_stream(0, "reweight", CPU)
    return settle_walkers(system, system.log_prob, FILL_EVERY_MODE, torch.float64, generator).points
