"""Starting and resuming runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

from fieldflow.core.arithmetic import full_precision
from fieldflow.core.errors import Interrupted, Stopped
from fieldflow.core.ranks import Ranks, launched_ranks
from fieldflow.core.runtime import resolve_device
from fieldflow.pipeline.attempts import attempt, run_point, run_system
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import CONFIG, RunFolder
from fieldflow.pipeline.loading import load_config
from fieldflow.pipeline.points import points_of
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.scan import Entry, ScanResults
from fieldflow.pipeline.scan_tables import print_point, print_scan
from fieldflow.pipeline.sharing import Sharing
from fieldflow.pipeline.signals import listening
from fieldflow.pipeline.supervisor import phase
from fieldflow.pipeline.tables import print_results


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
    if not config.scan:
        results = run_system(folder, config, ranks, speaks, new)
        if speaks:
            print_results(results, config.system.assumptions())
        return results
    table = _scan(folder, config, ranks, speaks, new)
    if ranks.leads:
        with phase("writing of the report", speaks):
            from fieldflow.report.page import write_report  # matplotlib is slow to import

            write_report(folder.path, trusted=True)  # for its plots
    if speaks:
        print_scan(table)
    return table


def _scan(folder: RunFolder, config: Config, ranks: Ranks, speaks: bool, new: bool) -> ScanResults:
    with phase("set-up of the system", speaks):
        if config.scans_only_numbers:
            config.prepare(ranks)
        else:
            config.input_files()  # a missing one is refused before the folder is made
        device = resolve_device(config.device)
    with listening() as listener, attempt(folder, config, device, ranks, speaks, new):
        with phase("loading of the config", speaks):
            scan = load_config(folder.path / CONFIG)  # from the copies, which cannot change
        if scan.scans_only_numbers:
            results = _one_after_another(folder, scan, ranks, speaks)
        else:
            results = Sharing(folder, scan, device, ranks, listener, speaks).run()
        ranks.lead(results.write_json)
    return results


def _one_after_another(folder: RunFolder, scan: Config, ranks: Ranks, speaks: bool) -> ScanResults:
    """All the threads and ranks work on each point, which starts from its neighbour's flow."""
    entries: list[Entry] = []
    results = ScanResults(folder.path, scan, entries)
    for point in points_of(scan, folder.path):
        if speaks:
            print_point(point)
        entries.append(Entry(point, run_point(point, scan, ranks, speaks)))
        ranks.lead(results.write_table)
    with phase("analysis of the scan", speaks):
        return replace(results, analysis=ranks.lead(lambda: results.analysed().analysis))
