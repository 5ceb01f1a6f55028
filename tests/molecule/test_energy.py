"""Torch energies and forces against OpenMM, on geometries that loading never saw."""

import numpy as np
import openmm
import pytest
import torch
from helpers import ROOT, seeded, starts
from openmm import app, unit

import fieldflow as ff
from fieldflow.core.target import value_and_gradient

PDB = app.PDBFile(str(ROOT / "systems/alanine_dipeptide/structure.pdb"))


def system_from(*files, **options):
    return app.ForceField(*files).createSystem(PDB.topology, **options)


def molecule_of(system):
    return ff.Molecule.from_openmm(system, PDB.topology, PDB.positions, temperature=300)


def assert_matches_openmm(system, bridged=()):
    molecule = molecule_of(system)
    assert tuple(molecule.mechanics.energy.bridged) == bridged
    start = starts(molecule, 8, 5).double()
    positions = molecule.system.space.configurations(start)
    energies, gradients = value_and_gradient(molecule.energy, positions)
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(1), platform)
    for geometry, energy, gradient in zip(positions.numpy(), energies, gradients, strict=True):
        context.setPositions(geometry.copy())
        state = context.getState(energy=True, forces=True)
        assert energy == pytest.approx(
            state.getPotentialEnergy() / unit.kilojoule_per_mole, abs=1e-5
        )
        np.testing.assert_allclose(-gradient, state.getForces(asNumpy=True)._value, atol=1e-3)
    assert (molecule.energy(positions.float()) - energies).abs().max() < 5e-3


@pytest.mark.parametrize(
    "files",
    [
        ("amber96.xml",),
        ("amber96.xml", "amber96_obc.xml"),
        ("amber14-all.xml", "implicit/obc1.xml"),
        ("amber14-all.xml", "implicit/obc2.xml"),
        ("amber14-all.xml", "implicit/hct.xml"),
        ("amber19-all.xml", "implicit/gbn2.xml"),
    ],
    ids=" ".join,
)
def test_force_fields_are_read_into_torch(files):
    assert_matches_openmm(system_from(*files))


def test_salt_and_dielectrics():
    options = {"implicitSolventKappa": 1.0, "soluteDielectric": 2.0, "solventDielectric": 40.0}
    assert_matches_openmm(system_from("amber96.xml", "implicit/obc2.xml", **options))


def test_ryckaert_bellemans_torsions():
    system, force = system_from("amber96.xml"), openmm.RBTorsionForce()
    force.addTorsion(4, 6, 8, 14, 1.0, -2.0, 3.0, 0.5, -1.5, 2.5)
    system.addForce(force)
    assert_matches_openmm(system)


def test_other_forces_go_through_openmm():
    system = system_from("amber96.xml", "implicit/gbn.xml")
    force = openmm.CustomTorsionForce("3 * sin(theta)")
    force.addTorsion(4, 6, 8, 14)
    system.addForce(force)
    assert_matches_openmm(system, bridged=("CustomGBForce", "CustomTorsionForce"))


def test_a_cutoff_is_honoured():
    cutoff = {"nonbondedMethod": app.CutoffNonPeriodic, "nonbondedCutoff": 0.6}
    assert_matches_openmm(system_from("amber96.xml", **cutoff), bridged=("NonbondedForce",))


def test_systems_out_of_scope_are_refused():
    with pytest.raises(ValueError, match="constraints have replaced 12 bond terms"):
        molecule_of(system_from("amber96.xml", constraints=app.HBonds))

    system, restraint = system_from("amber96.xml"), openmm.CustomExternalForce("x^2")
    restraint.addParticle(0)
    system.addForce(restraint)
    with pytest.raises(ValueError, match="position restraints"):
        molecule_of(system)

    system = system_from("amber96.xml")
    system.getForce(0).setUsesPeriodicBoundaryConditions(True)
    system.setVirtualSite(1, openmm.TwoParticleAverageSite(0, 2, 0.5, 0.5))
    with pytest.raises(ValueError, match=r"periodic box.*virtual sites"):
        molecule_of(system)

    with pytest.raises(ValueError, match="atom order"):
        ff.Molecule.from_openmm(
            system_from("amber96.xml"), PDB.topology, PDB.positions[::-1], temperature=300
        )


def test_wild_points_give_no_nan():
    molecule = molecule_of(system_from("amber96.xml", "implicit/hct.xml"))
    points = 2 * torch.randn(200, molecule.dim, generator=seeded())
    points[0], points[1] = 0.0, torch.nan
    assert molecule.log_prob(points).isneginf().all()
