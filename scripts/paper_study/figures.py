"""The study's tables and figures: means over the seeds, with their standard errors."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from experiments import Row
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FIGURES = {
    "paper_quality": {
        "Gaussian: sliced TV": "t",
        "Funnel: sliced TV": "beta",
        "German credit: ESS per draw": "training steps",
    },
    "paper_modes": {"Mixture: sliced TV": "dimension", "Mixture: sliced KS": "dimension"},
    "paper_dimension": {
        "Banana: sliced TV": "dimension",
        "Chain: ESS per draw": "sites",
        "Digits GAN: ESS per draw": "dimension",
    },
    "paper_mixing": {"Unit Gaussian: tolerable error": "dimension"},
}

Curves = dict[str, dict[float, list[float]]]


def report(rows: list[Row], folder: Path) -> None:
    panels: dict[str, Curves] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for panel, x, curve, value in rows:
        panels[panel][curve][x].append(value)
    for panel, curves in panels.items():
        print_table(panel, curves)
    for name, labels in FIGURES.items():
        if labels.keys() <= panels.keys():
            figure = Figure((max(5.5, 3.4 * len(labels)), 3.6), layout="constrained")
            grid = figure.subplots(1, len(labels), squeeze=False)[0]
            for axes, (panel, label) in zip(grid, labels.items(), strict=True):
                draw(axes, panel, label, panels[panel])
            place = {"loc": "outside lower center", "ncols": 5 if len(labels) > 1 else 1}
            figure.legend(*grid[0].get_legend_handles_labels(), frameon=False, fontsize=8, **place)
            figure.savefig(folder / f"{name}.png", dpi=130)


def print_table(panel: str, curves: Curves) -> None:
    places = list(next(iter(curves.values())))
    print(f"\n| {panel} | {' | '.join(f'{x:g}' for x in places)} |\n{'|---' * (1 + len(places))}|")
    for curve, values in curves.items():
        print(f"| {curve} | {' | '.join(cell(values[x]) for x in places)} |")
    if "tolerable" in panel:
        for curve, values in curves.items():
            powers = np.polyfit(np.log(places), np.log(list(values.values())), 1)[0]
            print(f"Power of the dimension, {curve}: {cell(list(powers))}")


def cell(values: list[float]) -> str:
    given = np.array(values)[np.isfinite(values)]
    if not len(given):
        return "withheld"
    missing = f" ({len(values) - len(given)} withheld)" * (len(given) < len(values))
    spread = f" ± {given.std(ddof=1) / np.sqrt(len(given)):.1g}" if len(given) > 1 else ""
    return f"{given.mean():.3g}{spread}{missing}"


def draw(axes: Axes, panel: str, label: str, curves: Curves) -> None:
    for curve, values in curves.items():
        table = np.array(list(values.values()))
        error = table.std(1) / np.sqrt(max(1, table.shape[1] - 1))
        style = "k--" if curve == "exact draws" else "o-"
        axes.errorbar(
            list(values), table.mean(1), error, fmt=style, markersize=3, lw=1, label=curve
        )
    axes.set(title=panel, xlabel=label)
    axes.title.set_fontsize(10)
    if "sliced" not in panel:
        axes.set_yscale("log")
    if label != "t":
        axes.set_xscale("log")
        axes.set_xticks(list(values), [f"{x:g}" for x in values])
        axes.set_xticks([], minor=True)
