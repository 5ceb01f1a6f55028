"""Stopping, damaging, moving and extending runs."""

import itertools
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from helpers import ROOT, assert_agrees, free_field, numbers, slow, started

import fieldflow as ff
from fieldflow.pipeline.supervisor import Supervisor
from fieldflow.samplers import recorder

CONFIG = """
system: {kind: phi4, shape: [4, 4], convention: standard, m2: 1, lambda: 0, h: 0.05}
device: cpu
checkpoint_seconds: 0.1
train: {steps: 160}
sample:
  draws: 12000
  methods: [neural_is, flow_mcmc, neutra_mcmc, local_mcmc]
  neutra_mcmc: {chains: 64}
  local_mcmc: {chains: 64, kernel: mala}
"""
SHORT = ["train.steps=20", "sample={draws: 3000, methods: [neural_is, flow_mcmc]}"]
EVERY_METHOD = "sample.methods=[neural_is, flow_mcmc, neutra_mcmc, annealed, local_mcmc]"
COMMAND = [sys.executable, "-m", "fieldflow"]
EXACT = free_field((4, 4), 1, 0.05)


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "free.yaml").write_text(CONFIG)
    return path


@pytest.fixture
def finished(config, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "CHUNK_BYTES", 100_000)
    return ff.run(config, tmp_path / "run", [*SHORT, "checkpoint_seconds=1e-6"], quiet=True).folder


@pytest.mark.slow
def test_a_run_that_is_terminated_killed_twice_and_moved_ends_like_an_unbroken_one(config):
    whole, first, moved = (config.with_name(name) for name in ("whole", "first", "déjà là"))
    child = started([*COMMAND, "run", config, "--out", first], first / "checkpoints/train.npz")
    with pytest.raises(ff.InputError, match="another process"):
        ff.resume(first)
    child.terminate()
    assert child.wait() == 75
    assert "received SIGTERM, with train at" in child.stderr.read()
    for stage in ("train", "neutra_mcmc"):
        child = started([*COMMAND, "resume", first], first / f"checkpoints/{stage}.npz")
        child.kill()
        assert child.wait() == -signal.SIGKILL
    assert not (first / "results.json").exists()
    assert "Not finished" in ff.write_report(first).read_text()
    first.rename(moved)
    subprocess.run([*COMMAND, "resume", moved], check=True)
    ff.run(config, whole, quiet=True)
    assert numbers(moved) == numbers(whole)
    steps = [row["step"] for row in ff.load_run(moved).metrics if row["stage"] == "train"]
    assert steps == sorted(steps)


@pytest.mark.long
@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_other_signals_stop_a_run_too(name, config):
    out = config.with_name("run")
    command = [*COMMAND, "run", config, "--out", out, "--set", "train.steps=100000"]
    child = started(command, out / "checkpoints/train.npz")
    child.send_signal(getattr(signal, name))
    assert child.wait() == 75
    assert name in ff.load_run(out).status


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (None, ["train.steps=12", "sample.draws=3000", "sample.errors.log_z=0.001", EVERY_METHOD]),
        slow(
            ROOT / "configs/alanine_dipeptide.yaml",
            ["train.steps=12", "sample={draws: 4000, methods: [neural_is]}", "device=cpu"],
        ),
    ],
    ids=["lattice", "molecule"],
)
def test_stops_in_every_stage_change_nothing(source, changes, config, monkeypatch):
    monkeypatch.setattr(recorder, "CHUNK_BYTES", 100_000)
    whole, broken = config.with_name("whole"), config.with_name("broken")
    ff.run(source or config, whole, changes, quiet=True)
    looks = itertools.count(1)
    monkeypatch.setattr(Supervisor, "_alarms", lambda _: (15 * (next(looks) % 9 == 0), False))
    with pytest.raises(ff.Stopped):
        ff.run(source or config, broken, changes, quiet=True)
    while ff.load_run(broken).status != "finished":
        with suppress(ff.Stopped):
            ff.resume(broken, quiet=True)
    assert len(ff.load_run(broken).attempts) > 1
    assert numbers(broken) == numbers(whole)
    for ours, theirs in zip(
        *(ff.load_run(f).samples.values() for f in (whole, broken)), strict=True
    ):
        assert np.array_equal(ours.configurations, theirs.configurations)


@pytest.mark.long
def test_the_time_limit_stops_a_run_but_lets_it_advance(config):
    with pytest.raises(ff.Stopped, match="wall_seconds"):
        ff.run(config, out := config.with_name("run"), [*SHORT, "wall_seconds=1e-3"], quiet=True)
    assert ff.load_run(out).metrics[0]["step"] == 0
    assert ff.resume(out, ["wall_seconds=null"], quiet=True).flow.steps == 20


