"""The free energy between the chain's wells against the tilt b, beside a transfer matrix.

It takes about two minutes on two cores, prints a Markdown table and writes a figure.
"""

import argparse
from pathlib import Path

import exact_lattices
import numpy as np
from matplotlib.figure import Figure

import fieldflow as ff

SITES, A, BETA = 64, 0.1, 20.0
TILTS = (0.0, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1)


def exact_delta_f(b: float) -> float:
    return exact_lattices.chain(SITES, A, BETA, b)["delta_f.minus"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default=Path("docs/figures/chain.png"))
    arguments = parser.parse_args()
    rows = []

    print("| b | neural_is | Transfer matrix | Off by |\n|---|---|---|---|")
    for index, b in enumerate(TILTS):
        system, seed = ff.Phi4Chain(sites=SITES, a=A, b=b, beta=BETA), 100 * arguments.seed + index
        flow = ff.train(system, seed=seed)
        found = ff.neural_is(system, flow, draws=400_000, seed=seed).estimate("delta_f.minus")
        exact = exact_delta_f(b)
        off = "" if found.reason else f"{found.deviation(exact):+.1f} SE"
        print(f"| {b:g} | {found} | {exact:z.4f} | {off} |", flush=True)
        rows.append((b, found.value, found.error, exact))

    b, value, error, exact = np.array(rows, dtype=float).T
    figure = Figure((8, 3), layout="constrained")
    whole, residuals = figure.subplots(1, 2)
    fine = np.linspace(0, TILTS[-1], 11)
    whole.plot(fine, [exact_delta_f(x) for x in fine], "k", lw=0.8, label="transfer matrix")
    whole.errorbar(b, value, error, fmt="o", markersize=4, label="neural_is")
    whole.set(xlabel="b", ylabel="F(minus) - F(plus), in kT")
    whole.legend(frameon=False)
    residuals.axhline(0, color="black", linewidth=0.8)
    residuals.errorbar(b, value - exact, error, fmt="o", markersize=4)
    residuals.set(xlabel="b", ylabel="difference, in kT")
    figure.savefig(arguments.figure, dpi=130)


if __name__ == "__main__":
    main()
