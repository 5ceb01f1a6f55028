"""Whole runs, over many seeds, on inputs that invite a confident wrong answer.

No method and no answer may be over four errors off, and what has an answer must give it for nine
seeds in ten. It takes about an hour on two cores, prints a Markdown table, and exits with 1 if not.
"""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

import fieldflow as ff

INPUTS = Path(__file__).resolve().parent / "faults"
MOLECULES = ("nevirapine", "methylcyclohexane")
# What must be withheld, and the words that its reason must hold.
UNANSWERABLE = {
    "student": {"square": "no finite variance"},
    "improper": dict.fromkeys(["log_z", "x.0", "x.1"], "cannot be normalised"),
}
TOLERANCE, LEAST_ANSWERED = 4.0, 0.9


class Outcome(NamedTuple):
    by_any_method: float
    by_the_answer: float
    is_answered: bool
    seconds: float


def run(name: str, seed: int, out: Path, molecules: Path | None, *changes: str) -> ff.Results:
    if molecules and name in MOLECULES:
        files = {"topology": "prmtop", "structure": "inpcrd"}
        changes += tuple(f"system.{key}={molecules / name}.{end}" for key, end in files.items())
    return ff.run(INPUTS / f"{name}.yaml", out, [f"seed={seed}", *changes], quiet=True)


def largest_deviation(name: str, results: ff.Results, estimates: dict[str, ff.Estimate]) -> float:
    """It is infinite if something that has no answer is published, or withheld by another name."""
    for quantity, words in UNANSWERABLE.get(name, {}).items():
        if words not in (estimates[quantity].reason or ""):
            return math.inf
    published = [q for q in results.reference if q in estimates and not estimates[q].reason]
    return max((abs(estimates[q].deviation(*results.reference[q])) for q in published), default=0)


def outcome(name: str, seed: int, molecules: Path | None) -> Outcome:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        results = run(name, seed, Path(scratch), molecules)
    methods = (dict(method.estimates) for method in results.methods.values())
    wanted = [q for q in results.quantities if q not in UNANSWERABLE.get(name, ())]
    found = Outcome(
        max(largest_deviation(name, results, estimates) for estimates in methods),
        largest_deviation(name, results, results.estimates),
        not any(results.estimates[quantity].reason for quantity in wanted),
        time.monotonic() - started,
    )
    answers = (f"{q} {e} by {results.best(q)[0]}" for q, e in results.estimates.items())
    print(
        f"{name}, seed {seed}: {found}",
        *answers,
        *results.withholdings,
        sep="\n  ",
        file=sys.stderr,
    )
    return found


def main() -> int:
    every = sorted(path.stem for path in INPUTS.glob("*.yaml"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of {', '.join(every)}")
    parser.add_argument("--molecules", type=Path, help="a folder with NAME.prmtop and NAME.inpcrd")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    molecules = arguments.molecules and arguments.molecules.resolve()
    names = arguments.names or [name for name in every if molecules or name not in MOLECULES]

    print("| Input | Largest by any method | Largest by the answer | Answered | Seconds a run |")
    print("|---" * 5 + "|")
    passed, context = True, multiprocessing.get_context("spawn")
    with context.Pool(arguments.processes, torch.set_num_threads, (1,)) as pool:
        for name in names:
            work = [(name, seed, molecules) for seed in range(arguments.seeds)]
            methods, answers, answered, seconds = zip(*pool.starmap(outcome, work, 1), strict=True)
            cells = f"{max(methods):.1f} | {max(answers):.1f} | {sum(answered)} of {len(work)}"
            print(f"| `{name}` | {cells} | {sum(seconds) / len(work):.0f} |", flush=True)
            passed &= max(methods) <= TOLERANCE and sum(answered) >= LEAST_ANSWERED * len(work)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
