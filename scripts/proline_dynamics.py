"""The proline dipeptide's populations by dynamics that are biased on the amide and on psi.

Prints the `values` of the catalogue's reference file.
"""

import argparse
from pathlib import Path

from biased_dynamics import population, simulate, specification

FOLDER = Path(__file__).resolve().parent.parent / "systems" / "proline_dipeptide"

# The amide is biased on an improper angle, which unlike omega cannot be turned by bending the
# nitrogen out of plane.
TORSIONS = {
    "amide": [(0, "CH3"), (0, "O"), (1, "CD"), (1, "CA")],
    "psi_2": [(1, "N"), (1, "CA"), (1, "C"), (2, "N")],
    "omega_1": [(0, "CH3"), (0, "C"), (1, "N"), (1, "CA")],
    "chi2_2": [(1, "CA"), (1, "CB"), (1, "CG"), (1, "CD")],
}
BIASED = 2  # the first two


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanoseconds", type=float, default=20.0)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    run = simulate(FOLDER, TORSIONS, BIASED, arguments.nanoseconds, arguments.seed, "Reference")
    for state, intervals in specification(FOLDER)["states"].items():
        share, error = population([run], intervals)
        print(f"  population.{state}: [{share:.4f}, {error:.4f}]")


if __name__ == "__main__":
    main()
