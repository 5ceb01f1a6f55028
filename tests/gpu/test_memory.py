"""Cards with little memory."""

import pytest
import torch
from emulated_gpu import emulated_gpu
from typer.testing import CliRunner

import fieldflow as ff
from fieldflow.cli import app
from fieldflow.core.graphs import Graphs
from fieldflow.core.speedups import Speedups
from fieldflow.core.target import value_and_gradient

ROWS, WIDTH = 4096, 1000


def wide(x):
    """It needs some 8 kB for each row, which the size of a row does not show."""
    return x.expand(-1, WIDTH).sin().square().mean(1)


def test_pieces_are_sized_from_the_free_memory_and_give_the_same_values(card):
    sizes = []
    target = Speedups().target(lambda x: (sizes.append(len(x)), wide(x))[1])
    x = torch.linspace(0, 1, ROWS, device="cuda")[:, None]
    whole = value_and_gradient(wide, x)
    card.memory = 8e6
    torch.testing.assert_close(value_and_gradient(target, x), whole)
    assert 64 < max(sizes) < ROWS / 8
    assert card.refusals == 0


def test_a_pass_is_tried_again_in_smaller_pieces_when_memory_has_gone(card):
    graphs = Graphs()
    function = Speedups(graphs=graphs).function(wide)
    x = torch.linspace(0, 1, ROWS, device="cuda")[:, None]
    whole = function(x)
    card.memory = 1e6  # another process has taken the rest
    for _ in range(2):
        torch.testing.assert_close(function(x), whole)
    assert 1 <= card.refusals <= 6
    assert len(graphs.captured) == 1
    card.memory = 0
    with pytest.raises(torch.OutOfMemoryError):
        function(x)


@pytest.mark.slow
def test_annealing_gives_the_same_draws_on_a_small_card():
    system, found, peaks = ff.Phi4Chain(sites=32), [], []
    flow = ff.train(system, steps=20, device="cpu").double()
    for memory in (16e9, 4e7):
        with emulated_gpu(memory) as card:
            found.append(ff.annealed(system, flow.cuda(), draws=4096, compile=False).log_weight)
            peaks.append(card.highest)
    assert peaks[0] > 4e7 > peaks[1]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
def test_running_out_of_memory_never_counts_as_zero_density(error):
    def log_prob(x):
        if (x > 5).any():
            raise error
        return -x.square().sum(1)

    with pytest.raises(error):
        ff.Density(log_prob=log_prob, dim=1).log_prob(torch.tensor([[0.0], [9.0]]))


def test_the_command_names_a_lack_of_memory(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\ndef log_prob(x):\n    return torch.empty(2**60, dtype=torch.uint8)"
    )
    config = tmp_path / "run.yaml"
    config.write_text("system: {kind: python, dim: 1, log_prob: 'model.py:log_prob'}")
    result = CliRunner().invoke(app, ["run", str(config), "--out", str(tmp_path / "run")])
    assert result.exit_code == 2
    assert "ran out of memory" in result.stderr
    assert "train.walkers" in result.stderr
