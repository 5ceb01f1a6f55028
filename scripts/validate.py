"""Run systems of the catalogue with default settings, and compare every sampler with the reference.

Prints one Markdown row a system. Exits with 1 if a reported value is over four errors off, or if
no sampler reports one.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import fieldflow as ff

CATALOGUE = Path(__file__).resolve().parent.parent / "systems"
METHODS = ("neural_is", "flow_mcmc", "neutra_mcmc")
TOLERANCE = 4.0


def run_system(name: str, overrides: list[str]) -> ff.Results:
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "config.yaml")
        config.write_text("{}")
        files = [f"{key}={CATALOGUE / name / key}.yaml" for key in ("system", "reference")]
        return ff.run(config, Path(scratch, "run"), [*files, *overrides], quiet=True)


def deviations(results: ff.Results, method: str) -> list[float]:
    estimates = results.methods[method].estimates
    return [
        estimates[name].deviation(*known)
        for name, known in results.reference.items()
        if estimates[name].reason is None
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="folders under systems/; all by default")
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE")
    arguments = parser.parse_args()
    folders = (file.parent for file in CATALOGUE.glob("*/reference.yaml"))
    names = arguments.names or sorted(f.name for f in folders if (f / "system.yaml").exists())

    print("Each cell: the largest deviation in standard errors (values reported / known).\n")
    print(f"| System | Steps | ESS | {' | '.join(METHODS)} |\n{'|---' * (3 + len(METHODS))}|")
    passed = True
    for name in names:
        results = run_system(name, arguments.set)
        cells = []
        for method in METHODS:
            if method not in results.methods:
                cells.append("not run")
                continue
            found = deviations(results, method)
            worst = max(map(abs, found), default=0.0)
            cells.append(
                f"{worst:.1f} ({len(found)}/{len(results.reference)})" if found else "withheld"
            )
            passed &= worst <= TOLERANCE
            reasons = {estimate.reason for estimate in results.methods[method].estimates.values()}
            for reason in reasons - {None}:
                print(f"{name}, {method}: {reason}", file=sys.stderr)
        passed &= all(results.estimates[quantity].reason is None for quantity in results.reference)
        flow = results.flow
        print(f"| `{name}` | {flow.steps} | {flow.ess:.3f} | {' | '.join(cells)} |", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
