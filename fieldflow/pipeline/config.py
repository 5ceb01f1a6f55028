"""The config file's schema."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, model_validator

from fieldflow.core.errors import InputError
from fieldflow.core.options import (
    BatchSize,
    Candidates,
    ChainCount,
    Compile,
    Count,
    Device,
    Draws,
    KernelName,
    MoveName,
    NonNegative,
    OneOrMore,
    Options,
    Positive,
    Precision,
    Real,
    Repeats,
)
from fieldflow.core.system import System
from fieldflow.pipeline.yaml_files import parse, read_mapping, validate
from fieldflow.samplers.recorder import require_room

# Imported on demand, so that a lattice run loads neither OpenMM nor MDTraj.
KINDS = {
    "phi4_chain": "fieldflow.lattice.chain:Phi4Chain",
    "phi4": "fieldflow.lattice.periodic:Phi4",
    "molecule": "fieldflow.molecule.system:Molecule",
}

Method = Literal["neural_is", "flow_mcmc", "neutra_mcmc", "local_mcmc"]


class Section(Options):
    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, content: Any) -> Any:
        return {} if content is None else content


class TrainConfig(Section):
    steps: Count | None = None
    seconds: Positive | None = None
    walkers: BatchSize | None = None
    learning_rate: Positive = 0.02


class LocalConfig(Section):
    chains: ChainCount | None = None
    kernel: KernelName = "hmc"
    leapfrog_steps: Repeats | None = None

    @model_validator(mode="after")
    def _leapfrog_needs_hmc(self) -> Self:
        if self.leapfrog_steps is not None and self.kernel != "hmc":
            raise ValueError(f"leapfrog_steps belongs to the kernel hmc, not to {self.kernel}")
        return self


class NeutraConfig(LocalConfig):
    kernel: KernelName = "mala"


class FlowMcmcConfig(LocalConfig):
    move: MoveName = "imh"
    candidates: Candidates = 8
    flow_steps: Repeats = 10
    local_steps: NonNegative = 1


class SampleConfig(Section):
    methods: Annotated[tuple[Method, ...], OneOrMore] = ("neural_is", "flow_mcmc", "neutra_mcmc")
    draws: Draws = 100_000
    flow_mcmc: FlowMcmcConfig = FlowMcmcConfig()
    neutra_mcmc: NeutraConfig = NeutraConfig()
    local_mcmc: LocalConfig = LocalConfig()

    @model_validator(mode="after")
    def _each_method_once(self) -> Self:
        if not self.methods or len(set(self.methods)) < len(self.methods):
            raise ValueError("methods must name at least one sampler, and each only once")
        return self


class TrajectoryConfig(Section):
    format: Literal["dcd", "xtc", "pdb"] = "dcd"
    frames: Count = 1000
    resample: bool = True


class Config(Options):
    system: InstanceOf[System]
    seed: NonNegative = 0
    device: Device = "auto"
    precision: Precision = "float32"
    compile: Compile = "auto"
    train: TrainConfig = TrainConfig()
    sample: SampleConfig = SampleConfig()
    trajectory: TrajectoryConfig | None = None
    estimates: Annotated[tuple[str, ...], OneOrMore] = ()
    reference: dict[str, tuple[Real, Real]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _known_quantities(self) -> Self:
        known = self.system.quantities
        for key, names in (("estimates", self.estimates), ("reference", self.reference)):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"{key}: {unknown[0]} is not one of {', '.join(known)}")
        return self

    @model_validator(mode="after")
    def _trajectory_is_possible(self) -> Self:
        if self.trajectory:
            if getattr(self.system, "kind", None) != "molecule":
                raise ValueError("trajectory: only molecules have one")
            require_room(self.system, self.sample.draws)
        return self

    @property
    def quantities(self) -> tuple[str, ...]:
        """What the run is asked for. With no flow there is no log Z, unless asked by name."""
        return self.estimates or tuple(
            name for name in self.system.quantities if name != "log_z" or self.needs_flow
        )

    @property
    def needs_flow(self) -> bool:
        return self.sample.methods != ("local_mcmc",)

    def resolved(self) -> dict[str, Any]:
        """Plain values with every default filled in, which load back as this config."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True, serialize_as_any=True)


def load_config(path: str | PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read a config file, with overrides of the form `key.path=value`."""
    path = Path(path)
    content = read_mapping(path)
    system_file, changes = path, [_split(override) for override in overrides]
    content.update({keys[0]: value for keys, value in changes if len(keys) == 1})
    if isinstance(content.get("system"), str):
        system_file = path.parent / content["system"]
        content["system"] = read_mapping(system_file)
    for keys, value in changes:
        if len(keys) > 1:
            _assign(content, keys, value)
    if isinstance(content.get("reference"), str):
        content["reference"] = _reference(path.parent / content["reference"], content.get("system"))
    if "system" in content:
        content["system"] = _system(content, system_file)
    return validate(Config, content, path)


def _split(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {override}: write key.path=value, such as train.seconds=60")
    return key.strip().split("."), parse(text, f"--set {override}")


def _assign(content: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        if content.get(key) is None:
            content[key] = {}
        content = content[key]
        if not isinstance(content, dict):
            raise InputError(f"--set {'.'.join(keys)}: {key} holds a value, and has no keys")
    content[keys[-1]] = value


def _system(content: dict[str, Any], path: Path) -> System:
    block = content["system"]
    kind = block.get("kind") if isinstance(block, dict) else None
    if not isinstance(kind, str) or kind not in KINDS:
        found = "none was given" if kind is None else f"found {kind}"
        raise InputError(f"{path}: system.kind: should be one of {', '.join(KINDS)} ({found})")
    return validate(resolve_name(KINDS[kind]), content, path, prefix=("system",))


def _reference(path: Path, system: Any) -> Any:
    """A catalogue entry's known values, or none if they belong to another system."""
    content = read_mapping(path)
    if not isinstance(content.get("system"), str):
        raise InputError(f"{path}: system: should be the path of the system that has these values")
    theirs = read_mapping(path.parent / content["system"])
    return content.get("values") if isinstance(system, dict) and {**theirs} == {**system} else {}
