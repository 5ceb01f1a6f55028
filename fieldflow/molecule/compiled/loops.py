"""Energies, gradients and dynamics in compiled loops, for 16 geometries at a time.

An array here is (rows, 16). Positions `x` and gradients `g` have three rows for each atom. Each
term adds its energy to a row of `e`, so that no sum in float32 grows large.
"""

import math
from typing import Any

import numpy as np

from fieldflow.core.lanes import add, gather, inline_all, inlined, load, store
from fieldflow.core.loops import jitted
from fieldflow.core.rows import Rows
from fieldflow.molecule.compiled import formulas
from fieldflow.molecule.compiled.formulas import (
    b_spline,
    bend,
    born_atom,
    born_pair,
    buffered,
    descreening,
    fourier,
    harmonic,
    harmonic_on_circle,
    inverse_radius,
    neck,
    nonbonded,
    out_of_plane,
    stretch,
)
from fieldflow.molecule.compiled.layout import Stiff, Tables, Terms

Vector = tuple[Any, Any, Any]

inline_all(formulas)


def scratch_rows(atoms: int) -> int:
    """Four for each atom's Born radius, and two for each pair."""
    return 4 * atoms + atoms * (atoms - 1)


@jitted
def evaluate(x: Rows, g: Rows, e: Rows, scratch: Rows, tables: Tables, with_slope: bool) -> None:
    """Add to `e` and `g`, for arrays with one more axis in front."""
    for block in range(len(x)):
        _stiff_terms(x[block], g[block], e[block], tables.stiff)
        _soft_terms(x[block], g[block], e[block], scratch, tables, with_slope)


@jitted
def leapfrog(
    x: Rows,
    p: Rows,
    sizes: Rows,
    g: Rows,
    e: Rows,
    scratch: Rows,
    tables: Tables,
    steps: int,
    inner: int,
) -> None:
    """Move positions and momenta in place, with unit masses (Tuckerman, Berne and Martyna 1992).

    Stiff terms get `inner` steps in each of the other terms'. `sizes` has two rows: the drift
    and the kick of an inner step, for unit momentum and unit gradient. `g` must be zero.
    """
    drift, kick = load(sizes, 0), load(sizes, 1)
    for tick in range(steps * inner + 1):
        share = kick * (0.5 if tick in (0, steps * inner) else 1.0)
        if tick % inner == 0:
            _soft_terms(x, g, e, scratch, tables, True)
            for row in range(len(x)):
                store(g, row, load(g, row) * inner)
        _stiff_terms(x, g, e, tables.stiff)
        for row in range(len(x)):
            add(p, row, -1.0 * share * load(g, row))
            store(g, row, 0.0)
            if tick < steps * inner:
                add(x, row, drift * load(p, row))


@jitted
def _stiff_terms(x: Rows, g: Rows, e: Rows, stiff: Stiff) -> None:
    _harmonic_terms(x, g, e, stiff.bonds, stiff.angles, stiff.impropers)
    _mmff_terms(x, g, e, stiff.stretches, stiff.bends, stiff.out_of_plane)


@inlined
def _bonds(x: Rows, g: Rows, e: Rows, bonds: Terms, formula: Any) -> None:
    for term in range(len(bonds.atoms)):
        i, j = bonds.atoms[term, 0], bonds.atoms[term, 1]
        gap = _gap(x, i, j)
        square, inverse = _size(gap)
        energy, slope = formula(square * inverse, bonds.values[term, 0], bonds.values[term, 1])
        add(e, i, energy)
        _pull(g, i, j, _times(gap, slope * inverse))


