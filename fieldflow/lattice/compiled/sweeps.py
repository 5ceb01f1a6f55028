"""The inner loops of the cluster kernel, for 16 chains at a time."""

import math
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import uint32
from numpy.random import SFC64, Generator
from torch import Tensor

from fieldflow.core.lanes import WIDTH, add, bits, inlined, load, store
from fieldflow.core.loops import jitted, shared_out
from fieldflow.core.rows import Rows, as_blocks, from_blocks, zero_rows
from fieldflow.lattice.compiled import Couplings, Links
from fieldflow.lattice.compiled.noise import fill_uniformly

SITES_PER_THREAD = 512  # fewer updates of a block are not worth handing over
GENERATORS = 32  # side by side, so that they vectorise


def updated(
    points: Tensor,
    links: Links,
    couplings: Couplings,
    width: float,
    updates: int,
    sweeps: int,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """The fields after these updates, and each one's acceptance in the Metropolis sweeps."""
    sites, fields = len(links.neighbours), as_blocks(points.T)
    components = points.shape[1] // sites
    blocks, rounds, source = len(fields), updates * components, SFC64(seed)
    states = source.random_raw((blocks, rounds, 4, GENERATORS))
    frames = np.ones((blocks, WIDTH, updates, components, components))
    if components > 1:
        frames = np.linalg.qr(Generator(source).standard_normal(frames.shape)).Q
    directions = torch.from_numpy(frames).view(blocks, WIDTH, rounds, components)
    directions = directions.movedim(1, -1).to(points.dtype).contiguous()
    rules = links, couplings, width, sweeps

    def run(part: slice) -> np.ndarray:
        return _update(fields[part].numpy(), directions[part].numpy(), states[part], *rules)

    accepted = shared_out(run, blocks, math.ceil(SITES_PER_THREAD / (sites * rounds)))
    acceptance = torch.from_numpy(np.concatenate(accepted)).flatten()[: len(points)]
    return from_blocks(fields, len(points)).T, acceptance.double()


@jitted
def _update(
    fields: np.ndarray,
    directions: np.ndarray,
    states: np.ndarray,
    links: Links,
    couplings: Couplings,
    width: float,
    sweeps: int,
) -> Rows:
    """Update fields (blocks, dim, lanes) in place.

    The part of a vector along one direction is a scalar field, whose mass the rest raises.
    """
    (blocks, rounds, components, _), sites = directions.shape, len(links[0])
    axes = links[0].shape[1] // 2
    phi, own = zero_rows(sites + 1, fields), zero_rows(sites, fields)  # the last site is the wall
    noise, accepted = (
        zero_rows(max(2, axes) * sites, fields),
        zero_rows(blocks, fields),
    )
    bonds, parent = np.empty((sites, axes), uint32), np.empty((sites, WIDTH), uint32)
    stiffness, quadratic, quartic, field = couplings
    for block in range(blocks):
        for turn in range(rounds):
            vectors, direction, state = fields[block], directions[block, turn], states[block, turn]
            for site in range(sites):
                along = load(vectors, site * components) * load(direction, 0)
                for n in range(1, components):
                    along += load(vectors, site * components + n) * load(direction, n)
                store(phi, site, along)
                store(own, site, quadratic)
                for n in range(components):
                    add(vectors, site * components + n, -1.0 * along * load(direction, n))
                    add(own, site, 2.0 * quartic * load(vectors, site * components + n).square())
            pull = field * load(direction, 0)
            for _ in range(sweeps):
                fill_uniformly(noise[: 2 * sites], state)
                taken = _metropolis(phi, links, own, stiffness, quartic, pull, width, noise)
                add(accepted, block, taken * (1 / (sites * rounds * sweeps)))
            fill_uniformly(noise, state)
            _bond(phi, links, stiffness, noise, bonds)
            _join(bonds, links[0], parent)
            fill_uniformly(noise[:sites], state)
            if field:
                _lean(noise, phi, pull, parent)
            _copy_from_first_sites(noise, parent)
            for site in range(sites):
                along = load(phi, site) * (2.0 * (load(noise, site) > 0.5) - 1.0)
                for n in range(components):
                    add(vectors, site * components + n, along * load(direction, n))
    return accepted


@inlined
def _metropolis(
    phi: Rows,
    links: Links,
    quadratic: Rows,
    stiffness: float,
    quartic: float,
    field: Any,
    width: float,
    noise: Rows,
) -> Any:
    """Links enter by differences. In float32, a stiff field's products would swamp its mass."""
    (neighbours, signs, walls, degrees), accepted = links, 0.0 * field
    for colour in range(2):  # a site then seldom waits for the one before it
        for site in range(colour, len(neighbours), 2):
            old, jump = load(phi, site), width * (2.0 * load(noise, 2 * site) - 1.0)
            gaps = walls[site] * old + (0.5 * degrees[site]) * jump
            for link in range(neighbours.shape[1]):
                if signs[site, link]:
                    gaps += old - signs[site, link] * load(phi, neighbours[site, link])
            new = old + jump
            slope = (new + old) * (load(quadratic, site) + quartic * (new * new + old * old))
            cost = jump * (stiffness * gaps + slope - field)
            taken = load(noise, 2 * site + 1) <= (-1.0 * cost).exp()
            store(phi, site, old + jump * taken)
            accepted += taken
    return accepted


@inlined
def _bond(phi: Rows, links: Links, stiffness: float, noise: Rows, bonds: np.ndarray) -> None:
    """Set a link's bit for each lane with probability 1 - exp(-2 stiffness phi phi')."""
    (neighbours, signs, _, _), (sites, axes) = links, bonds.shape
    for site in range(sites):
        for axis in range(axes):
            product = load(phi, site) * load(phi, neighbours[site, axis])
            unbonded = (product * (-2.0 * stiffness * signs[site, axis])).exp()
            bonds[site, axis] = bits(unbonded < load(noise, site * axes + axis))


@inlined
def _join(bonds: np.ndarray, neighbours: np.ndarray, parent: np.ndarray) -> None:
    """Union-find. Each site's parent is then an earlier one of its cluster, or itself if first."""
    (sites, axes), held = bonds.shape, uint32(0)
    for site in range(sites):  # along a row, all the lanes can be joined at once
        for lane in range(WIDTH):
            earlier = parent[max(site - 1, 0), lane]
            parent[site, lane] = earlier if held & uint32(1 << lane) else uint32(site)
        held = uint32(0)
        if axes and neighbours[site, axes - 1] == site + 1:
            held, bonds[site, axes - 1] = bonds[site, axes - 1], 0
    for site in range(sites):
        for axis in range(axes):
            other, bonded = neighbours[site, axis], bonds[site, axis]
            while bonded:
                lane = trailing_zeros(bonded)  # type: ignore[call-arg]
                bonded &= bonded - uint32(1)
                one, two = parent[site, lane], parent[other, lane]
                one, two = parent[one, lane], parent[two, lane]
                while (parent[one, lane] != one) | (parent[two, lane] != two):
                    one, two = parent[parent[one, lane], lane], parent[parent[two, lane], lane]
                first = min(one, two)
                parent[max(one, two), lane] = parent[site, lane] = parent[other, lane] = first


@jitted
def _lean(noise: Rows, phi: Rows, field: Any, parent: np.ndarray) -> None:
    """Shift each cluster's noise, so that its sign follows the field by heat bath."""
    pull = zero_rows(len(parent), phi)
    for site in range(len(parent)):
        store(pull, site, field * load(phi, site))
    for site in range(len(parent) - 1, 0, -1):
        for lane in range(WIDTH):
            if parent[site, lane] != site:
                pull[parent[site, lane], lane] += pull[site, lane]
    for site in range(len(parent)):
        add(noise, site, 0.5 * load(pull, site).tanh())


@inlined
def _copy_from_first_sites(values: Rows, parent: np.ndarray) -> None:
    for site in range(len(parent)):
        for lane in range(WIDTH):
            values[site, lane] = values[parent[site, lane], lane]
