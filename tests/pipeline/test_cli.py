import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_agrees, free_field
from typer.testing import CliRunner

import fieldflow as ff
from fieldflow.cli import app

CONFIG = """
system: {kind: phi4, shape: [3, 2], convention: standard, m2: 1, lambda: 0}
train: {steps: 40}
sample: {draws: 8000}
"""


@pytest.fixture
def fieldflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("free.yaml").write_text(CONFIG)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.long
def test_run_writes_the_documented_folder(fieldflow):
    outcome = fieldflow("run", "free.yaml", "--out", "[bold]out")
    assert outcome.exit_code == 0
    assert "susceptibility" in outcome.stdout
    assert "[bold]out" in outcome.stdout
    folder = Path("[bold]out")
    results = json.loads((folder / "results.json").read_text())
    assert results["format"] == 1
    assert {"ess", "train_seconds", "target_evaluations"} <= set(results["flow"])
    assert list(results["methods"]) == ["neural_is", "flow_mcmc", "neutra_mcmc"]
    assert results["methods"]["flow_mcmc"]["draws"] == 8000
    assert 0.8 < results["methods"]["flow_mcmc"]["acceptance"] <= 1
    for name, exact in free_field((3, 2), 1).items():
        answer = results["estimates"][name]
        assert answer["value"] == results["methods"][answer["method"]]["estimates"][name]["value"]
        assert_agrees(ff.Estimate(answer["value"], answer["error"]), exact, within=0.01)
    assert ff.load_config(folder / "config.yaml") == ff.load_config("free.yaml")
    assert ff.load_flow(folder / "flow.safetensors").record.steps == 40


@pytest.mark.long
def test_withheld_answers_exit_with_3_and_no_folder_is_overwritten(fieldflow):
    few = ("run", "free.yaml", "--set", "sample.draws=20", "--set", "train.steps=1")
    outcome = fieldflow(*few)
    assert outcome.exit_code == 3
    assert "Take more draws" in outcome.stdout
    written = Path("runs/free/results.json").read_text()
    answer = json.loads(written)["estimates"]["log_z"]
    assert (answer["value"], answer["error"]) == (None, None)
    assert "effective draws" in answer["reason"]

    for taken in ("runs/free", "free.yaml"):
        refused = fieldflow(*few, "--out", taken)
        assert refused.exit_code == 2
        assert "already exists" in refused.stderr
    fieldflow(*few)
    assert Path("runs/free-2/results.json").exists()
    assert Path("runs/free/results.json").read_text() == written


@pytest.mark.long
def test_a_run_with_no_flow(fieldflow):
    assert fieldflow("run", "free.yaml", "--set", "sample.methods=local_mcmc").exit_code == 0
    assert json.loads(Path("runs/free/results.json").read_text())["flow"] is None


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize("change", ["system.m2=-1", "device=cuda:99"])
def test_bad_input_exits_with_2_and_writes_nothing(fieldflow, command, change):
    outcome = fieldflow(command, "free.yaml", "--set", change)
    assert outcome.exit_code == 2
    assert change.partition("=")[0].rpartition(".")[2] in outcome.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("change", ["train.walkers=65536", "sample.neutra_mcmc.chains=65536"])
def test_what_cannot_fit_in_memory_is_refused_before_it_is_tried(fieldflow, change):
    outcome = fieldflow("run", "free.yaml", "--set", "system.shape=[512, 512]", "--set", change)
    assert outcome.exit_code == 2
    assert "would need about" in outcome.stderr
    assert not Path("runs").exists()


@pytest.mark.long
def test_check_as_a_module(fieldflow):
    command = [sys.executable, "-m", "fieldflow", "check", "free.yaml"]
    assert "J = 1, A = 2.5, B = 0" in subprocess.check_output(command, text=True)


def test_the_command_line_starts_without_torch():
    script = "import sys, fieldflow.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
