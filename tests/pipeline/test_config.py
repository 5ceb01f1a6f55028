import inspect

import pytest
from helpers import ROOT

import fieldflow as ff
from fieldflow.pipeline.config import Config, SampleConfig
from fieldflow.training.loop import TrainOptions

CHAIN = "system: {kind: phi4_chain, sites: 8}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        path = tmp_path / "mön fichier.yaml"
        path.write_bytes(text.encode(encoding))
        return ff.load_config(path, overrides)

    return load


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda p: p.name)
def test_shipped_configs_load(path):
    assert bool(ff.load_config(path).reference) == ("reference:" in path.read_text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(load, encoding):
    typed = f"# é\n{CHAIN}train:\nsample:\n  draws: 1e5\n".replace("\n", "\r\n")
    assert load(typed, encoding=encoding) == load(CHAIN, "sample.draws=100000")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- 1", "not a mapping"),
        ("seed: 1", "system: is required"),
        ("system: {sites: 8}", "system.kind: should be one of"),
        ("system: missing.yaml", "missing.yaml: cannot be read"),
        ("system:\n  kind: phi4_chain\n  site: 8", "line 3: system.site: .*Did you mean sites"),
        ("system:\n  kind: phi4_chain\n  sites: 8\n  b: 0,01", "line 4: system.b: .*point"),
        ("system: {kind: phi4_chain, sites: 8, b: 0,01}", "decimal comma"),
        ("system: {kind: phi4_chain, sites: 8, b: .nan}", "system.b: .*finite"),
        ("system: {kind: phi4_chain, sites: 8, beta: -1}", "system.beta: .*greater than 0"),
        ("system: {kind: phi4_chain, sites: true}", "system.sites: .*number"),
        ("system: {kind: phi4_chain, sites: 1e9}", "beyond the limit"),
        ("system: {kind: phi4, shape: [4], m2: 1, lambda: 1}", "system.convention: is required"),
        ("system: {kind: phi4, shape: [4], convention: albergo, m2: 1, lambda: -1}", "normalised"),
        (CHAIN + "train:\n\tsteps: 5", "line 3: .*tabs"),
        (CHAIN + "seed: 1\nseed: 2", "line 3: .*duplicate key"),
        (CHAIN + "sample: {flow_mcmc: {moves: isir}}", "Did you mean move"),
        (CHAIN + "sample: {draws: 1.5}", "sample.draws: .*integer"),
        (CHAIN + "sample: {methods: []}", "at least one"),
        (
            CHAIN + "sample: {neutra_mcmc: {kernel: mala, leapfrog_steps: 3}}",
            "belongs to the kernel hmc",
        ),
        (CHAIN + "estimates: [energy]", "energy is not one of"),
    ],
)
def test_bad_input_names_the_key_and_the_cause(load, text, message):
    with pytest.raises(ff.InputError, match=message):
        load(text)


def test_overrides(load):
    config = load(CHAIN, "system.b=1e-2", "train.steps=7", "sample.methods=[neural_is]", "seed=3")
    assert (config.system.b, config.train.steps, config.seed) == (0.01, 7, 3)
    assert config.sample.methods == ("neural_is",)
    for override in ("train.steps", "system.sites.x=1", "trian.steps=1"):
        with pytest.raises(ff.InputError):
            load(CHAIN, override)


def test_a_reference_is_dropped_when_the_system_changes():
    assert ff.load_config(ROOT / "configs/quickstart.yaml", ["system.b=0.02"]).reference == {}


@pytest.mark.parametrize(
    ("function", "section"),
    [
        (ff.train, TrainOptions()),
        (ff.flow_mcmc, SampleConfig().flow_mcmc),
        (ff.neutra_mcmc, SampleConfig().neutra_mcmc),
        (ff.local_mcmc, SampleConfig().local_mcmc),
    ],
)
def test_configs_and_functions_share_their_defaults(function, section):
    whole = Config(system=ff.Phi4Chain(sites=2))
    defaults = dict(whole) | dict(whole.sample) | dict(section)
    parameters = inspect.signature(function).parameters
    assert set(dict(section)) <= set(parameters)
    for name in set(parameters) & set(defaults) - {"system", "flow"}:
        assert parameters[name].default == defaults[name], name
