"""Rings' other forms: among the starting points, as mirror images, and in the trained flow."""

import pytest
import torch
from helpers import ROOT, catalogue, seeded, starts
from made_up_rings import SIX, beads, build

import fieldflow as ff
from fieldflow.core.ranks import ALONE
from fieldflow.core.runtime import CPU
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import restore, snapshot
from fieldflow.kernels.walkers import settle_walkers
from fieldflow.molecule.ring_forms import RingForms
from fieldflow.molecule.rings import measure
from fieldflow.molecule.seeds import turns
from fieldflow.training.loop import Training, TrainOptions

SHARED = ROOT.parent / "shared" / "molecules"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the third-party files are absent")

TWIST = {"twist": {"dihedral": [f"index {atom}" for atom in range(4)]}}


def shared(name, **options):
    files = {"structure": SHARED / f"{name}.inpcrd", "topology": SHARED / f"{name}.prmtop"}
    return ff.Molecule(**files, temperature=300, **options)


def settled(molecule, count):
    return settle_walkers(molecule.system, molecule.log_prob, count, torch.float64, seeded())[0]


def dihedrals(molecule, points, atoms):
    return measure(molecule.system.space.configurations(points).permute(1, 2, 0), atoms)


def chairs(molecule, points, ring=range(6)):
    """1 or -1 for the two chairs, whose torsions alternate in sign, and 0 for any other form."""
    around = [[ring[(start + step) % 6] for step in range(4)] for start in range(6)]
    signs = dihedrals(molecule, points, around).sign() * torch.tensor([1, -1] * 3)[:, None]
    return (signs.sum(0) / 6).trunc().int().tolist()


@pytest.mark.long
def test_both_chairs_of_a_chiral_ring_take_turns_with_the_twist_boats():
    molecule = build(SIX, fluorines=[(0, 0), (0, 1), (2, 0)])
    points = starts(molecule, 64)
    assert molecule.system.explorer.images(points) == {}
    assert molecule.log_prob(points).isfinite().all()
    found = chairs(molecule, points)
    assert set(found[:2]) == {1, -1}
    assert 0 in found[:16]
    assert abs(found.count(1) - found.count(-1)) <= 1
    assert found.count(1) >= 4


@pytest.mark.long
def test_two_rings_start_in_every_pair_of_chairs():
    molecule = build([*SIX, (0, 6), *((a + 6, b + 6) for a, b in SIX)])
    points = settled(molecule, 64)
    pairs = zip(chairs(molecule, points), chairs(molecule, points, range(6, 12)), strict=True)
    assert set(pairs) >= {(1, 1), (1, -1), (-1, 1), (-1, -1)}


@pytest.mark.long
def test_fused_rings_have_the_chairs_that_their_junction_allows():
    molecule = build([*SIX, (0, 6), (6, 7), (7, 8), (8, 9), (9, 1)])
    points = starts(molecule, 64)
    is_cis = dihedrals(molecule, points, [(10, 0, 1, 11)]).cos().median() > -0.5
    pairs = zip(chairs(molecule, points), chairs(molecule, points, (0, 6, 7, 8, 9, 1)), strict=True)
    assert len({pair for pair in pairs if all(pair)}) == (2 if is_cis else 1)


@pytest.mark.long
def test_a_ring_amine_starts_both_ways_up_in_both_chairs():
    molecule = build([*SIX, (0, 6)], {0: 7})
    points = settled(molecule, 64)
    sides = dihedrals(molecule, points, [(1, 5, 6, 0)])[0].sign().tolist()
    found = set(zip(chairs(molecule, points), sides, strict=True))
    assert found >= {(1, 1), (1, -1), (-1, 1), (-1, -1)}


@pytest.mark.long
def test_a_chiral_butterfly_starts_in_both_folds():
    """Its urea must pass both benzene rings, and no mirror symmetry would show a missing fold."""
    molecule = ff.Molecule(smiles="C[C@H](F)NC(=O)N1c2ccccc2C=Cc2ccccc12", temperature=300)
    folds = dihedrals(molecule, starts(molecule, 16), [(7, 12, 13, 14)])[0]
    assert 4 <= (folds > 0).sum() <= 12


def test_a_form_of_absurd_energy_is_not_kept():
    molecule = beads(tilt=60.0)
    points = starts(molecule, 64)
    assert (dihedrals(molecule, points, [range(4)]) < 0).all()


@pytest.mark.parametrize("seeds", [2, 3, 4, 8])
def test_every_form_meets_every_turn_of_the_states(seeds):
    rows = torch.arange(4 * seeds)
    assert len(set(zip(turns(rows, seeds, 4).tolist(), (rows % 4).tolist(), strict=True))) == len(
        rows
    )


