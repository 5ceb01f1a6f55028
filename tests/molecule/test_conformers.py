"""Conformers that a run finds by itself, and what follows from them."""

import csv
import math
import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_agrees, seeded, starts
from rdkit import Chem
from rdkit.Chem import AllChem, rdMolTransforms

import fieldflow as ff
from fieldflow.molecule.puckers import Pucker
from fieldflow.molecule.rings import measure

PENTANE, ACID = "CCCCC", "OC(=O)c1ccc(CCl)cc1"


def from_smiles(smiles, **options):
    return ff.Molecule(smiles=smiles, temperature=300, **options)


def basins_of(smiles):
    molecule = from_smiles(smiles)
    configurations = molecule.system.space.configurations(starts(molecule, 128))
    return molecule.finder().find(configurations, torch.ones(128))


@pytest.mark.parametrize(
    ("smiles", "count"),
    [
        ("CC(C)(C)C", 1),
        ("CCO", 3),  # anti, and two mirror images
        ("CC(C)C(C)C", 3),  # the methyls of each end are alike, but cannot change places
        ("C1CCCCC1", 3),  # the chair, and two twist-boats
        ("CC#CCO", 3),  # nothing is told apart across the triple bond
    ],
)
def test_labellings_are_merged_and_mirror_images_are_not(smiles, count):
    assert len(basins_of(smiles).configurations) == count


def test_puckers_recover_the_heights_that_made_a_ring():
    turn = torch.arange(6, dtype=torch.float64) * math.pi / 3
    amplitude, theta, phi = 0.05, math.radians(70), math.radians(-40)
    boat = math.sin(theta) * (phi + 2 * turn).cos() / 3**0.5
    heights = amplitude * (boat + math.cos(theta) * (3 * turn).cos() / 6**0.5)
    ring = torch.stack([0.15 * turn.sin(), 0.15 * turn.cos(), heights], 1)
    moved = ring @ torch.linalg.matrix_exp(
        torch.tensor([[0, 1, 2], [-1, 0, 3], [-2, -3, 0.0]]).double()
    )
    found = Pucker(list(range(6)), "ring1")(moved[..., None] + 1)[:, 0]
    torch.testing.assert_close(found, torch.tensor([amplitude, -40, 70]).double())


def test_the_compiled_tree_agrees_with_torch():
    mechanics = from_smiles("OC1CCC1").mechanics
    tree = mechanics.like(torch.zeros(1)).coordinates.tree
    shaken = mechanics.relaxed + 0.01 * torch.randn(13, 3, 5, generator=seeded())
    values = tree.measure(shaken.float()).requires_grad_()
    factors, found = torch.randn(13, 3, 5, generator=seeded(1)), []
    for build in (tree, tree.by_jumps):
        (slopes,) = torch.autograd.grad(((positions := build(values)) * factors).sum(), values)
        found.append((positions, slopes[:, tree.order[1:]]))
    torch.testing.assert_close(*found)


def write_pose(path, smiles, torsions):
    pose = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(pose, randomSeed=5)
    for first, angle in enumerate(torsions):
        rdMolTransforms.SetDihedralDeg(pose.GetConformer(), *range(first, first + 4), angle)
    order = np.random.default_rng(0).permutation(pose.GetNumAtoms()).tolist()
    Chem.MolToMolFile(Chem.RenumberAtoms(pose, order), path)


@pytest.mark.long
def test_a_pose_without_hydrogens_gets_their_best_directions(tmp_path):
    acid = Chem.AddHs(Chem.MolFromSmiles(ACID))
    for seed in range(3):
        AllChem.EmbedMolecule(acid, randomSeed=seed)
        Chem.MolToMolFile(Chem.RemoveHs(acid), tmp_path / "pose.sdf")
        pose = from_smiles(ACID, pose=tmp_path / "pose.sdf").forms.pose
        assert measure(pose, [(11, 0, 1, 2)]).cos() > 0.9  # the acid is syn

    Chem.MolToMolFile(Chem.MolFromSmiles(ACID), tmp_path / "pose.sdf")
    with pytest.raises(ff.InputError, match="a flat drawing"):
        from_smiles(ACID, pose=tmp_path / "pose.sdf").prepare()


def run(folder, system, rest=""):
    config = folder / "run.yaml"
    budget = "train: {steps: 100}\nsample: {methods: neural_is, draws: 30000}"
    config.write_text(f"system: {{kind: molecule, temperature: 300, {system}}}\n{budget}\n{rest}")
    return ff.run(config, folder / "run", quiet=True)


@pytest.fixture(scope="module")
def pentane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pentane")
    write_pose(folder / "pose.sdf", PENTANE, [70, 50])
    return run(folder, f"smiles: {PENTANE}, pose: pose.sdf")


