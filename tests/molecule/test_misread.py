"""Solvents, and what OpenMM would drop from Amber, CHARMM and force-field files."""

import math
import shutil

import openmm
import pytest
import torch
from helpers import ROOT
from openmm import app

import fieldflow as ff
from fieldflow.molecule.misread.systems import misreadings
from fieldflow.molecule.models import from_force_field, from_topology
from fieldflow.molecule.solvent_names import describe_solvent

OWN = ROOT / "systems/alanine_dipeptide/structure.pdb"
WATER_LIKE = "dielectric 78.5 (solute 1), no salt"


def created(*files, **options):
    return app.ForceField("amber96.xml", *files).createSystem(
        app.PDBFile(str(OWN)).topology, **options
    )


def from_openmm(system):
    pdb = app.PDBFile(str(OWN))
    return ff.Molecule.from_openmm(system, pdb.topology, pdb.positions, temperature=300)


@pytest.mark.parametrize("name", ["hct", "obc1", "obc2", "gbn", "gbn2"])
def test_each_solvent_is_named(name):
    system = openmm.XmlSerializer.clone(created(f"implicit/{name}.xml"))
    assert describe_solvent(system) == f"{name}; {WATER_LIKE}, ACE surface term"


def test_a_solvent_s_settings_are_named():
    assert describe_solvent(created()) == "vacuum"
    assert "built-in GBSAOBCForce; dielectric 78.3" in describe_solvent(created("amber96_obc.xml"))
    salty = created("implicit/obc1.xml", implicitSolventKappa=1.25, solventDielectric=40)
    assert "40 (solute 1), salt with a Debye length of 0.8 nm" in describe_solvent(salty)
    (force,) = (f for f in salty.getForces() if isinstance(f, openmm.CustomGBForce))
    force.addEnergyTerm("B", force.SingleParticle)
    assert from_openmm(salty).describe()["solvent"].startswith("custom")


@pytest.mark.parametrize("second", ["implicit/obc1.xml", "implicit/gbn2.xml", "amber96_obc.xml"])
def test_two_solvent_files_are_refused(second):
    model = from_force_field(OWN, ["amber96.xml", "implicit/obc1.xml", second])
    (problem,) = misreadings(model)
    assert f"{second} has 2 implicit solvents" in problem


def test_a_system_with_two_solvents_is_refused(tmp_path):
    system = created("implicit/obc1.xml", "implicit/hct.xml")
    with pytest.raises(ff.InputError, match=r"2 implicit solvents \(obc1, hct\)"):
        from_openmm(system).prepare()
    (file := tmp_path / "system.xml").write_text(openmm.XmlSerializer.serialize(system))
    with pytest.raises(ff.InputError, match=r"system.xml has 2 implicit solvents"):
        ff.Molecule(structure=OWN, topology=file, temperature=300).prepare()


def test_a_fixed_atom_is_refused_and_constraints_are_mentioned():
    system = created(constraints=app.HBonds, flexibleConstraints=True)
    system.setParticleMass(8, 0)
    molecule = from_openmm(system)
    assert molecule.describe()["constraints"].startswith("12 ignored")
    with pytest.raises(ff.InputError, match="no mass to ALA2:"):
        molecule.prepare()


