"""The compiled inner loops of HMC on a field.

A block of chains is one flat array, with the chains innermost. A run of sites and each of its
runs of neighbours is then a plain slice, so that every loop vectorises.
"""

import math

import numpy as np
import torch

from fieldflow.core.loops import jitted, shared_out
from fieldflow.kernels.hmc import LARGEST_KICK
from fieldflow.lattice.compiled import LONGEST_RUN, Couplings
from fieldflow.lattice.compiled.noise import normal, streams

CHAINS_AT_ONCE = 32


def run_fields(
    runs: np.ndarray,
    couplings: Couplings,
    constant: float,
    leaps: int,
    seed: int,
    fields: np.ndarray,
    log_prob: np.ndarray,
    sizes: np.ndarray,
    uniform: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From fields (sites, chains): those after each step, their log p, and the acceptance.

    The action has these `couplings` and this `constant`, on a grid with these `runs`. `sizes`, and
    the `uniform` numbers that decide each step, are (steps, chains).
    """
    # Unlike numpy's, torch's arrays start on a cache line, so that no two blocks share one.
    visited = torch.from_numpy(fields).new_empty(len(sizes), *fields.shape).numpy()
    states = streams(seed, *sizes.shape)
    by_chain = (fields, -log_prob - constant, sizes, uniform, states)

    firsts = range(0, len(log_prob), CHAINS_AT_ONCE)

    def run(first: int) -> np.ndarray:
        own = (part[..., first : first + CHAINS_AT_ONCE].copy() for part in by_chain)
        return _run(visited, first, *own, runs, couplings, leaps)

    shares = shared_out(lambda part: np.concatenate([*map(run, firsts[part])]), len(firsts))
    variable, acceptance = np.concatenate(shares).T
    return visited, -variable - constant, np.nan_to_num(acceptance)


@jitted
def _run(
    visited: np.ndarray,
    first: int,
    fields: np.ndarray,
    held: np.ndarray,
    sizes: np.ndarray,
    uniform: np.ndarray,
    states: np.ndarray,
    runs: np.ndarray,
    couplings: Couplings,
    leaps: int,
) -> np.ndarray:
    """For the chains from `first` on, with these `fields` and `held` actions: fill in `visited`.

    Returns their actions and acceptances, (chains, steps, 2).
    """
    sites, (steps, chains) = len(fields), sizes.shape
    phi = np.zeros((sites + 1, chains), fields.dtype)  # the last is the wall
    size, taken = np.empty((LONGEST_RUN, chains), fields.dtype), np.zeros(chains, np.int32)
    runs = runs * chains  # from sites to places in the flat arrays
    found = np.empty((chains, steps, 2))
    _keep(phi, fields, taken, visited[0], first)
    for step in range(steps):
        for site in range(LONGEST_RUN):
            for chain in range(chains):
                size[site, chain] = sizes[step, chain]
        momentum = np.asarray(normal(states[step], sites), fields.dtype)
        before = _kinetic_energy(momentum, chains)
        _leapfrog(phi.ravel(), momentum, runs, couplings, size.ravel(), leaps)
        new = _action(phi.ravel(), runs, couplings, chains)
        after = _kinetic_energy(momentum, chains)
        for chain in range(chains):
            log_ratio = (held[chain] - new[chain]) + (before[chain] - after[chain])
            acceptance = math.exp(min(log_ratio, 0.0))
            taken[chain] = uniform[step, chain] < acceptance
            held[chain] = new[chain] if taken[chain] else held[chain]
            found[chain, step, 0], found[chain, step, 1] = held[chain], acceptance
        _keep(phi, fields, taken, visited[step], first)
    return found


@jitted
def _keep(
    phi: np.ndarray, kept: np.ndarray, taken: np.ndarray, out: np.ndarray, first: int
) -> None:
    """Keep the chains that were `taken`, put the others back, and copy all to `out`."""
    for site in range(len(kept)):
        for chain in range(len(taken)):
            moved, stayed = phi[site, chain], kept[site, chain]
            phi[site, chain] = kept[site, chain] = moved if taken[chain] else stayed
    for site in range(len(kept)):
        for chain in range(len(taken)):
            out[site, np.uint64(first + chain)] = kept[site, chain]


@jitted
def _leapfrog(
    phi: np.ndarray,
    momentum: np.ndarray,
    runs: np.ndarray,
    couplings: Couplings,
    step: np.ndarray,
    leaps: int,
) -> None:
    for leap in range(leaps):
        _kick(phi, momentum, runs, couplings, step, 1.0 if leap else 0.5)
        for run in runs:
            here, speed = phi[run[0] :], momentum[run[0] :]
            for i in range(run[1]):
                here[i] += step[i] * speed[i]
    _kick(phi, momentum, runs, couplings, step, 0.5)


@jitted
def _kick(
    phi: np.ndarray,
    momentum: np.ndarray,
    runs: np.ndarray,
    couplings: Couplings,
    step: np.ndarray,
    fraction: float,
) -> None:
    real = phi.dtype.type  # one float64 constant would halve the width of the vectors
    stiffness, field = real(couplings[0]), real(couplings[3])
    linear, cubic = real(2 * couplings[1]), real(4 * couplings[2])
    limit, share = real(LARGEST_KICK), real(fraction)
    pull, axes = np.zeros(len(step), phi.dtype), runs.shape[1] // 2 - 1
    for run in runs:
        here, speed = phi[run[0] :], momentum[run[0] :]
        for axis in range(axes):
            ahead, behind = phi[run[2 + axis] :], phi[run[2 + axes + axis] :]
            for i in range(run[1]):
                pull[i] += (ahead[i] - here[i]) + (behind[i] - here[i])
        for i in range(run[1]):
            force = stiffness * pull[i] + field - here[i] * (linear + cubic * here[i] * here[i])
            speed[i] += share * min(max(step[i] * force, -limit), limit)
            pull[i] = 0


@jitted
def _kinetic_energy(momentum: np.ndarray, chains: int) -> np.ndarray:
    total = np.zeros(LONGEST_RUN * chains)
    for first in range(0, len(momentum), len(total)):
        speed = momentum[first : first + len(total)]
        for i in range(len(speed)):
            total[i] += np.float32(0.5) * speed[i] * speed[i]
    return _by_chain(total, chains)


@jitted
def _action(phi: np.ndarray, runs: np.ndarray, couplings: Couplings, chains: int) -> np.ndarray:
    """Without its constant, summed in float64."""
    real, wall, axes = phi.dtype.type, len(phi) - chains, runs.shape[1] // 2 - 1
    spring, quadratic = real(couplings[0] / 2), real(couplings[1])
    quartic, field = real(couplings[2]), real(couplings[3])
    total, links = np.zeros(LONGEST_RUN * chains), np.zeros(LONGEST_RUN * chains, phi.dtype)
    for run in runs:
        here = phi[run[0] :]
        for link in range(2 * axes):
            if link < axes or run[2 + link] == wall:  # each link once, and a chain's first
                other = phi[run[2 + link] :]
                for i in range(run[1]):
                    links[i] += (other[i] - here[i]) * (other[i] - here[i])
        for i in range(run[1]):
            x = here[i]
            total[i] += spring * links[i] + x * (x * (quadratic + quartic * x * x) - field)
            links[i] = 0
    return _by_chain(total, chains)


@jitted
def _by_chain(run: np.ndarray, chains: int) -> np.ndarray:
    total = np.zeros(chains)
    for first in range(0, len(run), chains):
        for chain in range(chains):
            total[chain] += run[first + chain]
    return total
