"""Several ranks, and the batch queue."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from helpers import ROOT, assert_agrees, numbers, reference, started

import fieldflow as ff

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "-m", "fieldflow"]
SLOW_LEADER = """
import os, pathlib, signal, sys, time
import psutil
import fieldflow as ff
from fieldflow.pipeline import supervisor
from fieldflow.samplers.prober import Prober

def signal_all_and_hang(*_):
    for rank in psutil.Process().parent().children():
        rank.send_signal(signal.SIGUSR1)
    time.sleep(1000)

Prober._probes, supervisor.GRACE_SECONDS = signal_all_and_hang, 0.1
try:
    ff.run(sys.argv[1], "run", ["train.steps=1", "sample.draws=100", "device=cpu"])
except ff.Stopped as stop:
    pathlib.Path(os.environ["RANK"] + ".txt").write_text(str(stop))
"""


@pytest.mark.slow
def test_two_ranks_reproduce_a_reference_and_survive_the_death_of_one(tmp_path):
    whole, broken, alone = (tmp_path / name for name in ("whole", "broken", "alone"))
    sample = "sample={draws: 32000, methods: [neural_is, flow_mcmc]}"
    changes = ["train={steps: 200}", sample, "checkpoint_seconds=0.1", "device=cpu"]
    run = [*TORCHRUN, "run", ROOT / "configs/quickstart.yaml", *(f"--set={c}" for c in changes)]
    subprocess.run([*run, "--out", whole], check=True)
    stored = ff.load_run(whole)
    assert stored.attempts[0]["hardware"]["ranks"] == 2
    for samples in stored.samples.values():
        assert samples.draws == 32_000
        for name in ("log_z", "delta_f.minus"):
            assert_agrees(samples.estimate(name), *reference("chain_64_tilted")[name], within=0.06)
    first, second = stored.samples["neural_is"].series["magnetization"].reshape(-1, 2).T
    assert abs(np.corrcoef(first, second)[0, 1]) < 4 / np.sqrt(len(first))

    launcher = started([*run, "--out", broken], broken / "checkpoints/flow_mcmc.npz")
    os.kill(psutil.Process(launcher.pid).children()[-1].pid, signal.SIGKILL)
    assert launcher.wait() != 0
    assert not (broken / "results.json").exists()
    shutil.copytree(broken, alone)
    subprocess.run([*TORCHRUN, "resume", broken], check=True)
    assert numbers(broken) == numbers(whole)
    results = ff.resume(alone, ["sample.draws=40000"], quiet=True)
    for method in results.methods.values():
        assert_agrees(
            method.estimates["log_z"], *reference("chain_64_tilted")["log_z"], within=0.01
        )


@pytest.mark.long
def test_two_ranks_obey_a_signal_while_the_leader_works_alone(tmp_path):
    (tmp_path / "rank.py").write_text(SLOW_LEADER)
    command = [*TORCHRUN[:-2], "rank.py", ROOT / "configs/quickstart.yaml"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
    assert "received SIGUSR1 during a long step of neural_is" in (tmp_path / "0.txt").read_text()
    assert (tmp_path / "1.txt").read_text().endswith("Continue with: fieldflow resume run")


@pytest.fixture
def submit(tmp_path):
    """Runs the Slurm job with stand-ins, and gives its exit status and how often it requeued."""

    def submit(*arguments, python=f'exec {sys.executable} "$@"', **variables):
        (requeued := tmp_path / "requeued").write_text("")
        tools = {"srun": 'exec "$@"', "scontrol": f'echo "$@" >> {requeued}', "python": python}
        for name, body in tools.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        environment = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            **{"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURMD_NODENAME": "localhost"},
            **{"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_GTIDS": "0"},
        }
        job = ["bash", ROOT / "scripts/slurm_job.sh", ROOT / "configs/quickstart.yaml"]
        done = subprocess.run([*job, tmp_path / "my run", *arguments], env=environment | variables)
        return done.returncode, requeued.read_text().count("requeue 7\n")

    return submit


@pytest.mark.long
def test_the_slurm_job_requeues_itself_until_the_run_ends(submit, tmp_path):
    changes = ["train={steps: 20}", "sample.methods=neural_is", "estimates=log_z"]
    arguments = [f"--set={change}" for change in (*changes, "wall_seconds=1e-3")]
    assert submit(*arguments) == (0, 1)
    config = tmp_path / "my run/config.yaml"
    config.write_text(config.read_text().replace("wall_seconds: 0.001", "wall_seconds: 1000"))
    assert submit(*arguments) == (0, 0)
    assert json.loads(config.with_name("results.json").read_text())["flow"]["steps"] == 20


@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        ("received SIGUSR1, with train at 5%. Continue with", (0, 1)),
        ("received SIGUSR1 during a long step of annealed. Continue with", (0, 1)),
        ("received SIGUSR1 during set-up of the system. No new work was saved. Give", (75, 0)),
        ("train.npz cannot be written: No space left on device. Continue with", (75, 0)),
    ],
)
def test_the_slurm_job_requeues_only_if_this_attempt_calls_for_it(words, outcome, submit, tmp_path):
    (tmp_path / "my run").mkdir()
    (tmp_path / "my run/run.json").write_text('"outcome": "stopped: received SIGUSR1"')
    assert submit(python=f"echo 'stopped: {words}' >&2; exit 75") == outcome


@pytest.mark.parametrize(
    ("gpus", "seen", "rivals"), [("4", "0,1,2,3", 4), ("4", "2", 1), ("3", "2", 2), ("", "", 4)]
)
def test_the_slurm_job_counts_the_ranks_that_compete_for_a_gpu(gpus, seen, rivals, submit):
    variables = {"SLURM_GTIDS": "4,5,6,7", "SLURM_GPUS_ON_NODE": gpus, "CUDA_VISIBLE_DEVICES": seen}
    assert submit(python="exit $LOCAL_WORLD_SIZE", **variables) == (rivals, 0)
