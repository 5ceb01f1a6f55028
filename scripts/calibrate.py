"""How often one and two standard errors cover the truth, over many seeds.

Each case has one trained flow. For each seed every sampler runs on it, and their estimates become
a run's answer. The strip's flow lacks its domain walls, so only its answer is judged. It takes
two hours on two cores, prints Markdown tables, and exits with 1 if a row leaves its bands.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import exact_cases
import numpy as np
import torch

import fieldflow as ff
from fieldflow.samplers.annealed import Annealed
from fieldflow.samplers.flow_mcmc import FlowMcmc
from fieldflow.samplers.neural_is import NeuralIS
from fieldflow.samplers.neutra_mcmc import Neutra
from fieldflow.samplers.prober import Prober
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.sampler import setup_for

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
METHODS = {method.name: method for method in (NeuralIS, FlowMcmc, Neutra, Annealed)}
PRECISE, ANSWER, STRIP = "to a precision", "answer", "strip"
STRIP_CONFIG = Path(__file__).resolve().parent / "faults" / "strip_quick.yaml"
STRIP_QUESTIONS = {
    "mean": "magnetization_squared",
    "ratio": "binder",
    "log Z": "log_z",
    "susceptibility": "susceptibility",
}

Finding = tuple[str, str, str, float]
"""The method, the case, the quantity, and its deviation in standard errors."""


@functools.cache
def prepared(name: str, folder: Path) -> tuple[exact_cases.Case, ff.Flow]:
    return getattr(exact_cases, name)(), ff.load_flow(folder / name)


def train(name: str, folder: Path) -> None:
    if name == STRIP:
        config = ff.load_config(STRIP_CONFIG)
        system, steps = config.system, config.train.steps
    else:
        system, steps = getattr(exact_cases, name)().system, CASES[name][0]
    ff.save_flow(ff.train(system, steps=steps, device="cpu"), folder / name)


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


def on_a_case(name: str, seed: int, folder: Path, methods: list[str]) -> Iterator[Finding]:
    """The answer is that of the samplers among `methods`."""
    case, flow = prepared(name, folder)
    setup, flow = setup_for(case.system, flow, seed, compile=False)
    sizes = {method: WEIGHTED_DRAWS.get(method, CHAINS * CASES[name][1]) for method in METHODS}
    prober, samples = Prober(setup, flow, max(sizes.values())), {}  # shared, as in a run
    for method in filter(methods.__contains__, METHODS):
        sampler = METHODS[method]() if method in WEIGHTED_DRAWS else METHODS[method](chains=CHAINS)
        request = Request(sizes[method], prober=prober)
        samples[method] = sampler.sample(setup, request, flow, progress=False)
        yield from ((method, name, *found) for found in case.deviations(samples[method]).items())
    if samples:
        answers = ff.combine(samples, [quantity for quantity, _ in case.named().values()])
        for label, (quantity, exact) in case.named().items():
            yield ANSWER, name, label, exact_cases.deviation(answers[quantity], exact)


def to_a_precision(seed: int, folder: Path) -> Iterator[Finding]:
    """It has one case, and repeats that so that its rows are as long."""
    case, _ = prepared("free_field", folder)
    for repeat in range(seed * len(CASES), (seed + 1) * len(CASES)):
        deviations = case.deviations(run_to_a_precision(repeat, folder))
        yield from ((PRECISE, "free_field", *found) for found in deviations.items())


def on_the_strip(seed: int, folder: Path) -> Iterator[Finding]:
    """A whole run, which asks for neural_is alone and has to add chains."""
    changes = ["train=null", f"flow={folder / STRIP}", "sample.draws=20000", "device=cpu"]
    with tempfile.TemporaryDirectory() as out:
        results = ff.run(STRIP_CONFIG, out, [*changes, f"seed={seed}"], quiet=True)
    for label, quantity in STRIP_QUESTIONS.items():
        found = exact_cases.deviation(results.estimates[quantity], *results.reference[quantity])
        yield ANSWER, STRIP, label, found


def one_seed(seed: int, folder: Path, methods: list[str]) -> list[Finding]:
    findings = [found for name in CASES for found in on_a_case(name, seed, folder, methods)]
    for method, find in ((PRECISE, to_a_precision), (STRIP, on_the_strip)):
        findings += find(seed, folder) if method in methods else ()
    return findings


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
        "--methods", nargs="+", choices=(every := [*METHODS, PRECISE, STRIP]), default=every
    )
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--csv", type=Path, help="a file for every deviation, kept up to date")
    arguments = parser.parse_args()
    findings: list[Finding] = []
    pool = multiprocessing.get_context("spawn").Pool(
        arguments.processes, torch.set_num_threads, (1,)
    )
    with pool, tempfile.TemporaryDirectory() as scratch:
        pool.starmap(train, [(name, Path(scratch)) for name in (*CASES, STRIP)], chunksize=1)
        work = functools.partial(one_seed, folder=Path(scratch), methods=arguments.methods)
        for done, found in enumerate(pool.imap(work, range(arguments.seeds)), 1):
            findings += found
            if arguments.csv:
                np.savetxt(arguments.csv, findings, "%s", ",")
            if done % 20 == 0:
                print(f"{done} of {arguments.seeds} seeds", file=sys.stderr)
    return 0 if all([print_table(findings, by) for by in (2, 1)]) else 1  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
