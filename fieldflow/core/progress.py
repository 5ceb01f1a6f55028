"""Progress on standard error: a bar in a terminal, plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

SECONDS_BETWEEN_LINES = 10.0

Update = Callable[[float, str], None]
"""Takes the fraction that is done, and a short note."""


@contextmanager
def progress_bar(label: str, shown: bool) -> Iterator[Update]:
    console = Console(stderr=True, quiet=not shown)
    columns = (f"{label:12}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    live = shown and console.is_terminal
    bar = Progress(*columns, "{task.description}", console=console)
    task = bar.add_task("", total=1.0)
    started = printed = time.monotonic()

    def update(fraction: float, note: str) -> None:
        nonlocal printed
        bar.update(task, completed=fraction, description=note)
        if not live and time.monotonic() - printed > SECONDS_BETWEEN_LINES:
            printed = time.monotonic()
            console.out(f"{label}: {fraction:.0%} after {printed - started:.0f} s  {note}".rstrip())

    if live:
        with bar:
            yield update
            bar.update(task, completed=1.0)
    else:
        yield update
        console.out(f"{label}: done in {time.monotonic() - started:.1f} s")
