"""Run folders of format 1, written by release 0.1.0. Never regenerate them."""

import json
from pathlib import Path

import pytest
import torch
from helpers import seeded

import fieldflow as ff

FOLDERS = sorted((Path(__file__).parent / "fixtures" / "format_1").iterdir())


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
