"""Energies beside OpenMM, the dipeptide from file to answer, and the tetrapeptide's flow.

Run it on an idle machine. It takes about twenty-five minutes and prints Markdown.
"""

import argparse
import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from threading import Barrier

import numpy as np
import openmm
import torch

import fieldflow as ff

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
SECONDS_PER_TIMING = 3.0
GEOMETRIES = 2048


def calls_per_second(function: Callable[[], object]) -> float:
    function()
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < SECONDS_PER_TIMING:
        function()
        calls += 1
    return calls / elapsed


def openmm_rate(
    xml: str, geometries: np.ndarray, platform: str, threads: int, barrier: Barrier
) -> float:
    context = openmm.Context(
        openmm.XmlSerializer.deserialize(xml),
        openmm.VerletIntegrator(0.001),
        openmm.Platform.getPlatformByName(platform),
        {"Threads": str(threads)} if platform == "CPU" else {},
    )
    stream = itertools.cycle(geometries)

    def evaluate() -> None:
        context.setPositions(next(stream))
        context.getState(energy=True, forces=True).getForces(asNumpy=True)

    barrier.wait()
    return calls_per_second(evaluate)


def best_openmm_rate(system: openmm.System, geometries: np.ndarray) -> tuple[float, str]:
    """Over both platforms, with a context on each core or one context on all of them."""
    cores, xml = torch.get_num_threads(), openmm.XmlSerializer.serialize(system)
    spawn = multiprocessing.get_context("spawn")  # a CPU context hangs after a fork
    rates = []
    with spawn.Manager() as manager, spawn.Pool(cores) as pool:
        for platform, contexts in (("Reference", cores), ("CPU", cores), ("CPU", 1)):
            job = (xml, geometries, platform, cores // contexts, manager.Barrier(contexts))
            rate = sum(pool.starmap(openmm_rate, [job] * contexts, chunksize=1))
            rates.append((rate, f"{contexts} x {platform}"))
    return max(rates)


def energies() -> None:
    print("| Atoms | OpenMM, at its best | Eager | Compiled | Ratio |\n|---|---|---|---|---|")
    for name in ("alanine_dipeptide", "alanine_hexapeptide"):
        molecule = ff.load_config(CONFIGS / f"{name}.yaml").system
        given = torch.tensor(molecule.model.positions, dtype=torch.float32)
        positions = (given + 0.003 * torch.randn(GEOMETRIES, *given.shape)).requires_grad_()
        theirs, how = best_openmm_rate(molecule.model.system, positions.detach().double().numpy())

        def rate(
            compile: bool, molecule: ff.Molecule = molecule, positions: torch.Tensor = positions
        ) -> float:
            return GEOMETRIES * calls_per_second(
                lambda: torch.autograd.grad(molecule.energy(positions, compile).sum(), positions)
            )

        eager, ours = rate(False), rate(True)
        print(
            f"| {len(given)} | {theirs:,.0f} ({how}) | {eager:,.0f} | {ours:,.0f} "
            f"| {ours / theirs:.1f} |",
            flush=True,
        )


def dipeptide() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = ["fieldflow", "run", CONFIGS / "alanine_dipeptide.yaml", "--out", folder]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
        seconds = time.perf_counter() - started
        results = json.loads(Path(folder, "results.json").read_text())
    answer, flow = results["estimates"]["delta_f.alpha_l"], results["flow"]
    print(
        f"\nDipeptide: delta F = {ff.Estimate(answer['value'], answer['error'])} kT in "
        f"{seconds:.0f} s, of which {flow['train_seconds']:.0f} s of training",
        flush=True,
    )


def tetrapeptide() -> None:
    config = ff.load_config(CONFIGS / "alanine_tetrapeptide.yaml")
    flow = ff.train(config.system, seconds=config.train.seconds, device="cpu")
    samples = ff.neural_is(config.system, flow, draws=500_000)
    print(
        f"\nTetrapeptide: ESS {samples.ess:.3f} after {flow.record.steps:,} steps and "
        f"{flow.record.target_evaluations:,} energy calls. Checks: {samples.fault or 'passed'}\n"
    )
    print("| Residues with phi from 0 to 115 | Draws | Population |\n|---|---|---|")
    residues = np.array([2, 3, 4])
    phi = np.stack([samples.series[f"phi_{residue}"][0] for residue in residues], 1)
    for pattern in itertools.product([False, True], repeat=3):
        inside = (((phi > 0) & (phi < 115)) == pattern).all(1)
        names = ", ".join(map(str, residues[list(pattern)])) or "none"
        print(f"| {names} | {inside.sum():,} | {np.mean(samples.weights[0] * inside):.2g} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (energies, dipeptide, tetrapeptide)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    for name in parser.parse_args().only or parts:
        parts[name]()
