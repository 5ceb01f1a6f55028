"""Every domain and sampler on a GPU, from the config to the report, against exact answers."""

import math

import exact_cases
import openmm
import pytest
import torch
from helpers import assert_agrees, catalogue, free_field, slow
from openmm import app

import fieldflow as ff
from fieldflow.pipeline.supervisor import Supervisor

pytestmark = pytest.mark.usefixtures("gpu")

METHODS = ["neural_is", "flow_mcmc", "neutra_mcmc", "annealed", "hybrid", "local_mcmc"]
SAMPLE = f"""
sample:
  methods: {METHODS}
  draws: 9600
  flow_mcmc: {{chains: 64}}
  neutra_mcmc: {{chains: 64}}
  hybrid: {{chains: 64, flow_steps: 5, candidates: 2}}
  local_mcmc: {{chains: 64}}
"""
DENSITY = """
import torch

MEAN = torch.tensor([1.0, -2.0], dtype=torch.float64)
log_prob = torch.distributions.MultivariateNormal(MEAN, torch.eye(2, dtype=torch.float64)).log_prob
"""


def lattice(folder):
    exact = free_field((4, 4), 1, 0.05)
    block = "{kind: phi4, shape: [4, 4], convention: standard, m2: 1, lambda: 0, h: 0.05}"
    return block, exact["log_z"], "magnetization_squared", exact["magnetization_squared"]


def chain(folder):
    system = ff.Phi4Chain(sites=2, a=1, b=0.1, beta=1)
    axis = torch.linspace(-4, 4, 201, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)
    log_prob = system.log_prob(grid)
    log_z = float(log_prob.logsumexp(0) + 2 * (axis[1] - axis[0]).log())
    block = "{kind: phi4_chain, sites: 2, a: 1, b: 0.1, beta: 1}"
    return block, log_z, "magnetization_squared", float(log_prob.softmax(0) @ grid.mean(1) ** 2)


def molecule(folder):
    """Without its torsion term, whose barriers short local chains would rightly fail on."""
    exact = exact_cases.four_beads()
    model = exact.system.model
    model.system.removeForce(2)
    log_z = exact.log_z + math.log(math.tau / exact_cases.torsion_integral(0, 360))
    (folder / "beads.xml").write_text(openmm.XmlSerializer.serialize(model.system))
    app.PDBFile.writeFile(model.topology, 10 * model.positions, str(folder / "beads.pdb"))
    block = (
        "{kind: molecule, structure: beads.pdb, topology: beads.xml, temperature: 300, "
        "variables: {bond: {distance: [index 0, index 1]}}}"
    )
    return block, log_z, "bond", exact.means["bond"]


def density(folder):
    (folder / "model.py").write_text(DENSITY)
    return "{kind: python, dim: 2, log_prob: 'model.py:log_prob'}", 0.0, "x.1", -2.0


def configured(domain, folder):
    block, *exact = domain(folder)
    (config := folder / "run.yaml").write_text(f"system: {block}\ntrain: {{steps: 80}}{SAMPLE}")
    return config, *exact


@pytest.mark.long
@pytest.mark.parametrize("domain", [slow(lattice), chain, molecule, density])
def test_every_sampler_through_a_run_and_its_report(domain, tmp_path):
    config, log_z, name, mean = configured(domain, tmp_path)
    ff.run(config, tmp_path / "run", quiet=True)
    stored = ff.load_run(tmp_path / "run")
    assert stored.attempts[0]["hardware"]["device"] == torch.cuda.get_device_name()
    for method in METHODS:
        assert_agrees(stored.samples[method].estimate(name), mean, within=0.05 * abs(mean))
        if method != "local_mcmc":
            assert_agrees(stored.samples[method].estimate("log_z"), log_z, within=0.05)
    assert "neutra_mcmc" in ff.write_report(tmp_path / "run").read_text()