@inlined
def _harmonic_terms(
    x: Rows, g: Rows, e: Rows, bonds: Terms, angles: Terms, impropers: Terms
) -> None:
    _bonds(x, g, e, bonds, harmonic)

    for term in range(len(angles.atoms)):
        i, j, k = angles.atoms[term, 0], angles.atoms[term, 1], angles.atoms[term, 2]
        u, v = _gap(x, i, j), _gap(x, k, j)
        normal = _cross(u, v)
        square, inverse = _size(normal)
        theta = (square * inverse).atan2(_dot(u, v))
        energy, slope = harmonic(theta, angles.values[term, 0], angles.values[term, 1])
        add(e, j, energy)
        _pull(g, i, j, _times(_cross(u, normal), slope * inverse / _dot(u, u)))
        _pull(g, k, j, _times(_cross(normal, v), slope * inverse / _dot(v, v)))

    for term in range(len(impropers.atoms)):
        atoms, values = impropers.atoms[term], impropers.values[term]
        cos, sin, levers = _dihedral(x, atoms)
        energy, slope = harmonic_on_circle(sin.atan2(cos), values[0], values[1])
        add(e, atoms[1], energy)
        _twist(g, atoms, levers, slope)


@inlined
def _mmff_terms(x: Rows, g: Rows, e: Rows, bonds: Terms, bends: Terms, planes: Terms) -> None:
    _bonds(x, g, e, bonds, stretch)

    for term in range(len(bends.atoms)):
        i, j, k = bends.atoms[term, 0], bends.atoms[term, 1], bends.atoms[term, 2]
        u, first, over_first = _direction(_gap(x, i, j))
        v, last, over_last = _direction(_gap(x, k, j))
        normal, sin, _ = _direction(_cross(u, v))
        cos = _dot(u, v)
        energy, slope, by_u, by_v = bend(sin.atan2(cos), cos, sin, first, last, bends.values[term])
        add(e, j, energy)
        _pull(g, i, j, _plus(_times(_cross(u, normal), slope * over_first), _times(u, by_u)))
        _pull(g, k, j, _plus(_times(_cross(normal, v), slope * over_last), _times(v, by_v)))

    for term in range(len(planes.atoms)):
        atoms = planes.atoms[term]
        u, v = _gap(x, atoms[0], atoms[1]), _gap(x, atoms[2], atoms[1])
        out, _, over_out = _direction(_gap(x, atoms[3], atoms[1]))
        normal, _, over_area = _direction(_cross(u, v))
        sin = _dot(normal, out)
        energy, slope = out_of_plane(sin, planes.values[term, 0])
        add(e, atoms[1], energy)
        by_normal = _times(_plus(out, _times(normal, -1.0 * sin)), slope * over_area)
        _pull(g, atoms[0], atoms[1], _cross(v, by_normal))
        _pull(g, atoms[2], atoms[1], _cross(by_normal, u))
        _pull(
            g, atoms[3], atoms[1], _times(_plus(normal, _times(out, -1.0 * sin)), slope * over_out)
        )


@jitted
def _soft_terms(x: Rows, g: Rows, e: Rows, scratch: Rows, tables: Tables, with_slope: bool) -> None:
    _torsions(x, g, e, tables.torsions)
    _correction_maps(x, g, e, tables.maps)
    if len(tables.born):
        _born_radii(x, e, scratch, tables)
    _pairs(x, g, e, scratch, tables)
    if len(tables.born) and with_slope:
        _through_born_radii(x, g, scratch)


@inlined
def _torsions(x: Rows, g: Rows, e: Rows, torsions: Terms) -> None:
    for term in range(len(torsions.atoms)):
        atoms = torsions.atoms[term]
        cos, sin, levers = _dihedral(x, atoms)
        energy, slope = fourier(cos, sin, torsions.values[term], atoms[4])
        add(e, atoms[1], energy)
        _twist(g, atoms, levers, slope)


@inlined
def _correction_maps(x: Rows, g: Rows, e: Rows, maps: Terms) -> None:
    for term in range(len(maps.atoms)):
        first, second = maps.atoms[term, :4], maps.atoms[term, 4:8]
        size, start = maps.atoms[term, 8], maps.atoms[term, 9]
        column, (across, across_slopes), first_levers = _on_grid(x, first, size)
        row, (down, down_slopes), second_levers = _on_grid(x, second, size)
        energy = by_first = by_second = 0.0 * row
        for i in range(4):
            for j in range(4):
                place = _wrapped(column + (i - 1), size) + size * _wrapped(row + (j - 1), size)
                knot = gather(maps.values, start + place)
                energy += knot * across[i] * down[j]
                by_first += knot * across_slopes[i] * down[j]
                by_second += knot * across[i] * down_slopes[j]
        add(e, first[1], energy)
        _twist(g, first, first_levers, by_first * (size / math.tau))
        _twist(g, second, second_levers, by_second * (size / math.tau))


