"""Molecules from SMILES, SDF and MOL2, with MMFF94s."""

import codecs
import pickle

import pytest
import torch
from helpers import ROOT, seeded
from rdkit import Chem
from rdkit.Chem import AllChem

import fieldflow as ff
from fieldflow.molecule.chemistry import topology_of
from fieldflow.molecule.mol2 import molecule_of, read_mol2
from fieldflow.molecule.scope import topology_graph

SHARED = ROOT.parent / "shared" / "molecules"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the third-party files are absent")
LACTIC_ACID = "C[C@H](O)C(=O)O"


def from_smiles(smiles, **options):
    return ff.Molecule(smiles=smiles, temperature=300, **options)


def embedded(smiles, seed=3):
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(molecule, randomSeed=seed)
    return molecule


def mol2_text(molecule):
    """With a force field's atom types, and with single bonds to the oxygens of charged groups."""
    shared = molecule.GetSubstructMatches(Chem.MolFromSmarts("[$([OX1]=*[O-])]=*"))
    lines = ["@<TRIPOS>MOLECULE", "MOL", "@<TRIPOS>ATOM"]
    for number, position in enumerate(molecule.GetConformer().GetPositions(), 1):
        lines.append(f"{number} X {' '.join(f'{x:.4f}' for x in position)} ca")
    lines.append("@<TRIPOS>BOND")
    for bond in molecule.GetBonds():
        a, b = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
        kind = "ar" if bond.GetIsAromatic() else int(bond.GetBondTypeAsDouble())
        lines.append(
            f"{bond.GetIdx() + 1} {a + 1} {b + 1} {1 if {a, b} in map(set, shared) else kind}"
        )
    return "\n".join(lines)


def given(molecule):
    return torch.tensor(molecule.model.positions)[None]


@pytest.mark.parametrize("smiles", ["N#Cc1ccccc1NC(C)=O", "C[S@](=O)C1CC1", "[NH3+]CC(=O)[O-]"])
def test_energies_and_forces_are_rdkits(smiles):
    molecule, own = from_smiles(smiles), embedded(smiles)
    field = AllChem.MMFFGetMoleculeForceField(
        own, AllChem.MMFFGetMoleculeProperties(own, "MMFF94s")
    )
    positions = given(molecule) + 0.005 * torch.randn(given(molecule).shape, generator=seeded())
    flat = (10 * positions).flatten().tolist()
    energy, gradient = 4.184 * field.CalcEnergy(flat), 41.84 * torch.tensor(field.CalcGrad(flat))
    assert not molecule.mechanics.energy.bridged
    for dtype, tolerance in [(torch.float64, 1e-6), (torch.float32, 1e-2)]:
        x = positions.to(dtype).detach().requires_grad_()
        assert molecule.mechanics.energy.has_loops_for(x)
        (found := molecule.energy(x)).backward()
        assert found.item() == pytest.approx(energy, abs=tolerance)
        torch.testing.assert_close(x.grad.flatten().float(), gradient, atol=1, rtol=1e-3)


def test_check_names_atoms_in_the_strings_order():
    rows = from_smiles("[NH3+][C@H]1CCC[C@H]1/C=C/c1ccccc1", implicit_solvent="OBC2").describe()
    assert "charge 1" in rows["system"] and rows["solvent"].startswith("obc2")
    assert rows["stereocentres"] == "kept as given: C2 (S), C6 (S)"
    assert rows["isomers"] == "kept as given: torsion_7_8 trans"
    assert rows["rings"] == "ring1: C2 C3 C4 C5 C6; flat: C9 C10 C11 C12 C13 C14"
    assert rows["rotatable"] == "C6-C7, C8-C9"


def test_amides_turn_unless_they_are_kept():
    assert from_smiles("CC(=O)NC").mechanics.stereo.bonds == []
    assert from_smiles("CC(=O)NC", free_amides=False).mechanics.stereo.bonds == [(1, 3)]


@pytest.mark.parametrize(
    ("smiles", "message"),
    [
        ("CC(N)C(=O)O", r"at C2 is not assigned.*such as C\[C@"),
        ("CC=CC", "at C2=C3 is not assigned"),
        ("CC1CCC(C)CC1", "at C2, C5 is not assigned"),
        ("CC(=O)[O-].[Na+]", r"a salt.*such as CC\(=O\)\[O-\]"),
        ("[CH2]C", "C1 has an unpaired electron"),
        ("CB(O)O", "no parameters for B2. Give a topology"),
        ("CC=C=C", "an allene"),
        ("C1CC", "unclosed ring"),
        ("C" * 200, "602 atoms"),
    ],
)
def test_refusals_name_the_fix(smiles, message):
    with pytest.raises(ValueError, match=message):
        from_smiles(smiles)


@pytest.mark.parametrize("smiles", ["C1CC2CCC1C2", "COP(=O)([O-])OCC", "NC(=N)NC", "C[C@H]1CN1C"])
def test_what_only_looks_unassigned_is_accepted(smiles):
    assert from_smiles(smiles).dim == 3 * embedded(smiles).GetNumAtoms() - 6


