"""A GROMACS topology gives the energy that GROMACS defines, or is refused by its cause."""

import itertools
import math

import pytest
import torch

import fieldflow as ff
from fieldflow.molecule.models import from_topology

POSITIONS = [(0, 0, 0), (0.153, 0, 0), (0.21, 0.142, 0), (0.35, 0.15, 0.06), (0.41, 0.29, 0.07)]
CHARGES = [0.3, -0.1, 0.0, 0.2, -0.4]
SIGMAS, EPSILONS = [0.3, 0.34, 0.34, 0.34, 0.3], [0.8, 0.4, 0.4, 0.4, 0.8]
PAIRS = "[ pairs ]\n1 4 1\n2 5 1\n"
CHAIN = f"""[ defaults ]
1 2 yes 0.5 0.8
[ atomtypes ]
CE 6 15.0 0.0 A 0.30 0.8
CM 6 14.0 0.0 A 0.34 0.4
[ bondtypes ]
CE CM 1 0.15 2e5
CM CM 1 0.15 2e5
[ angletypes ]
CE CM CM 1 110 400
CM CM CM 1 110 400
[ dihedraltypes ]
X CM CM X 9 0 2.0 3
; types
[ moleculetype ]
chain 3
[ atoms ]
1 CE 1 MOL C1 1 0.3 15.0
2 CM 1 MOL C2 1 -0.1 14.0
3 CM 1 MOL C3 1 0.0 14.0
4 CM 1 MOL C4 1 0.2 14.0
5 CE 1 MOL C5 1 -0.4 15.0
[ bonds ]
1 2 1
2 3 1
3 4 1
4 5 1
{PAIRS}[ angles ]
1 2 3 1
2 3 4 1
3 4 5 1
[ dihedrals ]
1 2 3 4 9
2 3 4 5 9
; terms
[ system ]
A chain
[ molecules ]
chain 1
"""
RESTRAINT = "[ position_restraints ]\n1 1 1000 1000 1000"
WATER = """[ moleculetype ]
SOL 2
[ atoms ]
1 CE 1 SOL OW 1 0 16 CM 1 16
[ settles ]
1 1 0.1 0.16
"""
NBFIX = {"; types": "[ nonbond_params ]\nCE CM 1 0.25 0.9"}


def write(folder, changes):
    text = CHAIN
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    (folder / "chain.top").write_text(text)
    atoms = [
        f"    1MOL  {f'C{number}':>5}{number:5}" + "".join(f"{x:8.3f}" for x in position)
        for number, position in enumerate(POSITIONS, 1)
    ]
    (folder / "chain.gro").write_text("\n".join(["A chain", "5", *atoms, "9 9 9\n"]))
    return {"structure": folder / "chain.gro", "topology": folder / "chain.top"}


def load(folder, changes):
    return ff.Molecule(**write(folder, changes), temperature=300)


def energy(molecule):
    return molecule.energy(torch.tensor(POSITIONS, dtype=torch.float64)[None]).item()


def pair_energy(first, second, coulomb=1.0, lennard_jones=1.0, shape=None):
    i, j = first - 1, second - 1
    r = math.dist(POSITIONS[i], POSITIONS[j])
    sigma, epsilon = shape or ((SIGMAS[i] + SIGMAS[j]) / 2, math.sqrt(EPSILONS[i] * EPSILONS[j]))
    electric = 138.935457644 * CHARGES[i] * CHARGES[j] / r
    return coulomb * electric + lennard_jones * 4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6)


def bonded_energy():
    points = torch.tensor(POSITIONS, dtype=torch.float64)
    bonds = points.diff(dim=0)
    total = (1e5 * (bonds.norm(dim=1) - 0.15) ** 2).sum()
    normals = [torch.linalg.cross(a, b) for a, b in itertools.pairwise(bonds)]
    for a, b in itertools.pairwise(bonds):
        total += 200 * (torch.cosine_similarity(-a, b, 0).acos() - math.radians(110)) ** 2
    for a, b in itertools.pairwise(normals):
        total += 2 * (1 + (3 * torch.cosine_similarity(a, b, 0).acos()).cos())
    return total.item()


FAR = pair_energy(1, 5)
USUAL = FAR + pair_energy(1, 4, 0.8, 0.5) + pair_energy(2, 5, 0.8, 0.5)
LISTED = FAR + sum(pair_energy(*pair, 0.8, 1, (0.25, 0.9)) for pair in [(1, 4), (2, 5)])


