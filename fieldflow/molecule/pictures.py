"""Pictures of a molecule."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import cast

import torch
from matplotlib.axes import Axes

from fieldflow.core.observables import population
from fieldflow.estimation.samples import Samples
from fieldflow.molecule.definition import Molecule
from fieldflow.molecule.drawings import balls_and_sticks, formula
from fieldflow.pipeline.found_states import FoundStates
from fieldflow.pipeline.results import Results
from fieldflow.pipeline.stored import StoredRun
from fieldflow.report.canvas import COLOURS, Picture, band, picture

TICKS = (-180, -90, 0, 90, 180)
MOST_PANELS = 12


def pictures(run: StoredRun, passed: Mapping[str, Samples]) -> Iterator[Picture]:
    results, molecule = run.results, cast(Molecule, run.system)
    if molecule.model.chemistry:
        caption = "With the names of its heavy atoms. Hydrogens keep their places in the numbering."
        panels = [partial(formula, molecule.model.chemistry)]
        yield picture("The molecule", caption, list(panels), row_height=3.2)
    if run.found:
        yield _conformers(molecule, run.found, results)
    if molecule.states and (names := [n for n in results.quantities if n.startswith("delta_f.")]):
        yield picture(
            "State free energies",
            f"Above the state {next(iter(molecule.states))}, with one standard error."
            + " A dashed line is the reference." * bool(results.reference),
            [partial(_free_energy, results, name) for name in names[:MOST_PANELS]],
            row_height=1.7,
        )
    if not passed:
        return
    method, samples = next(iter(passed.items()))
    if pairs := [names for names in molecule.surfaces if len(names) == 2]:
        yield picture(
            "Ramachandran surfaces",
            f"The free energy in kT, from {method}. White bins have too few draws.",
            [partial(_surface, samples, names) for names in pairs[:MOST_PANELS]],
            row_height=3.9 if len(pairs) < 3 else 2.7,
        )
    if singles := [names[0] for names in molecule.surfaces if len(names) == 1]:
        yield picture(
            "Profiles",
            "Bands are one standard error, and bins with too few draws are left out.",
            [partial(_profile, passed, name) for name in singles[:MOST_PANELS]],
        )


def _conformers(molecule: Molecule, found: FoundStates, results: Results) -> Picture:
    frames = torch.from_numpy(found.basins.configurations[list(found.listed[:MOST_PANELS])])
    answers, mechanics, panels = results.estimates, molecule.mechanics, []
    for name, positions in zip(found.names, mechanics.from_listed(frames).unbind(2), strict=False):
        share = answers.get(population(name))
        title = f"{name}: {'withheld' if share.reason else share}" if share else name
        panels.append(partial(balls_and_sticks, mechanics.graph, positions.numpy(), title))
    caption = "The heaviest, each at its lowest minimum, with its population."
    return picture("Conformers", caption, list(panels), columns=4, row_height=2.0)


def _free_energy(results: Results, name: str, axes: Axes) -> None:
    labels = []
    for row, (method, result) in enumerate(results.methods.items()):
        estimate = result.estimates[name]
        labels.append(method + " (withheld)" * bool(estimate.reason))
        if estimate.value is not None:
            axes.errorbar(estimate.value, row, xerr=estimate.error, fmt="o", color=COLOURS[method])
    if name in results.reference:
        value, error = results.reference[name]
        axes.axvline(value, color="black", linestyle="--", linewidth=0.8)
        axes.axvspan(value - error, value + error, color="black", alpha=0.08, linewidth=0)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=f"{name} (kT)", ylim=(len(labels) - 0.5, -0.5))


def _surface(samples: Samples, names: tuple[str, ...], axes: Axes) -> None:
    surface = samples.surface(*names)
    mesh = axes.pcolormesh(*surface.centres, surface.value.T, cmap="viridis")
    axes.figure.colorbar(mesh, ax=axes, label="kT")
    axes.set(xlabel=names[0], ylabel=names[1], xticks=TICKS, yticks=TICKS, aspect="equal")


def _profile(passed: Mapping[str, Samples], name: str, axes: Axes) -> None:
    for method, samples in passed.items():
        (angle,), value, error = samples.surface(name)
        band(axes, angle, value, error, method)
    axes.set(xlabel=name, ylabel="free energy (kT)")
    if name in samples.system.observables.angles:
        axes.set(xlabel=f"{name} (degrees)", xticks=TICKS)
    axes.legend()
