"""OpenMM's energies and its biased dynamics, on every core."""

import itertools
import math
from threading import Barrier

import numpy as np
import openmm
import torch

from ..biased_dynamics import population, simulate
from .peer_result import PeerResult
from .timing import ROOT, SPAWN, calls_per_second

PHI = {"phi_2": [(0, "C"), (1, "N"), (1, "CA"), (1, "C")]}
NANOSECONDS_PER_CORE = 1.5


def _rate(xml: str, geometries: np.ndarray, platform: str, threads: int, start: Barrier) -> float:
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

    start.wait()
    return calls_per_second(evaluate)


def best_rate(systems: dict[str, openmm.System], geometries: np.ndarray) -> tuple[float, str]:
    """Energies with forces a second, with a context on each core or one on all of them."""
    cores, rates = torch.get_num_threads(), []
    layouts = (("Reference", cores), ("CPU", cores), ("CPU", 1))
    with SPAWN.Manager() as manager, SPAWN.Pool(cores) as pool:
        for (name, system), (platform, contexts) in itertools.product(systems.items(), layouts):
            xml = openmm.XmlSerializer.serialize(system)
            job = (xml, geometries, platform, cores // contexts, manager.Barrier(contexts))
            rate = sum(pool.starmap(_rate, [job] * contexts, chunksize=1))
            rates.append((rate, f"{name}, {contexts} x {platform}"))
    return max(rates)


def dipeptide_delta_f() -> PeerResult:
    """One run on each core, biased on phi. The error is from the blocks of all of them."""
    folder, cores = ROOT / "systems" / "alanine_dipeptide", torch.get_num_threads()
    jobs = [(folder, PHI, 1, NANOSECONDS_PER_CORE, seed + 1, "CPU") for seed in range(cores)]
    with SPAWN.Pool(cores) as pool:
        runs = pool.starmap(simulate, jobs, chunksize=1)
    share, error = population(runs, {"phi_2": (0, math.degrees(2))})
    return PeerResult(
        math.log((1 - share) / share),
        error / (share * (1 - share)),
        max(run.building_seconds for run in runs),
        max(run.sampling_seconds for run in runs),
    )
