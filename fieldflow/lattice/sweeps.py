"""The compiled inner loops of the cluster kernel."""

import math

import numpy as np
from numpy import uint32
from numpy.random import SFC64

from fieldflow.core.loops import in_blocks, jitted
from fieldflow.lattice.action import Action, Couplings
from fieldflow.lattice.noise import uniform

SITE_UPDATES_AT_ONCE = 2**15  # their random numbers then fit in the cache


def update_fields(
    fields: np.ndarray, action: Action, width: float, updates: int, seed: int
) -> np.ndarray:
    """Update the fields (chains, sites) in place, and return each one's Metropolis acceptance."""
    sites, links = action.grid.neighbours.shape

    def update(block: slice) -> np.ndarray:
        part, bits = fields[block], SFC64([seed, block.start])
        noise = uniform(bits, len(part), updates, 2, sites)
        levels = np.log(uniform(bits, len(part), updates, 1 + links // 2, sites))
        return _update(part, action.grid.neighbours, action.couplings, width, noise, levels)

    return in_blocks(update, len(fields), max(1, SITE_UPDATES_AT_ONCE // (sites * updates)))


@jitted
def _update(
    fields: np.ndarray,
    neighbours: np.ndarray,
    couplings: Couplings,
    width: float,
    noises: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """`levels` are logarithms of uniform numbers: a change passes if it costs less than -level."""
    (sites, links), updates = neighbours.shape, noises.shape[1]
    phi = np.zeros(sites + 1)  # the last is the wall
    bonds = np.empty((sites * links // 2 + 1, 2), uint32)
    parent, pull = np.empty(sites, uint32), np.empty(sites)
    accepted = np.zeros(len(fields))
    for chain in range(len(fields)):
        for site in range(sites):
            phi[site] = fields[chain, site]
        for update in range(updates):
            noise, level = noises[chain, update], levels[chain, update]
            accepted[chain] += _metropolis(phi, neighbours, couplings, width, noise[0], level[0])
            _label(bonds[: _bond(phi, neighbours, couplings[0], level[1:], bonds)], parent)
            _flip(phi, parent, couplings[3], noise[1], pull)
        for site in range(sites):
            fields[chain, site] = phi[site]
    return accepted / (sites * updates)


@jitted
def _metropolis(
    phi: np.ndarray,
    neighbours: np.ndarray,
    couplings: Couplings,
    width: float,
    noise: np.ndarray,
    level: np.ndarray,
) -> int:
    stiffness, quadratic, quartic, field = couplings
    sites, links = neighbours.shape
    quadratic += 0.5 * stiffness * links
    accepted = 0
    for colour in range(2):  # a site then seldom waits for the one before it
        for half in range((sites + 1 - colour) // 2):
            site, around = uint32(2 * half + colour), 0.0
            for axis in range(links // 2):
                around += phi[neighbours[site, axis]] + phi[neighbours[site, axis + links // 2]]
            old, jump = phi[site], width * (2 * noise[site] - 1)
            new = old + jump
            cost = (new * new - old * old) * (quadratic + quartic * (new * new + old * old))
            taken = cost - jump * (stiffness * around + field) + level[site] < 0
            # A product is free of the branch that the CPU would guess wrong half the time.
            phi[site] = old + jump * np.int32(taken)
            accepted += taken
    return accepted


@jitted
def _bond(
    phi: np.ndarray, neighbours: np.ndarray, stiffness: float, level: np.ndarray, bonds: np.ndarray
) -> int:
    """List links with probability 1 - exp(-2 stiffness phi phi'), and return how many."""
    count = uint32(0)
    for axis in range(len(level)):
        for site in range(len(neighbours)):
            other = neighbours[site, axis]
            bonds[count, 0], bonds[count, 1] = site, other  # always, to spare a branch
            count += uint32(2 * stiffness * phi[site] * phi[other] + level[axis, site] > 0)
    return int(count)


@jitted
def _label(bonds: np.ndarray, parent: np.ndarray) -> None:
    """Union-find, after which each site's parent is the first site of its cluster."""
    for site in range(len(parent)):
        parent[site] = site
    for bond in range(len(bonds)):
        one, other = bonds[bond, 0], bonds[bond, 1]
        first, second = parent[parent[one]], parent[parent[other]]
        while (parent[first] != first) | (parent[second] != second):
            first, second = parent[parent[first]], parent[parent[second]]
        parent[max(first, second)] = parent[one] = parent[other] = min(first, second)
    for site in range(len(parent)):
        parent[site] = parent[parent[site]]


@jitted
def _flip(
    phi: np.ndarray, parent: np.ndarray, field: float, noise: np.ndarray, pull: np.ndarray
) -> None:
    """`pull` is room for the field's pull on each cluster, and then for its sign."""
    sites = len(parent)
    pull[:] = 0.0
    if field:
        for site in range(sites):
            pull[parent[site]] += field * phi[site]
        for site in range(sites):
            pull[site] = math.tanh(pull[site])
    for site in range(sites):
        pull[site] = math.copysign(1.0, pull[site] + 2 * noise[site] - 1)
    for site in range(sites):
        phi[site] *= pull[parent[site]]
