"""Samples as an xarray tree, in the form that ArviZ reads."""

from collections.abc import Sequence
from importlib.metadata import version

import numpy as np
import xarray

from fieldflow.estimation.chunks import Chunk, column


def to_xarray(
    series: dict[str, np.ndarray],
    chunks: Sequence[Chunk],
    weights: np.ndarray,
    resampled: np.ndarray,
    fault: str | None,
) -> xarray.DataTree:
    """ArviZ knows no weights, so of weighted draws the `resampled` ones make up the `posterior`."""
    if (weights == 1).all():
        statistics = {"acceptance_rate": column(chunks, "acceptance").astype(float)}
        groups = {"posterior": series, "sample_stats": statistics}
    else:
        chosen = np.unravel_index(resampled, weights.shape)
        posterior = {name: values[chosen].reshape(values.shape) for name, values in series.items()}
        groups = {"posterior": posterior, "weighted_draws": series | {"weight": weights}}
    attributes = {
        "inference_library": "fieldflow",
        "inference_library_version": version("fieldflow"),
        "checks": fault or "passed",
    }
    datasets = {name: _dataset(arrays).assign_attrs(attributes) for name, arrays in groups.items()}
    return xarray.DataTree.from_dict(datasets)


def _dataset(arrays: dict[str, np.ndarray]) -> xarray.Dataset:
    variables = {
        name.replace("/", "_"): (  # a slash would be read as a path in the tree
            ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 2))],
            values,
        )
        for name, values in arrays.items()
    }
    dataset = xarray.Dataset(variables)
    return dataset.assign_coords({axis: range(dataset.sizes[axis]) for axis in ("chain", "draw")})
