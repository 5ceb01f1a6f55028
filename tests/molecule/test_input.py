import random
import re
import subprocess
import sys

import openmm
import pytest
import torch
from helpers import ROOT
from openmm import app

import fieldflow as ff

SHARED = ROOT.parent / "shared" / "molecules"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the third-party files are absent")

OWN = ROOT / "systems/alanine_dipeptide/structure.pdb"
A14 = {"force_field": ["amber14-all.xml", "implicit/obc1.xml"]}
AMBER = {"topology": SHARED / "aldp.prmtop"}
CHARMM = {
    "topology": SHARED / "ala3_charmm.psf",
    "parameters": [SHARED / "charmm22.rtf", SHARED / "charmm22.par"],
    "implicit_solvent": "OBC2",
}


def load(structure=OWN, **keys):
    return ff.Molecule(structure=structure, temperature=300, **keys)


@needs_shared
@pytest.mark.parametrize(
    ("name", "keys", "energy"),
    [
        ("aldp.pdb", A14, -106.7017),
        ("aldp.inpcrd", AMBER, -88.0886),
        ("aldp.inpcrd", AMBER | {"implicit_solvent": "obc1"}, -138.9697),
        ("ala4_capped.pdb", A14, -19.7408),
        ("ala6_capped.pdb", A14, 35.9041),
        ("lsde_charged.pdb", A14, -21.2689),
        ("chignolin_cln025.pdb", A14, -946.1743),
        ("apgr.gro", {"topology": SHARED / "apgr.top"}, -992.6848),
        ("ala3_charmm.crd", CHARMM, -308.4047),
        ("ala3_charmm.pdb", CHARMM, -308.4047),
    ],
)
def test_real_files_give_their_energy(name, keys, energy):
    molecule = load(SHARED / name, **keys)
    positions = torch.tensor(molecule.model.positions)[None]
    assert molecule.energy(positions).item() == pytest.approx(energy, abs=1e-4)
    assert not molecule.mechanics.energy.bridged
    assert molecule.log_prob(molecule.mechanics.coordinates.reference[None]).isfinite()


@needs_shared
@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("1bhl_xray_waters.pdb", A14, "explicit solvent.*CAS"),
        ("6mvz.cif", A14, "no template for the residues MLE"),
        ("altlocs.pdb", A14, "ILE25.*caps"),
        ("aldp.pdb", {"topology": SHARED / "ligand_openff_system.xml"}, "periodic box"),
        ("aldp.pdb", {"topology": SHARED / "ligand_vsite_system.xml"}, "virtual sites"),
        ("apgr.gro", AMBER, "same molecule"),
    ],
)
def test_real_files_are_refused_by_cause(name, keys, cause):
    with pytest.raises(ValueError, match=cause):
        load(SHARED / name, **keys)


@pytest.mark.long
@needs_shared
def test_what_was_understood():
    understood = load(SHARED / "ala3_charmm.pdb", **CHARMM).describe()
    assert "ALA1:CA (L), ALA2:CA (D), ALA3:CA (D)" in understood["stereocentres"]
    assert "by name" in understood["atom order"]
    assert "charge -2" in load(SHARED / "lsde_charged.pdb", **A14).describe()["system"]
    assert load(SHARED / "aldp_noH.pdb", **A14).system.space.shape == (22, 3)


def atom_lines():
    return [line for line in OWN.read_text().splitlines() if line.startswith(("ATOM", "HETATM"))]


def test_hydrogens_are_added_the_same_way_each_time(tmp_path):
    path = tmp_path / "heavy.pdb"
    path.write_text("\n".join(line for line in atom_lines() if line[76:78] != " H"))
    before = random.getstate()
    first = load(path, **A14)
    assert random.getstate() == before
    random.random()
    assert (first.model.positions == load(path, **A14).model.positions).all()
    assert first.describe()["added"].startswith("12 hydrogens")
    assert "(L)" in first.describe()["stereocentres"]


@pytest.mark.long
def test_files_as_people_save_them(tmp_path):
    expected = load(**A14).describe()["energy"]
    lines = [line[:66] for line in atom_lines()]
    alternate = [lines[0][:16] + code + lines[0][17:] for code in "AB"]
    model = ["MODEL        1", *alternate, *lines[1:], "ENDMDL"]
    path = tmp_path / "mön peptide.PDB"
    path.write_bytes("\r\n".join(model * 2).encode("utf-8-sig"))
    understood = load(path, **A14).describe()
    assert (understood["energy"], understood["model"]) == (expected, "the first of 2")
    assert "first location" in understood["altloc"]

    pdb = app.PDBFile(str(OWN))
    with (tmp_path / "peptide.cif").open("w") as file:
        app.PDBxFile.writeFile(pdb.topology, pdb.positions, file)
    assert load(tmp_path / "peptide.cif", **A14).describe()["energy"] == expected