def table(results):
    with (results.folder / "conformers.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.long
def test_populations_are_those_of_the_torsions_thirds(pentane):
    """The windows know nothing of minima or symmetry: each labelling is added here by hand."""

    def within(*windows):
        def third(angle):
            return (angle % 360) // 120

        return lambda x: sum(
            (third(x["torsion_2_3"]) == a) & (third(x["torsion_3_4"]) == b) for a, b in windows
        )

    samples = pickle.loads(pickle.dumps(ff.load_run(pentane.folder).samples["neural_is"]))
    named = samples.with_states(
        anti=within((1, 1)), bent=within((0, 1), (1, 0)), wound=within((0, 0))
    )
    answers, rows = pentane.estimates, table(pentane)
    shares = [answers[f"population.{row['conformer']}"].value for row in rows]
    assert pentane.complete and shares == sorted(shares, reverse=True) and sum(shares) > 0.99
    assert shares[0] == pytest.approx(named.share("anti"), abs=0.005)
    assert [row["mirror_image"][-1] for row in rows[:5]] == list("13254")
    for pair, state in [((2, 3), "bent"), ((4, 5), "wound")]:
        for number in pair:
            known = named.estimate(f"population.{state}")
            assert_agrees(
                answers[f"population.conformer_{number}"], known.value, known.error, within=0.01
            )
    wound = named.derive(lambda share: -math.log(share), "population.wound")
    assert answers["strain"].value == pytest.approx(wound.value, abs=0.02)
    assert answers["strain"].error == pytest.approx(wound.error, rel=0.3)
    assert answers["strain_kcal_mol"].value == pytest.approx(
        0.59616 * answers["strain"].value, 1e-4
    )


@pytest.mark.long
def test_each_row_has_its_minimum_as_a_structure(pentane):
    records = list(Chem.SDMolSupplier(pentane.folder / "conformers.sdf", removeHs=False))
    ends = [AllChem.MMFFOptimizeMoleculeConfs(record, mmffVariant="MMFF94s") for record in records]
    energies = [energy - ends[0][0][1] for ((_, energy),) in ends]
    assert energies == pytest.approx(
        [float(row["minimum_kcal_mol"]) for row in table(pentane)], abs=0.01
    )
    page = ff.write_report(pentane.folder).read_text()
    assert "The molecule" in page and "Conformers" in page


@pytest.mark.long
def test_more_draws_keep_the_basins_and_reach_a_goal(pentane, tmp_path):

    folder = shutil.copytree(pentane.folder, tmp_path / "copy")
    goal = 0.8 * pentane.estimates["delta_f.conformer_2"].error
    extended = ff.resume(folder, [f"sample.errors={{delta_f.conformer_2: {goal}}}"], quiet=True)
    assert extended.complete and extended.estimates["delta_f.conformer_2"].error < goal
    before, after = (ff.load_run(f).found.basins for f in (pentane.folder, folder))
    np.testing.assert_array_equal(before.centres, after.centres)


@pytest.mark.long
def test_a_rigid_molecule_has_one_conformer_and_a_solvation_free_energy(tmp_path):
    asked = (
        "estimates: [solvation_free_energy_kcal_mol, population.conformer_1, delta_f.conformer_2]"
    )
    answers = run(tmp_path, "smiles: CO, implicit_solvent: obc2", asked).estimates
    assert_agrees(answers["population.conformer_1"], 1.0, within=0.01)
    assert "lists only 1" in answers["delta_f.conformer_2"].reason

    # Free-energy perturbation, from plain dynamics in vacuum.
    bare, solvated = from_smiles("CO"), from_smiles("CO", implicit_solvent="obc2")
    chains = ff.local_mcmc(bare, draws=8000, keep_configurations=True)
    chains = chains.measure(
        factor=lambda x: ((bare.energy(x) - solvated.energy(x)) / bare.kt).exp()
    )
    known = chains.derive(lambda mean: -0.59616 * math.log(mean), "factor")
    assert known.value < -2
    assert_agrees(answers["solvation_free_energy_kcal_mol"], known.value, known.error, within=0.02)


@pytest.mark.parametrize(
    ("system", "rest", "message"),
    [
        ("smiles: CCO", "estimates: solvation_free_energy_kcal_mol", "needs a solvent"),
        ("smiles: CCO", "estimates: population.conformer_0", "is not one of"),
        ("smiles: 'C[C@H](O)CC', pose: pose.sdf", "", "another stereoisomer"),
        ("smiles: CCCCO, pose: pose.sdf", "", "another molecule"),
    ],
)
def test_what_cannot_be_answered_is_refused_at_once(system, rest, message, tmp_path):
    write_pose(tmp_path / "pose.sdf", "C[C@@H](O)CC", [])
    with pytest.raises(ff.InputError, match=message):
        run(tmp_path, system, rest)
    assert not (tmp_path / "run").exists()
