"""A run for each combination of some of the system's numbers."""

import csv
import io
import itertools
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fieldflow.core.errors import InputError
from fieldflow.pipeline.archives import write_text
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.folder import CONFIG, FLOW, RESULTS, RunFolder
from fieldflow.pipeline.loading import load_config
from fieldflow.pipeline.results import Results

OWN_KEYS = ("system", "seed", "flow", "fit", "retrain", "scan", "reference")


class Point(NamedTuple):
    number: int
    values: dict[str, Any]
    folder: RunFolder
    neighbour: RunFolder | None
    """The point one step back along the last axis that allows one."""

    @property
    def begun(self) -> bool:
        return (self.folder.path / CONFIG).exists()

    def prepare(self) -> bool:
        """Whether it has begun. If it was killed while its inputs were copied, it starts afresh."""
        if not self.begun:
            shutil.rmtree(self.folder.path, ignore_errors=True)
        return self.begun

    def config(self, scan: Config, begun: bool) -> Config:
        if begun:
            shared = {key: getattr(scan, key) for key in type(scan).model_fields.keys() - OWN_KEYS}
            return load_config(self.folder.path / CONFIG).model_copy(update=shared)
        own = {"system": scan.system_at(self.values), "seed": scan.seed + self.number}
        config = scan.model_copy(update=own | {"scan": {}, "reference": {}, "retrain": True})
        if self.neighbour and scan.needs_flow:
            with suppress(InputError):  # its flow may not carry over, as to another dimension
                carried = config.model_copy(update={"flow": self.neighbour.path / FLOW})
                carried.prepare()
                return carried if carried.start and list(carried.start.parameters()) else config
        return config


def points_of(scan: Config, folder: Path) -> Iterator[Point]:
    places: dict[tuple[int, ...], RunFolder] = {}
    for index, place in enumerate(itertools.product(*(range(len(v)) for v in scan.scan.values()))):
        values = {key: scan.scan[key][step] for key, step in zip(scan.scan, place, strict=True)}
        places[place] = RunFolder(folder / "points" / f"{index + 1:03}")
        axis = max((axis for axis, step in enumerate(place) if step), default=None)
        before = tuple(step - (other == axis) for other, step in enumerate(place))
        yield Point(index, values, places[place], None if axis is None else places[before])


@dataclass(frozen=True)
class ScanResults:
    folder: Path
    points: Sequence[tuple[dict[str, Any], Results]]
    """The scanned values of each point, with its results."""

    @property
    def complete(self) -> bool:
        return all(results.complete for _, results in self.points)

    @property
    def quantities(self) -> list[str]:
        return list(dict.fromkeys(n for _, results in self.points for n in results.quantities))

    def rows(self) -> list[dict[str, Any]]:
        """Those of scan.csv. A withheld estimate is None."""
        rows = []
        for values, results in self.points:
            row = {key: label(value) for key, value in values.items()}
            row["flow_ess"] = results.flow.ess if results.flow else None
            for name, estimate in results.estimates.items():
                row |= {name: estimate.value, f"{name}_error": estimate.error}
            rows.append(row)
        return rows

    def write_table(self) -> None:
        rows, text = self.rows(), io.StringIO()
        table = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
        table.writeheader()
        table.writerows(rows)
        write_text(self.folder / "scan.csv", text.getvalue())

    def write_json(self) -> None:
        points = [
            {"folder": f"points/{results.folder.name}", "values": values}
            | {"estimates": results.as_json()["estimates"]}
            for values, results in self.points
        ]
        RunFolder(self.folder).write(RESULTS, {"points": points})


def label(value: Any) -> Any:
    """A shape as 8x8, and a number as it is."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else value
