"""Samples in the forms that ArviZ and pyerrors read."""

import zlib
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray

from fieldflow.core.errors import InputError
from fieldflow.estimation.angles import Periods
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


def to_pyerrors(
    series: Mapping[str, np.ndarray],
    periods: Periods,
    weights: np.ndarray,
    together: int,
    group: int,
) -> dict[str, Any]:
    """Chains that ran `together` are one replica, and a `group` of draws is one measurement."""
    try:
        import pyerrors
    except ImportError:
        raise InputError("this needs pyerrors. Install it with: pip install pyerrors") from None
    # pyerrors takes observables of one ensemble to be correlated, so other draws need another name.
    ensemble = f"fieldflow_{zlib.crc32(next(iter(series.values())).tobytes()):08x}"

    def mean_of(values: np.ndarray) -> Any:
        whole = values[:, : values.shape[1] // group * group]
        units = whole.reshape(-1, together, whole.shape[1] // group, group).mean((1, 3))
        return pyerrors.Obs(list(units), [f"{ensemble}|r{index}" for index in range(len(units))])

    columns = {name: series[name] for name in series if name not in periods}
    for name, (low, high) in periods.items():  # an angle's plain mean would mean nothing
        phase = 2 * np.pi / (high - low) * series[name]
        columns |= {f"cos({name})": np.cos(phase), f"sin({name})": np.sin(phase)}
    total = 1 if (weights == 1).all() else mean_of(weights)
    weighted = (np.where(weights > 0, weights * values, 0) for values in columns.values())
    return {name: mean_of(own) / total for name, own in zip(columns, weighted, strict=True)}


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
