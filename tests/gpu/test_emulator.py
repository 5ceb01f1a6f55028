"""The emulated GPU catches the mistakes that it is there to catch."""

import pytest
import torch

from fieldflow.core.graphs import CALLS_BEFORE_CAPTURE, Graphs

pytestmark = pytest.mark.usefixtures("gpu")

MISTAKES = {
    "an operand": lambda x: x + torch.ones(4),
    "a matrix": lambda x: x @ torch.eye(4),
    "an index": lambda x: x.index_select(0, torch.arange(2)),
    "a table": lambda x: torch.ones(4)[x[0].long()],
    "a generator": lambda x: torch.empty_like(x).normal_(generator=torch.Generator()),
    "NumPy": lambda x: x.numpy(),
}
WAITS = {
    "a branch": lambda x: x if x.sum() > 0 else -x,
    "a mask": lambda x: x[x > 0],
    "a constant": lambda x: x + x.new_tensor([1.0, 2.0, 3.0, 4.0]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_is_left_on_the_cpu_is_refused(mistake):
    MISTAKES[mistake](torch.ones(3, 4))
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|cpu"):
        MISTAKES[mistake](torch.ones(3, 4, device="cuda"))


@pytest.mark.parametrize("wait", WAITS)
def test_a_capture_cannot_wait_for_the_device(wait, card):
    function, x = Graphs().replayed(WAITS[wait]), torch.ones(3, 4, device="cuda")
    for _ in range(CALLS_BEFORE_CAPTURE - 1):
        function(x)
    with pytest.raises(RuntimeError, match="capture"):
        function(x)


def test_a_graph_freezes_python_values_and_follows_tensors():
    shift, scale = [1.0], torch.ones((), device="cuda")
    function, x = Graphs().replayed(lambda x: scale * x + shift[0]), torch.ones(1, device="cuda")
    for _ in range(CALLS_BEFORE_CAPTURE):
        function(x)
    shift[0] = 100.0
    scale.fill_(3.0)
    assert function(2 * x).item() == 7
