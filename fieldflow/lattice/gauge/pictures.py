"""Pictures of a gauge theory."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from fieldflow.estimation.samples import Samples
from fieldflow.lattice.gauge.charges import charge_table
from fieldflow.lattice.gauge.u1 import CHARGE
from fieldflow.pipeline.stored import StoredRun
from fieldflow.report.canvas import COLOURS, Picture, picture

DRAWS_SHOWN = 300


def pictures(run: StoredRun, passed: Mapping[str, Samples]) -> Iterator[Picture]:
    if passed:
        yield picture(
            "Topological charge",
            "Its distribution, with one standard error, and the first draws of one chain.",
            [partial(_distribution, passed), partial(_history, passed)],
        )


def _distribution(passed: Mapping[str, Samples], axes: Axes) -> None:
    for place, (method, samples) in enumerate(passed.items()):
        charge, share, error = charge_table(samples).values()
        style: Any = {"fmt": "o", "ms": 2.5, "color": COLOURS[method], "label": method}
        axes.errorbar(charge + 0.12 * place, share, error, **style)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="Q", ylabel="probability", yscale="log")
    axes.legend()


def _history(passed: Mapping[str, Samples], axes: Axes) -> None:
    for method, samples in passed.items():
        charges = samples.series[CHARGE][0, :DRAWS_SHOWN]
        axes.plot(charges, drawstyle="steps", color=COLOURS[method], linewidth=0.7)
    axes.locator_params(axis="y", integer=True)
    axes.set(xlabel="draw", ylabel="Q")
