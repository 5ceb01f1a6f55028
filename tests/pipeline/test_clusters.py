"""Several ranks, and the batch queue."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
from helpers import ROOT, assert_agrees, numbers, reference, started

import fieldflow as ff

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "-m", "fieldflow"]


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


def test_the_slurm_job_requeues_itself_until_the_run_ends(tmp_path):
    tools = {"srun": 'exec "$@"', "scontrol": f'echo "$@" >> {tmp_path}/requeued'}
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        **{"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"},
        "SLURMD_NODENAME": "localhost",
    }
    out = tmp_path / "my run"
    job = ["bash", ROOT / "scripts/slurm_job.sh", ROOT / "configs/quickstart.yaml", out]
    job += ["--set=train={steps: 20}", "--set=sample.methods=neural_is", "--set=estimates=log_z"]
    subprocess.run([*job, "--set=wall_seconds=1e-3"], env=environment, check=True)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    config = out / "config.yaml"
    config.write_text(config.read_text().replace("wall_seconds: 0.001", "wall_seconds: 1000"))
    subprocess.run([*job, "--set=wall_seconds=1e-3"], env=environment, check=True)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert json.loads((out / "results.json").read_text())["flow"]["steps"] == 20