@inlined
def _on_grid(x: Rows, atoms: np.ndarray, size: int) -> tuple[Any, Any, Any]:
    cos, sin, levers = _dihedral(x, atoms)
    place = sin.atan2(cos) * (size / math.tau)
    return place.floor(), b_spline(place - place.floor()), levers


@inlined
def _wrapped(cell: Any, size: int) -> Any:
    return cell - size * ((cell + 0.5) / size).floor()


@inlined
def _born_radii(x: Rows, e: Rows, scratch: Rows, tables: Tables) -> None:
    """Fills the scratch rows.

    Each atom gets its radius, the inverse of that, the energy's slope in its log, and the slope of
    that log in the atom's integral. Each pair gets the slope of both atoms' integrals, over r.
    """
    born, necks, solvent, atoms, pair = tables.born, tables.necks, tables.solvent, len(x) // 3, 0
    for i in range(atoms):
        total = 0.0 * load(x, 3 * i)
        for j in range(i):
            gap = _gap(x, i, j)
            square, inverse = _size(gap)
            r = square * inverse
            of_i, slope_i = descreening(r, inverse, born[i, 1], born[j, 2], solvent, True)
            of_j, slope_j = descreening(r, inverse, born[j, 1], born[i, 2], solvent, True)
            if solvent.has_neck:
                more, slope = neck(r, necks[pair, 0], necks[pair, 1], necks[pair, 2])
                of_i, slope_i = of_i + more, slope_i + slope
                more, slope = neck(r, necks[pair, 3], necks[pair, 4], necks[pair, 5])
                of_j, slope_j = of_j + more, slope_j + slope
            total += of_i
            add(scratch, 4 * j, of_j)
            store(scratch, 4 * atoms + 2 * pair, slope_i * inverse)
            store(scratch, 4 * atoms + 2 * pair + 1, slope_j * inverse)
            pair += 1
        store(scratch, 4 * i, total)
    for i in range(atoms):
        inverse, growth = inverse_radius(load(scratch, 4 * i), born[i, 1], born[i, 3:], solvent)
        energy, slope = born_atom(inverse, born[i, 0], born[i, 1], solvent)
        add(e, i, energy)
        store(scratch, 4 * i, inverse.reciprocal())
        store(scratch, 4 * i + 1, inverse)
        store(scratch, 4 * i + 2, slope)
        store(scratch, 4 * i + 3, growth / inverse)


