"""State populations by biased OpenMM dynamics, with no flow.

Well-tempered metadynamics builds a bias on some torsions. The bias is then frozen, and the run
that follows is reweighted.
"""

import time
from pathlib import Path
from typing import NamedTuple

import mdtraj
import numpy as np
import openmm
from openmm import app, unit
from ruamel.yaml import YAML

TIME_STEP, STEPS_PER_FRAME = 0.002, 100  # ps
MASS = 6.0  # of every atom. Masses leave the populations alone, and equal ones allow a long step.
ORDERS = np.arange(1, 9)
HILL_HEIGHT, HILL_WIDTH, BIAS_TEMPERATURE = 0.5, 0.3, 12  # kT, radians, and a multiple of T
BLOCKS = 20

Torsions = dict[str, list[tuple[int, str]]]
"""Each torsion's atoms, as (residue index, name)."""


class Run(NamedTuple):
    degrees: dict[str, np.ndarray]
    weights: np.ndarray
    building_seconds: float
    sampling_seconds: float


def specification(folder: Path) -> dict:
    return YAML(typ="safe").load(folder / "system.yaml")


def simulate(
    folder: Path, torsions: Torsions, biased: int, nanoseconds: float, seed: int, platform: str
) -> Run:
    """A system of the catalogue, on one thread, with a bias on the first few of the torsions."""
    started, spec = time.perf_counter(), specification(folder)
    pdb = app.PDBFile(str(folder / spec["structure"]))
    index = {(atom.residue.index, atom.name): atom.index for atom in pdb.topology.atoms()}
    quartets = [[index[atom] for atom in atoms] for atoms in torsions.values()]
    system = app.ForceField(*spec["force_field"]).createSystem(pdb.topology, constraints=None)
    for atom in range(system.getNumParticles()):
        system.setParticleMass(atom, MASS)
    bias = openmm.PeriodicTorsionForce()
    terms = [(*quartet, int(n)) for quartet in quartets[:biased] for n in ORDERS]
    for term in terms:
        bias.addTorsion(*term, 0.0, 0.0)
    system.addForce(bias)
    integrator = openmm.LangevinMiddleIntegrator(spec["temperature"], 1.0, TIME_STEP)
    integrator.setRandomNumberSeed(seed)
    properties = {"Threads": "1"} if platform == "CPU" else {}
    context = openmm.Context(
        system, integrator, openmm.Platform.getPlatformByName(platform), properties
    )
    context.setPositions(pdb.positions)
    kt = (unit.MOLAR_GAS_CONSTANT_R * spec["temperature"] * unit.kelvin).value_in_unit(
        unit.kilojoule_per_mole
    )

    frames = int(1000 * nanoseconds / (TIME_STEP * STEPS_PER_FRAME))
    hill = HILL_HEIGHT * HILL_WIDTH * np.sqrt(2 / np.pi) * np.exp(-((ORDERS * HILL_WIDTH) ** 2) / 2)
    # The bias is Re sum c_n exp(i n theta), in kT.
    series = np.zeros((biased, len(ORDERS)), complex)
    filled, building = np.zeros(biased), min(frames // 5, 5000)
    angles, log_weights = [], []
    for frame in range(frames):
        integrator.step(STEPS_PER_FRAME)
        positions = context.getState(positions=True).getPositions(asNumpy=True) / unit.nanometer
        theta = mdtraj.compute_dihedrals(mdtraj.Trajectory(positions, None), quartets, False)[0]
        waves = np.exp(1j * ORDERS * theta[:biased, None])
        height = (series * waves).real.sum(1)
        if frame >= building:
            angles.append(np.degrees(theta))
            log_weights.append(height.sum())
            continue
        damping = np.exp(-(height + filled) / BIAS_TEMPERATURE)
        series += damping[:, None] * hill * waves.conj()
        filled += damping * HILL_HEIGHT * HILL_WIDTH / np.sqrt(2 * np.pi)
        for row, (term, c) in enumerate(zip(terms, series.ravel(), strict=True)):
            bias.setTorsionParameters(row, *term, -np.angle(c), kt * abs(c))
        bias.updateParametersInContext(context)
        built = time.perf_counter()
    weights = np.exp(np.array(log_weights) - max(log_weights))
    degrees = dict(zip(torsions, np.transpose(angles), strict=True))
    return Run(degrees, weights / weights.mean(), built - started, time.perf_counter() - built)


def population(runs: list[Run], intervals: dict[str, tuple[float, float]]) -> tuple[float, float]:
    """The weight of the state with these intervals, and its error from blocks."""
    weights, tests = np.concatenate([run.weights for run in runs]), []
    for name, (low, high) in intervals.items():
        degrees = np.concatenate([run.degrees[name] for run in runs])
        tests.append((degrees - low) % 360 < high - low)
    totals, sums = (
        np.array([block.sum() for block in np.array_split(series, BLOCKS)])
        for series in (weights, weights * np.all(tests, 0))
    )
    share = sums.sum() / totals.sum()
    return share, (sums - share * totals).std(ddof=1) * np.sqrt(BLOCKS) / totals.sum()
