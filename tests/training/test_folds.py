"""The search for folds, on two wells of which the starting points know only one."""

import math
from dataclasses import replace

import pytest
import torch
from emulated_gpu import emulated_gpu
from helpers import assert_agrees, catalogue, seeded, slow

import fieldflow as ff
from fieldflow.core.ensemble import Ensemble, Space
from fieldflow.core.flow import Flow
from fieldflow.core.observables import Observables, means_of
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import restore, snapshot
from fieldflow.core.system import Explorer, FlowRecipe, Folding, System
from fieldflow.flows.affine import Rescale
from fieldflow.flows.generic import Marginals
from fieldflow.flows.normal import StandardNormal
from fieldflow.kernels.search import FoldSearch
from fieldflow.kernels.walkers import settle_walkers
from fieldflow.samplers.neural_is import NeuralIS
from fieldflow.samplers.recorder import Request
from fieldflow.training.loop import Training, TrainOptions

LADDER, DIM = (1.0, 2.5, 6.0, 16.0), 4


def at(place):
    return torch.tensor([place, *[0.0] * (DIM - 1)])


class HiddenWell(ff.Definition):
    kind: str = "hidden_well"
    ladder: tuple[float, ...] = LADDER
    share: float = 0.3
    given: float = -7.0

    def build(self):
        folding = Folding(self.ladder, at(self.given)) if self.ladder else None
        return System(
            self,
            Ensemble(Space(shape=(DIM,)), (self.energy,)),
            Explorer(lambda _, n, g: at(-7).to(g.device).repeat(n, 1), folding=folding),
            FlowRecipe(self.flow),
            Observables(lambda x, _: {"hidden": (x[:, 0] > 0).float()}, means_of("hidden")),
        )

    def energy(self, x):
        x, rest = x[:, 0].double(), x[:, 1:].square().sum(1)
        wells = math.log(1 - self.share) - (x + 7) ** 2 / 2, math.log(self.share) - (x - 7) ** 2 / 2
        return (DIM * math.log(2 * math.pi) + rest) / 2 - torch.logaddexp(*wells)

    def flow(self, points):
        return Flow(StandardNormal(DIM), [Marginals(DIM), Rescale.of(1 + at(4))])

    def describe(self):
        return {}


@pytest.fixture(scope="module")
def taught():
    return ff.train(HiddenWell(), steps=300, device="cpu")


@pytest.fixture(scope="module")
def blind():
    """A flow that is exact in the known well, and has nothing else."""
    return Flow(StandardNormal(DIM), [Rescale.of(torch.ones(DIM), at(-7))])


@pytest.mark.long
@pytest.mark.parametrize("sampler", [ff.neural_is, slow(ff.flow_mcmc)])
def test_the_flow_learns_the_well_that_the_search_finds(taught, sampler):
    samples = sampler(HiddenWell(), taught, draws=20_000)
    assert_agrees(samples.estimate("hidden"), 0.3, within=0.01)
    assert_agrees(samples.estimate("log_z"), 0, within=0.01)


@pytest.mark.long
def test_only_the_search_shows_that_a_flow_lacks_the_well(blind):
    unsuspecting = ff.neural_is(HiddenWell(ladder=()), blind, draws=5000).estimate("log_z")
    assert_agrees(unsuspecting, math.log(0.7), within=0.01)
    judged = ff.neural_is(HiddenWell(), blind, draws=5000).estimate("log_z")
    assert judged.cause == "missed_part"
    assert "replica exchange finds about" in judged.reason


def test_the_users_own_point_shows_a_well_that_no_replica_would_find(blind):
    system = HiddenWell(ladder=(1, 1.2), given=7)
    assert ff.neural_is(system, blind, draws=5000).estimate("log_z").cause == "missed_part"


def test_a_search_that_has_not_settled_withholds_everything(taught):
    estimate = ff.neural_is(HiddenWell(ladder=(1, 1e9)), taught, draws=400).estimate("hidden")
    assert estimate.cause == "unsettled_search"


@pytest.mark.long
def test_more_draws_give_the_search_time_to_settle(taught):
    setup = Setup.of(HiddenWell(ladder=(1, 2, 4, 8, 16)), 0, "cpu", "auto")
    first = ff.neural_is(setup.system.definition, taught, draws=4)
    assert first.estimate("hidden").cause == "unsettled_search"
    chunks = list(first.chunks)
    job = NeuralIS().job(setup, Request(4000, chunks=chunks), taught)
    job.recorder.written = len(chunks)
    job.finish(False)
    assert "notes/flaw" not in chunks[-1]


@pytest.mark.long
def test_a_stored_flow_hands_its_search_to_the_same_system_only(taught, tmp_path):
    ff.save_flow(taught, tmp_path / "flow.safetensors")
    replicas = ff.load_flow(tmp_path / "flow.safetensors").replicas
    for changes, goes_on in [({}, True), ({"share": 0.1}, False), ({"given": 7}, False)]:
        system = HiddenWell(**changes).system
        points, kernel, _ = settle_walkers(system, system.log_prob, 8, torch.float32, seeded())
        assert FoldSearch(system, points, kernel, replicas).is_warm == goes_on


def test_training_with_a_search_resumes_exactly():
    setup = Setup.of(HiddenWell(), 0, "cpu", "auto")
    whole, resumed = (Training(setup, TrainOptions(steps=30), None, "train") for _ in range(2))
    for _ in range(13):
        whole.step()
    restore(resumed, [snapshot(whole)], setup.ranks, setup.device)
    first, second = (job.finish(False).result() for job in (whole, resumed))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(first.replicas, second.replicas, rtol=0, atol=0)


@pytest.mark.long
def test_the_search_runs_on_a_gpu():
    with emulated_gpu():
        flow = ff.train(HiddenWell(), steps=12, device="cuda")
        samples = ff.flow_mcmc(HiddenWell(), flow, draws=1600)
    assert "search" in samples.coverage.probes["source"]


@pytest.mark.long
def test_peptides_are_searched_from_eight_bonds_that_turn():
    assert "folds" not in catalogue("alanine_tetrapeptide").describe()
    assert "8 rungs to 675 K" in catalogue("alanine_hexapeptide").describe()["folds"]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Whole runs of the two wells from a given flow, through the config of a built-in density."""
    well = HiddenWell().system
    monkeypatch.setattr(ff.Banana, "build", lambda self: replace(well, definition=self))
    monkeypatch.setattr(ff.Banana, "caveats", lambda self: [])

    def run(flow, draws):
        ff.save_flow(flow, tmp_path / "flow.safetensors")
        (config := tmp_path / "run.yaml").write_text(
            f"{{system: {{kind: banana, dim: {DIM}}}, flow: flow.safetensors, device: cpu, "
            f"sample: {{methods: flow_mcmc, draws: {draws}}}}}"
        )
        return ff.run(config, tmp_path / "run", quiet=True)

    return run


@pytest.mark.long
def test_a_run_lengthens_chains_that_were_only_too_short(run, taught):
    results = run(taught, 700)
    assert list(results.methods) == ["flow_mcmc"]
    assert "needed longer chains, so it took 2,112 draws" in results.notes[0]
    assert_agrees(results.estimates["hidden"], 0.3, within=0.03)


@pytest.mark.slow
def test_a_run_adds_tempering_for_a_well_that_the_flow_lacks(run, blind):
    results = run(blind, 48_000)
    assert results.best("hidden")[0] == "tempering"
    assert_agrees(results.estimates["hidden"], 0.3, within=0.02)
