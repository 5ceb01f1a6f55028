"""The formula of each term of the energy, in nm, radians and kJ/mol.

Each is written once. Torch applies it to whole tables, and numba to one bond or pair at a time, in
the values of core/lanes.py. So they use only arithmetic and the methods that both kinds have.
Most return the energy and its slope. A slope that was not asked for is meaningless.
"""

import math
from typing import Any, NamedTuple

Value = Any
PROBE_RADIUS = 0.14


def harmonic(q: Value, rest: Value, half_k: Value) -> tuple[Value, Value]:
    pull = half_k * (q - rest)
    return pull * (q - rest), 2.0 * pull


def harmonic_on_circle(theta: Value, rest: Value, half_k: Value) -> tuple[Value, Value]:
    turns = ((theta - rest) / math.tau + 0.5).floor()
    return harmonic(theta - math.tau * turns, rest, half_k)


def stretch(r: Value, rest: Value, half_k: Value) -> tuple[Value, Value]:
    """MMFF's bond: a Morse potential to the fourth order."""
    d = r - rest
    pull = half_k * d
    return pull * d * (1.0 + d * (700 / 3 * d - 20.0)), pull * (2.0 + d * (2800 / 3 * d - 60.0))


def bend(
    theta: Value, cos: Value, sin: Value, first: Value, last: Value, given: Value
) -> tuple[Value, Value, Value, Value]:
    """MMFF's angle with its two sides' lengths: the energy, and its slopes in those three.

    `given` holds the parameters of `mmff_terms.BEND`.
    """
    d, half_k, straight = theta - given[0], given[1], given[2]
    stretched = given[3] * (first - given[5]) + given[4] * (last - given[6])
    energy = d * (half_k * d * (1.0 - 0.4 * d) + stretched) + straight * (1.0 + cos)
    slope = half_k * d * (2.0 - 1.2 * d) + stretched - straight * sin
    return energy, slope, given[3] * d, given[4] * d


def out_of_plane(sin: Value, half_k: Value) -> tuple[Value, Value]:
    """Harmonic in an acute angle. The slope is in its sine."""
    cos = (1.0 - sin.square()).clamp_min(1e-12).sqrt()
    energy, slope = harmonic(sin.atan2(cos), 0.0, half_k)
    return energy, slope / cos


def fourier(cos: Value, sin: Value, series: Value, orders: int) -> tuple[Value, Value]:
    """The sum of a_n cos(n theta) + b_n sin(n theta), where `series[n]` is (a_n, b_n)."""
    cos_n, sin_n, slope = cos, sin, 0.0 * cos
    energy = slope + series[0, 0]
    for n in range(1, orders):
        a, b = series[n, 0], series[n, 1]
        energy = energy + a * cos_n + b * sin_n
        slope = slope + (n * b) * cos_n - (n * a) * sin_n
        cos_n, sin_n = cos_n * cos - sin_n * sin, sin_n * cos + cos_n * sin
    return energy, slope


def b_spline(t: Value) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """The weights of four knots, and their slopes, at a share t of the way from second to third."""
    s = 1.0 - t
    weights = (
        s * s * s / 6,
        t * t * (0.5 * t - 1) + 2 / 3,
        s * s * (0.5 * s - 1) + 2 / 3,
        t * t * t / 6,
    )
    return weights, (-0.5 * s * s, t * (1.5 * t - 2), s * (2 - 1.5 * s), 0.5 * t * t)


def nonbonded(
    inverse: Value, charges: Value, repulsion: Value, dispersion: Value, with_slope: bool
) -> tuple[Value, Value]:
    """Coulomb and Lennard-Jones, at a distance of 1 / inverse."""
    sixth = (inverse * inverse.square()).square()
    coulomb, repelled = charges * inverse, repulsion * sixth
    lennard_jones = sixth * (repelled - dispersion)
    energy = coulomb + lennard_jones
    if not with_slope:
        return energy, energy
    return energy, (-6.0 * (lennard_jones + repelled * sixth) - coulomb) * inverse


def buffered(r: Value, charges: Value, depth: Value, inverse_radius: Value) -> tuple[Value, Value]:
    """MMFF's Coulomb and 14-7 terms, which stay finite when two atoms meet."""
    rho = r * inverse_radius
    sixth = (rho * rho.square()).square()
    near, far, apart = rho + 0.07, sixth * rho + 0.12, r + 0.005
    shared = (near * far * apart).reciprocal()  # one division serves for three
    over_near, over_far, over_apart = (
        shared * far * apart,
        shared * near * apart,
        shared * near * far,
    )
    repelled = (1.07**7 * depth) * over_near * (over_near * over_near.square()).square()
    well, coulomb = repelled * (1.12 * over_far - 2.0), charges * over_apart
    by_rho = well * over_near + 1.12 * repelled * sixth * over_far.square()
    return coulomb + well, -7.0 * inverse_radius * by_rho - coulomb * over_apart


