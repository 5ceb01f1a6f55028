"""Starting and resuming runs."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from time import monotonic

import torch

from fieldflow.core.errors import Stopped
from fieldflow.core.ranks import Ranks, launched_ranks
from fieldflow.core.runtime import resolve_device
from fieldflow.core.setup import Setup
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import CONFIG, RunFolder
from fieldflow.pipeline.loading import load_config
from fieldflow.pipeline.provenance import begin_attempt, store_config, update_config
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.signals import listening
from fieldflow.pipeline.stages import Stages
from fieldflow.pipeline.supervisor import Supervisor
from fieldflow.pipeline.tables import print_results


def run(
    config: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    quiet: bool = False,
) -> Results:
    """Do what `fieldflow run` does. `quiet` hides the progress bars and the closing table."""
    with listening(), launched_ranks() as ranks:
        settings = load_config(config, overrides)
        chosen = RunFolder.unused(Path(config).stem) if out is None else RunFolder(Path(out))
        return _attempt(ranks.lead(lambda: chosen), settings, ranks, quiet, new=True)


def resume(
    folder: str | PathLike[str], overrides: Sequence[str] = (), quiet: bool = False
) -> Results:
    """Continue a stopped run, or extend a finished one."""
    with listening(), launched_ranks() as ranks:
        stored = RunFolder.existing(Path(folder))
        return _attempt(stored, load_config(stored.path / CONFIG, overrides), ranks, quiet, False)


def _attempt(folder: RunFolder, config: Config, ranks: Ranks, quiet: bool, new: bool) -> Results:
    device, dtype = resolve_device(config.device), getattr(torch, config.precision)
    setup = Setup(config.system, config.seed, device, dtype, config.compile, ranks)
    speaks = ranks.leads and not quiet
    with listening() as listener, ExitStack() as stack:
        ranks.lead(lambda: stack.enter_context(folder.locked(new)))
        ranks.lead(lambda: (store_config if new else update_config)(folder, config))
        supervisor = Supervisor(folder, config, setup, listener, speaks)
        note = begin_attempt(folder, setup) if ranks.leads else None
        outcome = "failed"
        try:
            results = Stages(supervisor).run()
            outcome = "finished"
        except Stopped as stop:
            outcome = f"stopped: {stop}"
            raise Stopped(f"{stop}. Continue with: fieldflow resume {folder.path}") from None
        finally:
            if note:
                with suppress(Stopped):  # the disk may be full
                    seconds = monotonic() - listener.started
                    note(outcome=outcome, seconds=seconds, saving=supervisor.saving_seconds)
    if speaks:
        print_results(results)
    return results
