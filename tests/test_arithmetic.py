"""Settings of torch that would change the results."""

import subprocess
import sys

import pytest
import torch
from helpers import catalogue
from torch.utils._python_dispatch import TorchDispatchMode

import fieldflow as ff


class TensorFloat32(TorchDispatchMode):
    """Rounds the factors of matrix products to ten bits, as a recent GPU does when allowed to."""

    def __init__(self, always=False):
        super().__init__()
        self.always = always

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_product = operation.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and (self.always or torch.backends.cuda.matmul.fp32_precision == "tf32"):
            args = (*args[:-2], *map(self.rounded, args[-2:]))
        return operation(*args, **kwargs or {})

    @staticmethod
    def rounded(factor):
        if factor.dtype != torch.float32:
            return factor
        return ((factor.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


@pytest.fixture(scope="module")
def lattice():
    system = catalogue("lattice_14x14")
    return system, ff.train(system, steps=100, device="cpu")


@pytest.mark.long
def test_tf32_and_autocast_leave_log_z_unchanged(lattice):
    plain = ff.neural_is(*lattice, draws=8000).estimate("log_z")
    assert plain.error < 0.03
    torch.set_float32_matmul_precision("high")
    try:
        with TensorFloat32(), torch.autocast("cpu"):
            assert ff.neural_is(*lattice, draws=8000).estimate("log_z") == plain
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_device_that_rounds_all_the_same_is_caught(lattice):
    with TensorFloat32(always=True):
        estimate = ff.neural_is(*lattice, draws=1000).estimate("log_z")
    assert estimate.cause == "arithmetic"
    assert "precision: float64" in estimate.reason


SWITCHES = """
import torch
from fieldflow.core.arithmetic import OPERATIONS, full_precision
b = torch.backends

def switches():
    found = [operation.fp32_precision for operation in OPERATIONS]
    for read in (torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found

for setting in (
    "pass",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.allow_tf32 = False",
    "b.cudnn.allow_tf32 = True; b.fp32_precision = 'tf32'",
):
    exec(setting)
    before = switches()
    with full_precision():
        assert switches() == ["ieee"] * 6 + ["highest", False], (setting, switches())
    assert switches() == before, (setting, before, switches())
"""


def test_each_way_of_asking_for_tf32_is_overridden_and_restored():
    subprocess.run([sys.executable, "-c", SWITCHES], check=True)
