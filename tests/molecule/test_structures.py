"""Structure files as other programs save them."""

from types import SimpleNamespace

import mdtraj
import numpy as np
import pytest
import torch
from helpers import ROOT, seeded
from molecule import test_misread_gromacs
from molecule.test_input import A14, AMBER, OWN, atom_lines, load, needs_shared
from openmm import app

import fieldflow as ff
from fieldflow.molecule.structures import read_structure

TETRAPEPTIDE = ROOT / "systems/alanine_tetrapeptide/structure.pdb"


@pytest.mark.parametrize("ending", ["\n\n", "\r\n \r\n\r\n"])
def test_a_gro_file_that_ends_in_blank_lines(ending, tmp_path):
    path = test_misread_gromacs.write(tmp_path, {})["structure"]
    clean = read_structure(path)
    path.write_bytes(path.read_bytes() + ending.encode())
    assert np.array_equal(read_structure(path).positions, clean.positions)
    assert read_structure(path).names == clean.names


@pytest.mark.parametrize("writer", ["save_netcdfrst", "save_amberrst7"])
@pytest.mark.parametrize("ending", ["ncrst", "rst", "restrt"])
def test_amber_restart_files(writer, ending, tmp_path):
    getattr(mdtraj.load(OWN), writer)(str(path := tmp_path / f"peptide.{ending}"))
    positions = read_structure(path).positions
    assert positions.dtype == np.float64
    np.testing.assert_allclose(positions, read_structure(OWN).positions, atol=1e-6)


def hydrogens_last(folder, between=(), lines=None):
    """The file, and the place that each of its atoms has in the clean one."""
    lines = lines or atom_lines()
    heavy = [index for index, line in enumerate(lines) if line[76:78] != " H"]
    light = [index for index in range(len(lines)) if index not in heavy]
    listed = [*(lines[i] for i in heavy), *between, *(lines[i] for i in light)]
    (folder / "last.pdb").write_text("\n".join(listed))
    return folder / "last.pdb", heavy + light


def observed(molecule, positions):
    points = molecule.system.space.points(positions)
    return molecule.system.observables.measure(points, molecule.log_prob(points))


def shaken(molecule):
    noise = torch.randn(8, molecule.dim, dtype=torch.float64, generator=seeded())
    return molecule.system.space.configurations(
        molecule.system.kernels.preconditioner()(noise)[0].detach()
    )


def write_frames(molecule, path):
    """From a stand-in for samples, since only the files matter here."""
    kept = SimpleNamespace(draws=8, weights=np.ones(8), configurations=shaken(molecule)[None])
    samples = SimpleNamespace(system=molecule.system, fault=None, kept=kept)
    ff.write_trajectory(samples, path, resample=False)


@pytest.mark.long
@pytest.mark.parametrize("between", [[], ["TER"]])
def test_hydrogens_last_are_counted_as_in_the_file(between, tmp_path):
    path, order = hydrogens_last(tmp_path, between)
    by_name = {"named": {"distance": ["resSeq 1 and name O", "resid 2 and name H"]}}
    clean = load(**A14, variables=by_name | {"counted": {"distance": ["index 5", "index 17"]}})
    counted = {"distance": [f"index {order.index(atom)}" for atom in (5, 17)]}
    last = load(path, **A14, variables=by_name | {"counted": counted})
    for row in ("system", "energy", "stereocentres", "isomers"):
        assert last.describe()[row] == clean.describe()[row]

    positions = shaken(clean)
    torch.testing.assert_close(last.energy(positions[:, order]), clean.energy(positions))
    expected = observed(clean, positions)
    for name in [name for name in expected if name.startswith("torsion")]:
        first, second = sorted(order.index(int(n) - 1) + 1 for n in name.split("_")[1:])
        expected[f"renamed_{first}_{second}"] = expected.pop(name)
    found = observed(last, positions[:, order])
    torch.testing.assert_close(
        {name.replace("torsion", "renamed"): value for name, value in found.items()}, expected
    )


