import copy

import numpy as np
import pytest
import torch
from helpers import assert_agrees, catalogue, reference, seeded

import fieldflow as ff
from fieldflow.kernels.annealing import Particles


@pytest.mark.slow
@pytest.mark.parametrize(("population", "moves", "draws"), [(1, 3, 4096), (8, 1, 16_384)])
def test_annealing_rescues_a_flow_too_weak_for_plain_weights(population, moves, draws, device):
    system = catalogue("lattice_8x8")
    flow = ff.train(system, steps=0, device=device)
    assert ff.neural_is(system, flow, draws=draws).fault
    samples = ff.annealed(system, flow, draws=draws, population=population, moves=moves)
    for name in ("log_z", "abs_magnetization", "action_density"):
        assert_agrees(samples.estimate(name), *reference("lattice_8x8")[name], within=0.04)


@pytest.mark.long
def test_a_lost_well_is_caught(tilted_chain, chain_flow):
    flow = copy.deepcopy(chain_flow)
    flow.base.tilt.data.fill_(-10.0)
    assert "lost a mode" in ff.annealed(tilted_chain, flow, draws=2048).estimate("log_z").reason


def test_resampling_keeps_every_weighted_sum_on_average():
    values, log_weight = torch.arange(4.0), torch.tensor([0.0, -1.5, -3.0, -torch.inf])
    many = Particles(values.expand(40_000, 4)[..., None], *[log_weight.expand(40_000, 4)] * 2)
    after = many.resampled(seeded())
    assert (after.log_weight[0] == after.log_weight[0, 0]).all()
    sums = (after.log_weight.exp() * after.latent[..., 0]).sum(1)
    error = sums.std() / np.sqrt(len(sums))
    assert abs(sums.mean() - log_weight.exp() @ values) < 4 * error < 0.01


@pytest.mark.slow
def test_a_default_run_anneals_when_its_flow_is_too_weak_and_says_so(tmp_path):
    (config := tmp_path / "weak.yaml").write_text(
        "system: {kind: phi4, shape: [8, 8], convention: albergo, m2: -4, lambda: 6.008}\n"
        "train: {steps: 0}\n"
        "sample: {draws: 8192, neutra_mcmc: {chains: 256}, flow_mcmc: {chains: 256}}"
    )
    results = ff.run(config, tmp_path / "run", quiet=True)
    assert results.best("log_z")[0] == "annealed"
    assert "too weak" in ff.load_run(results.folder).results.notes[0]
    assert_agrees(results.estimates["log_z"], *reference("lattice_8x8")["log_z"], within=0.03)
