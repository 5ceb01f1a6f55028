"""The run folder: its layout, its lock, and the files that grow as a run goes."""

import errno
import itertools
import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from fieldflow import registry
from fieldflow.core.errors import InputError
from fieldflow.core.system import System
from fieldflow.estimation.chunks import Chunk
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.archives import (
    Archive,
    Damaged,
    stopping_on_failure,
    write_archive,
    write_text,
)

FORMAT = 1
CONFIG, FLOW, RESULTS, RECORD = "config.yaml", "flow.safetensors", "results.json", "run.json"
METRICS, LOCK, LEASE = "metrics.jsonl", ".lock", ".lease"
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as on some Lustre and NFS mounts
LEASE_SECONDS = 30.0


class ChunkFiles(list[Chunk]):
    """A method's chunks. Appending one writes it, and keeps only its name in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = itertools.takewhile(Path.exists, map(self.path, itertools.count()))
        super().__init__(map(Archive, paths))

    def path(self, index: int) -> Path:
        return self.folder / f"{index:06}.npz"

    def append(self, chunk: Chunk) -> None:
        write_archive(path := self.path(len(self)), chunk)
        super().append(Archive(path))

    def verify(self, count: int) -> None:
        for index in range(count):
            Archive(self.path(index)).verify()

    def keep_first(self, count: int) -> None:
        """Later ones were written after the checkpoint, and will be made again."""
        wanted = set(map(self.path, range(count)))
        for path in set(self.folder.glob("[0-9]" * 6 + ".npz")) - wanted:
            path.unlink()
        del self[count:]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        """runs/NAME, or the first of runs/NAME-2, runs/NAME-3, ... that does not exist."""
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return cls(next(path for name in names if not (path := Path("runs", name)).exists()))

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        signs = any((path / name).exists() for name in (RECORD, RESULTS, FLOW, LOCK))
        if not (signs and (path / CONFIG).is_file()):
            raise InputError(f"{path}: is not a run folder, with a {CONFIG} and a {RECORD}")
        folder = cls(path)
        folder.read(RECORD)
        return folder

    def begun_or_cleared(self) -> bool:
        """For a run inside another. One killed while its inputs were copied starts afresh."""
        if not (begun := (self.path / CONFIG).exists()):
            shutil.rmtree(self.path, ignore_errors=True)
        return begun

    @contextmanager
    def locked(self, new: bool) -> Iterator[None]:
        """Keep other processes out. The lock ends with its process, however that dies."""
        try:
            if new:
                self._require_empty()  # before the lock leaves its file in a stranger's folder
            lock = self._acquired_lock()
        except Timeout:
            raise InputError(f"{self.path}: another process is running in this folder") from None
        except OSError as error:
            raise InputError(f"{self.path}: cannot be written: {error.strerror}") from None
        try:
            if new:
                self._require_empty()
            yield
        finally:
            lock.release()

    def read(self, name: str) -> dict[str, Any]:
        """One of the JSON files. It is empty if it has not been written."""
        path = self.path / name
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise Damaged(f"{path} is damaged ({error})") from None
        if content["format"] > FORMAT:
            raise InputError(
                f"{path}: was written by a later release. Upgrade fieldflow to open it"
            )
        return content

    def write(self, name: str, content: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT} | content, indent=2, allow_nan=False)
        write_text(self.path / name, text + "\n")

    def chunks(self, method: str) -> ChunkFiles:
        return ChunkFiles(self.path / "samples" / method)

    def samples(self, method: str, system: System) -> Samples | None:
        if not (chunks := list(self.chunks(method))):
            return None
        return registry.sampler(method).gives(system, chunks)

    def set_aside(self, *patterns: str) -> None:
        """Move what a resume is about to replace, and cannot make again as it was."""
        numbered = (self.path / "set-aside" / str(number) for number in itertools.count(1))
        place = next(path for path in numbered if not path.exists())
        for path in [path for pattern in patterns for path in self.path.glob(pattern)]:
            (moved := place / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
            print(f"Moved {path} to {moved}", file=sys.stderr)

    def metrics(self) -> list[dict[str, Any]]:
        rows = []
        if (path := self.path / METRICS).exists():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # a kill may tear the last line
                    rows.append(json.loads(line))
        return rows

    def log(self, row: dict[str, Any]) -> None:
        with stopping_on_failure(path := self.path / METRICS), path.open("a") as file:
            print(json.dumps(row), file=file)

    def rewind_log(self, stage: str, seconds: float) -> None:
        """Drop the stage's rows that came after its checkpoint."""
        rows = [row for row in self.metrics() if row["stage"] != stage or row["seconds"] <= seconds]
        write_text(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows))

    def _acquired_lock(self) -> BaseFileLock:
        # filelock's own fallback would never free the lock of a job killed on another node.
        lock: BaseFileLock = FileLock(self.path / LOCK, fallback_to_soft=False)
        try:
            lock.acquire(timeout=0)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            # Its holder keeps renewing this file. One that nobody renews is taken over.
            lock = SoftFileLease(self.path / LEASE, lease_duration=LEASE_SECONDS)
            lock.acquire(timeout=1.5 * LEASE_SECONDS)
        return lock

    def _require_empty(self) -> None:
        path = self.path
        if path.is_file() or (path.exists() and {p.name for p in path.iterdir()} - {LOCK, LEASE}):
            advice = f", or continue with: fieldflow resume {path}" * (path / CONFIG).exists()
            raise InputError(
                f"{path}: already exists, and a run never overwrites. "
                f"Choose another with --out{advice}"
            )
