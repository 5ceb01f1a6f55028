"""OpenMM's energies, dynamics and replica exchange, on every core."""

import copy
import itertools
import math
from collections.abc import Callable
from threading import Barrier

import numpy as np
import openmm
import torch
from openmm import app
from openmm.unit import kelvin, nanometer

import fieldflow as ff

from ..biased_dynamics import population, simulate
from .peer_result import PeerResult
from .timing import ROOT, SPAWN, calls_per_second

PHI = {"phi_2": [(0, "C"), (1, "N"), (1, "CA"), (1, "C")]}
NANOSECONDS_PER_CORE = 1.5
OFFSET = 0.009  # nm, by which a custom solvent's radii are already reduced
STEPS, RUNGS = 64, 8

Work = tuple[Callable[[], object], int]
"""A call to time, and how many evaluations or steps it makes."""
Task = Callable[[app.Simulation], Work]


def evaluating(simulation: app.Simulation) -> Work:
    """An energy with its forces, at a new geometry each time."""
    context = simulation.context
    given = context.getState(positions=True).getPositions(asNumpy=True).value_in_unit(nanometer)
    geometries = itertools.cycle(np.random.default_rng(0).normal(given, 0.003, (64, *given.shape)))

    def evaluate() -> None:
        context.setPositions(next(geometries))
        context.getState(energy=True, forces=True).getForces(asNumpy=True)

    return evaluate, 1


def stepping(simulation: app.Simulation) -> Work:
    return lambda: simulation.step(STEPS), STEPS


def exchanging(simulation: app.Simulation) -> Work:
    states = [{"temperature": t * kelvin} for t in np.geomspace(300, 675, RUNGS)]
    sampler = app.ReplicaExchangeSampler(states, simulation, STEPS)
    return lambda: sampler.simulate(1), RUNGS * STEPS


def _rate(
    task: Task, xml: str, positions: np.ndarray, platform: str, threads: int, start: Barrier
) -> float:
    simulation = app.Simulation(
        app.Topology(),
        openmm.XmlSerializer.deserialize(xml),
        openmm.LangevinMiddleIntegrator(300, 1, 0.001),
        openmm.Platform.getPlatformByName(platform),
        {"Threads": str(threads)} if platform == "CPU" else {},
    )
    simulation.context.setPositions(positions)
    work, count = task(simulation)
    start.wait()
    return count * calls_per_second(work)


def _with_built_in_solvent(system: openmm.System) -> openmm.System:
    """That is OpenMM's fastest."""
    system, built_in = copy.deepcopy(system), openmm.GBSAOBCForce()
    kinds = list(map(type, system.getForces()))
    custom = system.getForce(place := kinds.index(openmm.CustomGBForce))
    for charge, radius, scaled in map(
        custom.getParticleParameters, range(custom.getNumParticles())
    ):
        built_in.addParticle(charge, radius + OFFSET, scaled / radius)
    system.removeForce(place)
    system.addForce(built_in)
    return system


def best_rate(task: Task, molecule: ff.Molecule) -> tuple[float, str]:
    """Over two solvent models, and with a context on each core or one on all of them."""
    model, cores, rates = molecule.model, torch.get_num_threads(), []
    systems = {"our solvent": model.system, "built-in OBC": _with_built_in_solvent(model.system)}
    layouts = (("Reference", cores), ("CPU", cores), ("CPU", 1))
    with SPAWN.Manager() as manager, SPAWN.Pool(cores) as pool:
        for (name, system), (platform, contexts) in itertools.product(systems.items(), layouts):
            given = task, openmm.XmlSerializer.serialize(system), model.positions
            job = (*given, platform, cores // contexts, manager.Barrier(contexts))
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
