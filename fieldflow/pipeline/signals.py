"""Signals that ask a run to stop. This module is light, so that it can listen from the start.

A job looks at `Listener.received` between its steps, and saves. All other work, and a step that
takes too long, is ended by `Interrupted`. That leaves the folder as a kill would: fit to resume.
"""

import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from fieldflow.core.errors import Interrupted

SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, n)]
SECONDS_BETWEEN_TRIES = 0.25


@dataclass
class Listener:
    """What one command has been asked, and how far it has got."""

    started: float = field(default_factory=monotonic)
    received: int = 0
    received_at: float = math.inf
    activity: str = ""
    grace: float = math.inf
    """For how many seconds after a signal the activity may go on."""
    interruption: Interrupted | None = None
    has_worked: bool = False
    """The time limit waits for one step, so that a job that requeues itself cannot loop."""
    has_saved_work: bool = False
    resumable: Path | None = None
    """The run folder, once it holds this command's config."""
    undo: ExitStack = field(default_factory=ExitStack)

    def __call__(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C waits for nothing
        if not self.received and hasattr(signal, "setitimer"):
            # Keep trying: the grace has to pass, and some code swallows every exception.
            before = signal.signal(signal.SIGALRM, lambda *_: self.interrupt_if_due())
            self.undo.callback(signal.signal, signal.SIGALRM, before)
            self.undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, SECONDS_BETWEEN_TRIES, SECONDS_BETWEEN_TRIES)
        self.received, self.received_at = number, min(self.received_at, monotonic())
        self.interrupt_if_due()

    def interrupt_if_due(self) -> None:
        if monotonic() >= self.received_at + self.grace:
            name = signal.Signals(self.received).name
            cause = f"received {name} during {self.activity}"
            self.interruption = self.interruption or Interrupted(cause)
            self.repeat_interruption()

    def repeat_interruption(self) -> None:
        """Unless it is on its way out already, in which case the clean-up must run undisturbed."""
        if self.interruption and sys.exception() is not self.interruption:
            raise self.interruption


_current: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening() -> Iterator[Listener]:
    """Note signals instead of dying of them. An inner block shares the outer one's listener."""
    if listener := _current.get():
        yield listener
        return
    listener = Listener()
    with listener.undo as undo:
        undo.callback(_current.reset, _current.set(listener))
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            for number in SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, listener))
        yield listener


@contextmanager
def interruptible(activity: str, grace: float = 0.0) -> Iterator[None]:
    """Let a signal end this block, `grace` seconds after it came. The innermost block decides."""
    listener = _current.get() or Listener()
    outer = listener.activity, listener.grace
    listener.repeat_interruption()  # if it was swallowed, what follows may be spoiled: never save
    try:
        listener.activity, listener.grace = activity, grace
        listener.interrupt_if_due()
        yield
    except Exception:
        listener.repeat_interruption()  # a library may have turned it into an error of its own
        raise
    finally:
        listener.activity, listener.grace = outer


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For a write, which a signal lets finish."""
    with interruptible("a write", math.inf):
        yield
