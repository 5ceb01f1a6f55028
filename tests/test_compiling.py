"""The compiled path, which long runs turn on by themselves."""

import pytest
import torch
from emulated_gpu import emulated_gpu
from helpers import catalogue, seeded, trainer_for

import fieldflow as ff
from fieldflow.core import speedups
from fieldflow.core.speedups import Speedups
from fieldflow.core.target import value_and_gradient


def compiled_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.long
def test_inductor_gives_the_eager_values_and_forces(device):
    system, graphs = catalogue("lattice_8x8"), compiled_graphs()
    assert speedups.will_compile("auto", True, torch.device(device))
    points = torch.randn(16, system.dim, generator=seeded()).to(device)
    found = [
        value_and_gradient(Speedups(on).target(system.log_prob), points) for on in (False, True)
    ]
    assert compiled_graphs() > graphs
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chain_64_tilted", "lattice_8x8", "alanine_dipeptide"])
def test_inductor_gives_the_eager_training_gradient(name, device):
    system, found, graphs = catalogue(name), [], compiled_graphs()
    for compiling in (False, True):
        trainer = trainer_for(system, device, speedups=Speedups(compiling))
        mismatch = trainer.step(0.01)
        found.append((mismatch, trainer.optimizer.mean / trainer.optimizer.mean.norm()))
    assert compiled_graphs() > graphs
    torch.testing.assert_close(*found, rtol=1e-2, atol=1e-3)


@pytest.mark.long
def test_a_long_run_goes_on_without_a_compiler_unless_one_was_demanded(monkeypatch):
    monkeypatch.setattr(speedups, "REPAYS_COMPILING", 0.0)
    system = ff.Phi4Chain(sites=4)
    with emulated_gpu():  # which has no Triton
        with pytest.warns(UserWarning, match="triton.*goes on without it"):
            assert ff.train(system, steps=4).record.steps == 4
        with pytest.raises(ff.InputError, match=r"compile: .*triton.*compile: auto"):
            ff.train(system, steps=4, compile=True)
