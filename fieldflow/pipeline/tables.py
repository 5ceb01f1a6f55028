"""What the commands print."""

import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fieldflow.core.estimate import Estimate
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.scan import ScanResults, label

COLUMNS_PER_TABLE = 5


def print_understood(config: Config) -> None:
    setup = config.prepare()
    precision = str(setup.dtype).removeprefix("torch.")
    limits = config.training.model_dump(include={"steps", "seconds"}, exclude_none=True)
    budget = " or ".join(f"{limit:g} {unit}" for unit, limit in limits.items())
    training = budget or "until the flow is good or stops improving"
    training += f", starting from {config.flow}" if config.flow else ""
    goals = "".join(f", then until {n} is within {e:g}" for n, e in config.sample.errors.items())
    rows = config.system.describe() | {
        "device": f"{setup.device}, {precision}, seed {config.seed}",
        "training": training if config.needs_flow else "none",
        "sampling": f"{config.sample.draws:,} draws by {', '.join(config.sample.methods)}{goals}",
        "estimates": ", ".join(config.quantities),
    }
    if config.scan:
        counts = (f"{len(values)} values of {key}" for key, values in config.scan.items())
        rows["scan"] = " by ".join(counts)
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for row in rows.items():
        table.add_row(*row)
    _console().print(table)


def print_results(results: Results, assumptions: list[str]) -> None:
    console = _console()
    if flow := results.flow:
        skipped = f" ({flow.skipped_steps} skipped as not finite)" if flow.skipped_steps else ""
        effort = f"{flow.steps} steps{skipped} in {flow.train_seconds:.0f} s"
        console.print(f"Flow: ESS {flow.ess:.3f} after {effort}")
    console.print(_samplers(results))
    for sentence in results.withholdings:
        console.print(f"{sentence}.")
    console.print(_answers(results))
    for assumption in assumptions:
        console.print(assumption)
    for line in results.advice:
        console.print(f"{line}.")
    for note in results.notes:
        console.print(f"Note: {note}.")
    console.print(f"Wrote {results.folder}", soft_wrap=True)


def print_point(name: str, values: dict[str, Any]) -> None:
    described = ", ".join(f"{key} = {label(value)}" for key, value in values.items())
    print(f"Point {name}: {described}", file=sys.stderr)


def print_scan(results: ScanResults) -> None:
    console = _console()
    for first in range(0, len(results.quantities), COLUMNS_PER_TABLE):
        names = results.quantities[first : first + COLUMNS_PER_TABLE]
        table = _table(*results.points[0][0], *names)
        for values, point in results.points:
            cells = (_cell(point.best(n)[1]) if n in point.quantities else "" for n in names)
            table.add_row(*(str(label(value)) for value in values.values()), *cells)
        console.print(table)
    for _, point in results.points:
        for remark in [*(() if point.complete else point.withholdings), *point.notes]:
            console.print(f"Point {point.folder.name}: {remark}.")
    console.print(f"Wrote {results.folder}, with scan.csv and report.html", soft_wrap=True)


def _samplers(results: Results) -> Table:
    methods = results.methods.values()
    table = _table("", *results.methods)
    for name in results.estimates:
        table.add_row(name, *(_cell(method.estimates[name]) for method in methods))
    table.add_section()
    rates = ("" if method.acceptance is None else f"{method.acceptance:.2f}" for method in methods)
    for state in next(iter(methods)).state_ess:
        table.add_row(f"ESS in {state}", *(f"{m.state_ess[state]:,.0f}" for m in methods))
    table.add_row("acceptance", *rates)
    table.add_row("seconds", *(f"{method.seconds:.1f}" for method in methods))
    return table


def _answers(results: Results) -> Table:
    table = _table("Answer", "", "from", *(("reference", "off by") if results.reference else ()))
    for name in results.estimates:
        method, estimate = results.best(name)
        row = [name, _cell(estimate), method or ""]
        if known := results.reference.get(name):
            row.append(str(Estimate(*known)))
            row.append("" if estimate.reason else f"{estimate.deviation(*known):+.1f} SE")
        table.add_row(*row)
    return table


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE, pad_edge=False, collapse_padding=True)


def _cell(estimate: Estimate) -> str:
    return "withheld" if estimate.reason else str(estimate)


def _console() -> Console:
    """Users' paths and names are printed as they are, never read as markup."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 110
    return console
