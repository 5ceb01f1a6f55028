"""The compiled inner loops of HMC on a field. Chains are innermost, so that they vectorise."""

import numpy as np
from numpy.random import SFC64

from fieldflow.kernels.hmc import LARGEST_KICK
from fieldflow.lattice.action import Action
from fieldflow.lattice.blocks import Couplings, in_blocks, jitted, normal

CHAINS_AT_ONCE = 64


def trajectories(
    fields: np.ndarray, action: Action, step: np.ndarray, leaps: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For fields (sites, chains): where they end, the action there, and the kinetic gain."""
    ends = np.empty(fields.shape, fields.dtype)

    def run(block: slice, bits: SFC64) -> np.ndarray:
        sites, chains = fields[:, block].shape
        phi = np.empty((sites + 1, chains), fields.dtype)
        phi[:-1], phi[-1] = fields[:, block], 0  # the wall
        momentum = normal(bits, sites, chains).astype(fields.dtype, copy=False)
        heating = _leapfrog(phi, momentum, action.neighbours, action.couplings, step[block], leaps)
        ends[:, block] = phi[:-1]
        return np.stack([_action(phi, action.neighbours, action.couplings), heating], 1)

    variable, heating = in_blocks(run, fields.shape[1], CHAINS_AT_ONCE, seed).T
    return ends, variable + action.constant * action.volume, heating


@jitted
def _leapfrog(
    phi: np.ndarray,
    momentum: np.ndarray,
    neighbours: np.ndarray,
    couplings: Couplings,
    step: np.ndarray,
    leaps: int,
) -> np.ndarray:
    before = _kinetic_energy(momentum)
    for leap in range(leaps):
        _kick(phi, momentum, neighbours, couplings, step, 1.0 if leap else 0.5)
        for site in range(len(momentum)):
            for chain in range(len(step)):
                phi[site, chain] += step[chain] * momentum[site, chain]
    _kick(phi, momentum, neighbours, couplings, step, 0.5)
    return _kinetic_energy(momentum) - before


@jitted
def _kick(
    phi: np.ndarray,
    momentum: np.ndarray,
    neighbours: np.ndarray,
    couplings: Couplings,
    step: np.ndarray,
    fraction: float,
) -> None:
    real = phi.dtype.type  # one float64 constant would halve the width of the vectors
    stiffness, field = real(couplings[0]), real(couplings[3])
    linear, cubic = real(2 * couplings[1]), real(4 * couplings[2])
    limit, share = real(LARGEST_KICK), real(fraction)
    pull, axes = np.zeros_like(step), neighbours.shape[1] // 2
    for site in range(len(momentum)):
        for axis in range(axes):
            ahead, behind = neighbours[site, axis], neighbours[site, axis + axes]
            for chain in range(len(step)):
                here = phi[site, chain]
                pull[chain] += (phi[ahead, chain] - here) + (phi[behind, chain] - here)
        for chain in range(len(step)):
            here = phi[site, chain]
            force = stiffness * pull[chain] + field - here * (linear + cubic * here * here)
            momentum[site, chain] += share * min(max(step[chain] * force, -limit), limit)
            pull[chain] = 0


@jitted
def _kinetic_energy(momentum: np.ndarray) -> np.ndarray:
    total = np.zeros(momentum.shape[1])
    for site in range(len(momentum)):
        for chain in range(len(total)):
            total[chain] += np.float64(momentum[site, chain]) ** 2
    return total / 2


@jitted
def _action(phi: np.ndarray, neighbours: np.ndarray, couplings: Couplings) -> np.ndarray:
    """Without its constant, in float64."""
    stiffness, quadratic, quartic, field = couplings
    (sites, links), total = neighbours.shape, np.zeros(phi.shape[1])
    for site in range(sites):
        for link in range(links):
            other = neighbours[site, link]
            if link < links // 2 or other == sites:  # each link once
                for chain in range(len(total)):
                    gap = np.float64(phi[other, chain] - phi[site, chain])
                    total[chain] += 0.5 * stiffness * gap * gap
        for chain in range(len(total)):
            here = np.float64(phi[site, chain])
            total[chain] += here * (here * (quadratic + quartic * here * here) - field)
    return total
