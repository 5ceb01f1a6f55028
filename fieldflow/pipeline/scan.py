"""The one table of a scan or a library."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fieldflow import registry
from fieldflow.core.estimate import Estimate
from fieldflow.pipeline.axes import label
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import RESULTS, RunFolder
from fieldflow.pipeline.points import Point, points_of
from fieldflow.pipeline.products import write_rows
from fieldflow.pipeline.results import Results, estimate_json

SHOWN_OF_A_FAMILY = 3
CURVES = "curves.csv"  # like scan.csv, at values between the points


@dataclass(frozen=True)
class Entry:
    """A row of the table. It has either results, or the reason why there are none."""

    point: Point
    results: Results | None = None
    reason: str | None = None

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return self.results.estimates if self.results else {}


@dataclass(frozen=True)
class ScanResults:
    """The results of every point of a scan or a library."""

    folder: Path
    config: Config
    entries: Sequence[Entry]
    analysis: Mapping[str, Estimate] = field(default_factory=dict)
    """The estimates that rest on all the points together."""

    @classmethod
    def stored(
        cls, folder: Path, config: Config, so_far: Callable[[Path], Results]
    ) -> "ScanResults":
        """Of the points that have begun or failed. `so_far` estimates from a folder's draws."""
        entries = []
        for point in points_of(config, folder):
            if reason := point.failure:
                entries.append(Entry(point, reason=reason))
            elif point.begun:
                entries.append(Entry(point, point.finished(config) or so_far(point.folder.path)))
        stored = RunFolder(folder).read(RESULTS).get("analysis", {})
        return cls(
            folder, config, entries, TypeAdapter(dict[str, Estimate]).validate_python(stored)
        )

    @property
    def points(self) -> list[tuple[dict[str, Any], Results]]:
        """The scanned values of each point that has results, with those."""
        return [(entry.point.values, entry.results) for entry in self.entries if entry.results]

    @property
    def failures(self) -> list[tuple[dict[str, Any], str]]:
        """The scanned values of each point that was refused or failed, with the reason."""
        return [(entry.point.values, entry.reason) for entry in self.entries if entry.reason]

    @property
    def complete(self) -> bool:
        return all(entry.results and entry.results.complete for entry in self.entries)

    @property
    def columns(self) -> list[str]:
        """Those that say which point a row is."""
        return next((list(entry.point.values) for entry in self.entries), [])

    @property
    def quantities(self) -> list[str]:
        return [name for family in self._families() for name in family]

    @property
    def main_quantities(self) -> list[str]:
        """All that were asked for by name, and otherwise the first few of each numbered family."""
        asked = {*self.config.estimates, *self.config.sample.errors}
        return [
            name
            for family in self._families()
            for place, name in enumerate(family)
            if place < SHOWN_OF_A_FAMILY or name in asked
        ]

    def rows(self) -> list[dict[str, Any]]:
        """Those of scan.csv. A withheld estimate is None."""
        rows = []
        for entry in self.entries:
            point, results = entry.point, entry.results
            row = {key: label(value) for key, value in (point.values | point.details).items()}
            if not self.config.scans_only_numbers:
                row = {"point": point.name} | row | {"reason": label(entry.reason or "")}
            row["flow_ess"] = results.flow.ess if results and results.flow else None
            for name, estimate in entry.estimates.items():
                row |= {name: estimate.value, f"{name}_error": estimate.error}
            rows.append(row)
        return rows

    def write_table(self) -> None:
        last = [key for name in self.quantities for key in (name, f"{name}_error")]
        write_rows(self.folder / "scan.csv", self.rows(), list(dict.fromkeys(last)))

    def analysed(self) -> "ScanResults":
        """With what the system's domain finds in all the points together."""
        analyse = registry.function_of(self.config.system.kind, "scans")
        return replace(self, analysis=dict(analyse(self)))

    def write_json(self) -> None:
        points: list[dict[str, Any]] = [
            {"folder": f"points/{entry.point.name}", "values": entry.point.values}
            | entry.point.details
            | {"estimates": entry.results.as_json()["estimates"] if entry.results else {}}
            | ({"reason": entry.reason} if entry.reason else {})
            for entry in self.entries
        ]
        analysis = {name: estimate_json(estimate) for name, estimate in self.analysis.items()}
        content = {"points": points} | ({"analysis": analysis} if analysis else {})
        RunFolder(self.folder).write(RESULTS, content | {"complete": self.complete})

    def _families(self) -> Iterable[list[str]]:
        """The quantities in groups that differ only in a closing number, as in state_1, state_2."""
        families = defaultdict(list)
        for name in dict.fromkeys(name for entry in self.entries for name in entry.estimates):
            families[re.sub(r"_\d+$", "_N", name)].append(name)
        return (sorted(names, key=lambda name: (len(name), name)) for names in families.values())
