"""What runs cost: start-up, estimation, checkpoints, the report, memory and a second rank."""

from collections.abc import Iterator

import fieldflow as ff

from .timing import Row, command_run, config, median_seconds, python

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")


def start_up() -> Iterator[Row]:
    commands = {
        "`--help`": ("-m", "fieldflow", "--help"),
        "`check` of a lattice": ("-m", "fieldflow", "check", config("quickstart")),
        "`check` of a molecule": ("-m", "fieldflow", "check", config("alanine_hexapeptide")),
        "importing `train`": ("-c", "from fieldflow import train"),
    }
    times = [f"{name} {median_seconds(python, *line):.2f} s" for name, line in commands.items()]
    torch_alone = median_seconds(python, "-c", "import torch")
    yield Row("Start-up", ", ".join(times), f"Importing torch: {torch_alone:.2f} s")


def many_draws() -> Iterator[Row]:
    for draws in (10**6, 10**7):
        sample = f"sample={{draws: {draws}, methods: neural_is}}"
        with command_run("quickstart", sample) as (run, cost):
            folder, attempt = run.folder.path, run.attempts[0]
            estimation = median_seconds(_estimate_all, folder)
            report = median_seconds(python, "-m", "fieldflow", "report", folder)
            yield Row(
                f"Chain, 64 sites: the command, {draws:,} draws",
                f"{cost.seconds:.0f} s and {cost.megabytes:.0f} MB. Checkpoints "
                f"{attempt['saving']:.2f} s, every estimate from disk {estimation:.1f} s, "
                f"`report` {report:.1f} s",
            )


def _estimate_all(folder: str) -> None:
    ff.load_run(folder).samples["neural_is"].estimates()


def two_ranks() -> Iterator[Row]:
    """With one thread for each rank. Rates include each stage's set-up."""
    sample = "sample={draws: 300000, methods: [neural_is, flow_mcmc]}"
    changes, rates = ("train={steps: 120, walkers: 512}", sample), []
    for launcher in ((), TORCHRUN):
        options = {"launcher": launcher, "environment": {"OMP_NUM_THREADS": "1"}}
        with command_run("lattice_14x14", *changes, **options) as (run, _):
            flow, methods = run.results.flow, run.results.methods
            own = {f"`{name}` draws": m.draws / m.seconds for name, m in methods.items()}
            rates.append({"training steps with 512 walkers": flow.steps / flow.train_seconds} | own)
    for name, one in rates[0].items():
        two = rates[1][name]
        yield Row(
            f"14x14, two ranks: {name} a second", f"{two:,.1f}", f"One: {one:,.1f}", two / one
        )
