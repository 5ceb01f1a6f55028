"""The torch terms and the compiled loops against OpenMM, on geometries that loading never saw."""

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
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(1), platform)
    energies, forces = [], []
    for geometry in positions.numpy():
        context.setPositions(geometry.copy())
        state = context.getState(energy=True, forces=True)
        energies.append(state.getPotentialEnergy() / unit.kilojoule_per_mole)
        forces.append(state.getForces(asNumpy=True)._value)

    def by_torch(positions):
        return molecule.mechanics.like(positions).energy(positions.permute(1, 2, 0))

    for energy in (by_torch, molecule.energy):
        found, gradients = value_and_gradient(energy, positions)
        np.testing.assert_allclose(found, energies, atol=1e-5, rtol=0)
        np.testing.assert_allclose(-gradients, forces, atol=1e-3)
        rough, rough_gradients = value_and_gradient(energy, positions.float())
        assert (rough - found).abs().max() < 5e-3
        assert (rough_gradients - gradients).abs().max() < 0.2
        torch.testing.assert_close(energy(positions), found)
    for like in (positions, positions.float()):
        assert molecule.mechanics.like(like).energy.has_loops_for(like)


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


GROMACS = (
    "0.5*k*(thetap-theta0)^2; "
    "thetap = step(-(theta-theta0+pi))*2*pi+theta+step(theta-theta0-pi)*(-2*pi); "
    "pi = 3.14159265358979"
)


@pytest.mark.parametrize(
    ("formula", "rest", "bridged"),
    [
        ("k*min(dtheta, 2*3.141592653589793-dtheta)^2; dtheta = abs(theta-theta0)", 2.5, ()),
        (GROMACS, -2.5, ()),
        ("k*(theta-theta0)^2", 0, ()),
        ("k*(theta-theta0)^2", -0.2, ("CustomTorsionForce",)),
    ],
)
def test_harmonic_dihedrals(formula, rest, bridged):
    """They are on phi and psi, and weak, so that the geometries go all the way round."""
    system, force = system_from("amber96.xml"), openmm.CustomTorsionForce(formula)
    force.addPerTorsionParameter("theta0")
    force.addPerTorsionParameter("k")
    force.addTorsion(4, 6, 8, 14, (rest, 0.7))
    force.addTorsion(6, 8, 14, 16, (-rest, 0.4))
    system.addForce(force)
    assert_matches_openmm(system, bridged)


def test_loops_that_disagree_with_openmm_are_not_used():
    molecule = molecule_of(system_from("amber96.xml"))
    molecule.mechanics.energy.tables.pairs[:, 0] *= 1.01
    positions = torch.tensor(molecule.model.positions)[None]
    for given in (positions, positions.float()):
        assert molecule.energy(given).item() == pytest.approx(
            molecule.mechanics.given_energy, abs=1e-3
        )


def test_an_energy_does_not_depend_on_its_batch_or_threads():
    molecule = molecule_of(system_from("amber19-all.xml", "implicit/gbn2.xml"))
    positions = molecule.system.space.configurations(starts(molecule, 37)).repeat(30, 1, 1)
    positions[0] = torch.nan
    alone, threads = molecule.energy(positions[1:2]), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        energies = molecule.energy(positions)
    finally:
        torch.set_num_threads(threads)
    assert energies[0].isnan()
    assert (energies[1::37] == alone).all()


@pytest.mark.long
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
