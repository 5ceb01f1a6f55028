import csv
import itertools
from contextlib import suppress

import pytest
from helpers import assert_agrees, free_field

import fieldflow as ff
from fieldflow.pipeline.supervisor import Supervisor

CONFIG = """
system: {kind: phi4, convention: standard, lambda: 0}
scan: {shape: [[2, 2], [4, 3]], m2: [1, 1.5]}
train: {steps: 8}
sample: {methods: neural_is, draws: 5000}
estimates: [log_z, correlation_length]
"""


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "scan.yaml").write_text(CONFIG)
    return path


@pytest.mark.long
def test_a_scan_stops_moves_extends_and_gives_one_table(config, tmp_path, monkeypatch):
    looks, out = itertools.count(1), tmp_path / "moved"
    monkeypatch.setattr(Supervisor, "_alarms", lambda _: (15 * (next(looks) in (5, 30)), False))
    with pytest.raises(ff.Stopped, match=r"resume .*first$"):
        ff.run(config, tmp_path / "first", quiet=True)
    (tmp_path / "first").rename(out)
    with suppress(ff.Stopped):
        ff.resume(out, quiet=True)
    assert 1 < len(ff.load_run(out).scan.points) < 4
    with pytest.raises(ff.InputError, match=r"scan\.m2"):
        ff.resume(out, ["scan.m2=[1, 2]"])
    results = ff.resume(out, ["sample.draws=20000"])

    assert results.complete
    assert {point.methods["neural_is"].draws for _, point in results.points} == {20_000}
    rows = list(csv.DictReader((out / "scan.csv").read_text().splitlines()))
    assert [row["shape"] for row in rows] == ["2x2", "2x2", "4x3", "4x3"]
    for row in rows:
        exact = free_field(map(int, row["shape"].split("x")), float(row["m2"]))["log_z"]
        found = ff.Estimate(float(row["log_z"]), float(row["log_z_error"]))
        assert_agrees(found, exact, within=0.003)
    for point, neighbour in (("002", "001"), ("003", "001"), ("004", "003")):
        start = (out / "points" / point / "inputs/starting_flow.safetensors").read_bytes()
        assert start == (out / "points" / neighbour / "flow.safetensors").read_bytes()
    assert "data:image/png" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("scan.m2=[1, -1]", "at .*-1.*normalised"),
        ("scan.mass=[1]", "mass"),
        ("scan.m2=[]", "m2"),
        ("scan.m2=[1, heavy]", r"scan\.m2: should be a valid number.*heavy"),
        ("scan.convention=[standard, mine]", r"scan\.convention: should be .*mine"),
        ("scan.conventon=[standard]", "Did you mean convention"),
        ("scan.kind=[phi4, funnel]", "cannot be scanned"),
        (f"scan.m2={list(range(1, 501))}", "1,000 points is beyond the limit of 999"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_point_is_refused_before_any_is_run(config, change, message):
    with pytest.raises(ff.InputError, match=message):
        ff.load_config(config, [change])


@pytest.mark.long
def test_a_run_writes_its_curves_and_effective_potential(config, tmp_path):
    changes = ["scan={}", "system.shape=[4, 3]", "system.m2=1", "effective_potential.steps=30"]
    results = ff.run(config, tmp_path / "run", changes, quiet=True)
    assert results.complete
    potential = (results.folder / "effective_potential.csv").read_text().splitlines()
    for row in csv.DictReader(potential):
        assert float(row["potential"]) == pytest.approx(float(row["m"]) ** 2 / 2, abs=1e-4)
    assert len((results.folder / "curves/neural_is/correlator.csv").read_text().splitlines()) == 4
    assert "Constrained effective potential" in ff.write_report(results.folder).read_text()
