"""The other lattice theories on a GPU, from the config to the report, against exact answers."""

import exact_lattices
import pytest
from helpers import assert_agrees, slow

import fieldflow as ff

pytestmark = pytest.mark.usefixtures("gpu")

MODEL = """
import torch

MASSES = torch.full((4, 3), 0.5)  # on the CPU


def action(phi):
    links = sum((phi.roll(1, axis) - phi) ** 2 for axis in (1, 2))
    return (links + MASSES * phi**2).sum((1, 2)) / 2


def wilson(links):
    first, second = links[:, 0], links[:, 1]
    return -2 * (first + second.roll(-1, 1) - first.roll(-1, 2) - second).cos().sum((1, 2))
"""


def free(boundaries, components=1, h=0.0):
    precision = exact_lattices.free_precision((4, 3), boundaries, 0.5)
    return exact_lattices.gaussian(precision, components, h)


CASES = {
    "own": ("kind: lattice, shape: [4, 3], action: 'model.py:action'", free(["periodic"] * 2)),
    "vectors": (
        "kind: phi4, shape: [4, 3], convention: standard, m2: 0.5, lambda: 0, h: 0.2, "
        "components: 2, boundary: [antiperiodic, open]",
        free(["antiperiodic", "open"], 2, 0.2),
    ),
    "walls": ("kind: phi4_chain, sites: 6, a: 0.2, beta: 3", exact_lattices.chain(6, 0.2, 3)),
    "u1": ("kind: u1, shape: [6, 6], beta: 2", exact_lattices.u1(36, 2)),
    "own-u1": ("kind: u1, shape: [6, 6], action: 'model.py:wilson'", exact_lattices.u1(36, 2)),
}


@pytest.mark.long
@pytest.mark.parametrize("name", ["u1", *map(slow, ["own", "vectors", "walls", "own-u1"])])
def test_a_run(name, tmp_path):
    block, exact = CASES[name]
    (tmp_path / "model.py").write_text(MODEL)
    (config := tmp_path / "run.yaml").write_text(
        f"system: {{{block}}}\ntrain: {{steps: 60}}\n"
        "sample: {methods: [neural_is, flow_mcmc], draws: 9600, flow_mcmc: {chains: 64}}"
    )
    for method in ff.run(config, tmp_path / "run", quiet=True).methods.values():
        for quantity in exact.keys() & method.estimates.keys():
            assert_agrees(method.estimates[quantity], exact[quantity], within=0.05)
    assert "flow_mcmc" in ff.write_report(tmp_path / "run").read_text()
