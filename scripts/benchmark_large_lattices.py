"""Cluster updates beside plain HMC, and flows on 32x32 and 64x64 near the critical point.

Run it on an idle machine. It takes about fifteen minutes and prints Markdown tables.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from arviz_stats.base import array_stats

import fieldflow as ff

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
COUPLINGS = {14: 5.113, 32: 4.572}
TRAJECTORIES = (16, 48, 128)  # in leapfrog steps; plain HMC gets the best of them


class PlainPhi4(ff.Phi4):
    """With one mass for all modes, where the package's own HMC is Fourier-accelerated."""

    def preconditioner(self) -> torch.nn.Module:
        accelerated = super().preconditioner()
        del accelerated.layers[1:]
        accelerated.layers[0].scale.fill_(accelerated.layers[0].scale.min())
        return accelerated


def rate(kind: type[ff.Phi4], side: int, draws: int, **options: object) -> float:
    """Effective draws of abs(m) a second, over a whole call, whatever its checks say."""
    system = kind(shape=(side, side), convention="albergo", m2=-4, lam=COUPLINGS[side])
    started = time.monotonic()
    samples = ff.local_mcmc(system, draws=draws, device="cpu", **options)
    ess = array_stats.ess(samples.series["abs_magnetization"], method="mean")
    return float(ess) / (time.monotonic() - started)


def kernels() -> None:
    threads = torch.get_num_threads()
    rate(ff.Phi4, 14, 1000)  # numba compiles, once for each installation
    plain = {
        n: rate(PlainPhi4, 32, 64_000, chains=128, kernel="hmc", leapfrog_steps=n)
        for n in TRAJECTORIES
    }
    best = max(plain.values())
    rows = {f"32x32, plain HMC, {n} leapfrog steps": value for n, value in plain.items()}
    rows["32x32, Fourier-accelerated HMC"] = rate(
        ff.Phi4, 32, 32_000, kernel="hmc", leapfrog_steps=16
    )
    rows["32x32, clusters"] = rate(ff.Phi4, 32, 200_000)
    torch.set_num_threads(1)
    rows["32x32, clusters, one thread"] = rate(ff.Phi4, 32, 100_000)
    rows["14x14, clusters, one thread"] = rate(ff.Phi4, 14, 300_000)
    torch.set_num_threads(threads)
    print("| Kernel | Effective draws of abs(m) a second | Over plain HMC |\n|---|---|---|")
    for name, value in rows.items():
        ratio = f"{value / best:.1f}" if name.startswith("32") else ""
        print(f"| {name} | {value:,.0f} | {ratio} |", flush=True)


def flows() -> None:
    print("\n| Lattice | Training | ESS | In all | Method | Seconds | log Z | Agreement |")
    print("|---" * 8 + "|")
    for name in ("lattice_32x32", "lattice_64x64"):
        with tempfile.TemporaryDirectory() as folder:
            started = time.monotonic()
            results = ff.run(CONFIGS / f"{name}.yaml", folder, ["device=cpu"], quiet=True)
        seconds, flow = time.monotonic() - started, results.flow
        head = f"{name[8:]} | {flow.train_seconds:.0f} s | {flow.ess:.3f} | {seconds:.0f} s"
        for method, result in results.methods.items():
            found = {
                n: e for n, e in result.estimates.items() if n in results.reference and not e.reason
            }
            worst = max(
                (abs(e.deviation(*results.reference[n])) for n, e in found.items()), default=0
            )
            agreement = f"{worst:.1f} SE ({len(found)}/{len(results.reference)})"
            row = f"{method} | {result.seconds:.0f} | {result.estimates['log_z']} | {agreement}"
            print(f"| {head} | {row} |", flush=True)


if __name__ == "__main__":
    parts = {"kernels": kernels, "flows": flows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    only = parser.parse_args().only
    for part in [only] if only else parts:
        parts[part]()
