"""Write docs/api.md from the docstrings. A test fails when that page is out of date."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fieldflow as ff

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"
HEAD = """# The Python API

Everything here is in the top package: `import fieldflow as ff`. The page is made from the
docstrings by `python scripts/api_page.py`.
Keywords mean what they do in the [config reference](config.md).
"""
SECTIONS = {
    "Systems": "Phi4 Phi4Chain Lattice U1 Molecule Density Gaussian GaussianMixture Banana Funnel "
    "SparseLogistic Definition System",
    "Flows": "train fit save_flow load_flow Flow",
    "Samplers": "neural_is flow_mcmc neutra_mcmc annealed hybrid tempering local_mcmc",
    "Samples and estimates": "Samples WeightedDraws Chains Ladders Estimate combine reweight "
    "free_energy_difference mixing_bound sliced_distances",
    "Lattices and molecules": "effective_potential charge_distribution with_conformers "
    "write_trajectory",
    "Runs": "run resume load_config load_run write_report StoredRun Results ScanResults "
    "InputError Stopped",
}
MEMBERS = {
    "Flow": "sample log_prob",
    "Samples": "estimate estimates derive delta_f measure with_states surface series weights "
    "configurations kept fault to_xarray to_netcdf to_pyerrors",
    "WeightedDraws": "ess",
    "Chains": "acceptance autocorrelation_time",
    "Estimate": "deviation",
    "StoredRun": "results samples flow scan",
    "Results": "estimates best",
    "ScanResults": "points failures rows",
}


def call_of(name: str, value: Any) -> str:
    """With the names and defaults of its arguments, where users call it."""
    is_system = inspect.isclass(value) and issubclass(value, ff.Definition)
    if not (inspect.isfunction(value) or (is_system and not inspect.isabstract(value))):
        return name
    parts = []
    arguments = list(inspect.signature(value).parameters.values())
    if is_system:  # the required keys first, and those of every system last
        arguments.sort(
            key=lambda a: (a.default is not a.empty, a.name in ff.Definition.model_fields)
        )
    for own in arguments:
        if own.name not in ("self", "kind"):
            stars = {own.VAR_POSITIONAL: "*", own.VAR_KEYWORD: "**"}.get(own.kind, "")
            default = "" if own.default is own.empty else f"={own.default!r}"
            parts.append(stars + own.name + default.replace("<factory>", "{}"))
    return f"{name}({', '.join(parts)})"


def prose_of(value: Any) -> str:
    """Its docstring, without the examples that are tests."""
    paragraphs = re.split(r"\n\s*\n", inspect.getdoc(value) or "")
    kept = (text for text in paragraphs if not text.startswith(">>>"))
    return "\n\n".join(f"```\n{text}\n```" if text.startswith("==") else text for text in kept)


def blocks() -> Iterator[str]:
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names.split():
            yield f"### {name}"
            if (call := call_of(name, value := getattr(ff, name))) != name:
                yield f"`ff.{call}`"
            yield prose_of(value)
            members = {member: getattr(value, member) for member in MEMBERS.get(name, "").split()}
            yield "\n".join(
                f"- `{call_of(member, own)}`: {' '.join(prose_of(own).split())}"
                for member, own in members.items()
            )


def page() -> str:
    return "\n".join([HEAD, *(f"{block}\n" for block in blocks() if block)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
