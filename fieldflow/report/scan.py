"""Each quantity of a scan against what was scanned."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from fieldflow.pipeline.axes import label
from fieldflow.pipeline.scan import Entry, ScanResults
from fieldflow.report.canvas import Picture, picture

MOST_PANELS, MOST_CURVES, MOST_NAMES, LONGEST_NAME = 24, 10, 20, 16


def scan_picture(results: ScanResults) -> Picture:
    panels = [partial(_panel, results, name) for name in results.main_quantities[:MOST_PANELS]]
    return picture("Plots", "With one standard error. Withheld values are left out.", [*panels])


def _panel(results: ScanResults, name: str, axes: Axes) -> None:
    """Curves along the last scanned number, or else a mark for each point."""
    known = [e for e in results.entries if name in e.estimates and not e.estimates[name].reason]
    first = results.entries[0].point
    numeric = {axis.column: choice.value for axis, choice in first.choices if axis.is_numeric}
    along = max(reversed(numeric), key=lambda k: not isinstance(numeric[k], tuple), default=None)
    curves = _curves(known, along) if along else {}
    if along and (results.config.scans_only_numbers or len(curves) <= MOST_CURVES):
        for rest, entries in curves.items():
            x = [label(entry.point.values[along]) for entry in entries]
            axes.errorbar(x, *_values_and_errors(entries, name), fmt="o-", markersize=3, label=rest)
        axes.set(xlabel=along)
        if any(curves) and name == results.main_quantities[0]:
            axes.legend()
    else:
        x = [entry.point.number + 1 for entry in known]
        axes.errorbar(x, *_values_and_errors(known, name), fmt="o", markersize=3)
        _name_the_points(results.entries, axes)
    axes.set(title=name)


def _curves(entries: list[Entry], along: str) -> dict[str, list[Entry]]:
    curves = defaultdict(list)
    for entry in entries:
        rest = (f"{key} {label(v)}" for key, v in entry.point.values.items() if key != along)
        curves[", ".join(rest)].append(entry)
    return curves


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
