"""A process that runs points of a scan, so that a crash costs only one point.

It is not a child of multiprocessing, which would run the user's main script a second time.
"""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress

from fieldflow.pipeline.signals import SIGNALS
from fieldflow.pipeline.tasks import Outcome, Task

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Worker:
    """Its process starts with the first task, and again after a crash."""

    def __init__(self, threads: int) -> None:
        self.variables = dict.fromkeys(THREAD_VARIABLES, str(threads))
        self.process: subprocess.Popen[bytes] | None = None

    def begin(self, task: Task) -> None:
        self.process = self.process or subprocess.Popen(
            [sys.executable, "-P", "-m", "fieldflow.pipeline.worker_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | self.variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `outcome` says what became of it
            os.write(self.process.stdin.fileno(), pickle.dumps(task))

    def outcome(self, task: Task) -> Outcome:
        """Wait for the end of the task that was begun."""
        assert self.process and self.process.stdout
        try:
            outcome: Outcome = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            outcome = _after_death(task, self.process.wait())
            self.close()
        if outcome.traceback:  # it may have left a GPU or a library in a broken state
            self.close()
        return outcome

    def stop(self) -> None:
        """Ask it to save its work and end."""
        if (process := self.process) and process.stdin:
            process.stdin.close()

    def kill(self) -> None:
        if process := self.process:
            process.kill()

    def close(self) -> None:
        self.stop()
        if process := self.process:
            with process:
                self.process = None


def _after_death(task: Task, status: int) -> Outcome:
    if -status in SIGNALS:  # it came before the worker could listen
        return Outcome(task.number, stop=f"received {signal.Signals(-status).name}")
    if status >= 0:
        return Outcome(task.number, failure=f"its process ended with the status {status}")
    name = signal.Signals(-status).name
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return Outcome(task.number, failure=f"its process was killed by {name}{hint}")
