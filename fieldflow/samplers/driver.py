"""One loop that runs any local kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fieldflow.kernels.kernel import Kernel, State
from fieldflow.kernels.tuning import warm_up
from fieldflow.samplers.plan import ChainPlan


@torch.no_grad()
def run_chains(
    kernel: Kernel, start: Tensor, plan: ChainPlan, batch: int, generator: torch.Generator
) -> Iterator[tuple[State, Tensor]]:
    """Warm up, freeze the kernel, then yield the visited states and their acceptance.

    They come flat in the order (draw, chain), about `batch` at a time, so that whatever follows
    can work on large batches.
    """
    kernel, state = warm_up(kernel, kernel.start(start), plan.warmup, generator)
    block = max(1, batch // plan.chains)
    for done in range(0, plan.length, block):
        steps = []
        for _ in range(min(block, plan.length - done)):
            state, acceptance = kernel.step(state, generator)
            steps.append((state.position, state.log_prob, acceptance))
        position, log_prob, acceptance = map(torch.cat, zip(*steps, strict=True))
        yield State(position, log_prob), acceptance
