"""Starting and resuming runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import Any

from fieldflow.core.arithmetic import full_precision
from fieldflow.core.errors import Interrupted, Stopped
from fieldflow.core.progress import progress_line
from fieldflow.core.ranks import Ranks, launched_ranks
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import CONFIG, RunFolder
from fieldflow.pipeline.loading import load_config
from fieldflow.pipeline.provenance import begin_attempt, begin_folder, update_config
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.scan import ScanResults, points_of
from fieldflow.pipeline.signals import listening
from fieldflow.pipeline.stages import Stages
from fieldflow.pipeline.supervisor import Supervisor, phase
from fieldflow.pipeline.tables import print_point, print_results, print_scan


def run(
    config: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    quiet: bool = False,
) -> Results | ScanResults:
    """Do what `fieldflow run` does. `quiet` hides the progress bars and the closing table."""
    with _command() as ranks:
        with phase("loading of the config", ranks.leads and not quiet):
            settings = load_config(config, overrides)
        chosen = RunFolder.unused(Path(config).stem) if out is None else RunFolder(Path(out))
        return _carry_out(ranks.lead(lambda: chosen), settings, ranks, quiet, new=True)


def resume(
    folder: str | PathLike[str], overrides: Sequence[str] = (), quiet: bool = False
) -> Results | ScanResults:
    """Continue a stopped run, or extend a finished one."""
    with _command() as ranks:
        stored = RunFolder.existing(Path(folder))
        with phase("loading of the config", ranks.leads and not quiet):
            settings = load_config(stored.path / CONFIG, overrides)
        return _carry_out(stored, settings, ranks, quiet, new=False)


@contextmanager
def _command() -> Iterator[Ranks]:
    """Listen for signals, and end any stop with advice. scripts/slurm_job.sh reads these words."""
    with listening() as listener, launched_ranks() as ranks:
        try:
            yield ranks
        except (Stopped, Interrupted) as stop:
            loss = "" if listener.has_saved_work else " No new work was saved."
            advice = "Give the same command again"
            if listener.resumable:
                advice = f"Continue with: fieldflow resume {listener.resumable}"
            raise Stopped(f"{stop}.{loss} {advice}") from None


@full_precision()
def _carry_out(
    folder: RunFolder, config: Config, ranks: Ranks, quiet: bool, new: bool
) -> Results | ScanResults:
    speaks = ranks.leads and not quiet
    with _attempt(folder, config, ranks, speaks, new) as supervisor:
        results = _scan(supervisor) if config.scan else Stages(supervisor).run()
    if config.scan and ranks.leads:
        with phase("writing of the report", speaks):
            from fieldflow.report.page import write_report  # matplotlib is slow to import

            write_report(folder.path, trusted=True)  # for its plots
    if speaks and isinstance(results, ScanResults):
        print_scan(results)
    elif speaks and isinstance(results, Results):
        print_results(results, config.system.assumptions())
    return results


def _scan(whole: Supervisor) -> ScanResults:
    ranks, speaks = whole.setup.ranks, whole.shows_progress
    done: list[tuple[dict[str, Any], Results]] = []
    results = ScanResults(whole.folder.path, done)
    with phase("loading of the config", speaks):
        scan = load_config(whole.folder.path / CONFIG)  # from the copies, which cannot change
    for point in points_of(scan, whole.folder.path):
        if speaks:
            print_point(point.folder.path.name, point.values)
        with phase("set-up of the point", speaks):
            begun = ranks.lead(point.prepare)
            config = point.config(scan, begun)
        with _attempt(point.folder, config, ranks, speaks, new=not begun) as supervisor:
            done.append((point.values, Stages(supervisor).run()))
        ranks.lead(results.write_table)
    ranks.lead(results.write_json)
    return results


@contextmanager
def _attempt(
    folder: RunFolder, config: Config, ranks: Ranks, speaks: bool, new: bool
) -> Iterator[Supervisor]:
    """Hold the folder, and record there how the work ended."""
    with phase("set-up of the system", speaks):
        setup = config.prepare(ranks)
    with listening() as listener, ExitStack() as stack:
        with phase("wait for the folder's lock", speaks):
            ranks.lead(lambda: stack.enter_context(folder.locked(new)))
        with progress_line("storing of the config", speaks):  # a signal waits for all its files
            ranks.lead(lambda: (begin_folder if new else update_config)(folder, config))
        listener.resumable = listener.resumable or folder.path  # a scan's, and not its point's
        supervisor = Supervisor(folder, config, setup, listener, speaks)
        note = begin_attempt(folder, setup) if ranks.leads else lambda **_: None
        started, outcome = monotonic(), "failed"
        try:
            yield supervisor
            outcome = "finished"
        except (Stopped, Interrupted) as stop:
            outcome = f"stopped: {stop}"
            raise
        finally:
            with suppress(Stopped):  # the disk may be full
                seconds = {"seconds": monotonic() - started, "saving": supervisor.saving_seconds}
                note(outcome=outcome, **seconds)
