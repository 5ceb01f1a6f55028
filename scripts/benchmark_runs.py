"""What production runs cost: two ranks against one, checkpoints, and memory as draws grow.

Run it on an idle machine. It takes about six minutes and prints Markdown tables.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fieldflow as ff

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def launch(folder: Path, config: str, *changes: str, ranks: int = 1) -> tuple[ff.StoredRun, float]:
    """Run the command with one thread for each rank. Also returns the peak memory in MB."""
    command = [sys.executable, *(TORCHRUN if ranks == 2 else []), "-m", "fieldflow", "run"]
    command += [
        CONFIGS / config,
        "--out",
        folder,
        *(f"--set={c}" for c in ("device=cpu", *changes)),
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet)
    peak = os.wait4(child.pid, 0)[2].ru_maxrss / 1024
    return ff.load_run(folder), peak


def throughputs(run: ff.StoredRun) -> dict[str, float]:
    flow, methods = run.results.flow, run.results.methods
    sampling = {
        f"{name}, draws/s": method.draws / method.seconds for name, method in methods.items()
    }
    return {"Training with 512 walkers, steps/s": flow.steps / flow.train_seconds} | sampling


def main(scratch: Path) -> None:
    sample = "sample={draws: 1000000, methods: [neural_is, flow_mcmc]}"
    changes = ("lattice_14x14.yaml", "train={steps: 160, walkers: 512}", sample)
    one, two = (launch(scratch / f"{n}", *changes, ranks=n)[0] for n in (1, 2))
    print("| 14x14 | One rank | Two ranks | Ratio |\n|---|---|---|---|")
    for (name, alone), both in zip(
        throughputs(one).items(), throughputs(two).values(), strict=True
    ):
        print(f"| {name} | {alone:,.1f} | {both:,.1f} | {both / alone:.2f} |")
    answer = two.results.estimates["log_z"]
    off = answer.deviation(*two.results.reference["log_z"])
    print(f"\nTwo ranks give log Z = {answer}, {off:+.1f} SE from the reference.")
    for name, run in (("one rank", one), ("two ranks", two)):
        attempt = run.attempts[0]
        share = attempt["saving"] / attempt["seconds"]
        print(f"Checkpoints take {share:.2%} of {attempt['seconds']:.0f} s on {name}.")

    print("\n| Draws of the 64-site chain | Peak memory | Whole run |\n|---|---|---|")
    for draws in (300_000, 3_000_000):
        sample = f"sample={{draws: {draws}, methods: neural_is}}"
        run, peak = launch(scratch / f"{draws}", "quickstart.yaml", "train={steps: 200}", sample)
        print(f"| {draws:,} | {peak:.0f} MB | {run.attempts[0]['seconds']:.0f} s |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
