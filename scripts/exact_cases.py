"""Small systems whose answers are known exactly, for the calibration and the hard cases."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openmm
from openmm import app
from scipy import integrate, stats

import fieldflow as ff

CONFIGS = Path(__file__).resolve().parent.parent / "configs"

KT = 0.00831446261815324 * 300
BOND, ANGLE = (0.15, 2e5), (1.95, 400.0)  # rest value and stiffness
TORSION_TERMS = [(3, 0.0, 6.0), (1, 0.8, 9.0)]  # n, phase, k
STATES = {"low": (120, 240), "middle": (240, 360), "high": (0, 120)}


class Case(NamedTuple):
    """The means of two observables, log Z, and the free energy of the second state."""

    system: ff.Definition
    means: dict[str, float]
    log_z: float
    delta_f: float

    def questions(self) -> dict[str, tuple[Callable[[ff.Samples], ff.Estimate], float]]:
        (first, top), (second, bottom) = self.means.items()
        return {
            "mean": (lambda samples: samples.estimate(first), top),
            "ratio": (
                lambda samples: samples.derive(lambda a, b: a / b, first, second),
                top / bottom,
            ),
            "log Z": (lambda samples: samples.estimate("log_z"), self.log_z),
            "delta F": (
                lambda samples: samples.delta_f(self.system.system.states.names[1]),
                self.delta_f,
            ),
        }

    def deviations(self, samples: ff.Samples) -> dict[str, float]:
        """In standard errors, and NaN for an estimate that is withheld."""
        found = {name: (ask(samples), exact) for name, (ask, exact) in self.questions().items()}
        return {name: deviation(*pair) for name, pair in found.items()}

    def named(self) -> dict[str, tuple[str, float]]:
        """The questions that a run can be asked, with their names there."""
        return {
            "mean": next(iter(self.means.items())),
            "log Z": ("log_z", self.log_z),
            "delta F": (f"delta_f.{self.system.system.states.names[1]}", self.delta_f),
        }


def deviation(estimate: ff.Estimate, *known: float) -> float:
    return math.nan if estimate.reason else estimate.deviation(*known)


def tilted_chain(*changes: str) -> Case:
    """The catalogue's values come from a transfer matrix."""
    config = ff.load_config(CONFIGS / "quickstart.yaml", changes)
    known = {name: value for name, (value, _) in config.reference.items()}
    means = {name: known[name] for name in ("magnetization_squared", "abs_magnetization")}
    return Case(config.system, means, known["log_z"], known["delta_f.minus"])


def free_field(shape: tuple[int, ...] = (3, 2), m2: float = 1.0, h: float = 0.2) -> Case:
    system = ff.Phi4(shape=shape, convention="standard", m2=m2, lam=0, h=h)
    momenta = np.meshgrid(*(2 * np.pi * np.arange(side) / side for side in shape))
    precision = m2 + sum(2 - 2 * np.cos(k) for k in momenta)
    m = stats.norm(h / m2, (system.dim * m2) ** -0.5)
    log_z = 0.5 * np.log(2 * np.pi / precision).sum() + system.dim * h**2 / (2 * m2)
    means = {"magnetization": m.mean(), "magnetization_squared": m.moment(2)}
    return Case(system, means, log_z, m.logsf(0) - m.logcdf(0))


def mixture(separation: float = 1.5) -> Case:
    system = ff.GaussianMixture(dim=2, separation=separation)
    return Case(system, {"x.0": 0.0, "population.plus_plus": 0.25}, 0.0, 0.0)


def torsion_integral(low: float, high: float) -> float:
    def weight(theta: float) -> float:
        return np.exp(
            -sum(k * (1 + np.cos(n * theta - phase)) for n, phase, k in TORSION_TERMS) / KT
        )

    return integrate.quad(weight, np.radians(low), np.radians(high), epsabs=0)[0]


def four_beads() -> Case:
    """With no nonbonded terms, the molecule's partition function is a product of integrals."""
    system, topology = openmm.System(), app.Topology()
    residue = topology.addResidue("UNL", topology.addChain())
    atoms = [topology.addAtom(f"C{i}", app.element.carbon, residue) for i in range(4)]
    forces = openmm.HarmonicBondForce(), openmm.HarmonicAngleForce(), openmm.PeriodicTorsionForce()
    for first, second in itertools.pairwise(atoms):
        topology.addBond(first, second)
        forces[0].addBond(first.index, second.index, *BOND)
    for first in range(2):
        forces[1].addAngle(first, first + 1, first + 2, *ANGLE)
    for term in TORSION_TERMS:
        forces[2].addTorsion(0, 1, 2, 3, *term)
    for _ in atoms:
        system.addParticle(12.0)
    for force in forces:
        system.addForce(force)
    molecule = ff.Molecule.from_openmm(
        system,
        topology,
        [[0, 0.14, 0], [0.05, 0, 0], [0.2, 0, 0], [0.25, -0.14, 0.01]],
        temperature=300,
        variables={"bond": {"distance": ["index 0", "index 1"]}},
        states={name: {"torsion_2_3": interval} for name, interval in STATES.items()},
    )

    def harmonic(rest: float, k: float, factor: Callable, end: float) -> float:
        def weight(q: float) -> float:
            return factor(q) * np.exp(-k * (q - rest) ** 2 / (2 * KT))

        return integrate.quad(weight, 0, end, points=[rest], epsabs=0)[0]

    bond, angle = harmonic(*BOND, np.square, 0.3), harmonic(*ANGLE, np.sin, np.pi)
    low, middle, whole = (
        torsion_integral(*ends) for ends in (STATES["low"], STATES["middle"], (0, 360))
    )
    means = {"bond": harmonic(*BOND, lambda r: r**3, 0.3) / bond, "population.low": low / whole}
    return Case(
        molecule, means, np.log(8 * np.pi**2 * bond**3 * angle**2 * whole), np.log(low / middle)
    )
