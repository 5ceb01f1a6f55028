"""Each quantity of a scan against what was scanned."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fieldflow.pipeline.axes import label
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.scan import CURVES, Entry, ScanResults
from fieldflow.report.canvas import Picture, band, picture

MOST_PANELS, MOST_CURVES, MOST_NAMES, LONGEST_NAME = 24, 10, 20, 16


def scan_pictures(results: ScanResults) -> list[Picture]:
    given = {n for entry in results.entries for n, own in entry.estimates.items() if not own.reason}
    names = [name for name in results.main_quantities if name in given][:MOST_PANELS]
    panels = [partial(_panel, results, name) for name in names]
    caption = "With one standard error. Withheld values are left out."
    caption += " Bands are from MBAR over the points' draws." * (results.folder / CURVES).exists()
    return [picture("Plots", caption, [*panels])] if panels else []


def _panel(results: ScanResults, name: str, axes: Axes) -> None:
    """Curves along the last scanned number, or else a mark for each point."""
    known = [e for e in results.entries if name in e.estimates and not e.estimates[name].reason]
    first = results.entries[0].point
    numeric = {axis.column: choice.value for axis, choice in first.choices if axis.is_numeric}
    along = max(reversed(numeric), key=lambda k: not isinstance(numeric[k], tuple), default=None)
    curves = _curves(known, along, results.config) if along else {}
    if along and (results.config.scans_only_numbers or len(curves) <= MOST_CURVES):
        for rest, entries in curves.items():
            x = [label(entry.point.values[along]) for entry in entries]
            smooth = between_points(results, entries[0], along, name)
            style: Any = {"fmt": "o-" if smooth is None else "o", "markersize": 3, "label": rest}
            colour = axes.errorbar(x, *_values_and_errors(entries, name), **style)[0].get_color()
            if smooth is not None:
                band(axes, smooth[0], smooth[1], smooth[2], colour=colour)
        axes.set(xlabel=along)
        if any(curves) and name == results.main_quantities[0]:
            axes.legend()
    else:
        x = [entry.point.number + 1 for entry in known]
        axes.errorbar(x, *_values_and_errors(known, name), fmt="o", markersize=3)
        _name_the_points(results.entries, axes)
    axes.set(title=name)


def _curves(entries: list[Entry], along: str, scan: Config) -> dict[str, list[Entry]]:
    curves = defaultdict(list)
    for entry in entries:
        fixed = _fixed_along(entry, along, scan)
        curves[", ".join(f"{key} {value}" for key, value in fixed.items())].append(entry)
    return curves


def _fixed_along(entry: Entry, along: str, scan: Config) -> dict[str, str]:
    """Paired keys go along together, but for one that repeats its values."""
    moving = {key for key in scan.paired if len({*map(str, scan.scan[key])}) == len(scan.scan[key])}
    skipped = {along, *(moving if along in scan.paired else ())}
    return {key: str(label(v)) for key, v in entry.point.values.items() if key not in skipped}


def between_points(results: ScanResults, entry: Entry, along: str, name: str) -> np.ndarray | None:
    """The place, value and error along the curve through that point, if the scan has stored one."""
    if not (path := results.folder / CURVES).exists():
        return None
    fixed = _fixed_along(entry, along, results.config).items()
    with path.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if name in row and fixed <= row.items()]
    cells = [[row[key] or "nan" for key in (along, name, f"{name}_error")] for row in rows]
    return np.array(cells, dtype=float).T if cells else None


def _values_and_errors(entries: list[Entry], name: str) -> tuple[list[Any], list[Any]]:
    estimates = [entry.estimates[name] for entry in entries]
    return [estimate.value for estimate in estimates], [estimate.error for estimate in estimates]


def _name_the_points(entries: Sequence[Entry], axes: Axes) -> None:
    names = [", ".join(str(label(v)) for v in entry.point.values.values()) for entry in entries]
    if len(names) > MOST_NAMES or max(map(len, names)) > LONGEST_NAME:
        axes.set(xlabel="point")
        axes.locator_params(axis="x", integer=True)
    else:
        axes.set_xticks([entry.point.number + 1 for entry in entries], names, rotation=90)
