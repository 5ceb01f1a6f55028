"""Whole runs on molecules, against quadrature and against dynamics."""

import itertools
import json

import mdtraj
import numpy as np
import openmm
import pytest
import torch
from helpers import ROOT, assert_agrees, catalogue, random_flow, reference, seeded
from openmm import app
from scipy.integrate import quad

import fieldflow as ff

KT = 0.00831446261815324 * 300
BOND, ANGLE = (0.15, 2e5), (1.95, 400.0)  # rest value and stiffness
TORSION_TERMS = [(3, 0.0, 6.0), (1, 0.8, 9.0)]  # n, phase, k
STATES = {"low": (120, 240), "middle": (240, 360), "high": (0, 120)}


def torsion_weight(theta):
    return np.exp(-sum(k * (1 + np.cos(n * theta - phase)) for n, phase, k in TORSION_TERMS) / KT)


def torsion_integral(low, high):
    return quad(torsion_weight, np.radians(low), np.radians(high), epsabs=0)[0]


@pytest.fixture(scope="module")
def four_beads(device):
    """With no nonbonded terms, its partition function is a product of simple integrals."""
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
    return molecule, ff.train(molecule, steps=300, device=device)


@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc, ff.neutra_mcmc])
def test_four_beads_against_quadrature(sampler, four_beads):
    def harmonic(rest, k, factor, end):
        weight = lambda q: factor(q) * np.exp(-k * (q - rest) ** 2 / (2 * KT))  # noqa: E731
        return quad(weight, 0, end, points=[rest], epsabs=0)[0]

    samples = sampler(*four_beads, draws=64_000, seed=1)
    bond, angle = harmonic(*BOND, np.square, 0.3), harmonic(*ANGLE, np.sin, np.pi)
    log_z = np.log(8 * np.pi**2 * bond**3 * angle**2 * torsion_integral(0, 360))
    assert_agrees(samples.estimate("log_z"), log_z, within=0.01)
    assert_agrees(
        samples.estimate("bond"), harmonic(*BOND, lambda r: r**3, 0.3) / bond, within=1e-4
    )
    delta_f = np.log(torsion_integral(*STATES["low"]) / torsion_integral(*STATES["middle"]))
    assert_agrees(samples.estimate("delta_f.middle"), delta_f, within=0.1)
    assert_agrees(samples.estimate("delta_f_kcal_mol.middle"), delta_f * KT / 4.184, within=0.06)

    profile = samples.surface("torsion_2_3")
    exact = np.array([-np.log(torsion_integral(c - 5, c + 5)) for c in profile.centres[0]])
    seen = np.isfinite(profile.value)
    gap, error = (profile.value - exact)[seen], profile.error[seen]
    assert seen.sum() >= 8
    assert np.abs((gap - np.average(gap, weights=error**-2)) / error).max() < 4
    assert error.min() < 0.03


def test_dipeptide_from_file_to_answer(tmp_path):
    changes = [
        "train.steps=800",
        "sample={methods: neural_is, draws: 40000}",
        "trajectory.frames=400",
    ]
    results = ff.run(ROOT / "configs/alanine_dipeptide.yaml", tmp_path, changes, quiet=True)
    known = reference("alanine_dipeptide")["delta_f.alpha_l"]
    assert_agrees(results.estimates["delta_f.alpha_l"], *known, within=0.04)

    written = json.loads((tmp_path / "results.json").read_text())
    assert "omega_1 trans" in written["system"]["isomers"]
    assert written["methods"]["neural_is"]["state_ess"]["alpha_l"] > 1000
    surface = np.genfromtxt(
        tmp_path / "surfaces/neural_is/phi_2-psi_2.csv", delimiter=",", names=True
    )
    assert surface["phi_2"][np.nanargmin(surface["free_energy_kt"])] < 0
    trajectory = mdtraj.load(tmp_path / "trajectory.dcd", top=tmp_path / "trajectory.topology.pdb")
    phi = np.degrees(mdtraj.compute_phi(trajectory)[1])
    assert trajectory.n_frames == 400
    assert np.mean((phi > 0) & (phi < 114)) < 0.02  # a quarter of the raw draws lie there
    assert ff.load_config(tmp_path / "config.yaml").system.describe() == written["system"]


@pytest.mark.parametrize("ending", ["xtc", "pdb"])
def test_weighted_trajectories(ending, four_beads, tmp_path):
    samples = ff.neural_is(*four_beads, draws=4000, keep_configurations=True)
    path = tmp_path / f"beads.{ending}"
    ff.write_trajectory(samples, path, frames=4000, resample=False)
    trajectory = mdtraj.load(path, top=tmp_path / "beads.topology.pdb")
    theirs = np.degrees(mdtraj.compute_dihedrals(trajectory, [[0, 1, 2, 3]]))[:, 0]
    assert np.abs((theirs - samples.series["torsion_2_3"][0] + 180) % 360 - 180).max() < 2
    weights = np.loadtxt(tmp_path / "beads.weights.txt")
    np.testing.assert_allclose(weights, samples.weights[0] / 4000)
    with pytest.raises(ff.InputError, match="already exists"):
        ff.write_trajectory(samples, path)


def test_torsion_densities_are_periodic_and_methyls_threefold():
    molecule = catalogue("alanine_dipeptide")
    torsions = random_flow(molecule).bijection.layers[0]

    def log_density(points):
        latent, log_det = torsions.inverse(points)
        return log_det - latent[:, : torsions.count].square().sum(1) / 2

    points = torch.randn(20, molecule.dim, dtype=torch.float64, generator=seeded())
    turn = torch.tensor([6, -12, 2, -2, 4], dtype=torch.float64) * np.pi / 3
    turned = points + torch.nn.functional.pad(turn, (0, molecule.dim - 5))
    torch.testing.assert_close(log_density(turned), log_density(points), atol=1e-5, rtol=0)
