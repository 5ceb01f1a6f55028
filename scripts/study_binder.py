"""The critical point of phi^4 in two dimensions, where the Binder cumulants of two sizes cross.

It takes about three minutes on two cores, prints a Markdown table and writes a figure.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.polynomial import Polynomial

import fieldflow as ff

SIDES = (8, 16, 32, 64)
COUPLINGS = np.array([4.17, 4.21, 4.25, 4.29, 4.33])
ISING = 0.6107  # the cumulant of the critical Ising model on a square torus
RESAMPLES = 1000


def cumulants(side: int, draws: int, seed: int) -> np.ndarray:
    """Values and errors, (2, couplings)."""
    found = []
    for index, lam in enumerate(COUPLINGS):
        system = ff.Phi4(shape=(side, side), convention="albergo", m2=-4, lam=lam)
        own_seed = 1000 * seed + 10 * side + index
        binder = ff.local_mcmc(system, draws=draws, seed=own_seed).estimate("binder")
        if binder.reason:
            raise SystemExit(f"side {side}, lambda {lam}: {binder}")
        found.append((binder.value, binder.error))
    return np.array(found).T


def crossing(small: np.ndarray, large: np.ndarray, rng: np.random.Generator) -> list[ff.Estimate]:
    """Of quadratic fits, with errors from redrawing the values within their own."""
    grid, found = np.linspace(COUPLINGS[0], COUPLINGS[-1], 1601), []
    for _ in range(RESAMPLES):
        first, second = (
            Polynomial.fit(COUPLINGS, rng.normal(value, error), 2, w=1 / error)(grid)
            for value, error in (small, large)
        )
        meeting = np.abs(first - second).argmin()
        found.append((grid[meeting], first[meeting]))
    return [ff.Estimate(column.mean(), column.std()) for column in np.array(found).T]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=48_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default=Path("docs/figures/binder.png"))
    arguments = parser.parse_args()
    curves = {side: cumulants(side, arguments.draws, arguments.seed) for side in SIDES}

    print("| Sides | lambda at the crossing | Cumulant there |\n|---|---|---|")
    rng = np.random.default_rng(arguments.seed)
    for small, large in itertools.pairwise(SIDES):
        lam, cumulant = crossing(curves[small], curves[large], rng)
        print(f"| {small} and {large} | {lam} | {cumulant} |")

    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for side, (value, error) in curves.items():
        axes.errorbar(COUPLINGS, value, error, fmt="o-", markersize=3, label=f"{side} x {side}")
    axes.axhline(ISING, color="black", linestyle="--", linewidth=0.8, label="Ising")
    axes.set(xlabel="lambda, at m2 = -4", ylabel="Binder cumulant")
    axes.legend(frameon=False)
    figure.savefig(arguments.figure, dpi=130)


if __name__ == "__main__":
    main()
