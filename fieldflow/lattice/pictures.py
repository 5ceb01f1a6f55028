"""Pictures of a lattice field."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from fieldflow.estimation.samples import Samples
from fieldflow.lattice.curves import couplings_along
from fieldflow.lattice.potential import POTENTIAL
from fieldflow.lattice.products import curve, curves_of
from fieldflow.pipeline.scan import ScanResults
from fieldflow.pipeline.stored import StoredRun
from fieldflow.report.canvas import COLOURS, Picture, band, picture
from fieldflow.report.scan import between_points

FIELDS_SHOWN = 6


def pictures(run: StoredRun, passed: Mapping[str, Samples]) -> Iterator[Picture]:
    if (path := run.folder.path / POTENTIAL).exists():
        yield picture(
            "Constrained effective potential",
            "U(m) = -ln P(m) / V, from chains held at each m.",
            [partial(_potential, np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2))],
        )
    if run.config.scan and not run.scan.analysis["nu"].reason:
        yield picture(
            "Collapse",
            "Each size's curve, scaled by the critical coupling and the exponents above.",
            [
                partial(_collapse, run.scan, name)
                for name in ("binder", "magnetization_squared")
                if name in run.scan.quantities
            ],
            columns=2,
        )
    if not passed:
        return
    yield picture(
        "Magnetization",
        "The distribution of m, and its free energy. Bands are one standard error, and bins with "
        "too few draws are left out.",
        [partial(_magnetization, passed, as_density) for as_density in (True, False)],
    )
    first = next(iter(passed.values()))
    if curves := [name for name in curves_of(first) if np.isfinite(curve(first, name)[name]).any()]:
        yield picture(
            "Correlations",
            "Along the longest side, at zero momentum along the others. Withheld points are left "
            "out.",
            [partial(_curve, passed, family) for family in curves],
        )
    if run.config.configurations:
        kept = type(first)(first.system, first.chunks[:1]).kept
        assert kept.configurations is not None
        fields = kept.configurations.flatten(0, 1)[kept.resampled(FIELDS_SHOWN)].numpy()
        if is_vector := not first.system.states.names:
            fields = fields[..., 0]
        reach = np.abs(fields).max()
        yield picture(
            "Configurations",
            "Draws of the field, chosen by weight."
            + " Each shows the first component." * is_vector
            + " Red is positive and blue is negative." * (fields.ndim > 2)
            + " Each is one plane of the lattice." * (fields.ndim > 3),
            [partial(_field, field, reach) for field in fields],
            columns=FIELDS_SHOWN,
            row_height=1.8,
        )


def _magnetization(passed: Mapping[str, Samples], as_density: bool, axes: Axes) -> None:
    first = next(iter(passed.values()))
    reach = 1.02 * np.abs(first.chunks[0]["series/magnetization"]).max()
    for method, samples in passed.items():
        (m,), value, error = samples.surface("magnetization", bins=80, limits=(-reach, reach))
        if as_density:
            value = np.exp(-value) / (np.nansum(np.exp(-value)) * (m[1] - m[0]))
            error = value * error
        band(axes, m, value, error, method)
    axes.set(xlabel="m", ylabel="probability density" if as_density else "-ln P(m)")
    if as_density:
        axes.set_ylim(bottom=0)
        axes.legend()


def _collapse(results: ScanResults, name: str, axes: Axes) -> None:
    keys = ("critical_coupling", "nu", "gamma_over_nu")
    critical, nu, gamma_over_nu = np.array([results.analysis[key].value for key in keys], float)
    (coupling,), by_shape = couplings_along(results.config), defaultdict(list)
    for entry in results.entries:
        if name in entry.estimates:
            by_shape[entry.point.values["shape"]].append(entry)
    for shape, entries in by_shape.items():
        side = min(shape)
        factor = 1 if name == "binder" else side ** (len(shape) - gamma_over_nu)
        origin, scale = np.array([[critical, 0, 0], [side ** (1 / nu), factor, factor]])[..., None]
        rows = [(e.point.values[coupling], *astuple(e.estimates[name])[:2]) for e in entries]
        x, value, error = (np.array(rows, dtype=float).T - origin) * scale
        marks = axes.errorbar(x, value, error, fmt="o", ms=3, label=f"L = {side}")
        if (smooth := between_points(results, entries[0], coupling, name)) is not None:
            x, value, error = (smooth - origin) * scale
            band(axes, x, value, error, colour=marks[0].get_color())
    ylabel = name if name == "binder" else "<m^2> L^(D - gamma/nu)"
    axes.set(xlabel=f"({coupling} - critical) L^(1/nu)", ylabel=ylabel)
    axes.legend()


def _potential(table: np.ndarray, axes: Axes) -> None:
    band(axes, table[:, 0], table[:, 1], table[:, 2])
    axes.set(xlabel="m", ylabel="U(m)")


def _curve(passed: Mapping[str, Samples], family: str, axes: Axes) -> None:
    for place, (method, samples) in enumerate(passed.items()):
        index, value, error = curve(samples, family).values()
        index = index + 0.12 * place
        axes.errorbar(index, value, error, fmt="o", ms=2.5, color=COLOURS[method], label=method)
    along = "momentum, in units of 2 pi / T" if family.endswith("factor") else "t"
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel=along, ylabel=family.replace("_", " "))
    if family == "structure_factor":
        axes.legend()


def _field(field: np.ndarray, reach: float, axes: Axes) -> None:
    axes.set_title(f"m = {field.mean():.3g}")
    if field.ndim == 1:
        axes.plot(field, color="#333333", linewidth=0.8)
        axes.set(ylim=(-reach, reach), xlabel="site")
    else:
        plane = field.reshape(*field.shape[:2], -1)[..., 0]
        axes.imshow(plane, cmap="RdBu_r", vmin=-reach, vmax=reach, interpolation="nearest")
        axes.set_axis_off()
