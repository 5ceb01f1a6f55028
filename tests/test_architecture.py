"""The engine knows no domain, and the examples in docs/architecture.md plug into it."""

import json
import math
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_agrees, catalogue, starts
from scipy.integrate import quad

import fieldflow as ff
from fieldflow import registry

DOMAIN_WORDS = re.compile(
    r"lattice|phi4|phi\^4|magnet|cluster|molecul|torsion|\batoms?\b|openmm|mdtraj|degrees", re.I
)
COMMAND = """
from fieldflow import registry
registry.DOMAINS.append("wells")
registry.SAMPLERS["jumps"] = "jumps:Jumps"

import fieldflow as ff
ff.run("run.yaml", "run", quiet=True)
ff.resume("run", ["sample.draws=24000"], quiet=True)
ff.write_report("run")
"""
CONFIG = """
system: {kind: double_well, barrier: 3, tilt: 0.5}
train: {steps: 100}
sample: {methods: [neural_is, jumps], draws: 16000, jumps: {offers: 2}}
"""


def test_only_the_registry_names_a_domain():
    package = ROOT / "fieldflow"
    domains = [ROOT / name.replace(".", "/") for name in registry.DOMAINS]
    engine = [
        file
        for file in [*package.rglob("*.py"), *package.rglob("*.html")]
        if not set(file.parents) & set(domains) and file.name != "registry.py"
    ]
    assert len(engine) > 80
    assert [file.name for file in engine if DOMAIN_WORDS.search(file.read_text())] == []


@pytest.mark.long
def test_the_example_domain_and_sampler(tmp_path):
    page = (ROOT / "docs/architecture.md").read_text()
    (tmp_path / "wells").mkdir()
    (tmp_path / "run.yaml").write_text(CONFIG)
    for name, code in re.findall(r'```python title="(.*?)"\n(.*?)```', page, re.S):
        (tmp_path / name).write_text(code)
    subprocess.run([sys.executable, "-c", COMMAND], cwd=tmp_path, check=True)

    def weight(x):
        return math.exp(-3 * (x**2 - 1) ** 2 - 0.5 * x)

    left, right = quad(weight, -4, 0)[0], quad(weight, 0, 4)[0]
    exact = {"log_z": math.log(left + right), "delta_f.right": math.log(left / right)}
    methods = json.loads((tmp_path / "run/results.json").read_text())["methods"]
    for method in ("neural_is", "jumps"):
        assert methods[method]["draws"] == 24000
        for name, value in exact.items():
            assert_agrees(ff.Estimate(**methods[method]["estimates"][name]), value, within=0.04)
    assert "Free energy along x" in (tmp_path / "run/report.html").read_text()


def test_a_ladder_is_the_molecule_at_each_temperature():
    cold = catalogue("alanine_dipeptide_vacuum")
    hot, points = cold.model_copy(update={"temperature": 2 * cold.temperature}), starts(cold, 8)
    ladder = cold.system.ensemble.ladder([1, 2]).log_probs(points.double())
    expected = torch.stack([molecule.log_prob(points.double()) for molecule in (cold, hot)])
    torch.testing.assert_close(ladder, expected)
    assert (ladder[1] - ladder[0] / 2).abs().min() > 1, "the Jacobian must not be heated"


@pytest.mark.long
def test_states_can_be_named_after_the_draws(tilted_chain, chain_flow):
    rules = {
        "up": lambda recorded: recorded["magnetization"] > 0,
        "down": lambda recorded: recorded["magnetization"] < 0,
        "beyond": lambda recorded: recorded["magnetization"] > 5,
    }
    for sampler in (ff.neural_is, ff.flow_mcmc):
        samples = sampler(tilted_chain, chain_flow, draws=16_000)
        named, own = samples.with_states(**rules), samples.delta_f("minus")
        found = named.delta_f("down", "up")
        assert (found.value, found.error) == pytest.approx((own.value, own.error))
        assert named.estimate("population.beyond").cause == "few_visits"
        with pytest.raises(ff.InputError, match="taken"):
            samples.with_states(plus=rules["up"])
