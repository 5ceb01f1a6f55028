"""Work that advances in short steps, so that it can stop after any of them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Self

from pydantic import ConfigDict, validate_call

from fieldflow.core.arithmetic import full_precision
from fieldflow.core.progress import progress_bar
from fieldflow.core.ranks import Ranks
from fieldflow.core.snapshots import names


def entry_point[Function: Callable](function: Function) -> Function:
    """For a function by which users start a job: it checks its arguments, and holds precision."""
    validated = validate_call(config=ConfigDict(arbitrary_types_allowed=True))
    return full_precision()(validated(function))


def listing_options[Function: Callable](function: Function, options: type) -> Function:
    """An entry point whose signature lists its `**options`, which are that class's fields."""
    *common, _ = (signature := inspect.signature(function)).parameters.values()
    listed, checked = inspect.signature(options).parameters.values(), entry_point(function)
    vars(checked)["__signature__"] = signature.replace(parameters=[*common, *listed])
    return checked


class Job(ABC):
    """Building one is deterministic. All that changes afterwards is named in `saved`."""

    name: str
    saved: Mapping[str, str] = names("seconds")
    note = ""
    """A few words for the progress bar."""
    fixes_device = False
    """Whether the saved state has another meaning on another kind of device."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.seconds, self._last_tick = 0.0, monotonic()

    @property
    @abstractmethod
    def progress(self) -> float:
        """The fraction that is done."""

    @abstractmethod
    def step(self) -> None: ...

    def metrics(self) -> dict[str, float]:
        """Figures for the log. Unlike a step, this may wait for the device."""
        return {}

    def prepare_to_save(self) -> None:  # noqa: B027
        """Bring everything that is pending into the saved attributes."""

    def tick(self) -> None:
        """Add the time since the last tick to `seconds`."""
        now = monotonic()
        self.seconds, self._last_tick = self.seconds + now - self._last_tick, now

    def start_clock(self) -> None:
        """Leave out the time since the last tick, in which the job was not at work."""
        self._last_tick = monotonic()

    def finish(self, progress: bool, watch: Callable[["Job"], None] = lambda job: None) -> Self:
        """Step to the end. `watch` sees the job before each step, and may raise to stop it."""
        with progress_bar(self.name, progress) as update:
            while True:
                self.tick()
                watch(self)
                if self.progress >= 1:
                    return self
                update(self.progress, self.note)
                self.step()
