"""What a GPU would need, tested without one."""

from dataclasses import replace

import pytest
import torch
from helpers import catalogue, seeded, trainer_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fieldflow as ff
from fieldflow.core import graphs
from fieldflow.core.setup import Setup
from fieldflow.core.speedups import Speedups
from fieldflow.core.target import pullback
from fieldflow.kernels.hmc import HMC
from fieldflow.kernels.proposals import Proposals
from fieldflow.kernels.tempering import AnnealingPath, Particles
from fieldflow.kernels.tuning import KERNELS, warm_up
from fieldflow.samplers.flow_mcmc import FlowKernel
from fieldflow.samplers.recorder import Recorder, Request

SYSTEMS = {
    "chain": ff.Phi4Chain(sites=70, b=0.01),
    "lattice": ff.Phi4(shape=(6, 5), convention="albergo", m2=-4, lam=5, h=0.1),
    "molecule": catalogue("alanine_dipeptide"),
}
FORBIDDEN_IN_A_GRAPH = ("_local_scalar_dense", "nonzero", "lift_fresh", "normal_", "uniform_")


def every_kind_of_step(system, device, speedups, repeats=1):
    trainer = trainer_for(system, device, speedups=speedups)
    trainer.moves = replace(trainer.moves, kernel=replace(trainer.moves.kernel, leapfrog_steps=2))
    outputs = [trainer.step(0.01, temperature=1 + step / 10) for step in range(repeats)]
    proposals = Proposals(system.log_prob, trainer.flow, speedups)
    chains = proposals.weigh(trainer.walkers, trainer.walker_log_prob)
    for move, candidates in [("imh", 1)] * repeats + [("isir", 3)]:
        chains, _ = FlowKernel(proposals, trainer.moves, move, candidates, 2, 1).sweep(
            chains, seeded()
        )
        outputs.extend(chains)
    target = speedups.target(pullback(system.log_prob, trainer.flow.bijection))
    start = trainer.flow.base.sample(16, seeded())
    for kind in KERNELS.values():
        kernel = kind(target, 0.01, **{"leapfrog_steps": 3} if kind is HMC else {})
        with torch.no_grad():
            kernel, state = warm_up(kernel, kernel.start(start), 1, seeded())
        outputs += [kernel.step_size, state.position]
    path = AnnealingPath(system.log_prob, trainer.flow, speedups)
    for fraction in range(repeats):
        path.fraction.fill_(1 / (2 + fraction))
        log_prob = path.log_prob(start).view(4, 4)
        particles = Particles(start.view(4, 4, -1), log_prob, torch.zeros_like(log_prob))
        outputs.extend(particles.reweighted(0.1).resampled(seeded()))
    setup = Setup(system, 0, torch.device(device), torch.float32)
    recorder = Recorder(setup, Request(64, configurations=32), 16, as_chains=True)
    recorder.add(chains.points, chains.log_prob)
    return outputs + [parts[0] for key, parts in recorder.pending.items() if key != "kept"]


@pytest.mark.parametrize("name", SYSTEMS)
def test_steps_never_leave_the_device(name):
    """The meta device holds no values, so a stray CPU tensor or a wait for one fails."""
    assert all(output.is_meta for output in every_kind_of_step(SYSTEMS[name], "meta", Speedups()))


class Recording(TorchDispatchMode):
    """Like a CUDA graph: it replays kernels on the same memory, with Python values frozen."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in FORBIDDEN_IN_A_GRAPH
        result = operation(*args, **kwargs or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Recording.replays += 1
        for operation, args, kwargs, result in self.calls:
            fresh = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor):
                    old.data.copy_(new)


@pytest.mark.parametrize("name", SYSTEMS)
def test_replayed_graphs_give_the_eager_results(name, monkeypatch):
    def capture(work):
        with Recording() as recording:
            outputs = work()
        return recording.replay, outputs

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(Recording, "replays", 0)
    eager, replayed = (
        every_kind_of_step(SYSTEMS[name], "cpu", Speedups(graphs=on), repeats=4)
        for on in (False, True)
    )
    assert Recording.replays > 10
    torch.testing.assert_close(replayed, eager, rtol=1e-3, atol=1e-3)