@inlined
def _pairs(x: Rows, g: Rows, e: Rows, scratch: Rows, tables: Tables) -> None:
    pairs, mmff, born, pair = tables.pairs, tables.buffered_pairs, tables.born, 0
    for i in range(len(x) // 3):
        total = by_log_born = zero = 0.0 * load(x, 3 * i)
        gradient = zero, zero, zero
        for j in range(i):
            gap = _gap(x, i, j)
            square, inverse = _size(gap)
            energy = slope = zero
            if len(pairs):
                energy, slope = nonbonded(
                    inverse, pairs[pair, 0], pairs[pair, 1], pairs[pair, 2], True
                )
            if len(mmff):
                more, steeper = buffered(
                    square * inverse, mmff[pair, 0], mmff[pair, 1], mmff[pair, 2]
                )
                energy, slope = energy + more, slope + steeper
            pull = slope * inverse
            if len(born):
                radii = load(scratch, 4 * i) * load(scratch, 4 * j)
                inverses = load(scratch, 4 * i + 1) * load(scratch, 4 * j + 1)
                polar, by_square, by_log = born_pair(
                    square, radii, inverses, born[i, 0] * born[j, 0], tables.solvent, True
                )
                energy, pull, by_log_born = (
                    energy + polar,
                    pull + 2 * by_square,
                    by_log_born + by_log,
                )
                add(scratch, 4 * j + 2, by_log)
            total, gradient = total + energy, _plus(gradient, _times(gap, pull))
            _push(g, j, _times(gap, -1.0 * pull))
            pair += 1
        add(e, i, total)
        _push(g, i, gradient)
        if len(born):
            add(scratch, 4 * i + 2, by_log_born)


@inlined
def _through_born_radii(x: Rows, g: Rows, scratch: Rows) -> None:
    atoms, pair = len(x) // 3, 0
    for i in range(atoms):
        by_integral = load(scratch, 4 * i + 2) * load(scratch, 4 * i + 3)
        store(scratch, 4 * i, by_integral)
        gradient = _times(_gap(x, i, i), 0.0)
        for j in range(i):
            pull = by_integral * load(scratch, 4 * atoms + 2 * pair)
            pull += load(scratch, 4 * j) * load(scratch, 4 * atoms + 2 * pair + 1)
            gap = _gap(x, i, j)
            gradient = _plus(gradient, _times(gap, pull))
            _push(g, j, _times(gap, -1.0 * pull))
            pair += 1
        _push(g, i, gradient)


@inlined
def _dihedral(x: Rows, atoms: np.ndarray) -> tuple[Any, Any, tuple[Vector, Vector, Vector]]:
    """Its cosine and sine, and its gradient as three levers (Blondel and Karplus 1996)."""
    before = _gap(x, atoms[1], atoms[0])
    axis, after = _gap(x, atoms[2], atoms[1]), _gap(x, atoms[3], atoms[2])
    near, far = _cross(before, axis), _cross(axis, after)
    over_near, over_far = _size(near)[1], _size(far)[1]
    square, inverse = _size(axis)
    length, scale = square * inverse, over_near * over_far
    first = _times(near, -1.0 * length * over_near.square())
    last = _times(far, length * over_far.square())
    shared = _plus(_times(first, _dot(before, axis)), _times(last, -1.0 * _dot(after, axis)))
    levers = first, last, _times(shared, inverse.square())
    return _dot(near, far) * scale, length * _dot(before, far) * scale, levers


@inlined
def _twist(g: Rows, atoms: np.ndarray, levers: tuple[Vector, Vector, Vector], slope: Any) -> None:
    _pull(g, atoms[0], atoms[1], _times(levers[0], slope))
    _pull(g, atoms[3], atoms[2], _times(levers[1], slope))
    _pull(g, atoms[2], atoms[1], _times(levers[2], slope))


@inlined
def _gap(x: Rows, i: int, j: int) -> Vector:
    """From atom j to atom i."""
    i, j = 3 * i, 3 * j
    return load(x, i) - load(x, j), load(x, i + 1) - load(x, j + 1), load(x, i + 2) - load(x, j + 2)


@inlined
def _push(g: Rows, atom: int, vector: Vector) -> None:
    add(g, 3 * atom, vector[0])
    add(g, 3 * atom + 1, vector[1])
    add(g, 3 * atom + 2, vector[2])


@inlined
def _pull(g: Rows, i: int, j: int, vector: Vector) -> None:
    _push(g, i, vector)
    _push(g, j, _times(vector, -1.0))


@inlined
def _plus(u: Vector, v: Vector) -> Vector:
    return u[0] + v[0], u[1] + v[1], u[2] + v[2]


@inlined
def _times(u: Vector, factor: Any) -> Vector:
    return u[0] * factor, u[1] * factor, u[2] * factor


@inlined
def _size(u: Vector) -> tuple[Any, Any]:
    """The square of its length, and the inverse length. That is finite even for atoms in a line."""
    square = u[0] * u[0] + (u[1] * u[1] + (u[2] * u[2] + 1e-30))
    return square, square.rsqrt()


@inlined
def _direction(u: Vector) -> tuple[Vector, Any, Any]:
    """The unit vector, the length and its inverse."""
    square, inverse = _size(u)
    return _times(u, inverse), square * inverse, inverse


@inlined
def _dot(u: Vector, v: Vector) -> Any:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@inlined
def _cross(u: Vector, v: Vector) -> Vector:
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]
