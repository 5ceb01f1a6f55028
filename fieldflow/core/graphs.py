"""CUDA graphs, which replay hundreds of small kernels for the cost of one launch."""

import gc
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

CALLS_BEFORE_CAPTURE = 3  # a shape that comes once, like a last short batch, is not worth a graph


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class Graphs:
    """The graphs of one run. They share a pool, so they need the memory of the largest alone.

    Graphs share memory only if they were captured on one stream. They are all freed together,
    because freeing one also frees that stream's cuBLAS workspace, which the others still use.
    """

    def __init__(self) -> None:
        self.captured: dict[tuple, Captured] = {}

    def replayed[Function: Callable](self, function: Function) -> Function:
        """A function of tensors, replayed from one graph for each shape of its arguments.

        It must draw no random numbers, change nothing and never wait for the device. It may read
        tensors that are updated in place, such as weights. Its results carry no gradients.
        """
        calls: Counter[tuple] = Counter()

        def replaying(*arguments: Tensor) -> Any:
            key = (function, *((argument.shape, argument.dtype) for argument in arguments))
            calls[key] += 1
            if calls[key] < CALLS_BEFORE_CAPTURE:
                return function(*arguments)
            with torch.cuda.device_of(arguments[0]):
                if key not in self.captured:
                    self.captured[key] = self._capture(function, arguments)
                graph, inputs, outputs = self.captured[key]
                for static, argument in zip(inputs, arguments, strict=True):
                    static.copy_(argument.detach())
                graph.replay()
            return tree_map(torch.clone, outputs)  # the next replay of any graph may overwrite them

        return cast(Function, replaying)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _capture(self, function: Callable, arguments: tuple[Tensor, ...]) -> Captured:
        inputs = [argument.detach().clone() for argument in arguments]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function(*inputs)  # libraries set up a workspace for each stream, which capture forbids
        torch.cuda.current_stream().wait_stream(self._stream)
        gc.collect()  # or an earlier run's graphs might be freed in the middle of this capture
        # A pool cannot be used again once its last graph is gone, so ask one that is alive.
        pool = next((earlier.graph.pool() for earlier in self.captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may query the device meanwhile.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            outputs = function(*inputs)
        return Captured(graph, inputs, outputs)
