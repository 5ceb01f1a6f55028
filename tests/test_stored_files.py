"""Run folders and flows of format 1, from releases 0.1.0 and 0.2.0. Never regenerate them."""

import json
import shutil
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_agrees, catalogue, free_field, seeded, starts

import fieldflow as ff
from fieldflow.core.ranks import ALONE
from fieldflow.core.runtime import CPU
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import restore, snapshot
from fieldflow.molecule.coordinates import Coordinates
from fieldflow.pipeline.checkpoints import Checkpoint
from fieldflow.samplers.recorder import Request
from fieldflow.samplers.starts import ChainStart
from fieldflow.training.fitting import Fitting

FIXTURES = Path(__file__).parent / "fixtures"
FOLDERS = sorted((FIXTURES / "format_1").iterdir())
LOG_PROBS = json.loads((FIXTURES / "format_1_flows/log_prob.json").read_text())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_flow_still_fits_its_system(folder):
    system = ff.load_config(folder / "config.yaml").system
    flow = ff.load_flow(folder / "flow.safetensors")
    results = json.loads((folder / "results.json").read_text())
    assert flow.record.ess == results["flow"]["ess"]

    with torch.no_grad():
        points, log_q = flow.sample(10_000, seeded())
    log_weight = system.log_prob(points) - log_q
    assert 1 / (10_000 * log_weight.softmax(0).square().sum()) > 0.8 * flow.record.ess
    stored = results["estimates"]["log_z"]
    found = ff.neural_is(system, flow, draws=20_000).estimate("log_z")
    assert abs(found.deviation(stored["value"], stored["error"])) < 4
    assert found.error < 0.01


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_folder_with_no_draws_reports_and_extends(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "run")
    before, stored = (folder / "results.json").read_text(), ff.load_run(folder).results
    assert str(stored.estimates["log_z"]) in ff.write_report(folder).read_text()
    again = ff.resume(folder, ["sample.methods=neural_is"], quiet=True).estimates["log_z"]
    assert_agrees(again, *astuple(stored.estimates["log_z"])[:2], within=0.01)
    assert (folder / "set-aside/1/results.json").read_text() == before


@pytest.mark.parametrize("name", LOG_PROBS)
def test_a_stored_flow_keeps_its_density(name):
    flow = ff.load_flow(FIXTURES / f"format_1_flows/{name}.safetensors")
    points = torch.arange(3.0 * flow.dim).view(3, -1).sin() / 2
    assert flow.log_prob(points).tolist() == pytest.approx(LOG_PROBS[name], rel=1e-4)


def test_stored_draws_give_the_stored_results():
    run = ff.load_run(FIXTURES / "format_1_runs/finished")
    assert len(run.samples) == 6
    for method, samples in run.samples.items():
        assert samples.kept.configurations.shape[2:] == (2, 2)
        stored = run.results.methods[method].estimates["magnetization"]
        if not stored.reason:
            assert samples.estimate("magnetization").value == pytest.approx(stored.value)


@pytest.mark.parametrize("name", ["stopped", "finished"])
def test_stored_checkpoints_resume(name, tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "format_1_runs" / name, tmp_path / "run")
    results = ff.resume(folder, ["sample.draws=6000"], quiet=True)
    assert capsys.readouterr().err == "", "nothing should be found damaged"
    assert results.flow.steps == 30
    exact = free_field((2, 2), 1, 0.2)["magnetization"]
    for method in results.methods.values():
        assert_agrees(method.estimates["magnetization"], exact, within=0.03)


@pytest.fixture
def other_rounding(monkeypatch):
    """Once called, planar atoms relax to the other one of pi and -pi."""
    build = Coordinates.__init__

    def flipped(self, *arguments):
        build(self, *arguments)
        planar = self.reference.abs() > 3
        turns = self.turns_towards(self.reference - 2 * torch.pi * self.reference.sign() * planar)
        vars(self).update(vars(self.shifted(turns)))

    return lambda: monkeypatch.setattr(Coordinates, "__init__", flipped)


def test_a_molecule_flow_outlives_a_change_of_rounding(other_rounding):
    before = catalogue("alanine_dipeptide_vacuum")
    flow = ff.train(before, steps=1, device="cpu")
    other_rounding()
    after = before.model_copy()
    assert after.log_prob(flow.sample(10)[0]).isneginf().all(), "the ranges should have moved"
    ours, theirs = (ff.neural_is(s, flow, draws=500).log_weight for s in (after, before))
    np.testing.assert_allclose(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["neural_is", "local_mcmc"])
def test_a_molecule_checkpoint_outlives_a_change_of_rounding(method, other_rounding, tmp_path):
    sample = f"sample={{methods: {method}, draws: 400, local_mcmc: {{kernel: mala}}}}"
    changes = ["train.steps=8", sample, "wall_seconds=1e-6"]
    with pytest.raises(ff.Stopped):
        ff.run(ROOT / "configs/alanine_dipeptide.yaml", tmp_path, changes, quiet=True)
    other_rounding()
    results = ff.resume(tmp_path, ["wall_seconds=1e6"], quiet=True)
    assert results.flow is None or results.flow.skipped_steps == 0
    energy = ff.load_run(tmp_path).samples[method].series["energy"]
    assert np.isfinite(energy).mean() > 0.9
    assert len(np.unique(energy)) > 100


@pytest.mark.slow
def test_a_fit_outlives_a_change_of_rounding(other_rounding):
    before = catalogue("alanine_dipeptide_vacuum")
    data = before.system.space.configurations(starts(before, 40))

    def fitting(system, weights):
        return Fitting(Setup.of(system, 0, "cpu", "auto").matching(weights), data, None, 5, 0.02)

    stored = snapshot(fitting(before, {}))
    other_rounding()
    unmatched, resumed = (
        restore(fitting(before.model_copy(), weights), [stored], ALONE, CPU)
        for weights in ({}, Checkpoint(0, "cpu", [stored]).weights)
    )
    assert unmatched.flow.log_prob(unmatched.points).max() < -100, "the ranges should have moved"
    assert resumed.flow.log_prob(resumed.points).median() > 0


@pytest.mark.parametrize(
    ("stored", "kernel"), [({}, "dynamics"), ({"recorder": {"chains": 16}}, "hmc")]
)
def test_a_molecules_chains_from_release_0_4_0_go_on_with_hmc(stored, kernel):
    """That release did not store which kernel `auto` meant, and HMC's step suits no other."""
    setup = Setup.of(catalogue("alanine_dipeptide_vacuum"), 0, "cpu", "auto")
    assert ChainStart(setup, None, Request(100, stored=stored), seeded()).usual == kernel
