"""The processes that share one run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from fieldflow.core.errors import InputError, Stopped

# The leader's checks on a large system can outlast torch's default of half an hour.
LONGEST_WAIT = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks:
    """This process among `size`. Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def rounded(self, count: int) -> int:
        """The least count from this one up that the ranks can share equally."""
        return count + -count % self.size

    def share(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self.size)[self.rank]

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        tensor = tensor / self.size
        self._collective(distributed.all_reduce, tensor)
        return tensor

    def maximum(self, *values: float) -> list[float]:
        """These travel between the CPUs, so no GPU has to wait."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        self._collective(distributed.all_reduce, tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value on the leader, and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.leads else []
        self._collective(distributed.gather_object, value, values or None)
        return values

    def lead[Value](self, action: Callable[[], Value]) -> Value:
        """The leader acts, and every rank gets its result, its refusal or its stop."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [action()]
            except (InputError, Stopped) as error:
                outcome = [error]
        self._collective(distributed.broadcast_object_list, outcome)
        if isinstance(outcome[0], InputError | Stopped):
            raise outcome[0]
        return outcome[0]

    def _collective(self, operation: Callable[..., Any], *arguments: Any) -> None:
        try:
            operation(*arguments)
        except RuntimeError as error:  # gloo has no type of its own for a lost peer
            raise Stopped(f"rank {self.rank} lost touch with the others: {error}") from None


ALONE = Ranks()


@contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """The ranks that torchrun, or whatever else set RANK and WORLD_SIZE, has started."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    ours = not distributed.is_initialized()
    if ours:
        backends = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backends, timeout=LONGEST_WAIT)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()
