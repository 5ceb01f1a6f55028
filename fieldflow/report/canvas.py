"""Figures as images inside the page. They never touch pyplot, and so change no global state."""

import base64
import io
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fieldflow.pipeline.verdicts import POOLED
from fieldflow.registry import SAMPLERS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#f0e442")
COLOURS = dict(zip(SAMPLERS, itertools.cycle(PALETTE))) | {POOLED: "#000000"}
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "text.parse_math": False,  # users' names are text
    "axes.formatter.limits": (-3, 5),
}
WIDTH, ROW_HEIGHT = 9.6, 2.5  # inches


class Picture(NamedTuple):
    title: str
    caption: str
    source: str


def picture(
    title: str,
    caption: str,
    panels: list[Callable[[Axes], object]],
    columns: int = 3,
    row_height: float = ROW_HEIGHT,
) -> Picture:
    """A grid with one drawing function for each panel."""
    columns = max(2, min(columns, len(panels)))
    rows = -(-len(panels) // columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure((WIDTH, row_height * rows), layout="constrained")
        grid = np.ravel(figure.subplots(rows, columns))
        for axes in grid[len(panels) :]:
            axes.set_axis_off()
        for draw, axes in zip(panels, grid, strict=False):
            draw(axes)
        figure.savefig(image := io.BytesIO(), format="png", dpi=170, metadata={"Software": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    return Picture(title, caption, f"data:image/png;base64,{encoded}")


def band(
    axes: Axes,
    x: np.ndarray,
    value: np.ndarray,
    error: np.ndarray,
    method: str | None = None,
    colour: Any = None,
) -> None:
    """A curve with one standard error on each side."""
    colour = colour or COLOURS[method or "neural_is"]
    axes.plot(x, value, color=colour, label=method)
    axes.fill_between(x, value - error, value + error, color=colour, alpha=0.25, linewidth=0)
