"""What the commands print of a scan or a library."""

import sys
from collections.abc import Sequence

from fieldflow.pipeline.axes import described, label
from fieldflow.pipeline.points import Point
from fieldflow.pipeline.scan import Entry, ScanResults
from fieldflow.pipeline.terminal import cell, plain_console, plain_table

COLUMNS_PER_TABLE = 5


def print_point(point: Point) -> None:
    print(f"Point {point.name}: {described(point.values)}", file=sys.stderr)


def print_entry(entry: Entry) -> None:
    ending = f"failed: {label(entry.reason)}" if entry.reason else "done"
    print(f"Point {entry.point.name}: {described(entry.point.values)}: {ending}", file=sys.stderr)


def print_scan(results: ScanResults) -> None:
    console, quantities = plain_console(), results.main_quantities
    for first in range(0, len(quantities), COLUMNS_PER_TABLE):
        names = quantities[first : first + COLUMNS_PER_TABLE]
        table = plain_table(*results.columns, *names)
        for entry in results.entries:
            cells = [cell(entry.estimates[n]) if n in entry.estimates else "" for n in names]
            table.add_row(*_labels(entry.point), *(["failed"] if entry.reason else cells))
        console.print(table)
    if left_out := len(results.quantities) - len(quantities):
        console.print(f"{left_out} more numbered quantities are in scan.csv.")
    if results.analysis:
        table = plain_table("From all the points", "")
        for name, estimate in results.analysis.items():
            table.add_row(name, cell(estimate))
        console.print(table)
    for reason in dict.fromkeys(filter(None, (own.reason for own in results.analysis.values()))):
        console.print(f"Withheld: {reason}.")
    for entry in results.entries:
        if own := entry.results:
            for remark in [*(() if own.complete else own.withholdings), *own.notes]:
                console.print(f"Point {entry.point.name}: {remark}.")
    print_failures([entry for entry in results.entries if entry.reason], "Why it has no results")
    console.print(f"Wrote {results.folder}, with scan.csv and report.html", soft_wrap=True)


def print_failures(failures: Sequence[Entry], heading: str) -> None:
    if failures:
        table = plain_table("Point", *failures[0].point.values, heading)
        for entry in failures:
            table.add_row(entry.point.name, *_labels(entry.point), label(entry.reason))
        plain_console().print(table)


def _labels(point: Point) -> list[str]:
    return [str(label(value)) for value in point.values.values()]
