"""Whole runs on molecules, against quadrature and against dynamics."""

import json

import exact_cases
import mdtraj
import numpy as np
import pytest
import torch
from exact_cases import KT, torsion_integral
from helpers import ROOT, assert_agrees, catalogue, random_flow, reference, seeded

import fieldflow as ff

BEADS = exact_cases.four_beads()


@pytest.fixture(scope="module")
def four_beads(device):
    return BEADS.system, ff.train(BEADS.system, steps=300, device=device)


@pytest.mark.long
@pytest.mark.parametrize("sampler", [ff.neural_is, ff.flow_mcmc, ff.neutra_mcmc])
def test_four_beads_against_quadrature(sampler, four_beads):
    samples, delta_f = sampler(*four_beads, draws=64_000, seed=1), BEADS.delta_f
    assert_agrees(samples.estimate("log_z"), BEADS.log_z, within=0.01)
    assert_agrees(samples.estimate("bond"), BEADS.means["bond"], within=1e-4)
    assert_agrees(samples.estimate("delta_f.middle"), delta_f, within=0.1)
    assert_agrees(samples.estimate("delta_f_kcal_mol.middle"), delta_f * KT / 4.184, within=0.06)

    profile = samples.surface("torsion_2_3")
    exact = np.array([-np.log(torsion_integral(c - 5, c + 5)) for c in profile.centres[0]])
    seen = np.isfinite(profile.value)
    gap, error = (profile.value - exact)[seen], profile.error[seen]
    assert seen.sum() >= 8
    assert np.abs((gap - np.average(gap, weights=error**-2)) / error).max() < 4
    assert error.min() < 0.03


@pytest.mark.slow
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


@pytest.mark.long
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