POSITIONS = [(0, 0, 0), (1.53, 0, 0), (2.1, 1.42, 0), (3.5, 1.5, 0.6)]  # angstroms
PDB = "".join(
    f"HETATM{n:5}  C{n}  BUT A   1    {x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00           C\n"
    for n, (x, y, z) in enumerate(POSITIONS, 1)
)
FILES = {
    "four.pdb": PDB + "CONECT    2    1    3\nCONECT    3    4\n",
    "four.psf": """PSF

1 !NTITLE
* Four beads

4 !NATOM
1 A 1 BUT C1 CE 0.2 15.0 0
2 A 1 BUT C2 CM 0.0 14.0 0
3 A 1 BUT C3 CM 0.0 14.0 0
4 A 1 BUT C4 CE -0.2 15.0 0

3 !NBOND
1 2 2 3 3 4

2 !NTHETA
1 2 3 2 3 4

1 !NPHI
1 2 3 4

1 !NIMPHI
2 1 3 4

0 !NNB

0 0 0 0

1 0 !NGRP NST2
0 0 0

0 0 !NUMLP NUMLPH

""",
    "four.par": """ATOMS
MASS 1 CE 15.0 C
MASS 2 CM 14.0 C
BONDS
CE CM 200 1.5
CM CM 200 1.5
ANGLES
CE CM CM 50 110
DIHEDRALS
CE CM CM CE 0.5 3 0
CE CE CE CE 0.5 0 0 ! unused
IMPROPER
CM CE CM CE 0.1 0 0
NONBONDED nbxmod 5 atom cdiel -
 eps 1.0 e14fac 1.0
CE 0 -0.2 2.0
CM 0 -0.1 2.0
END
""",
    "four.str": "read para card flex append\n! more\nEND\nreturn\n",
    "four.xml": """<ForceField>
<AtomTypes>
 <Type name="E" class="E" element="C" mass="15"/><Type name="M" class="M" element="C" mass="14"/>
</AtomTypes>
<Residues><Residue name="BUT">
 <Atom name="C1" type="E"/><Atom name="C2" type="M"/>
 <Atom name="C3" type="M"/><Atom name="C4" type="M"/>
 <Bond from="0" to="1"/><Bond from="1" to="2"/><Bond from="2" to="3"/>
</Residue></Residues>
<HarmonicBondForce><Bond class1="" class2="" length="0.15" k="2e5"/></HarmonicBondForce>
<HarmonicAngleForce><Angle class1="" class2="M" class3="M" angle="2" k="400"/></HarmonicAngleForce>
<!-- more -->
</ForceField>""",
}


def write(folder, old="", new=""):
    assert any(old in text for text in FILES.values())
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(old, new))


def charmm(folder, old="", new="", solvent=None):
    write(folder, old, new)
    parameters = [str(folder / "four.par"), str(folder / "four.str")]
    return from_topology(folder / "four.pdb", folder / "four.psf", parameters, solvent)


def test_healthy_charmm_files_load(tmp_path):
    assert not charmm(tmp_path, "! more", "DIHEDRALS\nCE CM CM CE 0.5 3 0").misread
    model = charmm(tmp_path, solvent="obc2")
    assert describe_solvent(model.system) == f"obc2; {WATER_LIKE}, no surface term"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0 !NNB\n\n0 0 0 0", "1 !NNB\n4\n1 1 1 1", "four.psf: the explicit exclusions"),
        ("0.2 15.0 0", "0.2 15.0 1", "four.psf: !NATOM marks atoms as fixed"),
        ("cdiel", "rdiel", "RDIE or EPS"),
        ("eps 1.0", "eps 4.0", "RDIE or EPS"),
        ("e14fac 1.0", "e14f 0.4", "Spell it E14FAC"),
        ("nbxmod 5", "nbxm 4", "Spell it NBXMOD"),
        ("CE 0 -0.2", "CE 0 0.2", "CE a positive value"),
        ("CE 0.5 3 0", "CE 0.5 0 60", "CE CM CM CE multiplicity 0"),
        ("CE 0.1 0 0", "CE 0.1 2 180", "it is a cosine"),
        ("! more", "DIHEDRALS\nCE CM CM CE 0.5 2 0", "CE CM CM CE in two files"),
        ("return", "stream other.str", "four.str: the command stream"),
        ("return", "cons dihe 1 2 3 4 force 10", "four.str: the command cons"),
        ("ATOMS\n", "NBFIX\nCE CM -0.3 3.5\nATOMS\n", "NBFIX CE CM would be ignored"),
    ],
)
def test_what_charmm_s_reader_would_misread(old, new, cause, tmp_path):
    (problem,) = charmm(tmp_path, old, new).misread
    assert cause in problem


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("", "", None),
        ("<!-- more -->", '<CustomExternalForce energy="x"/>', "<CustomExternalForce>"),
        ("<!-- more -->", "<RBTorsionForce><Torsion/></RBTorsionForce>", "Force><Torsion>"),
        ("<!-- more -->", "<Residues/>", "only the first <Residues>"),
        ('class1="" class2="M"', 'class1="E" class2="M"', "<HarmonicAngleForce> has no term"),
    ],
)
def test_a_force_field_of_one_s_own(old, new, cause, tmp_path):
    write(tmp_path, old, new)
    problems = from_force_field(tmp_path / "four.pdb", [str(tmp_path / "four.xml")]).misread
    assert [cause in problem for problem in problems] == ([True] if cause else [])