@pytest.mark.long
@pytest.mark.parametrize("domain", [chain, slow(molecule)])
def test_tempering(domain, tmp_path):
    config, log_z, name, mean = configured(domain, tmp_path)
    own = "chains: 32, leapfrog_steps: 3" if domain is chain else "chains: 32, kernel: dynamics"
    sample = f"sample={{methods: [neural_is, tempering], draws: 9600, tempering: {{{own}}}}}"
    found = ff.run(config, tmp_path / "run", [sample], quiet=True).methods["tempering"].estimates
    assert_agrees(found["log_z"], log_z, within=0.05)
    samples = ff.load_run(tmp_path / "run").samples["tempering"]
    assert_agrees(samples.estimate(name), mean, within=0.05 * abs(mean))


@pytest.fixture
def stages_stopped(monkeypatch):
    """Each stage is stopped once, after its first step."""
    watch, seen, stopped = Supervisor._watch, set(), set()

    def watch_and_stop(self, job):
        if job.name in seen - stopped and job.progress < 1:
            stopped.add(job.name)
            self._save(job)
            raise ff.Stopped("the test stopped it")
        seen.add(job.name)
        watch(self, job)

    monkeypatch.setattr(Supervisor, "_watch", watch_and_stop)
    return stopped


@pytest.mark.slow
def test_a_run_that_is_stopped_in_every_stage_resumes(stages_stopped, tmp_path):
    config, log_z, name, mean = configured(chain, tmp_path)
    with pytest.raises(ff.Stopped):
        ff.run(config, tmp_path / "run", quiet=True)
    for _ in range(len(METHODS) - 1):  # neural_is takes one step
        with pytest.raises(ff.Stopped):
            ff.resume(tmp_path / "run", quiet=True)
    results = ff.resume(tmp_path / "run", quiet=True)
    assert stages_stopped == {"train", *METHODS[1:]}
    assert_agrees(results.estimates["log_z"], log_z, within=0.01)
    for method in results.methods.values():
        assert_agrees(method.estimates[name], mean, within=0.05 * mean)


@pytest.mark.long
@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_training_resumes_on_the_other_device(first, then, stages_stopped, tmp_path):
    config, log_z, _, _ = configured(density, tmp_path)
    changes = [f"device={first}", "sample.methods=neural_is", "train.steps=20"]
    with pytest.raises(ff.Stopped):
        ff.run(config, tmp_path / "run", changes, quiet=True)
    results = ff.resume(tmp_path / "run", [f"device={then}"], quiet=True)
    assert_agrees(results.estimates["log_z"], log_z, within=0.01)


@pytest.mark.slow
def test_fitting_reweighting_and_the_effective_potential():
    system = ff.Phi4(shape=(4, 4), convention="standard", m2=1, lam=0)
    chains = ff.local_mcmc(system, kernel="cluster", draws=1024, keep_configurations=True)
    flow = ff.train(system, flow=ff.fit(system, chains.configurations, steps=20), steps=60)
    assert flow.device.type == "cuda"
    draws = ff.neural_is(system, flow, draws=8000)
    nearby = ff.reweight(draws, system.model_copy(update={"m2": 1.1}))
    assert_agrees(nearby.estimate("log_z"), free_field((4, 4), 1.1)["log_z"], within=0.02)
    assert ff.mixing_bound(system, flow, draws=3200).acceptance > 0.5
    potential = ff.effective_potential(system, limit=1, steps=60)
    gap = potential.value - potential.m**2 / 2
    assert gap.max() - gap.min() < 1e-3  # a free field's mean force has no noise


def test_a_molecules_coordinates_follow_their_input():
    molecule = catalogue("alanine_dipeptide")
    positions = torch.tensor(molecule.model.positions, device="cuda")[None]
    points = molecule.system.space.points(positions)
    assert points.is_cuda
    torch.testing.assert_close(
        molecule.energy(molecule.system.space.configurations(points)), molecule.energy(positions)
    )