@pytest.mark.long
@pytest.mark.parametrize(
    "files",
    [
        ["checkpoints/flow_mcmc.npz"],
        ["checkpoints/flow_mcmc.npz", "checkpoints/flow_mcmc.previous.npz"],
        ["samples/flow_mcmc/000001.npz", "flow.safetensors"],
    ],
)
@pytest.mark.parametrize("how", ["torn", "flipped"])
def test_damage_is_found_and_made_good(files, how, finished, capsys):
    before = numbers(finished)
    for file in files:
        data = bytearray((finished / file).read_bytes())
        data[-300 if file.startswith("flow") else len(data) // 2] ^= 1
        (finished / file).write_bytes(data[: len(data) // 2] if how == "torn" else data)
    ff.resume(finished, quiet=True)
    assert "is damaged" in capsys.readouterr().err
    assert numbers(finished) == before


@pytest.mark.long
def test_a_full_disk_stops_the_run_and_loses_nothing(config):
    whole, out = config.with_name("whole"), config.with_name("run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(ff.Stopped, match="cannot be written"):
            ff.run(config, out, SHORT, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(out.rglob("*.partial"))
    ff.resume(out, quiet=True)
    ff.run(config, whole, SHORT, quiet=True)
    assert numbers(out) == numbers(whole)


@pytest.mark.long
def test_a_finished_run_extends_to_more_draws_and_methods(finished):
    before = ff.load_run(finished).samples["flow_mcmc"].series["magnetization"]
    more = ["sample.draws=40000", "sample.methods=[neural_is, flow_mcmc, local_mcmc]"]
    more += ["sample.local_mcmc={chains: 160, kernel: mala}"]
    results = ff.resume(finished, more, quiet=True)
    after = ff.load_run(finished).samples["flow_mcmc"].series["magnetization"]
    assert after.shape == (16, 2500)
    assert np.array_equal(after[:, : before.shape[1]], before)
    for method in results.methods.values():
        assert method.draws == 40_000
        assert_agrees(method.estimates["magnetization"], EXACT["magnetization"], within=0.005)


def test_a_stopped_run_can_be_cut_short(config):
    with pytest.raises(ff.Stopped):
        changes = ["train.steps=0", "sample={draws: 1e8, methods: neural_is}", "wall_seconds=1e-3"]
        changes += ["compile=false"]
        ff.run(config, out := config.with_name("run"), changes, quiet=True)
    results = ff.resume(out, ["sample.draws=20000", "wall_seconds=null"], quiet=True)
    assert results.methods["neural_is"].draws == 20_000


@pytest.mark.long
def test_draws_that_have_no_checkpoint_are_set_aside_and_a_strangers_folder_is_refused(finished):
    chunk = (finished / "samples/neural_is/000000.npz").read_bytes()
    shutil.rmtree(finished / "checkpoints")
    ff.resume(finished, quiet=True)
    assert (finished / "set-aside/1/samples/neural_is/000000.npz").read_bytes() == chunk
    shutil.copy(finished / "config.yaml", finished.parent)
    with pytest.raises(ff.InputError, match="not a run folder"):
        ff.resume(finished.parent)


@pytest.mark.long
def test_changed_physics_is_refused(finished):
    text = (finished / "config.yaml").read_text()
    changes = ("system.m2=2", "seed=1", "precision=float64", "sample.flow_mcmc.move=isir")
    for change in (*changes, "train.steps=50"):
        with pytest.raises(ff.InputError, match=change.partition("=")[0]):
            ff.resume(finished, [change])
    assert (finished / "config.yaml").read_text() == text
    (finished / "config.yaml").write_text(text.replace("h: 0.05", "h: 0.5"))
    with pytest.raises(ff.InputError, match=r"system\.h: is 0\.5, but the run was made with 0\.05"):
        ff.resume(finished)


@pytest.mark.slow
def test_a_molecule_run_holds_its_inputs_with_their_includes(tmp_path):
    source, out = tmp_path / "source", tmp_path / "run"
    (source / "fields").mkdir(parents=True)
    shutil.copy(ROOT / "systems/alanine_dipeptide/structure.pdb", source)
    for name, included in (("mine.xml", "fields/inner.xml"), ("fields/inner.xml", "amber96.xml")):
        (source / name).write_text(f'<ForceField><Include file="{included}"/></ForceField>')
    (source / "run.yaml").write_text(
        "system: {kind: molecule, structure: structure.pdb, force_field: mine.xml, "
        "temperature: 300}\nwall_seconds: 1e-3"
    )
    with pytest.raises(ff.Stopped):
        ff.run(source / "run.yaml", out, quiet=True)
    shutil.rmtree(source)
    with pytest.raises(ff.Stopped):
        ff.resume(out := out.rename(tmp_path / "moved"), quiet=True)
    assert str(tmp_path) not in (out / "config.yaml").read_text()
    inner = out / "inputs/fields/inner.xml"
    inner.write_text(inner.read_text().replace("<Include", "<Script>1 / 0</Script><Include"))
    with pytest.raises(ff.InputError, match="may hold Python code"):
        ff.load_run(out)
    inner.write_text(inner.read_text().replace("1 / 0", "pass"))
    with pytest.raises(ff.InputError, match=r"inner\.xml: has changed"):
        ff.resume(out)


@pytest.mark.long
def test_a_run_to_a_precision(config):
    goals = [*SHORT, "sample.errors={magnetization: 0.001}"]
    results = ff.run(config, config.with_name("met"), goals, quiet=True)
    assert results.complete
    assert_agrees(results.estimates["magnetization"], EXACT["magnetization"], within=0.001)
    assert results.estimates["magnetization"].error > 0.0008, "it should not overshoot far"
    capped = ff.run(config, config.with_name("capped"), [*goals, "sample.max_draws=5000"], True)
    assert not capped.complete
    assert "did not reach" in capped.notes[0]


@pytest.mark.long
@pytest.mark.parametrize(("budget", "steps"), [("train=null", 0), ("train.steps=5", 5)])
def test_a_run_starts_from_a_trained_flow(budget, steps, finished, config):
    changes = [*SHORT, budget, "flow=run/flow.safetensors"]
    results = ff.run(config, config.with_name("again"), changes, quiet=True)
    assert results.flow.steps == steps
    assert_agrees(results.estimates["log_z"], EXACT["log_z"], within=0.01)
    shutil.rmtree(finished)
    assert ff.resume(results.folder, quiet=True).estimates == results.estimates
