"""The main program of a worker process. It is light, so that it listens for signals at once.

Tasks come pickled on standard input, and outcomes go back on standard output. The end of the input
stops the worker as SIGTERM does, so it never outlives its parent by more than a few seconds.
"""

import os
import pickle
import signal
import sys
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

from fieldflow.pipeline.signals import listening


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the user's code may print
    tasks: SimpleQueue[Any] = SimpleQueue()
    with listening(), suppress(KeyboardInterrupt, BrokenPipeError), replies:
        Thread(target=_read_tasks, args=[tasks], daemon=True).start()
        while task := tasks.get():
            pickle.dump(task.carry_out(), replies)
            replies.flush()


def _read_tasks(tasks: SimpleQueue[Any]) -> None:
    with os.fdopen(os.dup(sys.stdin.fileno()), "rb") as requests, suppress(EOFError):
        while True:
            tasks.put(pickle.load(requests))
    signal.raise_signal(signal.SIGTERM)
    tasks.put(None)


if __name__ == "__main__":
    serve()
