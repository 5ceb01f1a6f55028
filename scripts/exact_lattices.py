"""Exact values for lattice theories, from formulas that share no code with the package."""

import numpy as np
from scipy.special import ive


def u1(volume: int, beta: float, loops: tuple[tuple[int, int], ...] = ()) -> dict[str, float]:
    """Wilson's action on a torus, where Z = (2 pi)^(2 V) sum_n I_n(beta)^V."""
    orders = np.arange(-200, 201)
    ratio, next_ratio = (ive(n, beta) / ive(0, beta) for n in (orders, orders + 1))
    total = (ratio**volume).sum()

    def loop(area: int) -> float:
        return float((ratio ** (volume - area) * next_ratio**area).sum() / total)

    shares = u1_charges(volume, beta)
    log_z = volume * (2 * np.log(2 * np.pi) + np.log(ive(0, beta)) + beta) + np.log(total)
    return {
        "log_z": float(log_z),
        "plaquette": loop(1),
        "topological_susceptibility": sum(q**2 * share for q, share in shares.items()) / volume,
    } | {f"wilson_loop.{r}x{t}": loop(r * t) for r, t in loops}


def u1_charges(volume: int, beta: float) -> dict[int, float]:
    """P(Q) is the density at 2 pi Q of the sum of V independent plaquettes."""
    most, bins = min(volume // 2, 100), 2001
    angles = 2 * np.pi * np.arange(-(bins // 2), bins // 2 + 1) / bins
    single = np.zeros((2 * most + 2) * bins)
    single[:bins] = np.exp(beta * (np.cos(angles) - 1))
    spectrum = np.fft.rfft(np.roll(single / single.sum(), -(bins // 2)))
    charges = np.arange(-most, most + 1)
    shares = np.fft.irfft(spectrum**volume)[charges * bins].clip(0)
    return dict(zip(charges.tolist(), (shares / shares.sum()).tolist(), strict=True))


def free_precision(shape: tuple[int, ...], boundaries: tuple[str, ...], m2: float) -> np.ndarray:
    """The matrix K of S = phi K phi / 2, in the standard convention."""
    matrix = np.full((1, 1), m2)
    for side, boundary in zip(shape, boundaries, strict=True):
        line = 2 * np.eye(side) - np.eye(side, k=1) - np.eye(side, k=-1)
        for end in (0, -1):
            line[end, -1 - end] -= {"periodic": 1, "antiperiodic": -1}.get(boundary, 0)
            line[end, end] -= boundary == "open"
        matrix = np.kron(matrix, np.eye(side)) + np.kron(np.eye(len(matrix)), line)
    return matrix


def gaussian(precision: np.ndarray, components: int = 1, h: float = 0.0) -> dict[str, float]:
    """For a field h on the first of that many independent components."""
    volume, covariance = len(precision), np.linalg.inv(precision)
    response, log_det = covariance.sum(), np.linalg.slogdet(precision / (2 * np.pi))[1]
    return {
        "log_z": float(h**2 * response - components * log_det) / 2,
        "magnetization": float(h * response / volume),
        "magnetization_squared": float(components * response + (h * response) ** 2) / volume**2,
        "action_density": components / 2 - float(h**2 * response) / (2 * volume),
    }


def chain(
    sites: int, a: float, beta: float, b: float = 0.0, spacing: float = 0.04
) -> dict[str, float]:
    """By a transfer matrix whose state carries the field's running sum beside its value.

    Every term is positive, so the far tails keep their relative precision.
    """
    half = round(2.4 / spacing)
    phi, log_z = spacing * np.arange(-half, half + 1), 0.0
    link = np.exp(-beta * a * sites / 2 * np.subtract.outer(phi, phi) ** 2)
    site = spacing * np.exp(-beta / (a * sites) * ((1 - phi**2) ** 2 / 4 + b * phi))
    arriving = link[:, [half]]  # from the wall
    for _ in range(sites):
        sums = np.zeros((len(phi), arriving.shape[1] + len(phi) - 1))
        for index, row in enumerate(arriving):
            sums[index, index : index + len(row)] = site[index] * row
        log_z += np.log(sums.sum())
        arriving = link @ (sums / sums.sum())
    total, middle = arriving[half].sum(), arriving.shape[1] // 2
    m, weights = np.linspace(phi[0], phi[-1], arriving.shape[1]), arriving[half] / total
    size, square, fourth = (weights @ abs(m) ** power for power in (1, 2, 4))
    plus, minus = np.trapezoid(weights[middle:]), np.trapezoid(weights[: middle + 1])
    values = {
        "log_z": log_z + np.log(total),
        "delta_f.minus": np.log(plus / minus),
        "magnetization": weights @ m,
        "abs_magnetization": size,
        "magnetization_squared": square,
        "susceptibility": sites * (square - size**2),
        "binder": 1 - fourth / (3 * square**2),
    }
    return {name: float(value) for name, value in values.items()}


def ring_log_z(sites: int, m2: float, lam: float, sign: int) -> float:
    """Of a ring in the standard convention, which is antiperiodic if `sign` is -1."""
    phi, spacing = np.linspace(-6, 6, 601, retstep=True)
    half = np.exp(-(m2 * phi**2 / 2 + lam * phi**4 / 4) / 2)
    step = spacing * half[:, None] * np.exp(-(np.subtract.outer(phi, phi) ** 2) / 2) * half
    return float(np.log(np.trace(np.linalg.matrix_power(step, sites)[:, ::sign])))
