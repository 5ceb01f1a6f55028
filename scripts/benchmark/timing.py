"""Clocks, child processes, and the table's rows."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import fieldflow as ff

ROOT = Path(__file__).resolve().parents[2]
REPEATS, SECONDS_PER_RATE = 3, 1.0
SPAWN = multiprocessing.get_context("spawn")  # OpenMM and JAX hang after a fork


class Row(NamedTuple):
    case: str
    ours: str
    peer: str = ""
    times_faster: float | None = None


def print_rows(part: Callable[[], Iterator[Row]]) -> None:
    for *cells, ratio in part():
        shown = "" if ratio is None else f"{float(f'{ratio:.2g}'):,g}"
        print(f"| {' | '.join([*cells, shown])} |", flush=True)


def in_fresh_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """So that no measurement inherits another's threads, memory or compiled code."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def timed[Result](
    function: Callable[..., Result], *arguments: Any, **options: Any
) -> tuple[Result, float]:
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def median_seconds(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    return median(timed(function, *arguments, **options)[1] for _ in range(REPEATS))


def calls_per_second(function: Callable[[], object]) -> float:
    """The median over a few windows, after a first call that may compile."""

    def window() -> float:
        started, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < SECONDS_PER_RATE:
            function()
            calls += 1
        return calls / elapsed

    function()
    return median(window() for _ in range(REPEATS))


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def python(*arguments: object, environment: Mapping[str, str] | None = None) -> Cost:
    """Of a new interpreter, from its start to its exit. A withheld estimate is no failure."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | dict(environment or {}),
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(child.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 3):
            output.seek(0)
            raise RuntimeError(output.read())
    return Cost(time.perf_counter() - started, usage.ru_maxrss / 1024)


def config(name: str) -> Path:
    return ROOT / "configs" / f"{name}.yaml"


@contextmanager
def command_run(
    name: str, *changes: str, launcher: tuple[str, ...] = (), **options: Any
) -> Iterator[tuple[ff.StoredRun, Cost]]:
    """`fieldflow run` on one of the shipped configs, in a folder that is then removed."""
    settings = [f"--set={change}" for change in ("device=cpu", *changes)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", "fieldflow", "run", config(name), "--out", folder, *settings]
        cost = python(*launcher, *arguments, **options)
        yield ff.load_run(folder), cost
