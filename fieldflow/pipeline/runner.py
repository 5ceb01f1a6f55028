"""config -> system -> flow -> samples -> estimates -> run folder."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from fieldflow.core.flow import Flow
from fieldflow.core.runtime import resolve_device
from fieldflow.estimation.chains import Chains
from fieldflow.estimation.samples import Samples
from fieldflow.flows.storage import save_flow
from fieldflow.pipeline.config import Config, Method, load_config
from fieldflow.pipeline.folder import FLOW, claim, unused_folder, write_results, write_surfaces
from fieldflow.pipeline.results import MethodResult, Results
from fieldflow.pipeline.tables import print_results
from fieldflow.samplers.flow_mcmc import flow_mcmc
from fieldflow.samplers.local_mcmc import local_mcmc
from fieldflow.samplers.neural_is import neural_is
from fieldflow.samplers.neutra_mcmc import neutra_mcmc
from fieldflow.training.loop import train


def run(
    config: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    quiet: bool = False,
) -> Results:
    """Do what `fieldflow run` does. `quiet` hides the progress bars and the closing table."""
    settings = load_config(config, overrides)
    resolve_device(settings.device)
    folder = unused_folder(Path(config).stem) if out is None else Path(out)
    claim(folder, settings)

    flow = None
    if settings.needs_flow:
        shared = settings.model_dump(include={"seed", "device", "precision", "compile"})
        flow = train(settings.system, **settings.train.model_dump(), **shared, progress=not quiet)
        save_flow(flow, folder / FLOW)

    methods, trajectory = {}, settings.trajectory
    for method in settings.sample.methods:
        samples = _sample(method, settings, flow, keep=trajectory is not None, progress=not quiet)
        methods[str(method)] = MethodResult(
            seconds=samples.seconds,
            draws=samples.draws,
            acceptance=samples.acceptance if isinstance(samples, Chains) else None,
            estimates={name: samples.estimate(name) for name in settings.quantities},
            state_ess={state: samples.state_ess(state) for state in settings.system.state_names},
        )
        if samples.fault is None:
            write_surfaces(folder, method, samples)
            if trajectory:
                from fieldflow.molecule.trajectory import write_trajectory

                path = folder / f"trajectory.{trajectory.format}"
                write_trajectory(samples, path, trajectory.frames, trajectory.resample)
                trajectory = None
    results = Results(
        folder,
        flow.record if flow else None,
        methods,
        settings.reference,
        settings.system.describe(),
    )
    write_results(results)
    if not quiet:
        print_results(results)
    return results


def _sample(
    method: Method, config: Config, flow: Flow | None, keep: bool, progress: bool
) -> Samples:
    options: dict[str, Any] = {
        "draws": config.sample.draws,
        "seed": config.seed,
        "keep_configurations": keep,
        "progress": progress,
    }
    options |= config.sample.model_dump().get(method, {})
    if method == "local_mcmc" or flow is None:
        return local_mcmc(
            config.system, device=config.device, precision=config.precision, **options
        )
    sampler: Any = {"neural_is": neural_is, "flow_mcmc": flow_mcmc, "neutra_mcmc": neutra_mcmc}
    return sampler[method](config.system, flow, compile=config.compile, **options)
