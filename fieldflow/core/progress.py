"""Progress on standard error: a live line in a terminal, plain lines in a log.

A thread does the showing, so that it goes on however long one call takes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from threading import Event, Thread
from time import monotonic

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

NOTE = "{task.description}"
SECONDS_BETWEEN_LINES = 10.0
QUIET_SECONDS = 2.0  # work that ends sooner needs no sign of life

Update = Callable[[float, str], None]
"""Takes the fraction that is done, and a short note."""


class _Display:
    """Of a job, whose fraction done is known, or else of a phase."""

    last_line = monotonic()  # shared, so that a row of short phases is not silent for long

    def __init__(self, label: str, is_job: bool) -> None:
        self.label, self.is_job = label, is_job
        self.console = Console(stderr=True)
        times = TimeElapsedColumn(), *(("to go:", TimeRemainingColumn()) if is_job else ())
        columns = f"{label:12}", BarColumn(), TaskProgressColumn(), *times, NOTE
        self.bar = Progress(*columns, console=self.console, transient=not is_job)
        self.task = self.bar.add_task("", total=1.0 if is_job else None)

    def update(self, fraction: float, note: str | None = None) -> None:
        self.bar.update(self.task, completed=fraction, description=note)

    def show(self) -> None:
        self.bar.reset(self.task)  # the time of an inner display does not count
        self.hidden, self.started = Event(), monotonic()
        self.thread = Thread(target=self._tick, args=[self.hidden], daemon=True)
        self.thread.start()

    def hide(self) -> None:
        self.hidden.set()
        self.thread.join()

    def log(self, text: str) -> None:
        _Display.last_line = monotonic()
        if not self.console.is_terminal:
            with suppress(OSError):  # the log's disk may be full
                self.console.out(f"{self.label}: {text}".rstrip())

    def _tick(self, hidden: Event) -> None:
        if self.console.is_terminal and (self.is_job or not hidden.wait(QUIET_SECONDS)):
            with self.bar:
                hidden.wait()
        task = self.bar.tasks[0]
        while not hidden.wait(
            max(QUIET_SECONDS, self.last_line + SECONDS_BETWEEN_LINES - monotonic())
        ):
            state = f"{task.completed:.0%}" if self.is_job else "still going"
            left = f", about {task.time_remaining:.0f} s to go" if task.time_remaining else ""
            self.log(f"{state} after {monotonic() - self.started:.0f} s{left}  {task.description}")


_innermost: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def _showing(display: _Display) -> Iterator[None]:
    """It takes the place of the one around it, which returns afterwards."""
    with ExitStack() as undo:
        if outer := _innermost.get():
            outer.hide()
            undo.callback(outer.show)
        undo.callback(_innermost.reset, _innermost.set(display))
        display.show()
        undo.callback(display.hide)
        yield


@contextmanager
def progress_line(label: str, shown: bool) -> Iterator[None]:
    """For work of unknown length. It shows nothing if the work is quick."""
    with _showing(_Display(label, is_job=False)) if shown else nullcontext():
        yield


@contextmanager
def progress_bar(label: str, shown: bool) -> Iterator[Update]:
    if not shown:
        yield lambda fraction, note: None
        return
    with _showing(display := _Display(label, is_job=True)):
        yield display.update
        display.update(1.0)
    display.log(f"done in {monotonic() - display.started:.1f} s")
