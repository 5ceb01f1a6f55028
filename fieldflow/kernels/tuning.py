"""Choosing a kernel, and adapting its step size before any estimate is collected."""

from dataclasses import replace

import torch

from fieldflow.core.errors import InputError
from fieldflow.core.options import KernelName
from fieldflow.core.target import Target
from fieldflow.kernels.elliptical_slice import EllipticalSlice
from fieldflow.kernels.hmc import HMC, MALA
from fieldflow.kernels.kernel import Kernel, State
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


def warm_up(
    kernel: Kernel, state: State, steps: int, generator: torch.Generator
) -> tuple[Kernel, State]:
    """Run the chains while the step size nears its ideal acceptance. Returns a frozen kernel.

    This is Robbins-Monro on the step's logarithm. Many chains make each reading precise.
    """
    for step in range(steps):
        state, acceptance = kernel.step(state, generator)
        gain = 1.5 * 0.1 ** (step / steps)
        factor = torch.exp(gain * (acceptance.mean() - kernel.ideal_acceptance))
        kernel = replace(
            kernel, step_size=(kernel.step_size * factor).clamp(max=kernel.largest_step)
        )
    return kernel, state
