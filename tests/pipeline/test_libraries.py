"""Libraries, and scans over keys that are not numbers."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from helpers import ROOT, assert_agrees, free_field, numbers, started
from rdkit import Chem
from typer.testing import CliRunner

import fieldflow as ff
from fieldflow.cli import app
from fieldflow.pipeline import sharing
from fieldflow.pipeline.points import points_of
from fieldflow.pipeline.scan import Entry
from fieldflow.pipeline.scan_tables import print_scan
from fieldflow.pipeline.tasks import _stored_scan
from fieldflow.pipeline.worker import Worker

LIBRARY = """
system: {kind: molecule, structure: compounds.smi, temperature: 300}
train: {steps: 2, walkers: 16}
sample: {methods: neural_is, draws: 500, chains_if_missed: false}
estimates: energy
"""
FIELDS = """
system: {kind: phi4, shape: [2, 2], lambda: 0}
scan: {m2: [1, 1.5], convention: [standard, albergo]}
train: {steps: 8}
sample: {methods: neural_is, draws: 5000}
estimates: log_z
device: cpu
"""
DENSITIES = """
import os, signal

def raises(x):
    print("This must not disturb the worker's replies.", flush=True)
    raise KeyError("no such thing")

def crashes(x):
    os.kill(os.getpid(), signal.SIGKILL)
