"""Signals that ask a run to stop. This module is light, so that it can listen from the start."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic

SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, n)]


@dataclass
class Listener:
    started: float = field(default_factory=monotonic)
    received: int = 0
    has_worked: bool = False
    """The time limit waits for one step, so that a job that requeues itself cannot loop."""

    def __call__(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step to end
        self.received = number


_current: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening() -> Iterator[Listener]:
    """Note signals instead of dying of them. An inner block shares the outer one's listener."""
    if listener := _current.get():
        yield listener
        return
    token = _current.set(listener := Listener())
    may_listen = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, listener) for number in SIGNALS if may_listen}
    try:
        yield listener
    finally:
        _current.reset(token)
        for number, handler in handlers.items():
            signal.signal(number, handler)
