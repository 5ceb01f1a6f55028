"""Check a GPU against the CPU on both domains, and print their speeds as a Markdown table.

One flow is trained on each device. Densities must agree point by point, and every sampler's
estimates within four errors. Exits with 1 if they do not.
"""

import argparse
import copy
import sys
from pathlib import Path

import torch

import fieldflow as ff

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
SAMPLERS = {ff.neural_is: 1.0, ff.flow_mcmc: 1.0, ff.neutra_mcmc: 0.5, ff.annealed: 0.05}
LARGEST_DEVIATION, LARGEST_DENSITY_GAP = 4.0, 0.01


@torch.no_grad()
def density_gap(system: ff.System, flow: ff.Flow, device: str) -> float:
    """The largest difference in a log weight between the CPU and the device."""
    points = flow.sample(256, torch.Generator().manual_seed(0))[0]
    here = system.log_prob(points) - flow.log_prob(points)
    moved = points.to(device)
    there = system.log_prob(moved) - copy.deepcopy(flow).to(device).log_prob(moved)
    return (here - there.cpu())[here.isfinite()].abs().max().item()


def compare(name: str, device: str, steps: int, draws: int) -> bool:
    system = ff.load_config(CONFIGS / f"{name}.yaml").system
    flows = [ff.train(system, steps=steps, device=d, seed=s) for s, d in enumerate(("cpu", device))]
    gap = density_gap(system, flows[0], device)
    speeds = " | ".join(f"{steps / flow.record.train_seconds:,.1f}" for flow in flows)
    print(f"| {name} | training steps | {speeds} | log weights within {gap:.1g} |", flush=True)
    passed = gap < LARGEST_DENSITY_GAP
    for sampler, share in SAMPLERS.items():
        both = [sampler(system, f, draws=int(share * draws), seed=s) for s, f in enumerate(flows)]
        pairs = zip(*(samples.estimates().values() for samples in both), strict=True)
        gaps = [abs(a.deviation(b.value, b.error)) for a, b in pairs if not (a.reason or b.reason)]
        verdict = f"{len(gaps)} estimates within {max(gaps):.1f} SE" if gaps else "all withheld"
        speeds = " | ".join(f"{samples.draws / samples.seconds:,.0f}" for samples in both)
        print(f"| {name} | {sampler.__name__} draws | {speeds} | {verdict} |", flush=True)
        passed &= bool(gaps) and max(gaps) < LARGEST_DEVIATION
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["quickstart", "lattice_14x14", "alanine_dipeptide"]
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--draws", type=int, default=200_000)
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    print(f"| System | A second | cpu | {arguments.device} | Agreement |\n{'|---' * 5}|")
    passed = [
        compare(n, arguments.device, arguments.steps, arguments.draws) for n in arguments.names
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
