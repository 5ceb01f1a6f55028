"""Work that takes long shows progress, and does not keep a signal waiting."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from helpers import numbers

import fieldflow as ff
from fieldflow import runner
from fieldflow.core import progress
from fieldflow.models.paper import Funnel
from fieldflow.pipeline import stages, supervisor
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.results import MethodResult
from fieldflow.samplers.prober import Prober
from fieldflow.training.loop import Training

CONFIG = """
system: {kind: funnel, dim: 2}
device: cpu
checkpoint_seconds: 1e-6
train: {steps: 6}
sample: {draws: 1000, methods: neural_is, anneal_if_weak: false, chains_if_missed: false}
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("signals") / "run.yaml").write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def unbroken(config):
    return numbers(ff.run(config, config.with_name("whole"), quiet=True).folder)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)


def hang():
    """Be signalled in a long call, which catches errors as the calls of users' functions do."""
    with suppress(Exception):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(30)
    pytest.fail("the signal was kept waiting")


def after_call(monkeypatch, owner, name, action, number=1):
    real, calls = getattr(owner, name), itertools.count(1)

    def patched(*arguments, **options):
        result = real(*arguments, **options)
        if next(calls) == number:
            action()
        return result

    monkeypatch.setattr(owner, name, patched)


@pytest.mark.long
@pytest.mark.parametrize(
    ("owner", "name", "call", "message"),
    [
        (runner, "load_config", 1, "loading of the config. No new .* same command again$"),
        (Config, "prepare", 1, "set-up of the system. No new .* same command again$"),
        (Funnel, "starting_points", 1, "set-up of training. No new .* fieldflow resume"),
        (Training, "step", 3, "a long step of train. Continue"),
        (Prober, "_probes", 1, "a long step of neural_is. Continue"),
        (MethodResult, "of", 1, "estimation. Continue"),
        (stages.Stages, "_written", 1, "writing of results. Continue"),
    ],
)
def test_a_signal_ends_any_phase_and_the_advice_leads_to_the_same_numbers(
    owner, name, call, message, config, unbroken, tmp_path, monkeypatch
):
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGALRM)]
    after_call(monkeypatch, owner, name, hang, call)
    with pytest.raises(ff.Stopped, match=f"received SIGTERM during {message}") as stop:
        ff.run(config, tmp_path, quiet=True)
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGALRM)] == handlers
    if "resume" in str(stop.value):
        assert ff.load_run(tmp_path).status.startswith("stopped: received SIGTERM")
        ff.resume(tmp_path, quiet=True)
    else:
        ff.run(config, tmp_path, quiet=True)
    assert numbers(tmp_path) == unbroken


@pytest.mark.parametrize("then", [lambda: None, lambda: time.sleep(30), lambda: 1 / 0])
def test_a_stop_that_code_swallows_still_holds_and_its_step_is_not_saved(
    then, config, tmp_path, monkeypatch
):
    checkpoint, saved = tmp_path / "checkpoints/train.npz", []

    def swallow():
        saved.append(checkpoint.read_bytes())
        with suppress(BaseException):
            hang()
        then()

    after_call(monkeypatch, Training, "step", swallow, 3)
    with pytest.raises(ff.Stopped, match="received SIGTERM during a long step of train"):
        ff.run(config, tmp_path, quiet=True)
    assert [checkpoint.read_bytes()] == saved


def test_a_signal_lets_a_write_finish(config, tmp_path, monkeypatch):
    after_call(monkeypatch, stages, "save_flow", lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(ff.Stopped, match="received SIGTERM"):
        ff.run(config, tmp_path, quiet=True)
    assert ff.load_run(tmp_path).flow.record.steps == 6


@pytest.mark.long
def test_a_run_works_outside_the_main_thread(config, unbroken, tmp_path):
    with ThreadPoolExecutor() as pool:
        assert numbers(pool.submit(ff.run, config, tmp_path).result().folder) == unbroken


@pytest.mark.parametrize(
    ("owner", "name", "terminal", "text"),
    [
        (Funnel, "starting_points", "0", "set-up of training: still going after"),
        (Funnel, "starting_points", "1", "set-up of training"),
        (Training, "step", "0", "train: 0% after"),
    ],
)
def test_progress_shows_while_one_call_goes_on(
    owner, name, terminal, text, config, tmp_path, monkeypatch, capsys
):
    def wait_for_text():
        shown, deadline = "", time.monotonic() + 30
        while text not in shown and time.monotonic() < deadline:
            time.sleep(0.01)
            shown += capsys.readouterr().err
        assert text in shown
        raise KeyboardInterrupt  # the rest of the run is not needed

    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    after_call(monkeypatch, owner, name, wait_for_text)
    with pytest.raises(KeyboardInterrupt):
        ff.run(config, tmp_path)


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_a_quick_phase_is_silent(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 30)
    with supervisor.phase("quick", shown=True):
        pass
    assert capsys.readouterr().err == ""
