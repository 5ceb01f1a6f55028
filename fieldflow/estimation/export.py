"""Samples as an xarray tree, in the form that ArviZ reads."""

from importlib.metadata import version

import numpy as np
import xarray

from fieldflow.estimation.chunks import column
from fieldflow.estimation.samples import Samples


def to_xarray(samples: Samples) -> xarray.DataTree:
    """ArviZ knows no weights, so weighted draws are resampled for the group `posterior`."""
    series = {name: values.astype(float) for name, values in samples.series.items()}
    configurations = samples.configurations
    if configurations is not None and configurations.shape[1] == samples.bins.length:
        series["configuration"] = configurations.numpy()
    weights = samples.weights
    if (weights == 1).all():
        statistics = {"acceptance_rate": column(samples.chunks, "acceptance").astype(float)}
        groups = {"posterior": series, "sample_stats": statistics}
    else:
        chosen = np.unravel_index(samples.resampled(samples.draws), weights.shape)
        posterior = {name: values[chosen].reshape(values.shape) for name, values in series.items()}
        groups = {"posterior": posterior, "weighted_draws": series | {"weight": weights}}
    attributes = {
        "inference_library": "fieldflow",
        "inference_library_version": version("fieldflow"),
        "checks": samples.fault or "passed",
    }
    return xarray.DataTree.from_dict(
        {name: _dataset(arrays).assign_attrs(attributes) for name, arrays in groups.items()}
    )


def _dataset(arrays: dict[str, np.ndarray]) -> xarray.Dataset:
    variables = {
        name.replace("/", "_"): (  # a slash would be read as a path in the tree
            ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 2))],
            values,
        )
        for name, values in arrays.items()
    }
    dataset = xarray.Dataset(variables)
    return dataset.assign_coords(
        {axis: np.arange(dataset.sizes[axis]) for axis in ("chain", "draw")}
    )
