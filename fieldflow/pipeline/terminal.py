"""The style of the tables in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fieldflow.core.estimate import Estimate


def plain_table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE, pad_edge=False, collapse_padding=True)


def cell(estimate: Estimate) -> str:
    return "withheld" if estimate.reason else str(estimate)


def plain_console() -> Console:
    """Users' paths and names are printed as they are, never read as markup."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 110
    return console
