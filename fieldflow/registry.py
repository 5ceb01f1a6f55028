"""The one place that names the domains and the samplers.

Entries are strings, and are imported only when they are needed. A lattice run therefore loads no
chemistry library, and the engine imports no domain.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, Literal

DOMAINS = [
    "fieldflow.lattice",
    "fieldflow.lattice.gauge",
    "fieldflow.molecule",
    "fieldflow.models",
]
SAMPLERS = {
    "neural_is": "fieldflow.samplers.neural_is:NeuralIS",
    "flow_mcmc": "fieldflow.samplers.flow_mcmc:FlowMcmc",
    "neutra_mcmc": "fieldflow.samplers.neutra_mcmc:Neutra",
    "annealed": "fieldflow.samplers.annealed:Annealed",
    "hybrid": "fieldflow.samplers.hybrid:Hybrid",
    "local_mcmc": "fieldflow.samplers.local_mcmc:LocalMcmc",
    "tempering": "fieldflow.samplers.tempering:Tempering",
}


@dataclass(frozen=True)
class Domain:
    """What a package in `DOMAINS` offers, as its `DOMAIN`.

    Each entry is "MODULE:NAME", and a module that starts with a dot is in that package.
    """

    kinds: Mapping[str, str]
    """A `Definition` for each value of `system.kind`."""
    layers: Mapping[str, str] = field(default_factory=dict)
    """By the names that flow files use. A layer that changes its meaning needs a new name."""
    sections: Mapping[str, str] = field(default_factory=dict)
    """A `Product` for each section that the domain adds to a config."""
    files: str | None = None
    """A function (folder, samples by method) that writes what every run of the domain gives."""
    pictures: str | None = None
    """A function (stored run, samples that passed their checks) that yields `Picture`s."""
    library: str | None = None
    """A function (key of the system, its plain value) that yields `Member`s if the value is a file
    of many systems, and otherwise nothing. It reads no more of the file than it is asked for."""
    reweighting: str | None = None
    """A `Reweighting`, by which samples of one of its systems stand for another."""
    scans: str | None = None
    """A function (results of a scan) that gives the `Analysis` of all its points together."""
    libraries: tuple[str, ...] = ()
    """The Python packages whose versions a run records."""


def entries(table: Literal["kinds", "layers", "sections"]) -> dict[str, str]:
    """That table of all the domains together, with each entry's full address."""
    return {
        name: _full(address, package)
        for package in DOMAINS
        for name, address in getattr(import_module(package).DOMAIN, table).items()
    }


def domain_of(kind: str) -> Domain:
    return import_module(_package_of(kind)).DOMAIN


def function_of(kind: str, role: Literal["files", "pictures", "library", "scans"]) -> Any:
    """That of the kind's domain, or one that gives nothing."""
    address = getattr(domain_of(kind), role)
    return resolve_name(_full(address, _package_of(kind))) if address else lambda *_: ()


def reweighting_of(kind: str) -> Any:
    """That of the kind's domain, or None."""
    address = domain_of(kind).reweighting if kind in entries("kinds") else None
    return resolve_name(_full(address, _package_of(kind))) if address else None


def sampler(name: str) -> Any:
    """Its `Method` class."""
    return resolve_name(SAMPLERS[name])


def _full(address: str, package: str) -> str:
    return package + address if address.startswith(".") else address


def _package_of(kind: str) -> str:
    return next(package for package in DOMAINS if kind in import_module(package).DOMAIN.kinds)