@pytest.mark.parametrize(
    ("changes", "nonbonded"),
    [
        ({}, USUAL),
        ({"; terms": f"#ifdef POSRES\n{RESTRAINT}\n#endif"}, USUAL),
        ({"; terms": "[ dihedral_restraints ]\n; none\n[ constraints ]"}, USUAL),
        ({"; terms": WATER + RESTRAINT, "chain 1\n": "chain 1\nSOL 0\n"}, USUAL),
        ({"; types": "[ constrainttypes ]\nCE CM 1 0.15"}, USUAL),
        ({"1 2 1\n": "1 2 1 0.15 2e5 0.150 200000\n", "0.3 15.0": "0.3 15.0 CE 0.30 12"}, USUAL),
        ({"; types": "#define CC 0.15 2e5", "1 2 1\n": "1 2 1 CC\n"}, USUAL),
        ({"X CM CM X": "X CE CM X 9 0 7.0 3\nCM CM"}, USUAL),
        ({"X CM CM X 9 0 2.0 3": "X CM CM X 9 0 1.0 3\nX CM CM X 9 0 1.0 3"}, USUAL),
        ({PAIRS: "[ exclusions ]\n1 4\n2 5\n"}, FAR),
        ({PAIRS: "", "yes": "no"}, FAR),
        ({PAIRS: "", "yes": "no", "chain 3": "chain 4"}, 0),
        ({"; terms": "[ exclusions ]\n1 5"}, USUAL - FAR),
        ({"; types": "[ pairtypes ]\nCE CM 1 0.25 0.9"}, LISTED),
        (NBFIX, FAR + sum(pair_energy(*p, 0.8, 0.5, (0.25, 0.9)) for p in [(1, 4), (2, 5)])),
        (
            {PAIRS: "", "chain 3": "chain 2", "0.5 0.8": "1 1"},
            FAR + pair_energy(1, 4) + pair_energy(2, 5),
        ),
    ],
)
def test_a_healthy_topology_gives_the_energy_of_the_formulas(changes, nonbonded, tmp_path):
    assert energy(load(tmp_path, changes)) == pytest.approx(bonded_energy() + nonbonded, abs=1e-6)


@pytest.mark.parametrize("rule", ["1", "3"])
@pytest.mark.parametrize("changes", [{}, {"; types": "[ pairtypes ]\nCE CM 1 0.25 0.9"}])
def test_other_combination_rules_load(rule, changes, tmp_path):
    files = write(tmp_path, changes | {"1 2 yes": f"1 {rule} yes"})
    assert not from_topology(*files.values(), [], None).misread


