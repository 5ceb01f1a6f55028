"""Running a job under a timer: checkpoints, the metrics log, and stopping when asked."""

import math
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

from fieldflow.core.errors import InputError, Outdated, Stopped
from fieldflow.core.job import Job
from fieldflow.core.progress import progress_line
from fieldflow.core.setup import Setup
from fieldflow.core.snapshots import restore, snapshot
from fieldflow.pipeline.archives import Damaged
from fieldflow.pipeline.checkpoints import (
    Checkpoint,
    checkpoint_files,
    read_checkpoint,
    write_checkpoint,
)
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import RESULTS, RunFolder
from fieldflow.pipeline.signals import Listener, interruptible, uninterrupted

SECONDS_BETWEEN_ROWS, GROWTH_BETWEEN_ROWS = 0.5, 1.005
GRACE_SECONDS = 4.0  # for a step to end after a signal, so that its job can be saved


@contextmanager
def phase(name: str, shown: bool) -> Iterator[None]:
    """Work that has nothing to save. It shows that it is going on, and a signal ends it at once."""
    with progress_line(name, shown), interruptible(name):
        yield


@dataclass
class Supervisor:
    folder: RunFolder
    config: Config
    setup: Setup
    listener: Listener
    shows_progress: bool
    saving_seconds: float = 0.0
    last_saved: float = field(default_factory=monotonic)
    next_row: float = 0.0

    def last_good(self, stage: str) -> Checkpoint | None:
        """The latest checkpoint that is whole, as are its chunks. Later work is undone."""
        return self.setup.ranks.lead(lambda: self._rewind(stage))

    def carry_out[AnyJob: Job](
        self, stage: str, setup: Setup, build: Callable[[Setup], AnyJob]
    ) -> AnyJob:
        return self.go_on(self.last_good(stage), setup, build)

    def go_on[AnyJob: Job](
        self, checkpoint: Checkpoint | None, setup: Setup, build: Callable[[Setup], AnyJob]
    ) -> AnyJob:
        """Build the job, bring it to the checkpoint, and run it to its end."""
        job = build(setup.matching(checkpoint.weights) if checkpoint else setup)
        if checkpoint:
            if job.fixes_device and checkpoint.device != setup.device.type:
                raise InputError(
                    f"device: {job.name} began on {checkpoint.device}, with a kernel tuned for "
                    f"it. Resume with --set device={checkpoint.device}, or leave that method out"
                )
            try:
                restore(job, checkpoint.snapshots, job.ranks, setup.device)
            except Outdated as cause:
                print(f"{job.name} begins again, because {cause}", file=sys.stderr)
                job.ranks.lead(lambda: self.folder.set_aside(f"checkpoints/{job.name}.*"))
                return self.carry_out(job.name, setup, build)
            job.start_clock()
        self._finish(job)
        return job

    def _finish(self, job: Job) -> None:
        self.next_row, before = 0.0, None

        def watch(job: Job) -> None:
            nonlocal before
            self.listener.has_worked |= before is job
            before = job
            self._watch(job)

        with interruptible(f"a long step of {job.name}", GRACE_SECONDS):
            job.finish(self.shows_progress, watch)
            self._save(job)

    def stop_if_asked(self) -> None:
        if reason := self._reason_to_stop(*self.setup.ranks.maximum(*self._alarms())):
            raise Stopped(reason)

    def _watch(self, job: Job) -> None:
        due = monotonic() - self.last_saved >= self.config.checkpoint_seconds
        # One clock for all ranks, so that they take the same steps at the same learning rate.
        job.seconds, is_due, *alarms = job.ranks.maximum(job.seconds, due, *self._alarms())
        if job.ranks.leads and (job.seconds >= self.next_row or job.progress >= 1):
            self.next_row = GROWTH_BETWEEN_ROWS * job.seconds + SECONDS_BETWEEN_ROWS
            figures = {name: x for name, x in job.metrics().items() if math.isfinite(x)}
            self.folder.log({"stage": job.name, "seconds": job.seconds} | figures)
        reason = self._reason_to_stop(*alarms)
        if job.progress < 1 and (reason or is_due):
            self._save(job)
            if reason:
                raise Stopped(f"{reason}, with {job.name} at {job.progress:.0%}")

    def _alarms(self) -> tuple[int, bool]:
        elapsed = monotonic() - self.listener.started
        late = self.listener.has_worked and elapsed >= (self.config.wall_seconds or math.inf)
        return self.listener.received, late

    def _reason_to_stop(self, received: float, late: float) -> str | None:
        if received:
            return f"received {signal.Signals(int(received)).name}"
        return f"reached wall_seconds ({self.config.wall_seconds:g})" if late else None

    @uninterrupted()
    def _save(self, job: Job) -> None:
        started = monotonic()
        job.prepare_to_save()
        snapshots = job.ranks.gather(snapshot(job))
        checkpoint = Checkpoint(job.progress, self.setup.device.type, snapshots)
        job.ranks.lead(lambda: write_checkpoint(self.folder.path, job.name, checkpoint))
        self.listener.has_saved_work = self.listener.has_worked
        self.last_saved = monotonic()
        self.saving_seconds += self.last_saved - started

    def _rewind(self, stage: str) -> Checkpoint | None:
        chunks, found = self.folder.chunks(stage), None
        had_work = (self.folder.path / RESULTS).exists()
        for path in checkpoint_files(self.folder.path, stage):
            try:
                checkpoint = read_checkpoint(path)
                chunks.verify(checkpoint.recorder.get("written", 0))
                found = checkpoint
                break
            except Damaged as damage:
                print(f"{damage}, so {stage} goes back before {path.name}", file=sys.stderr)
                had_work = True
                # Left in place, it would become the next checkpoint's backup.
                self.folder.set_aside(f"checkpoints/{path.name}")
        if had_work and not found:
            self.folder.set_aside(f"samples/{stage}")
        chunks.keep_first(found.recorder.get("written", 0) if found else 0)
        self.folder.rewind_log(stage, found.snapshots[0]["seconds"] if found else -1)
        return found
