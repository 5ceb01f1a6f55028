"""Choosing a kernel, and adapting its step size before any estimate is collected."""

from dataclasses import replace

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.options import KernelName
from fieldflow.core.target import Target
from fieldflow.kernels.elliptical_slice import EllipticalSlice
from fieldflow.kernels.hmc import HMC, MALA
from fieldflow.kernels.kernel import Kernel
from fieldflow.kernels.random_walk import RandomWalk

KERNELS: dict[KernelName, type[Kernel]] = {
    "mala": MALA,
    "hmc": HMC,
    "random_walk": RandomWalk,
    "elliptical_slice": EllipticalSlice,
}


def make_kernel(name: KernelName, target: Target, leapfrog_steps: int | None = None) -> Kernel:
    if leapfrog_steps is None:
        return KERNELS[name](target)
    if name != "hmc":
        raise InputError(f"leapfrog_steps belongs to the kernel hmc, not to {name}")
    return HMC(target, leapfrog_steps=leapfrog_steps)


def retuned(kernel: Kernel, acceptance: Tensor, progress: float) -> Kernel:
    """A kernel whose step is nearer to the ideal acceptance (Robbins-Monro on its logarithm).

    The gain falls as `progress` through the warm-up goes from 0 to 1.
    """
    gain = 0.05**progress
    factor = torch.exp(gain * (acceptance.mean() - kernel.ideal_acceptance))
    return replace(kernel, step_size=(kernel.step_size * factor).clamp(max=kernel.largest_step))
