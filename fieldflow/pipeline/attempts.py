"""One command's work in a run folder: holding the folder, and recording how the work ended."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic

import torch

from fieldflow.core.errors import Interrupted, Stopped
from fieldflow.core.estimate import Estimate
from fieldflow.core.progress import progress_line
from fieldflow.core.ranks import Ranks
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import CONFIG, RunFolder
from fieldflow.pipeline.loading import load_config
from fieldflow.pipeline.points import Point
from fieldflow.pipeline.provenance import begin_attempt, begin_folder, update_config
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.signals import listening
from fieldflow.pipeline.stages import Stages
from fieldflow.pipeline.supervisor import Supervisor, phase


def run_system(folder: RunFolder, config: Config, ranks: Ranks, speaks: bool, new: bool) -> Results:
    with phase("set-up of the system", speaks):
        setup = config.prepare(ranks)
    with (
        listening() as listener,
        attempt(folder, config, setup.device, ranks, speaks, new) as seconds,
    ):
        compared = {n: _other_log_z(folder, config, n, ranks, speaks) for n in config.comparisons}
        supervisor = Supervisor(folder, config, setup, listener, speaks)
        try:
            return Stages(supervisor, compared).run()
        finally:
            seconds["saving"] = supervisor.saving_seconds


def _other_log_z(
    folder: RunFolder, config: Config, quantity: str, ranks: Ranks, speaks: bool
) -> Estimate:
    """That of the system which the quantity compares with, from a run in a folder of its own."""
    comparison = config.comparisons[quantity]
    own = RunFolder(folder.path / comparison.name)
    with phase(f"set-up of {comparison.name}", speaks):
        begun = ranks.lead(own.begun_or_cleared)
        system = load_config(own.path / CONFIG).system if begun else comparison.other()
    error = config.sample.errors.get(quantity)
    errors = {"log_z": error / abs(comparison.unit) / math.sqrt(2)} if error else {}
    sample = config.sample.model_copy(update={"errors": errors})
    changes = {"system": system, "seed": config.seed + 1, "sample": sample, "reference": {}}
    changes |= {"estimates": "log_z"} | dict.fromkeys(["flow", "fit", *config.products])
    results = run_system(own, config.model_copy(update=changes), ranks, speaks, new=not begun)
    return results.estimates["log_z"]


def run_point(point: Point, scan: Config, ranks: Ranks, speaks: bool) -> Results:
    with phase("set-up of the point", speaks):
        begun = ranks.lead(point.prepare)
        config = point.config(scan, begun)
    return run_system(point.folder, config, ranks, speaks, new=not begun)


@contextmanager
def attempt(
    folder: RunFolder, config: Config, device: torch.device, ranks: Ranks, speaks: bool, new: bool
) -> Iterator[dict[str, float]]:
    """Hold the folder, and record there how the work ended, with the times in the given dict."""
    with listening() as listener, ExitStack() as stack:
        with phase("wait for the folder's lock", speaks):
            ranks.lead(lambda: stack.enter_context(folder.locked(new)))
        with progress_line("storing of the config", speaks):  # a signal waits for all its files
            ranks.lead(lambda: (begin_folder if new else update_config)(folder, config))
        listener.resumable = listener.resumable or folder.path  # a scan's, and not its point's
        note = begin_attempt(folder, config, device, ranks) if ranks.leads else lambda **_: None
        started, outcome, seconds = monotonic(), "failed", {"saving": 0.0}
        try:
            yield seconds
            outcome = "finished"
        except (Stopped, Interrupted) as stop:
            outcome = f"stopped: {stop}"
            raise
        finally:
            with suppress(Stopped):  # the disk may be full
                note(outcome=outcome, seconds=monotonic() - started, **seconds)
