"""The command line. Heavy imports wait until a command needs them, so that --help is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fieldflow.core.errors import InputError

BAD_INPUT, INCOMPLETE = 2, 3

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
Folder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new or empty run folder. By default, one under runs/."),
]


@app.command()
def run(config: ConfigFile, out: Folder = None, overrides: Overrides = None) -> None:
    """Train a flow, sample, print the estimates and write a run folder.

    Exits with 2 for bad input, and with 3 if a quantity has no estimate that passed its checks.
    """
    from fieldflow.pipeline import runner

    with _reporting_bad_input():
        results = runner.run(config, out, overrides or ())
    if not results.complete:
        raise typer.Exit(INCOMPLETE)


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Validate a config and say what it describes, without training."""
    from fieldflow.pipeline.config import load_config
    from fieldflow.pipeline.tables import print_understood

    with _reporting_bad_input():
        print_understood(load_config(config, overrides or ()))


@contextmanager
def _reporting_bad_input() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(BAD_INPUT) from None
