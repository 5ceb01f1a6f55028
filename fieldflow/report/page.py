"""Filling the page's template."""

from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fieldflow import registry
from fieldflow.core.estimate import Estimate
from fieldflow.pipeline.archives import write_text
from fieldflow.pipeline.folder import CONFIG
from fieldflow.pipeline.scan import label
from fieldflow.pipeline.stored import StoredRun, load_run
from fieldflow.report.diagnostics import diagnostics
from fieldflow.report.scan import scan_pictures


def write_report(folder: str | PathLike[str], trusted: bool = False) -> Path:
    """Write report.html in a run folder, and return its path."""
    run = load_run(folder, trusted)
    loader = PackageLoader(__package__, "")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    template, parts = _scan(run) if run.config.scan else _single(run)
    config = (run.folder.path / CONFIG).read_text(encoding="utf-8-sig", errors="replace")
    name = run.folder.path.resolve().name
    page = templates.get_template(template).render(parts, name=name, run=run, config=config)
    write_text(path := Path(folder, "report.html"), page)
    return path


def _single(run: StoredRun) -> tuple[str, dict[str, Any]]:
    passed = {m: s for m, s in run.samples.items() if not s.fault}
    own = registry.function_of(run.system.kind, "pictures")
    return "run.html", {
        "results": run.results,
        "diagnostics": list(diagnostics(run.metrics, run.samples)),
        "pictures": list(own(run, passed)),
        "Estimate": Estimate,
    }


def _scan(run: StoredRun) -> tuple[str, dict[str, Any]]:
    results = run.scan
    pictures = scan_pictures(results)
    if results.analysis:
        pictures += registry.function_of(run.system.kind, "pictures")(run, {})
    return "scan.html", {"results": results, "pictures": pictures, "label": label}
