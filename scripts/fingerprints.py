"""Print a line of seeded results for each kind of system and each sampler.

A change that only moves code leaves every line as it was. Run this before and after, on one
machine and one thread, and compare the outputs with diff.
"""

import argparse
import zlib
from pathlib import Path

import exact_cases
import numpy as np
import torch

import fieldflow as ff

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
SYSTEMS = {
    "chain": lambda: ff.Phi4Chain(sites=16, b=0.01),
    "lattice": lambda: ff.Phi4(shape=(6, 4), convention="albergo", m2=-4, lam=6),
    "beads": lambda: exact_cases.four_beads().system,
    "dipeptide": lambda: ff.load_config(CONFIGS / "alanine_dipeptide.yaml").system,
    "mixture": lambda: ff.GaussianMixture(dim=2, separation=2),
    "density": lambda: ff.Density(
        log_prob=lambda x: (2 * x.log() - x).sum(1),
        dim=2,
        bounds=(0, None),
        states={"low": lambda x: x[:, 0] < 2, "high": lambda x: x[:, 0] >= 2},
    ),
}
CHAINS = {"draws": 1920, "chains": 32}
SAMPLERS = [
    (ff.neural_is, {"draws": 2000}),
    (ff.flow_mcmc, CHAINS),
    (ff.flow_mcmc, CHAINS | {"move": "isir", "candidates": 3, "local_steps": 0}),
    (ff.neutra_mcmc, CHAINS),
    (ff.hybrid, CHAINS | {"flow_steps": 10, "candidates": 2}),
    (ff.annealed, {"draws": 256, "kernel": "mala"}),
]


def digest(*arrays: np.ndarray) -> str:
    return f"{zlib.crc32(b''.join(array.tobytes() for array in arrays)):08x}"


def line(label: str, samples: ff.Samples) -> str:
    estimates = (str(estimate)[:40] for estimate in samples.estimates().values())
    return f"{label}: {digest(*samples.series.values())} {' '.join(dict.fromkeys(estimates))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SYSTEMS, help=", ".join(SYSTEMS))
    torch.set_num_threads(1)
    for name in parser.parse_args().names:
        system = SYSTEMS[name]()
        flow = ff.train(system, steps=40, device="cpu")
        weights = (weight.numpy() for weight in flow.state_dict().values())
        print(f"{name}, train: {digest(*weights)} {flow.record.target_evaluations}")
        for sampler, options in SAMPLERS[:2] if name == "dipeptide" else SAMPLERS:
            print(line(f"{name}, {sampler.__name__}", sampler(system, flow, **options)), flush=True)
        for kernel in ["mala"] if name == "dipeptide" else ["auto", "plain_mala"]:
            samples = ff.local_mcmc(system, kernel=kernel, device="cpu", **CHAINS)
            print(line(f"{name}, local_mcmc by {kernel}", samples), flush=True)


if __name__ == "__main__":
    main()