@pytest.mark.parametrize("ending", ["dcd", "pdb"])
def test_trajectories_fit_a_file_with_hydrogens_last(ending, tmp_path):
    path, _ = hydrogens_last(tmp_path)
    molecule = load(path, **A14)
    write_frames(molecule, out := tmp_path / f"out.{ending}")
    own, written = mdtraj.load(path), mdtraj.load(tmp_path / "out.topology.pdb")
    assert list(map(str, written.top.atoms)) == list(map(str, own.top.atoms))
    np.testing.assert_allclose(written.xyz, own.xyz, atol=1e-6)
    bond = [[own.top.select(f"resSeq 2 and name {name}")[0] for name in ("CA", "HA")]]
    lengths = mdtraj.compute_distances(mdtraj.load(out, top=path), bond)
    np.testing.assert_allclose(lengths, 0.109, atol=0.02)
    again = molecule.energy(torch.tensor(molecule.configurations_in(out)).double())
    torch.testing.assert_close(again, molecule.energy(shaken(molecule)), rtol=0, atol=1)


@pytest.mark.long
def test_some_hydrogens_last_and_the_rest_missing(tmp_path):
    lines = [line for line in atom_lines() if line[12:14] != " H" or line[12:16] == " H  "]
    molecule = load(hydrogens_last(tmp_path, lines=lines)[0], **A14)
    assert molecule.describe()["added"].startswith("10 hydrogens")
    (tmp_path / "clean.pdb").write_text("\n".join(lines))
    assert molecule.describe()["energy"] == load(tmp_path / "clean.pdb", **A14).describe()["energy"]


def test_two_molecules_with_the_same_numbers_and_hydrogens_last(tmp_path):
    path, _ = hydrogens_last(tmp_path)
    path.write_text("\nTER\n".join([path.read_text()] * 2))
    with pytest.raises(ValueError, match="several molecules"):
        load(path, **A14)


def with_insertion_codes(source, folder, numbers):
    def renumbered(line):
        is_atom = line.startswith(("ATOM", "HETATM"))
        return line[:22] + numbers[int(line[22:26]) - 1] + line[27:] if is_atom else line

    (folder / "coded.pdb").write_text("\n".join(map(renumbered, source.read_text().splitlines())))
    return folder / "coded.pdb"


@pytest.fixture
def coded(tmp_path):
    return with_insertion_codes(
        TETRAPEPTIDE, tmp_path, ["  51 ", "  52 ", "  52A", "  52B", "  53 "]
    )


@pytest.mark.long
def test_insertion_codes_in_labels_and_selections(coded):
    def ends(*numbers):
        return {"d": {"angle": [f"resSeq {number} and name CA" for number in numbers]}}

    molecule = load(coded, **A14, variables=ends("52", "52B", "52A"))
    assert "ALA52:CA (L), ALA52A:CA (L), ALA52B:CA (L)" in molecule.describe()["stereocentres"]
    clean = load(TETRAPEPTIDE, **A14, variables=ends(2, 4, 3))
    positions = torch.tensor(clean.model.positions)[None]
    found, expected = observed(molecule, positions), observed(clean, positions)
    assert (found["d"], found["phi_52A"]) == (expected["d"], expected["phi_3"])
    with pytest.raises(ValueError, match="52C and name CA' selects 0 atoms"):
        load(coded, **A14, variables=ends("52C", "52B", "52A"))


def test_insertion_codes_in_a_refusal(coded):
    lines = [line for line in coded.read_text().splitlines() if " CB  ALA A  52A" not in line]
    coded.write_text("\n".join(line for line in lines if line[76:78] != " H"))
    with pytest.raises(ValueError, match="no template for ALA52A,"):
        load(coded, **A14)


def test_insertion_codes_in_trajectories(coded, tmp_path):
    write_frames(load(coded, **A14), tmp_path / "out.pdb")
    for name, frames in [("out.pdb", 8), ("out.topology.pdb", 1)]:
        pdb = app.PDBFile(str(tmp_path / name))
        numbers = [r.id + r.insertionCode.strip() for r in pdb.topology.residues()]
        assert (numbers, pdb.getNumFrames()) == (["51", "52", "52A", "52B", "53"], frames)


@needs_shared
def test_insertion_codes_and_hydrogens_last_with_a_topology(tmp_path):
    path = with_insertion_codes(OWN, tmp_path, ["  52 ", "  52A", "  52B"])
    lines = [line for line in path.read_text().splitlines() if line.startswith(("ATOM", "HETATM"))]
    molecule = load(hydrogens_last(tmp_path, lines=lines)[0], **AMBER)
    assert molecule.describe()["energy"] == load(**AMBER).describe()["energy"]
    assert "phi_52A" in molecule.mechanics.torsions
