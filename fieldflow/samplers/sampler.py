"""What the samplers share."""

from abc import abstractmethod
from typing import ClassVar, Generic, TypeVar

import torch
from torch import nn

from fieldflow.core.flow import Flow
from fieldflow.core.job import Job
from fieldflow.core.options import Compile
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.estimation.samples import Samples
from fieldflow.flows.foreign import as_flow
from fieldflow.samplers.recorder import Recorder

Result = TypeVar("Result", bound=Samples)


class Sampler(Job, Generic[Result]):
    """Warms up, then records rows of draws until the recorder reaches its goal."""

    saved: ClassVar[tuple[str, ...]] = (*Job.saved, "generator", "recorder")
    result_type: type[Result]
    recorder: Recorder

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.ranks)
        self.setup, self.generator = setup, setup.own_stream(self.name)

    @property
    def warming_up(self) -> bool:
        return False

    @abstractmethod
    def advance(self) -> None:
        """A short piece of the warm-up, or of the recording."""

    @property
    def progress(self) -> float:
        return self.recorder.count / self.recorder.goal

    @property
    def note(self) -> str:
        return "warm-up" if self.warming_up else ""

    def step(self) -> None:
        with torch.no_grad():
            self.advance()
        self.tick()
        self.recorder.flush_if_due(self.seconds)

    def metrics(self) -> dict[str, float]:
        return {"draws": self.recorder.count}

    def prepare_to_save(self) -> None:
        self.recorder.collect()

    def run(self, progress: bool) -> Result:
        self.finish(progress)
        return self.result_type(self.setup.system, self.recorder.request.chunks)


def setup_for(system: System, given: nn.Module, seed: int, compile: Compile) -> tuple[Setup, Flow]:
    """Samplers run where the flow is."""
    flow = as_flow(given)
    flow.require_dim(system.dim)
    system.align_with(flow)
    return Setup(system, seed, flow.device, flow.dtype, compile), flow