PRMTOP = {
    "POINTERS": [4, 1, 0, 3, 0, 0, 0, 1, 0, 0, 7, 1, 3, 0, 1, 1, 0, 1, 1, *[0] * 12],
    "ATOM_NAME": ["C1", "C2", "C3", "C4"],
    "AMBER_ATOM_TYPE": ["CT"] * 4,
    "CHARGE": [0] * 4,
    "MASS": [14] * 4,
    "ATOM_TYPE_INDEX": [1] * 4,
    "NUMBER_EXCLUDED_ATOMS": [3, 2, 1, 1],
    "EXCLUDED_ATOMS_LIST": [2, 3, 4, 3, 4, 4, 0],
    "NONBONDED_PARM_INDEX": [1],
    "RESIDUE_LABEL": ["BUT"],
    "RESIDUE_POINTER": [1],
    "BOND_FORCE_CONSTANT": [200],
    "BOND_EQUIL_VALUE": [1.5],
    "BONDS_WITHOUT_HYDROGEN": [0, 3, 1, 3, 6, 1, 6, 9, 1],
    "DIHEDRAL_FORCE_CONSTANT": [0],
    "DIHEDRAL_PERIODICITY": [3],
    "DIHEDRAL_PHASE": [0],
    "DIHEDRALS_WITHOUT_HYDROGEN": [0, 3, 6, 9, 1],
    "LENNARD_JONES_ACOEF": [1e6],
    "LENNARD_JONES_BCOEF": [600],
    "IPOL": [0],
    **{f"{kind}_INC_HYDROGEN": [] for kind in ("BONDS", "ANGLES", "DIHEDRALS")},
    **{f"ANGLE{name}": [] for name in ("_FORCE_CONSTANT", "_EQUIL_VALUE", "S_WITHOUT_HYDROGEN")},
    **{f"HBOND_{name}COEF": [] for name in "AB"},
}


def amber(folder, changes):
    write(folder)
    (folder / "four.prmtop").write_text(
        "".join(
            f"%FLAG {flag}\n%FORMAT(99a10)\n{''.join(f'{value:<10}' for value in values)}\n"
            for flag, values in (PRMTOP | changes).items()
        )
    )
    return folder / "four.pdb", folder / "four.prmtop"


def test_a_healthy_prmtop_gives_the_energy_of_the_formulas(tmp_path):
    structure, topology = amber(tmp_path, {"POLARIZABILITY": [1] * 4, "RESIDUE_CHAINID": ["A"]})
    molecule = ff.Molecule(structure=structure, topology=topology, temperature=300)
    bonds = sum(200 * (math.dist(*POSITIONS[i : i + 2]) - 1.5) ** 2 for i in range(3))
    r = math.dist(POSITIONS[0], POSITIONS[3])
    found = molecule.energy(torch.tensor(POSITIONS, dtype=torch.float64)[None] / 10).item()
    assert found == pytest.approx(4.184 * (bonds + (1e6 / r**12 - 600 / r**6) / 2))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"IPOL": [1], "POLARIZABILITY": [1] * 4}, "IPOL asks for polarisation"),
        ({"AMOEBA_FORCEFIELD": [1]}, "AMOEBA terms"),
        ({"LES_NTYP": [2]}, "locally enhanced sampling"),
        ({"LENNARD_JONES_DCOEF": [0, 9, 1]}, "12-6-4"),
        ({"AMBER_ATOM_TYPE": ["CT", "CT", "CT", "EP"]}, "extra points"),
        ({"LENNARD_JONES_14_ACOEF": [1e5]}, "CTITLE"),
        ({"CHARMM_IMPROPER_PHASE": [35.3]}, "in degrees"),
        ({"DIHEDRAL_PERIODICITY": [1.5]}, "fractional"),
        ({"DIHEDRALS_WITHOUT_HYDROGEN": [9, 6, 3, 0, 1]}, "1-4 pair would be lost"),
    ],
)
def test_what_amber_s_reader_would_misread(changes, cause, tmp_path):
    (problem,) = from_topology(*amber(tmp_path, changes), [], None).misread
    assert "four.prmtop" in problem
    assert cause in problem


@pytest.mark.long
def test_a_stored_run_with_misread_input_opens_but_does_not_resume(tmp_path):
    fixture = ROOT / "tests/fixtures/format_1/molecule"
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    solvents = "  - amber96.xml\n  - implicit/obc1.xml\n  - implicit/hct.xml"
    config = (fixture / "config.yaml").read_text().replace("  - amber96.xml", solvents)
    (tmp_path / "config.yaml").write_text(config)
    stored = ff.load_run(tmp_path).results
    assert str(stored.estimates["log_z"]) in ff.write_report(tmp_path).read_text()
    with pytest.raises(ff.InputError, match="2 implicit solvents"):
        ff.resume(tmp_path, quiet=True)
