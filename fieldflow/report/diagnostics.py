"""Pictures that every run has: the training curve, traces and weights."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fieldflow.estimation.chains import Chains
from fieldflow.estimation.samples import Samples
from fieldflow.estimation.weighted import WeightedDraws
from fieldflow.report.canvas import COLOURS, Picture, picture

TRACED_CHAINS, TRACED_DRAWS = 3, 400
LOWEST_LOG_WEIGHT = -8.0


def diagnostics(metrics: list[dict[str, Any]], samples: Mapping[str, Samples]) -> Iterator[Picture]:
    if rows := [row for row in metrics if "mismatch" in row]:
        yield picture(
            "Training",
            "The mismatch runs from 1 for no overlap to 0 for an exact flow. Once it is small, "
            "the ESS is about exp(-4 mismatch).",
            [partial(_curve, rows, key) for key in ("mismatch", "learning_rate")],
        )
    if chains := {name: s for name, s in samples.items() if isinstance(s, Chains)}:
        panels = [
            partial(draw, method, drawn)
            for method, drawn in chains.items()
            for draw in (_trace, _running_means)
        ]
        yield picture(
            "Traces",
            "Left: a few chains as they begin. Right: their running means, which should all "
            "approach the mean of every chain, in black.",
            [*panels],
            columns=2,
            row_height=2.1,
        )
    for method, drawn in samples.items():
        if isinstance(drawn, WeightedDraws) and math.isfinite(drawn.rough_log_z):
            yield picture(
                f"Weights of {method}",
                "Weights have a mean of one. A long tail on the right means that a few draws "
                "decide the answer. A bump on the left is a rare state that the flow draws more "
                f"often on purpose. The first bin holds all below exp({LOWEST_LOG_WEIGHT:g}).",
                [partial(_weights, method, drawn), partial(_running_weight, method, drawn)],
            )


def _curve(rows: list[dict[str, Any]], key: str, axes: Axes) -> None:
    axes.plot([row["step"] for row in rows], [row[key] for row in rows], color="#333333")
    axes.set(xlabel="step", ylabel=key.replace("_", " "))
    if key == "mismatch":
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(_sparse_labels)


def _sparse_labels(value: float, position: float) -> str:
    return f"{value:g}" if f"{value:e}"[0] in "25" else ""


def _trace(method: str, samples: Chains, axes: Axes) -> None:
    name = next(iter(samples.series))
    start = type(samples)(samples.system, samples.chunks[:8]).series[name]
    axes.plot(start[:TRACED_CHAINS, :TRACED_DRAWS].T, linewidth=0.6)
    axes.set(title=method, xlabel="draw", ylabel=name)


def _running_means(method: str, samples: Chains, axes: Axes) -> None:
    moments = samples.moments
    terms = moments.terms[0, : 4 * TRACED_CHAINS]
    bins = np.arange(1, terms.shape[1] + 1)
    means = moments.means[0] + terms.cumsum(1) / bins
    shown = slice(len(bins) // 50, None)
    axes.plot(samples.bins.size * bins[shown], means.T[shown], linewidth=0.6, color=COLOURS[method])
    axes.axhline(moments.means[0], color="black")
    axes.set(title=method, xlabel="draw", ylabel=f"mean of {moments.names[0]}")


def _weights(method: str, samples: WeightedDraws, axes: Axes) -> None:
    def log_weights() -> Iterator[np.ndarray]:
        for chunk in samples.chunks:
            yield np.log(samples.weights_of(chunk).clip(math.exp(LOWEST_LOG_WEIGHT)))

    ends = np.array([(part.min(), part.max()) for part in log_weights()])
    edges = np.linspace(ends.min() - 1e-6, ends.max() + 1e-6, 81)
    counts = sum(np.histogram(part, edges)[0] for part in log_weights())
    axes.stairs(counts, edges, fill=True, color=COLOURS[method])
    axes.set(xlabel="ln weight", ylabel="draws", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def _running_weight(method: str, samples: WeightedDraws, axes: Axes) -> None:
    weights = samples.moments.weights[0]
    bins = np.arange(1, len(weights) + 1)
    shown = slice(len(bins) // 100, None)
    running = weights.cumsum() / bins
    axes.plot(samples.bins.size * bins[shown], running[shown], color=COLOURS[method])
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(xlabel="draws", ylabel="running mean of the weights")
