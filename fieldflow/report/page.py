"""Filling the page's template."""

from os import PathLike
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fieldflow.core.estimate import Estimate
from fieldflow.pipeline.archives import write_text
from fieldflow.pipeline.folder import CONFIG
from fieldflow.pipeline.stored import load_run
from fieldflow.report import lattice, molecule
from fieldflow.report.diagnostics import diagnostics

PICTURES = {"phi4": lattice.pictures, "phi4_chain": lattice.pictures, "molecule": molecule.pictures}


def write_report(folder: str | PathLike[str]) -> Path:
    """Write report.html in a run folder, and return its path."""
    run = load_run(folder)
    passed = {method: samples for method, samples in run.samples.items() if not samples.fault}
    own = PICTURES.get(getattr(run.system, "kind", ""), lambda *_: ())
    templates = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("run.html").render(
        name=run.folder.path.resolve().name,
        run=run,
        results=run.results,
        diagnostics=list(diagnostics(run.metrics, run.samples)),
        pictures=list(own(run, passed)),
        config=(run.folder.path / CONFIG).read_text(encoding="utf-8-sig", errors="replace"),
        Estimate=Estimate,
    )
    write_text(path := Path(folder, "report.html"), page)
    return path
