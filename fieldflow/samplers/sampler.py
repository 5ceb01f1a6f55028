"""What the samplers share."""

from abc import abstractmethod

import torch
from torch import nn

from fieldflow.core.estimate import Cause, Withheld
from fieldflow.core.flow import Flow
from fieldflow.core.job import Job
from fieldflow.core.options import Compile
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import names
from fieldflow.core.system import Definition
from fieldflow.estimation.probes import WALKERS
from fieldflow.flows.foreign import as_flow
from fieldflow.flows.storage import fingerprint
from fieldflow.samplers.prober import Prober, Probes
from fieldflow.samplers.recorder import Evidence, Recorder, Request

MOST_DRIFT = 1e-4  # in log q, or four roundings for each coordinate if that is more


class Sampler(Job):
    """Warms up, then records rows of draws until the recorder reaches its goal."""

    saved = names("seconds", "generator", "recorder")
    recorder: Recorder

    def __init__(self, name: str, setup: Setup, request: Request, flow: Flow | None) -> None:
        super().__init__(setup.ranks)
        self.name, self.setup, self.generator = name, setup, setup.own_stream(name)
        self.prober = (request.prober or Prober(setup, flow)) if flow else None
        self.entered = torch.zeros(len(setup.system.states.names), dtype=torch.bool)

    @property
    def warming_up(self) -> bool:
        return False

    @abstractmethod
    def advance(self) -> None:
        """A short piece of the warm-up, or of the recording."""

    @property
    def progress(self) -> float:
        return self.recorder.count / self.recorder.goal

    def step(self) -> None:
        with torch.no_grad():
            self.advance()
        self.note = "warm-up" if self.warming_up else ""
        self.tick()
        self.recorder.flush_if_due(self.seconds, self._evidence)
        self.start_clock()  # the checks' time is not the sampler's

    def reweighed(self, probes: Probes) -> Probes:
        """With the weights that this sampler's draws would have there."""
        return probes

    @torch.no_grad()
    def _evidence(self, draws: int) -> Evidence:
        system, entered = self.setup.system, self.entered
        flaw = Withheld(reason, Cause.DIVERGENCE) if (reason := system.explorer.flaw()) else None
        if not (prober := self.prober):
            return Evidence({}, entered, flaw)
        if prober.drift > max(MOST_DRIFT, 4 * torch.finfo(self.setup.dtype).eps * system.dim):
            flaw = flaw or Withheld(
                f"on {self.setup.device}, the flow's log density is {prober.drift:.2g} away from "
                "that of its own draws, so the device is rounding too much. Use precision: float64",
                Cause.ARITHMETIC,
            )
        flaw = flaw or prober.unsettled_search(draws)
        found = {source: self.reweighed(probes) for source, probes in prober.probes(draws).items()}
        for source, probes in found.items():
            entered = entered | system.states.contain(probes.points).any(0).cpu()
            if source == WALKERS:
                entered = entered | prober.walkers.entered.cpu()
        return Evidence(found, entered, flaw, fingerprint(prober.proposals.flow))

    def metrics(self) -> dict[str, float]:
        return {"draws": self.recorder.count}

    def prepare_to_save(self) -> None:
        self.recorder.collect()


def setup_for(
    definition: Definition, given: nn.Module, seed: int, compile: Compile
) -> tuple[Setup, Flow]:
    """Samplers run where the flow is."""
    flow = as_flow(given)
    flow.require_dim(definition.dim)
    setup = Setup(definition.system, seed, flow.device, flow.dtype, compile)
    return setup.matching(flow.state_dict()), flow