def test_a_molecule_too_small_for_pairs(tmp_path):
    lines = CHAIN.replace(PAIRS, "").splitlines()
    kept = [line for line in lines if not {"4", "5"} & set(line.split())]
    files = write(tmp_path, {CHAIN: "\n".join(kept)})
    gro = files["structure"].read_text().splitlines()
    files["structure"].write_text("\n".join([gro[0], "3", *gro[2:5], gro[-1]]))
    assert not from_topology(*files.values(), [], None).misread


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"; terms": RESTRAINT}, "position_restraints . would be ignored.*#ifdef"),
        ({"; terms": f"#define POSRES\n#ifdef POSRES\n{RESTRAINT}\n#endif"}, "position_restraints"),
        ({"; terms": "[ dihedral_restraints ]\n1 2 3 4 1 60 0 100"}, "dihedral_restraints"),
        ({"; terms": "[ distance_restraints ]\n1 5 1 0 1 0 0.3 0.4 1"}, "distance_restraints"),
        ({"; terms": "[ angle_restraints_z ]\n1 2 1 0 100 1"}, "angle_restraints_z"),
        ({"; terms": "[ polarization ]\n1 2 1 0.001"}, "polarization"),
        ({"; terms": "[ pairs_nb ]\n1 4 1 0.1 0.1 0.3 0.4"}, "pairs_nb"),
        ({"; terms": "[ constraints ]\n1 2 1 0.15"}, "constraints .*under . bonds"),
        ({"1 2 1\n": "", "; terms": "[ constraints ]\n1 2 1 0.15"}, "constraints .*under . bonds"),
        ({"[ dihedrals ]": "[ Dihedrals ]"}, "Spell it . dihedrals"),
        ({"; terms": WATER + "[ nonbond-params ]\nCE CM 1 0.2 1"}, "Spell it . nonbond_params"),
        (
            {
                "; terms": WATER,
                "chain 1\n": "chain 1\n[ intermolecular_interactions ]\n[ bonds ]\n1 5 1 0.3 9\n",
            },
            "intermolecular_interactions",
        ),
        ({"chain 3": "chain 2"}, "nrexcl 2"),
        ({"chain 3": "chain 4"}, "atoms 1 and 5 .*nrexcl 4"),
        ({PAIRS: ""}, "atoms 1 and 4 .such pairs: 2.*missing from . pairs"),
        ({"2 5 1\n": ""}, "atoms 2 and 5 .such pairs: 1.*missing from . pairs"),
        ({"2 5 1\n": "2 5 1\n5 2 1\n"}, "more than once"),
        ({"2 5 1\n": "2 5 1\n1 5 1\n"}, "atoms 1 and 5 .*does not exclude"),
        (NBFIX | {"2 3 4 5 9\n": ""}, "atoms 2 and 5 .*nonbond_params"),
        (NBFIX | {"1 2 yes": "1 3 yes"}, "atoms 1 and 4 .*nonbond_params"),
        ({"0.3 15.0": "0.3 15.0 CE 0.0 15.0"}, "atoms . has a B state"),
        ({"1 2 1\n": "1 2 1 0.15 2e5 0.16 2e5\n"}, "bonds . has a B state"),
        ({"1 2 3 4 9": "1 2 3 4 9 0 2 3 0 0 3"}, "dihedrals . has a B state"),
        ({"1 2 1\n": "1 2 1 0.16\n"}, "needs 2 parameters"),
        ({"; types": "X CE CE X 9 0 1.0 1\nX CM CM X 9 0 2.0 3"}, "other . dihedraltypes"),
        ({"X CM CM X": "CE CM CM X 9 0 5.0 3\nX CM CM X"}, "other . dihedraltypes"),
        ({"CM CM CM 1 110 400": "CM CM CM 1 110 400\nCM CM CM 2 110 50"}, "angletypes .*2 3 4"),
        ({"CM CM 1 0.15 2e5": "CM CM 1 0.15 2e5\nCM CE 1 0.16 2e5"}, "bondtypes .*1 2"),
        ({"0.5 0.8": "0.5 0.8 9"}, "repulsion power"),
        ({"; types": "[ defaults ]\n1 2 yes 1 1"}, "defaults . is given twice"),
        ({"0 A 0.30": "0 S 0.30"}, "CE is a shell"),
        ({"; types": "[ moleculetype ]\nchain 3"}, "chain is defined twice"),
        ({"; terms": '# include "more.itp"'}, "skips `# include"),
        ({"; types": "#define A\n#ifdef B\n#undef A\n#endif"}, "inactive branch"),
        ({"; types": " #define b_1 0.15 2e5", "1 2 3 1": "1 2 3 1 b_1"}, "b_1.*indentation"),
    ],
)
def test_what_openmm_would_misread_is_refused(changes, cause, tmp_path):
    with pytest.raises(ValueError, match=f"chain.top: .*{cause}"):
        load(tmp_path, changes).prepare()


def test_an_included_file_is_named(tmp_path):
    (tmp_path / "posre.itp").write_text(RESTRAINT)
    with pytest.raises(ff.InputError, match=r"posre.itp: . position_restraints"):
        load(tmp_path, {"; terms": '#include "posre.itp"'}).prepare()


def test_an_include_that_the_two_programs_find_in_different_folders(tmp_path):
    (tmp_path / "ff").mkdir()
    (tmp_path / "ff/all.itp").write_text('#include "more.itp"')
    (tmp_path / "ff/more.itp").write_text("[ pairtypes ]\nCE CM 1 0.25 0.9")
    (tmp_path / "more.itp").write_text("; empty")
    with pytest.raises(ff.InputError, match="Rename one"):
        load(tmp_path, {"; types": '#include "ff/all.itp"'}).prepare()


@pytest.mark.parametrize(
    "use",
    [
        energy,
        lambda molecule: ff.train(molecule, steps=1, device="cpu"),
        lambda molecule: ff.local_mcmc(molecule, draws=400, device="cpu"),
    ],
)
def test_python_users_are_refused_too(use, tmp_path):
    with pytest.raises(ff.InputError, match=r"missing from . pairs"):
        use(load(tmp_path, {PAIRS: ""}))
