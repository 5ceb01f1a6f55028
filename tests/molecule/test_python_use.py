"""A Molecule in users' own code: with gradients switched off, copied, and in other processes."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import made_up_rings
import openmm
import pytest
import torch
from helpers import seeded, slow, starts
from molecule import test_misread, test_misread_gromacs
from molecule.test_input import A14, AMBER, OWN, SHARED, load, needs_shared
from openmm import app

import fieldflow as ff
from fieldflow.core.target import value_and_gradient


def near_reference(molecule):
    noise = torch.randn(4, molecule.dim, dtype=torch.float64, generator=seeded())
    return molecule.system.kernels.preconditioner()(noise)[0].detach()


def first_use(molecule):
    points = starts(molecule, 16)
    return points, molecule.system.explorer.images(points), molecule.system.recipe.build(points)


@pytest.mark.long
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "build",
    [
        lambda: load(**A14),
        made_up_rings.beads,
        lambda: made_up_rings.build([(0, 1), (1, 2)], {1: 7}),  # heat inverts an amine
    ],
    ids=["peptide", "ring", "amine"],
)
def test_built_and_first_used_with_gradients_off(mode, build):
    with mode():
        molecule = build()
        points, images, flow = first_use(molecule)
    usual = build()
    torch.testing.assert_close((points, images), first_use(usual)[:2], rtol=0, atol=0)
    # What was made meanwhile must serve for training afterwards.
    ours, theirs = (value_and_gradient(m.log_prob, points.clone()) for m in (molecule, usual))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    flow.float().log_prob(points.clone()).sum().backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in flow.parameters())


def from_cif(folder):
    pdb = app.PDBFile(str(OWN))
    with (folder / "peptide.cif").open("w") as file:
        app.PDBxFile.writeFile(pdb.topology, pdb.positions, file)
    return load(folder / "peptide.cif", **A14)


def from_psf(folder):
    test_misread.write(folder)
    return load(folder / "four.pdb", topology=folder / "four.psf", parameters=folder / "four.par")


def from_top(folder):
    return test_misread_gromacs.load(folder, {"; terms": "2 1 3 4 2 120 5"})


def from_xml(folder):
    """It has a force that OpenMM itself evaluates."""
    system, force = test_misread.created("implicit/obc1.xml"), openmm.CustomBondForce("3 * r")
    force.addBond(1, 18)
    system.addForce(force)
    (folder / "system.xml").write_text(openmm.XmlSerializer.serialize(system))
    molecule = load(topology=folder / "system.xml")
    assert molecule.mechanics.energy.bridged
    return molecule


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda _: load(**A14), id="pdb"),
        pytest.param(
            lambda _: load(SHARED / "aldp.inpcrd", **AMBER), id="prmtop", marks=needs_shared
        ),
        pytest.param(lambda _: made_up_rings.beads(), id="objects"),
        *(from_cif, from_psf, from_top, from_xml),
    ],
)
def test_copies_give_the_same_density(build, tmp_path):
    molecule = build(tmp_path)
    copies = [pickle.loads(pickle.dumps(molecule)), copy.deepcopy(molecule)]
    points = first_use(molecule)[0]
    copies += [pickle.loads(pickle.dumps(molecule)), copy.deepcopy(molecule)]
    expected = value_and_gradient(molecule.log_prob, points)
    assert expected[0].isfinite().all()
    for other in copies:
        found = value_and_gradient(other.log_prob, points)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert other.describe() == molecule.describe()


@pytest.mark.long
@pytest.mark.parametrize("build", [from_top, slow(from_xml)])
def test_a_process_pool(build, tmp_path):
    molecule = build(tmp_path)
    points = near_reference(molecule)
    expected = molecule.log_prob(points)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(ff.Molecule.log_prob, molecule, points).result(timeout=200)
    assert expected.isfinite().all()
    assert torch.equal(found, expected)
