"""File systems that are read-only, full, or without locks."""

import errno
import fcntl
import importlib.util
import os
import resource
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import numba
import pytest
from helpers import ROOT

import fieldflow as ff
from fieldflow.pipeline import folder

RUN_BOTH = """
import os, sys
import fieldflow as ff
assert not any(os.access(path, os.W_OK) for path in (ff.__path__[0], os.environ["HOME"]))
lattice = ["system.sites=4", "sample={methods: local_mcmc, draws: 2000}"]
lattice += ["sample.local_mcmc.kernel=cluster"]
molecule = ["train.steps=1", "sample={methods: neural_is, draws: 100, chains_if_missed: false}"]
for name, changes in (("quickstart", lattice), ("alanine_dipeptide", molecule)):
    ff.run(f"{sys.argv[1]}/{name}.yaml", name, [*changes, "device=cpu"])
    ff.write_report(name)
assert "fieldflow.lattice.compiled.sweeps" in sys.modules
"""


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.long
def test_runs_and_reports_need_no_writable_install_or_home(tmp_path):
    # Root obeys permissions once it has given up the capability to override them.
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.geteuid() == 0)
    if drop and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv, from util-linux, to be denied a write")
    install, home, scratch = (tmp_path / name for name in ("install", "home", "scratch"))
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "fieldflow", install / "fieldflow", ignore=no_caches)
    home.mkdir()
    scratch.mkdir()
    environment = {"HOME": home, "PYTHONPATH": install, "TMPDIR": scratch, "OMP_NUM_THREADS": "1"}
    environment |= {"PATH": os.environ["PATH"], "NUMBA_OPT": "0"}  # which compiles sooner
    subprocess.run(["chmod", "-R", "a-w", install, home], check=True)
    try:
        command = [*drop, sys.executable, "-c", RUN_BOTH, ROOT / "configs"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", install, home], check=True)
    for name in ("quickstart", "alanine_dipeptide"):
        assert "data:image/png" in (tmp_path / name / "report.html").read_text()
    assert not [path for path in scratch.rglob("*") if path.is_file()]


def test_a_full_disk_neither_stops_compiling_nor_revives_old_code(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = tmp_path / "kernel.py"

    def write(answer):
        source.write_text(
            f"from fieldflow.core.loops import jitted\n@jitted\ndef f(): return {answer}"
        )

    def imported():
        spec = importlib.util.spec_from_file_location("kernel", source)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, "kernel", module)
        return module.f

    write(1)
    assert imported()() == 1
    write(22)
    (index,), function = tmp_path.rglob("*.nbi"), imported()
    with files_limited_to(index.stat().st_size + 100):  # room for the index, but not the code
        assert function() == 22
    assert imported()() == 22
    assert (again := imported())() == 22
    assert again.stats.cache_hits


@pytest.fixture
def config(tmp_path):
    (tmp_path / "model.py").write_text("def log_prob(x): return -x.square().sum(1)\n")
    (path := tmp_path / "run.yaml").write_text(
        "system: {kind: python, log_prob: 'model.py:log_prob', dim: 2}\nwall_seconds: 1e-3"
    )
    return path


@pytest.mark.parametrize("room", [0, 100, 1200], ids=["nothing", "inputs", "config"])
def test_after_a_first_write_fails_the_same_command_works(room, config, tmp_path):
    with files_limited_to(room), pytest.raises(ff.Stopped, match=r"written.*same command again$"):
        ff.run(config, tmp_path / "run", quiet=True)
    with pytest.raises(ff.Stopped, match="wall_seconds"):
        ff.run(config, tmp_path / "run", quiet=True)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_locks_a_second_run_is_kept_out_but_not_by_a_killed_one(
    code, tmp_path, monkeypatch
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(folder, "LEASE_SECONDS", 0.6)
    run, file = folder.RunFolder(tmp_path), tmp_path / folder.LEASE
    with run.locked(new=True):
        lease = file.read_text()
        with pytest.raises(ff.InputError, match="another process"), run.locked(new=False):
            pass
    assert socket.gethostname() in lease
    # What a job leaves behind if it is killed on another node.
    file.write_text(lease.replace(socket.gethostname(), "another-node"))
    with run.locked(new=False):
        assert "another-node" not in file.read_text()
