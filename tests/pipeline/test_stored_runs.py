"""Reading a run folder: the estimation API, exports and the report."""

import html.parser
import json
import shutil
import tracemalloc

import arviz_stats
import numpy as np
import pytest
import xarray
from helpers import assert_agrees, free_field

import fieldflow as ff

HOSTILE = "<script>alert(1)<b>&$x^$"
EXACT = free_field((3, 2), 1, 0.2)
CONFIG = """
system: {kind: phi4, shape: [3, 2], convention: standard, m2: 1, lambda: 0, h: 0.2}
train: {steps: 10}
sample: {draws: 32000, methods: [neural_is, flow_mcmc], configurations: 8000}
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("stored") / "free.yaml").write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def run(config):
    return ff.load_run(ff.run(config, config.with_name(HOSTILE), quiet=True).folder)


@pytest.mark.long
@pytest.mark.parametrize("method", ["neural_is", "flow_mcmc"])
def test_stored_samples_give_the_results_and_new_observables(run, method):
    samples = run.samples[method]
    assert samples.estimates() == run.results.methods[method].estimates
    measured = samples.measure(mean=lambda phi: phi.mean((1, 2)))
    assert measured.draws == 8000
    np.testing.assert_allclose(
        measured.series["mean"], samples.series["magnetization"][:, ::4], atol=1e-6
    )
    assert_agrees(measured.estimate("mean"), EXACT["magnetization"], within=0.01)


@pytest.mark.parametrize("method", ["neural_is", "flow_mcmc"])
def test_arviz_reads_the_export(run, method, tmp_path):
    samples = run.samples[method]
    samples.kept.to_netcdf(tmp_path / "draws.nc")
    with xarray.open_datatree(tmp_path / "draws.nc") as tree:
        assert tree.posterior["configuration"].shape[2:] == (3, 2)
        assert tree.posterior["magnetization"].dims == ("chain", "draw")
        error = float(arviz_stats.mcse(tree, var_names="magnetization")["magnetization"])
        mean = float(tree.posterior["magnetization"].mean())
    assert_agrees(ff.Estimate(mean, error), EXACT["magnetization"], within=0.01)
    assert error == pytest.approx(samples.kept.estimate("magnetization").error, rel=0.3)


def test_the_report_is_self_contained_and_keeps_text_as_text(run):
    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            text.append(data.strip())

    tags, links, text = [], [], []
    with (run.folder.path / "config.yaml").open("a") as file:
        file.write("# </pre><script>")
    Reader().feed(ff.write_report(run.folder.path).read_text())
    assert not {"script", "b"} & set(tags)
    assert HOSTILE in text
    assert len(links) >= 5
    assert all(link.startswith("data:image/png") for link in links)
    assert text.index(str(run.results.estimates["log_z"])) < text.index("Traces")


@pytest.mark.slow
def test_memory_stays_flat_as_draws_grow_tenfold(config):
    def peak(draws):
        tracemalloc.start()
        changes = [f"sample={{draws: {draws}, methods: neural_is}}", "train.steps=0"]
        ff.run(config, config.with_name(str(draws)), changes, quiet=True)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3_000_000) - peak(300_000) < 8 * 2_700_000, "not even one series is held"


def test_stored_samples_withhold_what_the_run_overruled(run, tmp_path):
    results = shutil.copytree(run.folder.path, tmp_path / "copy") / "results.json"
    content = json.loads(results.read_text())
    verdict = {"value": None, "error": None, "reason": "they disagree", "cause": "disagreement"}
    content["methods"]["flow_mcmc"]["estimates"]["log_z"] = verdict
    results.write_text(json.dumps(content))
    samples = ff.load_run(results.parent).samples
    assert samples["flow_mcmc"].estimate("magnetization").reason == "they disagree"
    assert samples["neural_is"].estimate("magnetization").value
