"""Files that are either whole or absent, and `.npz` archives, whose members have checksums."""

import errno
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from fieldflow.core.errors import InputError, Stopped
from fieldflow.pipeline.signals import uninterrupted


class Damaged(InputError):
    """A file of the run folder is missing, torn or changed."""


@contextmanager
def stopping_on_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Stopped(f"{path} cannot be written: {error.strerror}") from None


@contextmanager
def replacing(path: Path, backup: Path | None = None) -> Iterator[Path]:
    """Gives a path to write to, and renames that once it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    with uninterrupted(), stopping_on_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            if backup and path.exists():
                path.replace(backup)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_archive(path: Path, arrays: Mapping[str, np.ndarray], backup: Path | None = None) -> None:
    with replacing(path, backup) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


class Archive(Mapping[str, np.ndarray]):
    """Reads and verifies an array each time that it is asked for, and holds no file open."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _keys(self) -> list[str]:
        with self._opened() as archive:
            return list(archive)

    def __getitem__(self, key: str) -> np.ndarray:
        with self._opened() as archive:
            return archive[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def verify(self) -> None:
        with self._opened() as archive:
            if archive.zip and (member := archive.zip.testzip()):
                raise zipfile.BadZipFile(f"{member} fails its checksum")

    @contextmanager
    def _opened(self) -> Iterator[np.lib.npyio.NpzFile]:
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                yield archive
        except (OSError, zipfile.BadZipFile, ValueError, EOFError, RuntimeError) as error:
            # A file that cannot be reached just now, as on a network, must not be given up.
            if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT, errno.EINVAL):
                raise InputError(f"{self.path}: cannot be read: {error.strerror}") from None
            raise Damaged(f"{self.path} is damaged ({error})") from None
