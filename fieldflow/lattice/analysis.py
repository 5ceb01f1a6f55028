"""What the points of a lattice scan say together: curves, crossings and the critical point."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fieldflow.core.estimate import Estimate
from fieldflow.lattice.curves import Curve, scan_curves
from fieldflow.lattice.scaling import critical_point, crossings
from fieldflow.pipeline.products import write_rows
from fieldflow.pipeline.scan import CURVES, ScanResults

CROSSINGS = "crossings.csv"


def analyse(results: ScanResults) -> dict[str, Estimate]:
    """Write the curves and the crossings, and return the critical point if the scan shows one."""
    curves = list(scan_curves(results))
    found = crossings(curves)
    tables = {
        CURVES: [row for curve in curves for row in _rows(curve, results.quantities)],
        CROSSINGS: [
            dict(zip(("side", "next_side"), crossing.sides, strict=True))
            | _cells({name: (own.value, own.error) for name, own in crossing.estimates.items()})
            for crossing in found
        ],
    }
    for name, rows in tables.items():
        if rows:
            write_rows(results.folder / name, rows)
        else:  # that of an earlier attempt would no longer hold
            (results.folder / name).unlink(missing_ok=True)
    return critical_point(found) if found else {}


def _rows(curve: Curve, quantities: Sequence[str]) -> Iterator[dict[str, Any]]:
    lines = {name: curve.lines[name] for name in quantities if name in curve.lines}
    for step, couplings in enumerate(zip(*curve.couplings.values(), strict=True)):
        here = {
            name: (line[step, 0], np.linalg.norm(line[step, 1:])) for name, line in lines.items()
        }
        yield curve.fixed | dict(zip(curve.couplings, couplings, strict=True)) | _cells(here)


def _cells(estimates: Mapping[str, Sequence[Any]]) -> dict[str, float | None]:
    """A withheld value is empty, as in scan.csv."""
    return {
        key: float(number) if number is not None and np.isfinite(number) else None
        for name, pair in estimates.items()
        for key, number in zip((name, f"{name}_error"), pair, strict=True)
    }