class Solvent(NamedTuple):
    """The constants of a generalized Born model."""

    solute: float
    dielectric: float
    kappa: float
    offset: float
    """By which each atom's radius is reduced."""
    surface: float
    engulfs: bool
    """Only OpenMM's built-in force corrects for an atom that lies inside its partner."""
    is_rescaled: bool
    has_neck: bool


def descreening(
    r: Value, inverse: Value, own: Value, other: Value, solvent: Solvent, with_slope: bool
) -> tuple[Value, Value]:
    """An atom's integral over its partner's sphere. Its radius is reduced, the other's scaled."""
    gap = r - other
    # A partner that lies wholly inside the atom has equal limits, and adds nothing.
    near, far = gap.abs().clamp_min(own), (r + other).clamp_min(own)
    lower, upper = near.reciprocal(), far.reciprocal()
    shell, ratio = lower - upper, (other * inverse).square()
    squares, logarithm = shell * (upper + lower), (upper * near).log() * inverse
    integral = 0.5 * shell + 0.25 * logarithm + 0.125 * squares * r * (ratio - 1.0)
    if solvent.engulfs:
        integral = integral + (gap < -own) * (1 / own - lower)
    if not with_slope:
        return integral, integral
    slope = -0.125 * squares * (1.0 + ratio) - 0.25 * logarithm * inverse
    return integral, slope if solvent.engulfs else slope + (gap < -own) * lower.square()


def neck(r: Value, height: Value, place: Value, reach: Value) -> tuple[Value, Value]:
    """What GBn2 adds to that integral for the gap between two atoms."""
    off = r - place
    fourth = off.square().square()
    narrowing = (1.0 + off.square() * (100.0 + 3e5 * fourth)).reciprocal()
    integral = height * narrowing * (r <= reach)
    return integral, integral * narrowing * off * (-200.0 - 1.8e6 * fourth)


def inverse_radius(
    integral: Value, own: Value, shape: Value, solvent: Solvent
) -> tuple[Value, Value]:
    """Of a Born radius, and minus its slope. `shape` is OBC's (alpha, beta, gamma)."""
    if not solvent.is_rescaled:
        return 1 / own - integral, 0.0 * integral + 1.0
    psi, radius = integral * own, own + solvent.offset
    tanh = (psi * (shape[0] - psi * (shape[1] - psi * shape[2]))).tanh()
    inner = shape[0] - psi * (2 * shape[1] - 3 * shape[2] * psi)
    return 1 / own - tanh * (1 / radius), (1.0 - tanh.square()) * inner * (own / radius)


def screened(inverse: Value, solvent: Solvent) -> tuple[Value, Value]:
    """The reaction field of unit charges at distance 1 / inverse, and its slope in log inverse."""
    if not solvent.kappa:
        field = (1 / solvent.solute - 1 / solvent.dielectric) * inverse
        return field, field
    salt = (-solvent.kappa / inverse).exp() * (1 / solvent.dielectric)
    field = (1 / solvent.solute - salt) * inverse
    return field, field - solvent.kappa * salt


def born_atom(
    inverse_born: Value, charge: Value, own: Value, solvent: Solvent
) -> tuple[Value, Value]:
    """An atom's own polar and surface energy, and its slope in the log of its Born radius."""
    radius, (field, slope) = own + solvent.offset, screened(inverse_born, solvent)
    square = (radius * inverse_born).square()
    surface = solvent.surface * (radius + PROBE_RADIUS) ** 2 * square * square.square()
    return surface - 0.5 * charge**2 * field, 0.5 * charge**2 * slope - 6.0 * surface


def born_pair(
    square: Value,
    radii: Value,
    inverse_radii: Value,
    charges: Value,
    solvent: Solvent,
    with_slope: bool,
) -> tuple[Value, Value, Value]:
    """From r^2 and the pair's products: the energy, and its slopes in r^2 and in a log radius."""
    damping = (-0.25 * square * inverse_radii).exp()
    inverse_f = (square + radii * damping).rsqrt()
    field, slope = screened(inverse_f, solvent)
    energy = -charges * field
    if not with_slope:
        return energy, energy, energy
    by_f2 = 0.5 * charges * slope * inverse_f.square()
    return energy, by_f2 * (1.0 - 0.25 * damping), by_f2 * damping * (radii + 0.25 * square)
