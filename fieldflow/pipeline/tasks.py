"""What a worker is asked to do, and what it answers."""

from functools import cache
from pathlib import Path
from time import monotonic
from traceback import format_exc
from typing import NamedTuple

import torch
from pydantic import ValidationError

from fieldflow.core.arithmetic import full_precision
from fieldflow.core.errors import InputError, Interrupted, Stopped
from fieldflow.core.ranks import ALONE
from fieldflow.pipeline.attempts import run_point
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import CONFIG
from fieldflow.pipeline.loading import load_config
from fieldflow.pipeline.points import Point, points_of
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.signals import listening


class Outcome(NamedTuple):
    """A point ends with results, with the reason for a failure, or with the reason for a stop."""

    number: int
    results: Results | None = None
    failure: str | None = None
    stop: str | None = None
    traceback: str | None = None
    """Of a failure that was not a refusal of the input."""
    has_saved_work: bool = False


class Task(NamedTuple):
    """One point of the scan in a folder."""

    folder: Path
    number: int
    elapsed: float
    """Seconds since the command began, from which `wall_seconds` counts."""
    gpu: int | None

    def carry_out(self) -> Outcome:
        scan, points = _stored_scan(self.folder)
        point = points[self.number]
        if self.gpu is not None:
            torch.cuda.set_device(self.gpu)
        with listening() as listener, full_precision():
            listener.started = min(listener.started, monotonic() - self.elapsed)
            try:
                outcome = Outcome(self.number, run_point(point, scan, ALONE, speaks=False))
            except (Stopped, Interrupted) as stop:
                outcome = Outcome(self.number, stop=str(stop))
            except Exception as error:  # whatever befalls one point, the others go on
                trace = None if isinstance(error, InputError | ValidationError) else format_exc()
                outcome = Outcome(self.number, failure=point.reason_for(error), traceback=trace)
            return outcome._replace(has_saved_work=listener.has_saved_work)


@cache
def _stored_scan(folder: Path) -> tuple[Config, list[Point]]:
    scan = load_config(folder / CONFIG)
    return scan, list(points_of(scan, folder))
