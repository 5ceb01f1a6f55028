"""Single steps on a GPU, with the layers and energy terms of real systems."""

from dataclasses import replace

import pytest
import torch
from helpers import catalogue, seeded, trainer_for

import fieldflow as ff
from fieldflow.core.graphs import Graphs
from fieldflow.core.setup import Setup
from fieldflow.core.speedups import Speedups
from fieldflow.core.target import pullback
from fieldflow.kernels.annealing import AnnealingPath, Particles
from fieldflow.kernels.choice import KERNELS
from fieldflow.kernels.compositions import Cycle
from fieldflow.kernels.hmc import HMC
from fieldflow.kernels.independence import Independence
from fieldflow.kernels.proposals import Proposals
from fieldflow.samplers.recorder import Recorder, Request

SYSTEMS = {
    "chain": ff.Phi4Chain(sites=70, b=0.01),
    "lattice": ff.Phi4(shape=(6, 5), convention="albergo", m2=-4, lam=5, h=0.1),
    "vectors": ff.Phi4(shape=(4, 3), convention="albergo", m2=-4, lam=3, components=2, h=0.1),
    "walls": ff.Phi4Chain(sites=6, a=0.2, beta=3),
    "molecule": catalogue("alanine_dipeptide"),
}


def every_kind_of_step(system, device, speedups, repeats=1):
    trainer = trainer_for(system, device, speedups=speedups)
    trainer.kernel = replace(trainer.kernel, inner=replace(trainer.kernel.inner, leapfrog_steps=2))
    outputs = [trainer.step(0.01, temperature=1 + step / 10) for step in range(repeats)]
    proposals = Proposals(system.log_prob, trainer.flow, speedups)
    chains = proposals.weigh(trainer.walkers, trainer.walker_log_prob)
    for move, candidates in [("imh", 1)] * repeats + [("isir", 3)]:
        cycle = Cycle(Independence(proposals, move, candidates), 2, trainer.kernel, 1)
        chains, _ = cycle.step(chains, seeded(device=device))
        outputs.extend(chains)
    target = speedups.target(pullback(system.log_prob, trainer.flow.bijection))
    start = trainer.flow.base.sample(16, seeded(device=device))
    for kind in KERNELS.values():
        kernel = kind(target, 0.01, **{"leapfrog_steps": 3} if kind is HMC else {})
        with torch.no_grad():
            kernel, state = kernel.warmed_up(kernel.start(start), 1, seeded(device=device))
        outputs += [kernel.step_size, state.position]
    path = AnnealingPath(system.log_prob, trainer.flow, speedups)
    for fraction in range(repeats):
        path.fraction.fill_(1 / (2 + fraction))
        log_prob = path.log_prob(start).view(4, 4)
        particles = Particles(start.view(4, 4, -1), log_prob, torch.zeros_like(log_prob))
        outputs.extend(particles.reweighted(0.1).resampled(seeded(device=device)))
    setup = Setup(system.system, 0, torch.device(device), torch.float32)
    recorder = Recorder(setup, Request(64, configurations=32), 16, as_chains=True)
    recorder.add(chains.points, chains.log_prob)
    return outputs + [parts[0] for key, parts in recorder.pending.items() if key != "kept"]


@pytest.mark.long
@pytest.mark.parametrize("name", SYSTEMS)
def test_steps_never_wait_for_the_device(name):
    """The meta device holds no values, so reading one fails."""
    outputs = every_kind_of_step(SYSTEMS[name], "meta", Speedups())
    assert all(output.is_meta for output in outputs)


@pytest.mark.long
@pytest.mark.parametrize("name", SYSTEMS)
def test_replayed_graphs_give_the_eager_results(name, gpu):
    graphs = Graphs()
    eager, replayed = (
        every_kind_of_step(SYSTEMS[name], "cuda", speedups, repeats=4)
        for speedups in (Speedups(), Speedups(graphs=graphs))
    )
    assert len(graphs.captured) >= 5
    assert len({captured.graph.pool() for captured in graphs.captured.values()}) == 1
    assert all(output.is_cuda for output in replayed)
    torch.testing.assert_close(replayed, eager, rtol=1e-3, atol=1e-3)
