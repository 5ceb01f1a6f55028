"""Local kernels by name."""

from dataclasses import replace
from typing import Any

from fieldflow.core.errors import InputError
from fieldflow.core.runtime import CPU
from fieldflow.core.system import System
from fieldflow.core.target import Target
from fieldflow.kernels.crank_nicolson import CrankNicolson
from fieldflow.kernels.elliptical_slice import EllipticalSlice
from fieldflow.kernels.hmc import HMC, MALA
from fieldflow.kernels.local import LocalKernel
from fieldflow.kernels.random_walk import RandomWalk

KERNELS: dict[str, type[LocalKernel]] = {
    "mala": MALA,
    "crank_nicolson": CrankNicolson,
    "hmc": HMC,
    "random_walk": RandomWalk,
    "elliptical_slice": EllipticalSlice,
}
PLAIN = ("plain_mala", "plain_hmc")  # with no preconditioner


def choose_kernel(asked: str, usual: str, system: System) -> str:
    known = dict.fromkeys(["auto", *KERNELS, *PLAIN, *system.kernels.own(CPU)])
    if asked not in known:
        raise InputError(f"kernel: this system has no {asked}. Use one of {', '.join(known)}")
    if system.ensemble.has_gradient():
        return usual if asked == "auto" else asked
    if asked.endswith(("mala", "hmc")):
        raise InputError(
            f"kernel: {asked} needs a gradient, and log_prob has none. Use random_walk or "
            "elliptical_slice, or write it in torch"
        )
    return "random_walk" if asked == "auto" else asked


def make_kernel(name: str, target: Target, leapfrog_steps: int | None = None) -> LocalKernel:
    return with_length(KERNELS[name](target), leapfrog_steps if name == "hmc" else None)


def with_length(kernel: Any, leapfrog_steps: int | None) -> LocalKernel:
    return replace(kernel, leapfrog_steps=leapfrog_steps) if leapfrog_steps else kernel
