"""What the commands print."""

from rich.table import Column, Table

from fieldflow.core.estimate import Estimate
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.results import Results, is_early
from fieldflow.pipeline.terminal import cell, plain_console, plain_table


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
        "sampling": f"{config.sample.draws:,} draws by {', '.join(config.methods)}{goals}",
        "estimates": ", ".join(config.quantities),
    }
    if config.finder and not config.estimates:
        rows["estimates"] += f", and the weight of each {config.finder.noun} that the run finds"
    if config.scan:
        counts = (f"{len(values)} values of {key}" for key, values in config.scan.items())
        rows["scan"] = " by ".join(counts) + f", with {' and '.join(config.paired)} paired" * bool(
            config.paired
        )
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for row in rows.items():
        table.add_row(*row)
    plain_console().print(table)


def print_results(results: Results, assumptions: list[str]) -> None:
    console = plain_console()
    if flow := results.flow:
        skipped = f" ({flow.skipped_steps} skipped as not finite)" if flow.skipped_steps else ""
        effort = f"{flow.steps} steps{skipped} in {flow.train_seconds:.0f} s"
        console.print(f"Flow: ESS {flow.ess:.3f} after {effort}")
    console.print(_samplers(results))
    for sentence in results.withholdings:
        console.print(f"{sentence}.")
    console.print(_answers(results))
    if more := len(results.quantities) - len(results.shown):
        console.print(f"{more} more answers are in results.json.")
    for assumption in assumptions:
        console.print(assumption)
    for line in results.advice:
        console.print(f"{line}.")
    for note in results.notes:
        console.print(f"Note: {note}.")
    console.print(f"Wrote {results.folder}", soft_wrap=True)


def _samplers(results: Results) -> Table:
    methods = results.methods.values()
    table = plain_table("", *results.methods)
    for name in results.shown:
        table.add_row(name, *(cell(method.estimates[name]) for method in methods))
    table.add_section()
    rates = ("" if method.acceptance is None else f"{method.acceptance:.2f}" for method in methods)
    states = next(iter(methods)).state_ess
    for state in (state for state in states if is_early(state, states)):
        table.add_row(f"ESS in {state}", *(f"{m.state_ess[state]:,.0f}" for m in methods))
    table.add_row("acceptance", *rates)
    table.add_row("seconds", *(f"{method.seconds:.1f}" for method in methods))
    return table


def _answers(results: Results) -> Table:
    table = plain_table(
        "Answer", "", "from", *(("reference", "off by") if results.reference else ())
    )
    for name in results.shown:
        method, estimate = results.best(name)
        row = [name, cell(estimate), method or ""]
        if known := results.reference.get(name):
            row.append(str(Estimate(*known)))
            row.append("" if estimate.reason else f"{estimate.deviation(*known):+.1f} SE")
        table.add_row(*row)
    return table
