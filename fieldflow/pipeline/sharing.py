"""Sharing the points of a scan among the worker processes of all ranks.

Each point is run by one worker alone, from its own seed, so its numbers do not depend on which.
The ranks pool their news several times a second. Each therefore holds the same queue, and they
hand out its points alike.
"""

import signal
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from time import monotonic
from typing import NamedTuple

import psutil
import torch

from fieldflow.core.errors import Stopped
from fieldflow.core.progress import progress_bar
from fieldflow.core.ranks import Ranks
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import RunFolder
from fieldflow.pipeline.points import FAILURE, Point, points_of
from fieldflow.pipeline.scan import Entry, ScanResults
from fieldflow.pipeline.scan_tables import print_entry
from fieldflow.pipeline.signals import Listener
from fieldflow.pipeline.supervisor import phase
from fieldflow.pipeline.tasks import Outcome, Task
from fieldflow.pipeline.worker import Worker

SECONDS_BETWEEN_LOOKS = 0.2
BYTES_FOR_A_WORKER = 2**30


class News(NamedTuple):
    """From one rank."""

    outcomes: list[Outcome]
    idle_workers: int
    received: int
    table_is_due: bool


class Sharing:
    def __init__(
        self,
        folder: RunFolder,
        scan: Config,
        device: torch.device,
        ranks: Ranks,
        listener: Listener,
        speaks: bool,
    ) -> None:
        self.folder, self.scan, self.ranks = folder, scan, ranks
        self.listener, self.speaks = listener, speaks
        self.gpu = _index_of(device) if device.type == "cuda" else None
        with phase("reading of the finished points", speaks):
            self.points = list(points_of(scan, folder.path))
            self.entries, self.waiting = ranks.lead(self._stored_progress)
        self.workers = _workers(device, len(self.points))
        self.busy: dict[Future[Outcome], Worker] = {}
        self.running: set[int] = set()  # on any rank
        self.stop: str | None = None
        self.last_written = monotonic()

    def run(self) -> ScanResults:
        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                self._work(threads)
            except KeyboardInterrupt:  # a second Ctrl-C waits for nothing
                for worker in self.workers:
                    worker.kill()
                raise
            finally:
                for worker in self.workers:
                    worker.stop()
                wait(self.busy)
                for worker in self.workers:
                    worker.close()
        self.ranks.lead(self._results().write_table)
        if len(self.entries) < len(self.points):
            raise Stopped(f"{self.stop}, and {self._tally()}")
        return self._results()

    def _work(self, threads: ThreadPoolExecutor) -> None:
        with progress_bar("points", self.speaks) as update:
            while self.running or (self.waiting and not self.stop):
                update(len(self.entries) / len(self.points), self._tally())
                news = self._pooled_news()
                for outcome in (outcome for rank in news for outcome in rank.outcomes):
                    self._record(outcome)
                if received := max(rank.received for rank in news):
                    self.stop = f"received {signal.Signals(received).name}"
                    for worker in self.workers:
                        worker.stop()
                if news[0].table_is_due and self.entries:
                    self.ranks.lead(self._results().write_table)
                    self.last_written = monotonic()
                if not self.stop:
                    self._hand_out([rank.idle_workers for rank in news], threads)

    def _stored_progress(self) -> tuple[dict[int, Entry], list[int]]:
        """The finished points, and the rest. Those that have failed before are tried last."""
        settings, entries = self.scan.resolved(), {}
        for point in self.points:
            if (results := point.finished(self.scan)) and point.was_run_as(settings):
                entries[point.number] = Entry(point, results)
        rest = [point for point in self.points if point.number not in entries]
        return entries, [point.number for point in sorted(rest, key=lambda p: bool(p.failure))]

    def _pooled_news(self) -> list[News]:
        ended, _ = wait(self.busy, SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)
        self.busy = {future: w for future, w in self.busy.items() if future not in ended}
        own = News(
            [future.result() for future in ended],
            len(self.workers) - len(self.busy),
            self.listener.received,
            monotonic() - self.last_written >= self.scan.checkpoint_seconds,
        )
        gathered = self.ranks.gather(own)
        return self.ranks.lead(lambda: gathered)

    def _record(self, outcome: Outcome) -> None:
        point = self.points[outcome.number]
        self.running.remove(point.number)
        self.listener.has_saved_work |= outcome.has_saved_work
        if outcome.stop:
            self.stop = self.stop or f"{outcome.stop} in point {point.name}"
            return
        if outcome.failure:
            record = {"reason": outcome.failure, "traceback": outcome.traceback}
            self.ranks.lead(lambda: point.folder.write(FAILURE, record))
        self.entries[point.number] = entry = Entry(point, outcome.results, outcome.failure)
        if self.speaks:
            print_entry(entry)

    def _hand_out(self, idle_workers: list[int], threads: ThreadPoolExecutor) -> None:
        """The ranks take turns. A point waits for the neighbour whose flow it starts from."""
        turns = [r for n in range(max(idle_workers)) for r, i in enumerate(idle_workers) if n < i]
        ended = {entry.point.folder for entry in self.entries.values()}
        ready = [n for n in self.waiting if self._can_begin(self.points[n], ended)]
        for rank, number in zip(turns, ready, strict=False):
            self.waiting.remove(number)
            self.running.add(number)
            if rank == self.ranks.rank:
                worker = next(w for w in self.workers if w not in self.busy.values())
                elapsed = monotonic() - self.listener.started
                worker.begin(task := Task(self.folder.path, number, elapsed, self.gpu))
                self.busy[threads.submit(worker.outcome, task)] = worker

    def _can_begin(self, point: Point, ended: set[RunFolder]) -> bool:
        return point.neighbour is None or point.neighbour in ended or not self.scan.needs_flow

    def _results(self) -> ScanResults:
        entries = [self.entries[number] for number in sorted(self.entries)]
        return ScanResults(self.folder.path, self.scan, entries)

    def _tally(self) -> str:
        return f"{len(self.entries)} of {len(self.points)} points are done"


def _workers(device: torch.device, points: int) -> list[Worker]:
    """One for each of torch's threads, since a small system gains little from a second thread."""
    threads = torch.get_num_threads()
    if device.type == "cuda" or points == 1:
        return [Worker(threads)]
    room = max(1, psutil.virtual_memory().available // BYTES_FOR_A_WORKER)
    return [Worker(threads=1) for _ in range(min(threads, points, room))]


def _index_of(gpu: torch.device) -> int:
    return torch.cuda.current_device() if gpu.index is None else gpu.index
