"""CUDA graphs, which replay hundreds of small kernels for the cost of one launch."""

import gc
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fieldflow.core.target import Target, value_and_gradient

Function = TypeVar("Function", bound=Callable)

CALLS_BEFORE_CAPTURE = 3  # a shape that comes once, like a last short batch, is not worth a graph


def graphed(function: Function, enabled: bool) -> Function:
    """A function of tensors, replayed from one graph for each shape of its arguments.

    It must draw no random numbers, change nothing and never wait for the device. It may read
    tensors that are updated in place, such as weights. Its results carry no gradients.
    """
    if not enabled:
        return function
    calls: Counter[tuple] = Counter()
    graphs: dict[tuple, tuple[Callable[[], None], list[Tensor], Any]] = {}

    def replaying(*arguments: Tensor) -> Any:
        key = tuple((argument.shape, argument.dtype) for argument in arguments)
        calls[key] += 1
        if calls[key] < CALLS_BEFORE_CAPTURE:
            return function(*arguments)
        if key not in graphs:
            inputs = [argument.detach().clone() for argument in arguments]
            with torch.cuda.device_of(inputs[0]):
                replay, outputs = capture(partial(function, *inputs))
            graphs[key] = replay, inputs, outputs
        replay, inputs, outputs = graphs[key]
        for static, argument in zip(inputs, arguments, strict=True):
            static.copy_(argument.detach())
        with torch.cuda.device_of(inputs[0]):
            replay()
        return tree_map(torch.clone, outputs)  # the next replay overwrites them

    return cast(Function, replaying)


def capture(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """A function that replays the work, and the tensors into which it writes the results."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()  # libraries set up their workspaces for each stream, which a capture forbids
    torch.cuda.current_stream().wait_stream(side)
    gc.collect()  # or an earlier stage's graphs might be freed in the middle of this capture
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread may query the device meanwhile.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        outputs = work()
    return graph.replay, outputs


def graphed_target(target: Target, enabled: bool) -> Target:
    """The same for a target, which stays differentiable in the points."""
    if not enabled:
        return target
    value = graphed(torch.no_grad()(target), enabled)
    both = graphed(partial(value_and_gradient, target), enabled)
    return lambda x: _KnownGradient.apply(x, both) if x.requires_grad else value(x)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, both: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        log_prob, ctx.gradient = both(points)
        return log_prob

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor, None]:
        return factor[:, None].to(ctx.gradient.dtype) * ctx.gradient, None
