"""Fitting a batch into a GPU's free memory.

A batch is cut up after its random numbers have been drawn, so a seed gives the same draws however
much memory is free.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

SHARE_OF_FREE = 0.25  # a graph needs as much again, and the batch itself needs some
MOST_TRIAL_ROWS = 64


@dataclass
class InPieces:
    """Applies a function that treats each row on its own to as many rows at a time as will fit."""

    function: Callable[[Tensor], Any]
    quicker: Callable[[Tensor], Any]
    """The same function, perhaps compiled or replayed, which makes each new size costly."""
    free_graphs: Callable[[], None]
    size: int = 0
    sized_for: float = 0

    def __call__(self, rows: Tensor) -> Any:
        if not rows.is_cuda:
            return self.quicker(rows)
        while True:
            try:
                if len(rows) > self.sized_for:
                    self.size = len(rows)
                    self.size, self.sized_for = self._rows_that_fit(rows), len(rows)
                return self._piece_by_piece(rows)
            except torch.OutOfMemoryError:
                if (tried := min(self.size, len(rows))) <= 1:
                    raise
            # Only out here has the exception let go of the failed pass's tensors.
            self.size, self.sized_for = tried // 2, math.inf
            self.free_graphs()

    def _piece_by_piece(self, rows: Tensor) -> Any:
        if len(rows) <= self.size:
            return self.quicker(rows)
        pieces = [self.quicker(piece) for piece in rows.split(self.size)]
        return tree_map(lambda *parts: torch.cat(parts), *pieces)

    def _rows_that_fit(self, rows: Tensor) -> int:
        """From the peak of a trial on a few rows, since the user's own density may be in it."""
        device, trial = rows.device, rows[: min(MOST_TRIAL_ROWS, math.ceil(len(rows) / 8))]
        self.function(trial)  # a first call also allocates tables and workspaces, which stay
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        held, (free, _) = torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)
        self.function(trial)
        each = max(1, torch.cuda.max_memory_allocated(device) - held) / len(trial)
        return 2 ** int(math.log2(max(1, SHARE_OF_FREE * free / each)))