"""
FIELDFLOW = [sys.executable, "-m", "fieldflow"]


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def tasks(monkeypatch):
    """One worker that stays in this process, which saves its start-up. Lists the points begun."""
    begun = []

    class InProcess(Worker):
        def begin(self, task):
            begun.append(task.number + 1)

        def outcome(self, task):
            _stored_scan.cache_clear()  # a real worker lasts for only one command
            return task.carry_out()

    monkeypatch.setattr(sharing, "_workers", lambda *_: [InProcess(threads=1)])
    return begun


def listed(config, changes=()):
    return list(points_of(ff.load_config(config, changes), config.parent))


def table(folder):
    with (folder / "scan.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def sdf(*records):
    molecules = [(title, Chem.MolFromSmiles(smiles)) for title, smiles in records]
    return "".join(f"{title}{Chem.MolToMolBlock(m)}$$$$\n" for title, m in molecules)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffCCO ethyl alcohol\r\n\r\n# a note\r\nC#N\r\n", "ethyl alcohol=CCO;C#N=C#N"),
        ("CCO\rCC\r", "CCO=CCO;CC=CC"),
        ("SMILES Name\nCCO ethyl alcohol\nCC\tethane", "ethyl alcohol=CCO;ethane=CC"),
        ("CCO\tethanol\t46.07\n  OCCO  1,2-diol \n", "ethanol=CCO;1,2-diol=OCCO"),
        ("smiles\tmass\tname\nCCO\t46\tethanol\nCC\t30\t\n", "ethanol=CCO;CC=CC"),
        ("chembl_id\tcanonical_smiles\nCHEMBL545\tCCO\n\tCC\n", "CHEMBL545=CCO;CC=CC"),
        ("smiles zinc_id logp\nCCO ZINC1 -0.3\n", "ZINC1=CCO"),
        ('Name,SMILES\n"1,2-diol",OCCO\n,\n', "1,2-diol=OCCO"),
        ("smiles\nCCO\n", "CCO=CCO"),
        ("C[C@H](N)O |&1:1| one\nCCO,two\n", "one=C[C@H](N)O |&1:1|;two=CCO"),
        ("C a\nN a\nO a (2)\n", "a=C;a (3)=N;a (2)=O"),
    ],
)
def test_smiles_files_are_read_as_users_save_them(write, text, expected):
    write("compounds.smi", text)
    points = listed(write("run.yaml", LIBRARY))
    assert ";".join(f"{p.values['name']}={p.details['smiles']}" for p in points) == expected


@pytest.mark.parametrize(
    ("text", "change", "message"),
    [
        ("C\n" * 1000, "seed=0", "beyond the limit of 999 entries"),
        ("C\n" * 500, "scan.temperature=[300, 310]", "1,000 points is beyond the limit"),
        ("smiles name\n# none yet\n", "seed=0", "holds no SMILES"),
        ("CCO\n".encode("utf-16"), "seed=0", "Save it as UTF-8"),
        ("C\n", "system.structure=absent.smi", "absent.smi cannot be read"),
        ("C\n", "system.smiles=CC", "smiles: is set by the library"),
        ("C\n", "flow=flow.safetensors", "flow: belongs to one system"),
        ("C\n", "fit.samples=frames.npy", "fit: belongs to one system"),
        ("C\n", "system.temperature=-1", r"system\.temperature: should be greater"),
        ("C\n", "scan.force_field=[[mmff94s], [../absent.xml]]", "there is no file"),
        ("C\n", "scan.topology=[absent.prmtop]", r"absent\.prmtop: cannot be read"),
    ],
    ids=lambda text: str(text)[:20],
)
def test_what_would_spoil_every_point_is_refused_at_once(write, tmp_path, text, change, message):
    write("compounds.smi", text)
    with pytest.raises(ff.InputError, match=message):
        ff.run(write("run.yaml", LIBRARY), tmp_path / "out", [change])
    assert not (tmp_path / "out").exists()


def test_loading_builds_no_molecule_and_check_names_the_refused(write, monkeypatch):
    write("compounds.smi", "C1CC open ring\nC methane\nCC(N)O racemate\n[Na+].[Cl-] salt\n")
    config = write("run.yaml", LIBRARY)
    with monkeypatch.context() as patch:
        patch.delattr(ff.Molecule, "model")
        assert len(listed(config, ["scan.implicit_solvent=[vacuum, obc2]"])) == 8
    done = CliRunner().invoke(app, ["check", str(config)])
    assert done.exit_code == 3
    for words in ("unclosed ring", "not assigned", "salt or a mixture", "1 of 4 points would run"):
        assert words in " ".join(done.stdout.split())


def test_records_of_sdf_and_mol2_files_are_members(write, tmp_path):
    write("one.sdf", sdf(("alone", "C")) + "\n")
    text = sdf(("first", "C"), ("", "N"), ("last", "O")).removesuffix("$$$$\n")
    write("many.sdf", text.replace("\n", "\r\n"))
    write("many.mol2", "# Docked\n@<TRIPOS>MOLECULE\npose\n1 0\n@<TRIPOS>MOLECULE\n*****\n2 1\n")
    config = write("run.yaml", LIBRARY)
    points = listed(config, ["scan.structure=[many.sdf, one.sdf, many.mol2]"])
    names = [point.values["name"] for point in points]
    assert names == ["first", "record 2", "last", "one.sdf", "pose", "record 2 (2)"]
    texts = [point.choices[0][1].member.text for point in (*points[:3], points[4])]
    assert [Chem.MolToSmiles(Chem.MolFromMolBlock(text)) for text in texts[:3]] == ["C", "N", "O"]
    assert texts[3] == "@<TRIPOS>MOLECULE\npose\n1 0\n"
    assert ff.load_config(config, ["system.structure=one.sdf"]).scan == {}


def test_a_flow_is_carried_only_within_one_molecule(write):
    write("compounds.smi", "CCO ethanol\nCOC dimethyl ether\n")
    scan = "scan={temperature: [300, 320], implicit_solvent: [vacuum, obc2]}"
    points = listed(write("run.yaml", LIBRARY), [scan])
    starts = {p.name: p.neighbour.path.name for p in points if p.neighbour}
    assert starts == {"003": "001", "004": "002", "007": "005", "008": "006"}
    isomers = ["system.structure=null", "scan.smiles=[CCO, COC]", "flow=ethanol.safetensors"]
    with pytest.raises(ff.InputError, match="cannot serve every smiles"):
        listed(write("run.yaml", LIBRARY), isomers)


@pytest.mark.long
def test_a_bad_first_record_gets_a_row_and_the_rest_go_on(write, tmp_path, tasks):
    name = '=1+1, "[bold]<b>x'
    library = write("compounds.sdf", sdf((name, "[Na+].[Cl-]"), ("methane", "C")))
    config, out = write("run.yaml", LIBRARY.replace(".smi", ".sdf")), tmp_path / "out"
    done = CliRunner().invoke(app, ["run", str(config), "--out", str(out)])
    assert done.exit_code == 3, done.output
    bad, good = table(out)
    assert (bad["name"], bad["energy"], good["reason"]) == (f"'{name}", "", "")
    assert bad["reason"].startswith("structure: compounds.sdf, record 1: this is a salt")
    assert float(good["flow_ess"]) > 0.5
    first, second = json.loads((out / "results.json").read_text())["points"]
    assert (first["values"], first["reason"]) == ({"name": name}, bad["reason"])
    assert second["estimates"]["energy"]["value"] == float(good["energy"])
    assert name in done.stdout
    assert "this is a salt" in done.stdout
    page = (out / "report.html").read_text()
    assert "this is a salt" in page
    assert "&lt;b&gt;x" in page
    assert "<b>" not in page

    library.unlink()
    results = ff.resume(out.rename(tmp_path / "moved"), quiet=True)
    assert tasks == [1, 2, 1], "only the failed point is tried again"
    assert results.failures == [({"name": name}, bad["reason"])]
    assert table(tmp_path / "moved") == [bad, good]
    assert ff.load_run(tmp_path / "moved").scan.rows() == results.rows()


def test_scanned_files_are_copied_and_cannot_change(write, tmp_path, tasks):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        write(f"{name}/in.sdf", sdf((name, "[Na+].[Cl-]")))
    changes, out = ["scan.structure=[a/in.sdf, b/in.sdf]"], tmp_path / "out"
    results = ff.run(write("run.yaml", LIBRARY), out, changes)
    assert [values["structure"] for values, _ in results.failures] == ["a/in.sdf", "b/in.sdf"]
    assert "2 of 2 points have no results" in (out / "report.html").read_text()
    shutil.rmtree(tmp_path / "b")
    assert ff.resume(out, quiet=True).failures == results.failures
    write("out/inputs/b/in.sdf", sdf(("b", "C")))
    with pytest.raises(ff.InputError, match="has changed since the run began"):
        ff.resume(out)


@pytest.mark.long
def test_a_scan_over_names_stops_on_time_resumes_and_extends(write, tmp_path, tasks, capsys):
    config, out = write("run.yaml", FIELDS), tmp_path / "out"
    with pytest.raises(ff.Stopped, match=r"^reached wall_seconds.*0 of 4 points are done. Cont"):
        ff.run(config, out, ["wall_seconds=1e-3", "sample.draws=2000"], quiet=True)
    ff.resume(out, ["wall_seconds=null"], quiet=True)
    results = ff.resume(out, ["sample.draws=5000"], quiet=True)
    assert tasks == [1, 1, 2, 3, 4, 1, 2, 3, 4]
    assert results.complete
    for values, point in results.points[::2]:
        assert point.methods["neural_is"].draws == 5000
        exact = free_field((2, 2), values["m2"])["log_z"]
        assert_agrees(point.estimates["log_z"], exact, within=0.01)
    start = (out / "points/004/inputs/starting_flow.safetensors").read_bytes()
    assert start == (out / "points/002/flow.safetensors").read_bytes()
    assert not (out / "points/002/inputs").exists()

    point, own = results.entries[0].point, results.points[0][1]
    many = {f"share.state_{n}": ff.Estimate(0.5, 0.1) for n in range(1, 13)}
    own = replace(own, methods={"neural_is": replace(own.methods["neural_is"], estimates=many)})
    print_scan(wide := replace(results, entries=[Entry(point, own)]))
    wide.write_table()
    printed = capsys.readouterr().out
    assert [name for name in many if f"{name} " in printed] == list(many)[:3]
    assert "9 more numbered quantities are in scan.csv" in printed
    assert [name for name in table(out)[0] if name in many] == list(many)


@pytest.mark.long
def test_a_point_that_crashes_its_worker_costs_only_itself(write, tmp_path):
    write("densities.py", DENSITIES)
    functions = [f"densities.py:{name}" for name in ("crashes", "raises")]
    text = f"system: {{kind: python, dim: 1}}\nscan: {{log_prob: {functions}}}"
    from_other_tests = psutil.Process().children()
    results = ff.run(write("run.yaml", text), tmp_path / "out", quiet=True)
    reasons = {values["log_prob"]: reason for values, reason in results.failures}
    assert "killed by SIGKILL" in reasons["densities.py:crashes"]
    assert "no such thing" in reasons["densities.py:raises"]
    assert set(psutil.Process().children()) <= set(from_other_tests)


@pytest.mark.slow
def test_numbers_do_not_depend_on_workers_ranks_or_stops(write, tmp_path, monkeypatch):
    config = write("run.yaml", FIELDS.replace("steps: 8", "steps: 60"))
    alone, workers, ranks = (tmp_path / name for name in ("alone", "workers", "ranks"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert ff.run(config, alone, quiet=True).complete

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    run = [*FIELDFLOW, "run", config, "--out", workers]
    command = started(run, workers / "points/003/metrics.jsonl")
    children = psutil.Process(command.pid).children()
    assert len(children) == 2
    command.send_signal(signal.SIGTERM)
    assert command.wait() == 75
    assert "stopped: received SIGTERM" in command.stderr.read()
    assert not any(child.is_running() for child in children)

    command = started([*FIELDFLOW, "resume", workers], workers / "points/003/run.json")
    command.kill()
    command.communicate(timeout=60)  # it ends once the workers have closed standard error too
    subprocess.run([*FIELDFLOW, "resume", workers], check=True)
    assert numbers(workers) == numbers(alone)
    assert len(ff.load_run(workers / "points/001").attempts) == 1

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun += ["--local-addr=127.0.0.1", "-m", "fieldflow"]
    subprocess.run([*torchrun, "run", config, "--out", ranks], check=True)
    assert numbers(ranks) == numbers(alone)
