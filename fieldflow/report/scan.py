"""Each quantity of a scan against the scanned number."""

from collections import defaultdict
from functools import partial

from matplotlib.axes import Axes

from fieldflow.pipeline.scan import ScanResults, label
from fieldflow.report.canvas import Picture, picture

MOST_PANELS = 24


def scan_picture(results: ScanResults) -> Picture:
    panels = [partial(_panel, results, name) for name in results.quantities[:MOST_PANELS]]
    return picture("Plots", "With one standard error. Withheld values are left out.", [*panels])


def _panel(results: ScanResults, name: str, axes: Axes) -> None:
    first = results.points[0][0]
    numeric = [key for key, value in first.items() if not isinstance(value, tuple)]
    along = (numeric or list(first))[-1]
    curves = defaultdict(list)
    for values, point in results.points:
        if name in point.quantities and not (estimate := point.best(name)[1]).reason:
            rest = ", ".join(f"{key} {label(v)}" for key, v in values.items() if key != along)
            curves[rest].append((label(values[along]), estimate.value, estimate.error))
    for rest, points in curves.items():
        x, value, error = zip(*points, strict=True)
        axes.errorbar(x, value, error, fmt="o-", markersize=3, label=rest)
    axes.set(xlabel=along, title=name)
    if any(curves) and name == results.quantities[0]:
        axes.legend()
