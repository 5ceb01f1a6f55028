"""The compiled inner loops of the cluster kernel."""

import math

import numpy as np
from numpy import uint32
from numpy.random import SFC64, Generator

from fieldflow.core.loops import in_blocks, jitted
from fieldflow.lattice.action import Action, Couplings
from fieldflow.lattice.noise import uniform

SITE_UPDATES_AT_ONCE = 2**15  # their random numbers then fit in the cache


def update_fields(
    fields: np.ndarray, action: Action, width: float, updates: int, seed: int
) -> np.ndarray:
    """Update the fields (chains, dim) in place, and return each one's Metropolis acceptance."""
    grid, components = action.grid, action.components
    (sites, links), rounds = grid.neighbours.shape, updates * components
    # Without a twist there are no signs, and numba compiles the loops without them.
    table = grid.neighbours, grid.signs if "antiperiodic" in grid.boundaries else None
    quadratic = action.quadratic + 0.5 * action.stiffness * grid.degrees

    def update(block: slice) -> np.ndarray:
        part, bits = fields[block], SFC64([seed, block.start])
        noise = uniform(bits, len(part), rounds, 2, sites)
        levels = np.log(uniform(bits, len(part), rounds, 1 + links // 2, sites))
        rules = *table, quadratic, action.couplings, width, noise, levels
        if components == 1:
            return _update(part, *rules)
        normals = Generator(bits).standard_normal((len(part), updates, components, components))
        frames = np.linalg.qr(normals).Q.reshape(len(part), rounds, components)
        return _update_vectors(part.reshape(-1, sites, components), frames, *rules)

    return in_blocks(update, len(fields), max(1, SITE_UPDATES_AT_ONCE // (sites * rounds)))


@jitted
def _update(
    fields: np.ndarray,
    neighbours: np.ndarray,
    signs: np.ndarray | None,
    quadratic: np.ndarray,
    couplings: Couplings,
    width: float,
    noises: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """`levels` are logarithms of uniform numbers: a change passes if it costs less than -level."""
    sites, rounds = len(neighbours), noises.shape[1]
    phi, room = np.zeros(sites + 1), _room(neighbours)  # the last site is the wall
    accepted = np.zeros(len(fields))
    for chain in range(len(fields)):
        for site in range(sites):
            phi[site] = fields[chain, site]
        for turn in range(rounds):
            chance = noises[chain, turn], levels[chain, turn]
            accepted[chain] += _round(
                phi, neighbours, signs, quadratic, couplings, width, chance, room
            )
        for site in range(sites):
            fields[chain, site] = phi[site]
    return accepted / (sites * rounds)


@jitted
def _update_vectors(
    fields: np.ndarray,
    directions: np.ndarray,
    neighbours: np.ndarray,
    signs: np.ndarray | None,
    quadratic: np.ndarray,
    couplings: Couplings,
    width: float,
    noises: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """The part along one direction is a scalar field, whose mass the rest raises at each site."""
    (chains, sites, components), rounds = fields.shape, noises.shape[1]
    phi, room = np.zeros(sites + 1), _room(neighbours)
    before, own, accepted = np.empty(sites), np.empty(sites), np.zeros(chains)
    stiffness, _, quartic, field = couplings
    for chain in range(chains):
        vectors = fields[chain]
        for turn in range(rounds):
            direction = directions[chain, turn]
            for site in range(sites):
                along = square = 0.0
                for n in range(components):
                    along += vectors[site, n] * direction[n]
                    square += vectors[site, n] * vectors[site, n]
                phi[site] = before[site] = along
                own[site] = quadratic[site] + 2 * quartic * (square - along * along)
            scalar = stiffness, 0.0, quartic, field * direction[0]
            chance = noises[chain, turn], levels[chain, turn]
            accepted[chain] += _round(phi, neighbours, signs, own, scalar, width, chance, room)
            for site in range(sites):
                for n in range(components):
                    vectors[site, n] += (phi[site] - before[site]) * direction[n]
    return accepted / (sites * rounds)


@jitted
def _room(neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the bonds, each site's parent, and the field's pull on each cluster."""
    sites, links = neighbours.shape
    return np.empty((sites * links // 2 + 1, 2), uint32), np.empty(sites, uint32), np.empty(sites)


@jitted
def _round(
    phi: np.ndarray,
    neighbours: np.ndarray,
    signs: np.ndarray | None,
    quadratic: np.ndarray,
    couplings: Couplings,
    width: float,
    chance: tuple[np.ndarray, np.ndarray],
    room: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> int:
    """A sweep and a flip of the clusters. `quadratic` is each site's, with its links' part."""
    (noise, level), (bonds, parent, pull) = chance, room
    accepted = _metropolis(phi, neighbours, signs, quadratic, couplings, width, noise[0], level[0])
    _label(bonds[: _bond(phi, neighbours, signs, couplings[0], level[1:], bonds)], parent)
    _flip(phi, parent, couplings[3], noise[1], pull)
    return accepted


@jitted
def _seen(
    phi: np.ndarray, neighbours: np.ndarray, signs: np.ndarray | None, site: int, link: int
) -> float:
    if signs is None:
        return phi[neighbours[site, link]]
    return phi[neighbours[site, link]] * signs[site, link]


@jitted
def _metropolis(
    phi: np.ndarray,
    neighbours: np.ndarray,
    signs: np.ndarray | None,
    quadratic: np.ndarray,
    couplings: Couplings,
    width: float,
    noise: np.ndarray,
    level: np.ndarray,
) -> int:
    stiffness, _, quartic, field = couplings
    sites, links = neighbours.shape
    accepted = 0
    for colour in range(2):  # a site then seldom waits for the one before it
        for half in range((sites + 1 - colour) // 2):
            site, around = uint32(2 * half + colour), 0.0
            for axis in range(links // 2):
                around += _seen(phi, neighbours, signs, site, axis)
                around += _seen(phi, neighbours, signs, site, axis + links // 2)
            old, jump = phi[site], width * (2 * noise[site] - 1)
            new = old + jump
            cost = (new * new - old * old) * (quadratic[site] + quartic * (new * new + old * old))
            taken = cost - jump * (stiffness * around + field) + level[site] < 0
            # A product is free of the branch that the CPU would guess wrong half the time.
            phi[site] = old + jump * np.int32(taken)
            accepted += taken
    return accepted


@jitted
def _bond(
    phi: np.ndarray,
    neighbours: np.ndarray,
    signs: np.ndarray | None,
    stiffness: float,
    level: np.ndarray,
    bonds: np.ndarray,
) -> int:
    """List links with probability 1 - exp(-2 stiffness phi phi'), and return how many."""
    count = uint32(0)
    for axis in range(len(level)):
        for site in range(len(neighbours)):
            bonds[count, 0], bonds[count, 1] = site, neighbours[site, axis]  # to spare a branch
            product = phi[site] * _seen(phi, neighbours, signs, site, axis)
            count += uint32(2 * stiffness * product + level[axis, site] > 0)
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
