"""Full float32 precision for the length of a job, whatever the environment has asked of torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

BACKENDS: Any = torch.backends
OPERATIONS = (
    *(BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn),
    *(BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv, BACKENDS.mkldnn.rnn),
)


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, bfloat16 or autocast inside, and the caller's settings again afterwards.

    A rounded orthogonal matrix is not orthogonal, so a flow's log density would be off by a
    constant that no number of draws reveals. torch has two sets of switches, and refuses to read
    the older ones while they differ from those of each operation, so both are set.
    """
    before = [operation.fp32_precision for operation in OPERATIONS]
    _set_each(["ieee"] * len(OPERATIONS))
    products = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("highest")
        BACKENDS.cudnn.allow_tf32 = False
        _set_each(["ieee"] * len(OPERATIONS))
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(products)
        BACKENDS.cudnn.allow_tf32 = before[OPERATIONS.index(BACKENDS.cudnn.conv)] == "tf32"
        _set_each(before)


def _set_each(precisions: list[str]) -> None:
    """An operation is left to follow its backend wherever that gives the wanted precision."""
    for operation, precision in zip(OPERATIONS, precisions, strict=True):
        operation.fp32_precision = "none"
        if operation.fp32_precision != precision:
            operation.fp32_precision = precision
