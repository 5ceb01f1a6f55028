"""The radius of gyration and the RMSD, against MDTraj."""

import mdtraj
import numpy as np
import pytest
import torch
from helpers import ROOT, starts
from openmm import app

import fieldflow as ff

STRUCTURE = ROOT / "systems/alanine_dipeptide/structure.pdb"


def dipeptide(**variables):
    files = ["amber96.xml"]
    return ff.Molecule(structure=STRUCTURE, force_field=files, temperature=300, variables=variables)


def measured(molecule, points):
    return molecule.system.observables.measure(points, molecule.log_prob(points))


def test_both_agree_with_mdtraj(tmp_path):
    given = mdtraj.load(STRUCTURE)
    heavy = given.top.select("element != H")
    given.atom_slice(heavy).save(pose := tmp_path / "no_hydrogens.pdb")
    molecule = dipeptide(size={"radius_of_gyration": "element != H"}, gap={"rmsd": pose})
    points = starts(molecule, 16)
    found = measured(molecule, points)
    frames = mdtraj.Trajectory(molecule.system.space.configurations(points).numpy(), given.top)
    np.testing.assert_allclose(found["size"], mdtraj.compute_rg(frames.atom_slice(heavy)), 1e-5)
    np.testing.assert_allclose(found["gap"], mdtraj.rmsd(frames, given, 0, heavy), atol=2e-4)
    assert found["gap"].max() > 0.05
    assert pose in molecule.input_files()


def test_the_rmsd_ignores_the_labels_of_like_atoms(tmp_path):
    from made_up_rings import beads

    ring = beads()
    model = ring.model
    turned = np.roll(model.positions, 1, 0)
    app.PDBFile.writeFile(model.topology, 10 * turned, str(pose := tmp_path / "turned.pdb"))
    molecule = ring.model_copy(update={"variables": {"gap": {"rmsd": pose}}, "states": {}})
    points = molecule.system.space.points(torch.tensor(model.positions)[None])
    assert measured(molecule, points)["gap"] < 2e-4


def test_a_pose_of_other_atoms_is_refused(tmp_path):
    given = mdtraj.load(STRUCTURE)
    given.atom_slice(range(12)).save(tmp_path / "part.pdb")
    with pytest.raises(ValueError, match=r"variables.gap: .* has 6 heavy atoms, .* has 10"):
        dipeptide(gap={"rmsd": tmp_path / "part.pdb"})
    mdtraj.Trajectory(given.xyz[:, ::-1].copy(), given.top).save(tmp_path / "reversed.pdb")
    with pytest.raises(ValueError, match="must be in the molecule's order"):
        dipeptide(gap={"rmsd": tmp_path / "reversed.pdb"})
    with pytest.raises(ValueError, match="selects 0 atoms"):
        dipeptide(size={"radius_of_gyration": "name XX"})