def test_a_serialized_system_with_a_nameless_ligand(tmp_path):
    system = app.ForceField("amber14-all.xml").createSystem(app.PDBFile(str(OWN)).topology)
    (tmp_path / "system.xml").write_text(openmm.XmlSerializer.serialize(system))
    lines = [
        f"HETATM{line[6:12]}{line[77] + str(index):<4} UNL     1{line[26:]}"
        for index, line in enumerate(atom_lines())
    ]
    (tmp_path / "ligand.pdb").write_text("\n".join(lines))
    ligand = load(
        tmp_path / "ligand.pdb", topology=tmp_path / "system.xml", implicit_solvent="obc1"
    )
    assert ligand.describe()["energy"] == load(**A14).describe()["energy"]
    assert (ligand.mechanics.coordinates.soft, len(ligand.mechanics.stereocentres)) == (5, 1)


def test_two_molecules_are_refused(tmp_path):
    pdb = app.PDBFile(str(OWN))
    modeller = app.Modeller(pdb.topology, pdb.positions)
    modeller.add(pdb.topology, pdb.positions)
    with (tmp_path / "two.pdb").open("w") as file:
        app.PDBFile.writeFile(modeller.topology, modeller.positions, file)
    with pytest.raises(ValueError, match="several molecules"):
        load(tmp_path / "two.pdb", **A14)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("system.structure=absent.pdb", "absent.pdb cannot be read"),
        ("system.force_field=amber0.xml", "force_field: amber0.xml cannot be read"),
        ("system.implicit_solvent=obc1", "implicit/obc1.xml"),
        ("system.states.main={phi_3: [0, 9]}", "states.main.phi_3: .*nearest are phi_2"),
        ("system.states.main={phi_2: [9, 9]}", "is empty"),
        ("system.variables.d={distance: [name N, name CA]}", "selects 2 atoms"),
        ("system.variables.d={distance: [nome N, name CA]}", "MDTraj selection"),
        ("system.variables.d={distanse: [a, b]}", "Did you mean distance"),
        ("system.free_amides=omega_7", "omega_7 is not one of"),
        ("trajectory.frame=3", "Did you mean frames"),
    ],
)
def test_bad_keys(change, cause):
    with pytest.raises(ff.InputError, match=cause):
        ff.load_config(ROOT / "configs/alanine_dipeptide.yaml", [change])


@pytest.mark.long
def test_a_lattice_run_imports_no_chemistry():
    script = (
        "import sys, fieldflow as ff; ff.run; ff.load_config('configs/quickstart.yaml');"
        "print({'openmm', 'mdtraj'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"set()"


def renamed(residue, names):
    """The dipeptide's heavy atoms, with atoms added after CB at offsets in angstroms."""
    lines = [line for line in atom_lines() if line[76:78] != " H"]
    lines = [line.replace("ALA", residue) for line in lines]
    at = next(index for index, line in enumerate(lines) if line[12:16] == " CB ")
    alpha, beta = (
        torch.tensor([float(line[column : column + 8]) for column in (30, 38, 46)])
        for line in (lines[at - 1], lines[at])
    )
    along = (beta - alpha) / (beta - alpha).norm()
    across = torch.linalg.cross(along, torch.tensor([0.0, 0, 1]))
    for serial, (name, (x, y)) in enumerate(names.items(), start=90):
        place = "".join(f"{c:8.3f}" for c in beta + x * along + y * across / across.norm())
        lines.insert(at + 1, f"ATOM  {serial:5}  {name:<3}{lines[at][16:30]}{place}")
    return "\n".join(lines)


@pytest.mark.parametrize(("residue", "charge"), [("ASP", -1), ("ASH", 0)])
def test_a_residue_name_sets_its_protonation(residue, charge, tmp_path):
    side_chain = {"CG": (0.5, 1.4), "OD1": (-0.3, 2.36), "OD2": (1.74, 1.6)}
    (tmp_path / "asp.pdb").write_text(renamed(residue, side_chain))
    assert f"charge {charge}:" in load(tmp_path / "asp.pdb", **A14).describe()["system"]


@pytest.mark.long
@needs_shared
def test_a_force_field_with_patches():
    molecule = load(SHARED / "ala3_charmm.pdb", force_field=["charmm36.xml"])
    assert molecule.describe()["isomers"] == "kept as given: omega_1 trans, omega_2 trans"


def test_a_variant_that_openmm_gives_no_bonds(tmp_path):
    (tmp_path / "cym.pdb").write_text(renamed("CYM", {"SG": (0.7, 1.66)}))
    assert "charge -1:" in load(tmp_path / "cym.pdb", **A14).describe()["system"]


def test_other_hydrogen_names_and_another_atom_order(tmp_path):
    lines = [re.sub(r" (HB)([123]) ALA", r"\2\1  ALA", line) for line in atom_lines()]
    assert lines != atom_lines()
    (tmp_path / "old.pdb").write_text("\n".join(sorted(lines, key=lambda x: (x[22:26], x[12:16]))))
    energies = {load(path, **A14).describe()["energy"] for path in (OWN, tmp_path / "old.pdb")}
    assert len(energies) == 1