@pytest.mark.long
@pytest.mark.parametrize(("other", "achiral"), [(1, 1), (2, 1), (3, 2)])
def test_mirror_images_of_cis_and_trans_difluorides(other, achiral):
    found = 0
    for side in (0, 1):
        molecule = build(SIX, fluorines=[(0, 0), (other, side)])
        points = starts(molecule, 8)
        for images in molecule.system.explorer.images(points).values():
            found += 1
            assert images.dtype == points.dtype
            assert molecule.log_prob(images).isfinite().all()
            assert not images.allclose(points, atol=0.1)
            energies = (
                molecule.energy(molecule.system.space.configurations(x)) for x in (images, points)
            )
            torch.testing.assert_close(*energies, atol=0.01, rtol=0)
    assert found == achiral


def test_no_mirror_images_where_the_bonds_or_the_energy_are_chiral():
    for molecule in (catalogue("alanine_dipeptide"), beads(tilt=3.0)):
        assert molecule.system.explorer.images(torch.zeros(1, molecule.dim)) == {}


def test_every_dihedral_is_an_angle_and_nothing_else():
    variables = TWIST | {"bend": {"angle": ["index 0", "index 1", "index 2"]}}
    molecule = build([*SIX, (0, 6)], variables=variables)
    ring = (f"torsion_{min(bond) + 1}_{max(bond) + 1}" for bond in SIX)
    names = ["twist", "torsion_1_7", "ring1_phi", *ring]
    assert molecule.system.observables.angles == dict.fromkeys(names, (-180, 180))


@pytest.mark.slow
def test_a_rare_form_that_is_no_state_gets_its_weight(tmp_path):
    tilt = 6.0
    molecule = beads(tilt=tilt)
    ff.save_flow(ff.train(molecule, steps=200), tmp_path / "flow.safetensors")
    flow = ff.load_flow(tmp_path / "flow.safetensors")
    with torch.no_grad():
        draws, log_q = flow.sample(40_000, seeded())
    weights = (molecule.log_prob(draws) - log_q).softmax(0)
    is_rare = dihedrals(molecule, draws, [range(4)])[0] > 0
    rare, common = (side / side.sum() for side in (weights * is_rare, weights * ~is_rare))
    found, own_error = weights[is_rare].sum().logit(), (rare - common).norm()

    # A mirror takes one side to the other, and changes only the sign of the tilt.
    points = settled(molecule, 1024)
    twist = dihedrals(molecule, points, [range(4)])[0]
    twist = twist[(torch.tensor(chairs(molecule, points)) != 0) & (twist < 0)]
    odds = (2 * tilt * twist.sin() / molecule.kt).exp()
    error = odds.std() / odds.mean() / len(odds) ** 0.5
    assert odds.mean() < 0.02
    assert abs(found - odds.mean().log()) < 4 * error.hypot(own_error) < 0.25


@pytest.mark.long
def test_a_checkpoint_from_before_ring_forms_goes_on_with_its_own_layers():
    def training(molecule):
        return Training(Setup.of(molecule, 0, "cpu", "auto"), TrainOptions(steps=9), None, "train")

    older = beads()
    older.forms.seeds = None
    begun, resumed = training(older), training(beads())
    begun.step()
    assert any(isinstance(layer, RingForms) for layer in resumed.trainer.flow.modules())
    restore(resumed, [snapshot(begun)], ALONE, CPU)
    points = begun.trainer.walkers
    before = resumed.trainer.flow.log_prob(points)
    torch.testing.assert_close(before, begun.trainer.flow.log_prob(points))
    resumed.step()
    assert not resumed.trainer.flow.log_prob(points).equal(before)


@pytest.mark.long
@needs_shared
def test_nevirapine_settles_in_both_folds_which_mirror_each_other():
    molecule = shared("nevirapine")
    points = settled(molecule, 16)
    images = molecule.system.explorer.images(points)["mirror symmetry"]
    fold, mirrored = (dihedrals(molecule, x, [(2, 3, 7, 8)])[0] for x in (points, images))
    assert (fold > 0).sum() == 8
    torch.testing.assert_close(mirrored, -fold)


@pytest.mark.long
def test_walkers_start_in_both_hands_of_a_narrow_hydrogen_bond():
    molecule = ff.Molecule(smiles="NCC1(CC(=O)O)CCCCC1", temperature=300)
    points = starts(molecule, 48)
    positions = molecule.system.space.configurations(points)
    (acid,) = (atom for atom in molecule.mechanics.graph[6] if atom > 11)
    is_bound = (positions[:, 0] - positions[:, acid]).norm(dim=1) < 0.2
    hands = dihedrals(molecule, points, [(0, 1, 2, 3)])[0][is_bound]
    assert molecule.log_prob(points).isfinite().all()
    assert min((hands > 0).sum(), (hands < 0).sum()) >= 4
