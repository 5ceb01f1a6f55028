"""The command line. Heavy imports wait until a command needs them, so that --help is quick."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fieldflow.core.errors import InputError, Stopped
from fieldflow.core.progress import progress_line
from fieldflow.pipeline.signals import listening

BAD_INPUT, INCOMPLETE, STOPPED = 2, 3, 75
OUT_OF_MEMORY = (
    "the run ran out of memory. Resume it where more is free, or start again with fewer "
    "train.walkers or chains"
)

app = typer.Typer(
    help="Observables and free energies with error bars, from normalizing flows.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY.PATH=VALUE", help="Change one key. May be repeated."),
]
RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Trust = Annotated[bool, typer.Option("--trust", help="Allow input files that hold Python.")]
Folder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new or empty run folder. By default, one under runs/."),
]


@app.command()
def run(config: ConfigFile, out: Folder = None, overrides: Overrides = None) -> None:
    """Train a flow, sample, print the estimates and write a run folder.

    Exits with 2 for bad input, 3 if a quantity has no estimate that passed its checks or a point
    of a scan failed, and 75 if a signal or the time limit stopped it.
    """
    with _exit_statuses(), listening():
        with _importing():
            from fieldflow import runner

        if not runner.run(config, out, overrides or ()).complete:
            raise typer.Exit(INCOMPLETE)


@app.command()
def resume(folder: RunFolder, overrides: Overrides = None) -> None:
    """Continue a stopped run, or extend a finished one with --set sample.draws=N."""
    with _exit_statuses(), listening():
        with _importing():
            from fieldflow import runner

        if not runner.resume(folder, overrides or ()).complete:
            raise typer.Exit(INCOMPLETE)


@app.command()
def report(folder: RunFolder, trust: Trust = False) -> None:
    """Write report.html in a run folder, also while the run is going."""
    with _importing():
        from fieldflow.report.page import write_report

    with _exit_statuses(), progress_line("writing of the report", True):
        path = write_report(folder, trust)
    typer.echo(f"Wrote {path}")


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Validate a config and say what it describes, without training.

    Exits with 3 if some points of a library or a scan would be refused.
    """
    with _importing():
        from fieldflow.pipeline import checking
        from fieldflow.pipeline.loading import load_config

    with _exit_statuses():
        with progress_line("loading of the config", True):
            settings = load_config(config, overrides or ())
        if not checking.check(settings):
            raise typer.Exit(INCOMPLETE)


@contextmanager
def _importing() -> Iterator[None]:
    """Modules live to the end, and looking for garbage among them would cost about a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(BAD_INPUT) from None
    except Stopped as stop:
        typer.echo(f"stopped: {stop}", err=True)
        raise typer.Exit(STOPPED) from None
    except (MemoryError, RuntimeError) as error:
        from fieldflow.core.runtime import ran_out_of_memory

        if not ran_out_of_memory(error):
            raise
        detail = str(error).partition("\n")[0] or "no size was given"
        typer.echo(f"error: {OUT_OF_MEMORY}\n({detail})", err=True)
        raise typer.Exit(BAD_INPUT) from None
