"""With default settings a run spends its draws where they pay, and takes more when it must."""

import pytest
from helpers import assert_agrees, free_field, reference

import fieldflow as ff
from fieldflow.pipeline import config as configs
from fieldflow.pipeline import rations

SYSTEM = "system: {kind: phi4, shape: [4, 4], convention: standard, m2: 1, lambda: 0, h: %g}\n"


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr(configs, "USUAL_DRAWS", 12_800)
    monkeypatch.setattr(rations, "CHAIN_LENGTHS", {"flow_mcmc": 150, "neutra_mcmc": 100})


def run(folder, text):
    (folder / "run.yaml").write_text(text)
    return ff.run(folder / "run.yaml", folder / "run", quiet=True)


def draws_of(results):
    return [results.methods[name].draws for name in ("neural_is", "flow_mcmc", "neutra_mcmc")]


@pytest.mark.long
def test_chains_beside_a_good_flow_are_short_until_draws_are_given(tmp_path):
    results = run(tmp_path, SYSTEM % 0.05 + "train: {steps: 40}")
    assert draws_of(results) == [12_800, 9600, 6400]
    for method in results.methods.values():
        exact = free_field((4, 4), 1, 0.05)["magnetization"]
        assert_agrees(method.estimates["magnetization"], exact, within=0.01)
    assert ff.resume(results.folder, quiet=True).estimates == results.estimates
    assert draws_of(ff.resume(results.folder, ["sample.draws=12800"], quiet=True)) == [12_800] * 3


@pytest.mark.long
def test_they_get_their_full_length_if_an_answer_is_withheld(tmp_path):
    """The field leaves the state minus as a far tail, which no sampler reaches."""
    results = run(tmp_path, SYSTEM % 2 + "train: {steps: 40}")
    assert results.estimates["delta_f.minus"].reason
    assert draws_of(results) == [12_800] * 3
    assert ff.resume(results.folder, quiet=True).estimates == results.estimates


@pytest.mark.slow
def test_clusters_come_before_annealing_for_a_flow_that_is_useless(tmp_path):
    system = "system: {kind: phi4, shape: [32, 32], convention: albergo, m2: -4, lambda: 4.572}\n"
    results = run(tmp_path, system + "train: {steps: 1}\nestimates: binder")
    assert "annealed" not in results.methods
    assert_agrees(results.estimates["binder"], *reference("lattice_32x32")["binder"], within=0.02)