@pytest.mark.long
def test_an_sdf_file_as_users_save_it(tmp_path):
    def load(name, data):
        (tmp_path / name).write_bytes(data)
        return ff.Molecule(structure=tmp_path / name, temperature=300)

    text = Chem.MolToMolBlock(whole := embedded(LACTIC_ACID)) + "$$$$\n"
    clean = load("clean.sdf", text.encode())
    windows = load("WINDOWS.SDF", codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode() + b"\r\n")
    assert given(windows).equal(given(clean))

    bare = load("bare.mol", Chem.MolToMolBlock(Chem.RemoveHs(whole)).encode())
    drawn = load("drawn.mol", Chem.MolToMolBlock(Chem.MolFromSmiles(LACTIC_ACID)).encode())
    assert bare.describe()["added"].startswith("6 hydrogens")
    for molecule in (clean, bare, drawn, pickle.loads(pickle.dumps(clean))):
        assert molecule.describe()["stereocentres"] == "kept as given: C2 (S)"
    with pytest.raises(ValueError, match="holds 2 molecules"):
        load("two.sdf", 2 * text.encode())


def test_rmsd_matches_a_pose_in_another_atom_order(tmp_path):
    own = from_smiles(LACTIC_ACID).model.chemistry
    Chem.MolToMolFile(Chem.RenumberAtoms(own, list(range(12))[::-1]), tmp_path / "pose.sdf")
    molecule = from_smiles(LACTIC_ACID, variables={"gap": {"rmsd": tmp_path / "pose.sdf"}})
    variables = molecule.mechanics.variables
    assert variables(given(molecule).permute(1, 2, 0))[variables.names.index("gap")] < 1e-4
    assert ("gap",) in molecule.surfaces
    with pytest.raises(ValueError, match="another molecule"):
        from_smiles("CCCO", variables={"gap": {"rmsd": tmp_path / "pose.sdf"}})


@needs_shared
@pytest.mark.parametrize("name", ["ibuprofen.sdf", "ibuprofen.mol2"])
def test_sdf_and_mol2_give_coordinates_beside_a_topology(name):
    files = {"topology": SHARED / "ibuprofen.prmtop", "temperature": 300}
    molecule, amber = (
        ff.Molecule(structure=SHARED / n, **files) for n in (name, "ibuprofen.inpcrd")
    )
    torch.testing.assert_close(given(molecule), given(amber), atol=1e-4, rtol=0)
    assert "charge 0: CC(C)Cc1ccc(" in molecule.describe()["system"]


@needs_shared
def test_sdf_and_mol2_give_the_same_molecule_beside_a_topology(tmp_path):
    def load(structure):
        return ff.Molecule(structure=structure, topology=SHARED / "aldp.prmtop", temperature=300)

    amber = load(SHARED / "aldp.inpcrd")
    own = Chem.MolFromPDBFile(str(SHARED / "aldp.pdb"), removeHs=False)
    own.GetConformer().SetPositions(10 * amber.model.positions)
    Chem.MolToMolFile(own, tmp_path / "own.sdf")
    (tmp_path / "own.mol2").write_text(text := mol2_text(own))
    sdf, mol2 = load(tmp_path / "own.sdf"), load(tmp_path / "own.mol2")
    assert mol2.mechanics.stereo.bonds == sdf.mechanics.stereo.bonds == []
    assert mol2.describe() == sdf.describe()

    (tmp_path / "bare.mol2").write_text(text.partition("@<TRIPOS>BOND")[0])
    bare = load(tmp_path / "bare.mol2")
    assert bare.describe()["bond orders"].startswith("not used")
    assert bare.mechanics.stereo.bonds == amber.mechanics.stereo.bonds != []


@pytest.mark.parametrize(
    "smiles",
    [
        "[NH3+][C@@H](C)C(=O)NCC(=O)[O-]",
        "N#C/C=C\\C(=O)N[O-]",
        "O=[N+]([O-])c1cc(N)c([O-])c([N+](=O)[O-])c1",
        "Cn1cc[n+](C)c1",
        "[O-][n+]1ccccc1-c1nn[n-]n1",
        "Cn1cnc2c1c(=O)n(C)c(=O)n2C",
        "[O-]S(=O)(=O)c1sccc1COP(=O)([O-])[O-]",
        "C[S@](=O)CC[S+](C)C",
        "NC(=[NH2+])NCCN=[N+]=[N-]",
    ],
)
def test_mol2_bond_types_give_the_bond_orders_and_charges(smiles):
    own = embedded(smiles)
    positions, types = read_mol2(mol2_text(own))
    found = molecule_of(topology_graph(topology_of(own)), types, positions)
    Chem.AssignStereochemistryFrom3D(own)
    assert Chem.MolToSmiles(found) == Chem.MolToSmiles(own)
