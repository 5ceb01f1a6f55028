"""What a run gives besides its estimates."""

import csv
import io
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fieldflow.core.job import Job
from fieldflow.core.observables import population
from fieldflow.core.options import Section
from fieldflow.core.setup import Setup
from fieldflow.core.system import System
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.samples import Samples
from fieldflow.pipeline.archives import replacing, write_text
from fieldflow.pipeline.axes import label

AUTOCORRELATION = "autocorrelation.csv"
FORMULA_STARTS = ("=", "+", "-", "@")


class Product(Section):
    """A section of the config by which users ask a domain for a file."""

    has_stage: ClassVar[bool] = False
    """Whether it has a `job` of its own, which is a stage of the run with the section's name."""

    @property
    def configurations(self) -> int:
        """How many of them it needs each sampler to keep."""
        return 0

    def check(self, system: System) -> None:
        """Refuse a system for which it cannot be made."""

    def job(self, setup: Setup) -> Job:
        raise NotImplementedError

    @abstractmethod
    def write(self, folder: Path, samples: Mapping[str, Samples], job: Any) -> str | None:
        """Write the file. If a part of it is withheld, return a sentence that says so."""


def write_csv(path: Path, columns: Mapping[str, np.ndarray], digits: int = 8) -> None:
    table = np.stack([np.ravel(column) for column in columns.values()], 1)
    with replacing(path) as partial:
        header = ",".join(columns)
        np.savetxt(
            partial, table, f"%.{digits}g", ",", header=header, comments="", encoding="utf-8"
        )


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]], last: Sequence[str] = ()) -> None:
    """As a CSV file, with those columns `last`. A cell that is None or missing is empty."""
    text, first = io.StringIO(), dict.fromkeys(k for row in rows for k in row if k not in last)
    table = csv.DictWriter(text, [*first, *last])
    table.writeheader()
    table.writerows({key: _inert(cell) for key, cell in row.items()} for row in rows)
    write_text(path, text.getvalue())


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads."""
    cell = None if cell is None else label(cell)
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def write_autocorrelation_times(
    folder: Path, samples: Mapping[str, Samples], quantities: Sequence[str]
) -> None:
    """Of each sampler that runs chains, for these quantities and every recorded observable."""
    rows = []
    for method, chains in samples.items():
        if isinstance(chains, Chains):
            offered, added = chains.system.observables.named, set(map(population, chains.added))
            derived = (
                n
                for n in quantities
                if n in offered and {*offered[n].observables} <= {*chains.series}
            )
            for name in dict.fromkeys([*derived, *(n for n in chains.series if n not in added)]):
                time = chains.autocorrelation_time(name)
                rows.append(
                    {"method": method, "observable": name, "tau": time.value, "error": time.error}
                )
    if rows:
        write_rows(folder / AUTOCORRELATION, rows)
