"""Check fieldflow on this machine's GPU within ten minutes, and write one table.

It compares the GPU with the CPU and with known values, runs the GPU tests, and times the configs in
configs/gpu on a short budget. Each part is a process with a time limit, so that a crash or a hang
costs only its own rows. Exits with 1 if any row failed.
"""

import argparse
import copy
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from time import monotonic

import psutil
import torch

import fieldflow as ff

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 570  # for all the parts together
PARTS = {  # each with its share of the time. What one leaves goes to those after it
    "tests": 3,
    "compare quickstart": 1,
    "compare lattice_14x14": 1.5,
    "compare alanine_dipeptide": 2.5,
    "benchmark lattice_32x32": 1,
    "benchmark lattice_64x64": 1,
    "benchmark alanine_tetrapeptide": 1.5,
}
SAMPLERS = {ff.neural_is: 1.0, ff.flow_mcmc: 1.0, ff.neutra_mcmc: 0.5, ff.annealed: 0.1}
LARGEST_DEVIATION, LARGEST_DENSITY_GAP = 4.0, 0.01
FAILED = "**FAILED**"


def row(check: str, found: str, passed: bool) -> str:
    """Anything that Markdown would read as markup is escaped, since errors are quoted here."""
    cells = (re.sub(r"([\\|<`*\[])", r"\\\1", text) for text in (check, found))
    return f"| {' | '.join(cells)} | {'ok' if passed else FAILED} |"


def tests() -> Iterator[str]:
    chosen = ["tests/gpu", "tests/test_compiling.py", "-m", "not slow", "--numprocesses", "auto"]
    options = ["--quiet", "--device", "cuda", "--maxprocesses", "6"]
    output, status = run([sys.executable, "-m", "pytest", *chosen, *options], None)
    for failure in re.findall(r"^(?:FAILED|ERROR) (.*)", output, re.MULTILINE):
        yield row("A test", failure, False)
    yield row("The GPU tests", output.strip().rpartition("\n")[2], status == 0)


def compare(name: str, steps: int = 800, draws: int = 64_000) -> Iterator[str]:
    config = ff.load_config(ROOT / f"configs/{name}.yaml")
    system = config.system
    flow = ff.train(system, steps=steps, device="cuda")
    yield row(f"{name}: training", training_speed(flow), flow.record.skipped_steps < steps / 10)
    on_cpu = copy.deepcopy(flow).cpu()
    gap = density_gap(system, flow, on_cpu)
    yield row(f"{name}: log weights", f"within {gap:.1g} of the CPU's", gap < LARGEST_DENSITY_GAP)
    for sampler, share, place in [
        *((*s, flow) for s in SAMPLERS.items()),
        (ff.neural_is, 1, on_cpu),
    ]:
        samples = sampler(system, place, draws=int(share * draws))
        estimates = [(samples.estimate(key), known) for key, known in config.reference.items()]
        gaps = [abs(found.deviation(*known)) for found, known in estimates if not found.reason]
        verdict = (
            f"{len(gaps)} of {len(estimates)} known values, within {max(gaps):.1f} errors"
            if gaps
            else str(estimates[0][0])
        )
        yield row(
            f"{name}: {sampler.__name__} on {place.device.type}",
            f"{samples.draws / samples.seconds:,.0f} draws a second; {verdict}",
            bool(gaps) and max(gaps) < LARGEST_DEVIATION,
        )


def benchmark(name: str, seconds: float = 12, draws: int = 100_000) -> Iterator[str]:
    config = ff.load_config(ROOT / f"configs/gpu/{name}.yaml")
    flow = ff.train(config.system, seconds=seconds, walkers=config.train.walkers, device="cuda")
    yield row(f"{name}: {seconds} s of training", training_speed(flow), flow.record.ess > 0)
    samples = ff.neural_is(config.system, flow, draws=draws)
    speed = f"{samples.draws / samples.seconds:,.0f} draws a second"
    yield row(f"{name}: neural_is", speed, samples.ess > 0)


def training_speed(flow: ff.Flow) -> str:
    record = flow.record
    return f"{record.steps / record.train_seconds:,.1f} steps a second, to ESS {record.ess:.3f}"


@torch.no_grad()
def density_gap(system: ff.Definition, *flows: ff.Flow) -> float:
    """The largest difference in a log weight between the devices of two copies of a flow."""
    points = flows[0].sample(256)[0]
    first, second = (
        (system.log_prob(x := points.to(flow.device)) - flow.log_prob(x)).cpu() for flow in flows
    )
    return (first - second)[first.isfinite() | second.isfinite()].abs().max().item()


def run(command: list[str], seconds: float | None) -> tuple[str, int | None]:
    """What the command printed, and its exit status, which is None if it ran out of time."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, cwd=ROOT, **pipes) as child:
        try:
            return child.communicate(timeout=seconds)[0], child.returncode
        except subprocess.TimeoutExpired:
            for process in [*child.children(recursive=True), child]:
                process.kill()
            return child.communicate()[0], None


def rows_of(part: str, command: list[str], seconds: float) -> list[str]:
    output, status = run(command, seconds)
    rows = [line for line in output.splitlines() if line.startswith("| ")]
    if status != 0:
        print(output, file=sys.stderr)
        last_line = output.strip().rpartition("\n")[2]
        cause = f"not done in {seconds:.0f} s" if status is None else f"exit {status}: {last_line}"
        rows.append(row(part, cause, False))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--part", choices=PARTS, help="print that part's rows, with no time limit")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. docs/gpus.md says how to install")
    if arguments.part:
        kind, *names = arguments.part.split()
        for line in {"tests": tests, "compare": compare, "benchmark": benchmark}[kind](*names):
            print(line, flush=True)
        return 0

    machine = (
        f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, fieldflow {version('fieldflow')}"
    )
    lines = ["| Check | Found | Verdict |", "|---|---|---|", row("Machine", machine, True)]
    print(*lines, sep="\n", flush=True)
    deadline, shares = monotonic() + SECONDS, sum(PARTS.values())
    for part, share in PARTS.items():
        seconds, shares = (deadline - monotonic()) * share / shares, shares - share
        lines += (rows := rows_of(part, [sys.executable, __file__, "--part", part], seconds))
        print(*rows, sep="\n", flush=True)
        arguments.out.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return int(any(line.endswith(f"{FAILED} |") for line in lines))


if __name__ == "__main__":
    sys.exit(main())
