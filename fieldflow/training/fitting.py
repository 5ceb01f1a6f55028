"""Fitting a flow to existing samples by maximum likelihood."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fieldflow.core.errors import InputError
from fieldflow.core.flow import Flow
from fieldflow.core.job import Job, entry_point
from fieldflow.core.options import Count, Device, NonNegative, Positive, Precision
from fieldflow.core.ranks import ALONE
from fieldflow.core.setup import CarryOut, Setup, directly
from fieldflow.core.snapshots import names
from fieldflow.core.system import Definition, System
from fieldflow.flows.foreign import AnyFlow, as_flow
from fieldflow.kernels.walkers import FILL_EVERY_MODE
from fieldflow.training.optimizer import GuardedAdam, flat
from fieldflow.training.schedule import Schedule
from fieldflow.training.start import first_flow

FEWEST, MOST, BATCH = 32, 2**16, 256
RELAXING_STEPS = 3
STEPS_BETWEEN_LOOKS = 20


@entry_point
def fit(
    system: Definition,
    configurations: Any,
    *,
    flow: AnyFlow | None = None,
    steps: Count = 500,
    learning_rate: Positive = 0.02,
    seed: NonNegative = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    progress: bool = False,
) -> Flow:
    """Fit the system's flow, or a copy of `flow`, to an array of configurations or a trajectory.

    The samples need not be in equilibrium: give the result to `train`, which mends that.
    """
    setup = Setup.of(system, seed, device, precision)
    data = torch.as_tensor(system.configurations_in(configurations))
    start = None if flow is None else as_flow(flow)
    return fitted(setup, data, start, steps, learning_rate, directly(progress))


def fitted(
    setup: Setup, data: Tensor, start: Flow | None, steps: int, rate: float, carry_out: CarryOut
) -> Flow:
    setup = setup.matching(start.state_dict() if start else {})
    return carry_out("fit", setup, lambda setup: Fitting(setup, data, start, steps, rate)).result()


class Fitting(Job):
    """Keeps the weights that did best on the last tenth of the samples. Every rank does it all."""

    name = "fit"
    saved = names("seconds", "flow", "optimizer", "generator", "done", "best", "best_weights")

    def __init__(
        self, setup: Setup, data: Tensor, start: Flow | None, steps: int, learning_rate: float
    ) -> None:
        super().__init__(setup.ranks)
        setup = replace(setup, ranks=ALONE)
        system, self.generator = setup.system, setup.shared_stream(self.name)
        self.flow, _, kernel = first_flow(
            setup, system.log_prob, FILL_EVERY_MODE, start, self.generator
        )
        points = usable_points(system, data).to(setup.device, setup.dtype)
        if not any(weight.requires_grad for weight in self.flow.parameters()):
            raise InputError("fit: the flow has no weights to fit")
        # A few exact steps widen coordinates that dynamics held fixed, such as constrained bonds.
        parts = [kernel.moved(p, RELAXING_STEPS, self.generator)[0] for p in points.split(1024)]
        self.points, self.held_out = torch.cat(parts).tensor_split([9 * len(points) // 10])
        self.optimizer, self.schedule = GuardedAdam(self.flow), Schedule(steps, None)
        self.learning_rate, self.done = learning_rate, 0
        self.best, self.best_weights = -math.inf, self.optimizer.weights.clone()

    @property
    def progress(self) -> float:
        return self.schedule.progress(self.done, 0.0)[0]

    def restored(self) -> None:
        self.optimizer.attach(self.flow)

    def step(self) -> None:
        device, weights = self.points.device, self.optimizer.parameters
        rows = torch.randint(len(self.points), (BATCH,), generator=self.generator, device=device)
        loss = -self.flow.log_prob(self.points[rows]).mean()
        gradient = flat(torch.autograd.grad(loss, weights, materialize_grads=True))
        self.optimizer.step(gradient, self.learning_rate * self.schedule.rate_factor(self.done, 0))
        self.done += 1
        if self.done % STEPS_BETWEEN_LOOKS == 0 or self.progress >= 1:
            with torch.no_grad():
                score = self.flow.log_prob(self.held_out).mean().item()
            if score > self.best:
                self.best, self.best_weights = score, self.optimizer.weights.clone()

    def metrics(self) -> dict[str, float]:
        return {"step": self.done, "held_out_log_likelihood": self.best}

    def result(self) -> Flow:
        self.optimizer.weights.copy_(self.best_weights)
        self.flow.record = None
        return self.flow


def usable_points(system: System, data: Tensor) -> Tensor:
    shape = system.space.shape
    if tuple(data.shape[-len(shape) :]) != shape:
        raise InputError(f"samples: have shape {tuple(data.shape)}, and should end in {shape}")
    data = data.reshape(-1, *shape)
    if len(data) < FEWEST:
        raise InputError(f"samples: there are {len(data)}, and {FEWEST} are needed")
    points = system.space.points(data[:: math.ceil(len(data) / MOST)].double().cpu())
    possible = torch.cat([system.log_prob(part) for part in points.split(1024)]).isfinite()
    if not possible.all():
        raise InputError(
            f"samples: the density is zero at {int((~possible).sum())} of them. They must be "
            "configurations that the system allows, in its units and in its order"
        )
    return points
