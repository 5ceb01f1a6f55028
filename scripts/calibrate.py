"""How often one and two standard errors cover the truth, over many seeds.

Each case has one trained flow, and every sampler runs on it for each seed. It takes over an hour
on two cores, prints Markdown tables, and exits with 1 if a row leaves its bands.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import exact_cases
import numpy as np
import torch

import fieldflow as ff

ONE_ERROR, TWO_ERRORS, MOST_WITHHELD = (0.62, 0.75), (0.92, 0.98), 0.02
# Training steps, then the length of the 64 chains.
CASES = {
    "tilted_chain": (600, 400),
    "free_field": (40, 120),
    "mixture": (100, 400),
    "four_beads": (400, 400),
}
CHAINS, WEIGHTED_DRAWS = 64, {"neural_is": 10_000, "annealed": 4096}
GOAL = 0.01
METHODS = ("neural_is", "flow_mcmc", "neutra_mcmc", "annealed")
PRECISE = "to a precision"

Finding = tuple[str, str, str, float]
"""The method, the case, the quantity, and its deviation in standard errors."""


@functools.cache
def prepared(name: str, folder: Path) -> tuple[exact_cases.Case, ff.Flow]:
    return getattr(exact_cases, name)(), ff.load_flow(folder / name)


def train(name: str, folder: Path) -> None:
    flow = ff.train(getattr(exact_cases, name)().system, steps=CASES[name][0], device="cpu")
    ff.save_flow(flow, folder / name)


def run_to_a_precision(seed: int, folder: Path) -> ff.Samples:
    """Its first 4000 draws leave about three times the error that it asks for."""
    sample = f"sample={{methods: neural_is, draws: 4000, errors: {{delta_f.minus: {GOAL}}}}}"
    (config := folder / f"{seed}.yaml").write_text(
        "system: {kind: phi4, shape: [3, 2], convention: standard, m2: 1, lambda: 0, h: 0.2}"
    )
    changes = [sample, "flow=free_field", f"seed={seed}", "device=cpu"]
    return ff.load_run(ff.run(config, folder / f"{seed}", changes, quiet=True).folder).samples[
        "neural_is"
    ]


def findings_of(method: str, name: str, seed: int, folder: Path) -> list[Finding]:
    case, flow = prepared(name, folder)
    if method == PRECISE:
        samples = run_to_a_precision(seed, folder)
    else:
        chains = {"draws": CHAINS * CASES[name][1], "chains": CHAINS}
        size = {"draws": WEIGHTED_DRAWS[method]} if method in WEIGHTED_DRAWS else chains
        samples = getattr(ff, method)(case.system, flow, seed=seed, **size)
    return [(method, name, *found) for found in case.deviations(samples).items()]


def runs_of(seed: int) -> list[tuple[str, str, int]]:
    """Runs to a precision have one case, and repeat it so that their rows are as long."""
    repeats = range(seed * len(CASES), (seed + 1) * len(CASES))
    usual = [(method, name, seed) for method in METHODS for name in CASES]
    return usual + [(PRECISE, "free_field", repeat) for repeat in repeats]


def one_seed(seed: int, folder: Path, methods: list[str]) -> list[Finding]:
    runs = (run for run in runs_of(seed) if run[0] in methods)
    return [found for run in runs for found in findings_of(*run, folder)]


def print_table(findings: list[Finding], by: int) -> bool:
    groups = defaultdict(list)
    for finding in findings:
        groups[finding[0], finding[by]].append(finding[3])
    heading = ("Case", "Quantity")[by - 1]
    print(f"\n| Method | {heading} | Estimates | Within 1 SE | Within 2 SE | Largest | Withheld |")
    print("|---" * 7 + "|")
    passed = True
    for (method, label), values in sorted(groups.items()):
        withheld, sizes = np.isnan(values).mean(), np.abs(values)[np.isfinite(values)]
        one, two = (sizes < 1).mean(), (sizes < 2).mean()
        shares = f"{one:.1%} | {two:.1%} | {sizes.max(initial=0):.1f} | {withheld:.1%}"
        print(f"| {method} | {label} | {len(values)} | {shares} |")
        passed &= ONE_ERROR[0] <= one <= ONE_ERROR[1] and TWO_ERRORS[0] <= two <= TWO_ERRORS[1]
        passed &= withheld < MOST_WITHHELD
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument(
        "--methods", nargs="+", choices=(every := [*METHODS, PRECISE]), default=every
    )
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    findings: list[Finding] = []
    pool = multiprocessing.get_context("spawn").Pool(
        arguments.processes, torch.set_num_threads, (1,)
    )
    with pool, tempfile.TemporaryDirectory() as scratch:
        pool.starmap(train, [(name, Path(scratch)) for name in CASES], chunksize=1)
        work = functools.partial(one_seed, folder=Path(scratch), methods=arguments.methods)
        for done, found in enumerate(pool.imap(work, range(arguments.seeds)), 1):
            findings += found
            if done % 20 == 0:
                print(f"{done} of {arguments.seeds} seeds", file=sys.stderr)
    return 0 if all([print_table(findings, by) for by in (2, 1)]) else 1  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
