"""Choosing a kernel, and adapting its step size before any estimate is collected."""

from dataclasses import replace
from typing import Any

import torch

from fieldflow.core.errors import InputError
from fieldflow.core.runtime import CPU
from fieldflow.core.system import System
from fieldflow.core.target import Target
from fieldflow.kernels.elliptical_slice import EllipticalSlice
from fieldflow.kernels.hmc import HMC, MALA
from fieldflow.kernels.kernel import Kernel, State
from fieldflow.kernels.random_walk import RandomWalk

KERNELS: dict[str, type[Kernel]] = {
    "mala": MALA,
    "hmc": HMC,
    "random_walk": RandomWalk,
    "elliptical_slice": EllipticalSlice,
}


def choose_kernel(asked: str, usual: str, system: System) -> str:
    if asked == "cluster" and asked not in system.own_kernels(system.log_prob, CPU):
        raise InputError("kernel: cluster is for lattice fields. Use hmc")
    if system.differentiable:
        return usual if asked == "auto" else asked
    if asked.endswith(("mala", "hmc")):
        raise InputError(
            f"kernel: {asked} needs a gradient, and log_prob has none. Use random_walk or "
            "elliptical_slice, or write it in torch"
        )
    return "random_walk" if asked == "auto" else asked


def make_kernel(name: str, target: Target, leapfrog_steps: int | None = None) -> Kernel:
    return with_length(KERNELS[name](target), leapfrog_steps if name == "hmc" else None)


def with_length(kernel: Any, leapfrog_steps: int | None) -> Kernel:
    return replace(kernel, leapfrog_steps=leapfrog_steps) if leapfrog_steps else kernel


def warm_up(
    kernel: Kernel, state: State, steps: int, generator: torch.Generator
) -> tuple[Kernel, State]:
    """Run the chains while the step size nears its ideal acceptance. Returns a frozen kernel."""
    for step in range(steps):
        state, acceptance = kernel.step(state, generator)
        kernel = kernel.adapted(acceptance, step / steps)
    return kernel, state
