"""A run that is interrupted loses nothing, frees its lock, says how it ended, and works when started again."""

import os
import pty
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import raylm
from raylm.artifacts.run import Run
from raylm.cluster.session import Cluster
from raylm.data.build import prepare
from raylm.drivers.stopping import STOP, locked_until_stopped
from raylm.storage import Place
from raylm.storage.lock import is_locked, locked
from tests.support import assert_same_weights, results

INTERRUPTED = 130  # The exit status after Ctrl-C or a stop request.


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def press_ctrl_c_twice():
    press_ctrl_c()
    press_ctrl_c()


def terminate():
    signal.raise_signal(signal.SIGTERM)


def hang_up():
    signal.raise_signal(signal.SIGHUP)


@pytest.fixture(autouse=True)
def signals_as_on_a_terminal():
    """A shell makes its background jobs ignore SIGINT, as nohup does SIGHUP, and pytest may be started so."""
    previous = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGHUP)}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.fixture
def run(tmp_path):
    return Run(Place.of(tmp_path / "run"))


@pytest.fixture
def pretrain(workshop, cli, run, tmp_path):
    """Runs the same command each time, with a cache that starts empty."""
    recipe = workshop.recipe_file(changes={"data.cache_dir": str(tmp_path / "cache")})
    return lambda: cli("pretrain", recipe, f"run.dir={run.path}")


@contextmanager
def before_calling(owner, name, action):
    """Call `action` with the arguments of `owner.name` whenever that is about to run."""
    original = getattr(owner, name)

    def wrapper(*arguments, **keywords):
        action(*arguments, **keywords)
        return original(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wrapper)
        yield


def assert_the_same_command_completes(pretrain, run, workshop):
    assert not is_locked(run.place)
    assert not (run.place / STOP).exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    assert pretrain().status == 0
    assert run.state().status == "completed"
    uninterrupted = workshop.trained()
    assert results(run) == results(uninterrupted)
    assert_same_weights(run.final, uninterrupted.final)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "interrupt"),
    [
        (prepare, "prepare", press_ctrl_c),
        (Place, "write_json", press_ctrl_c),
        (Run, "nearest_sibling", press_ctrl_c),
        (Run, "open", press_ctrl_c_twice),
        (Cluster, "connect", press_ctrl_c_twice),
        (Cluster, "train", press_ctrl_c_twice),
    ],
    ids=[
        "before the data",
        "preparing the data",
        "holding the lock",
        "before run.json",
        "starting Ray",
        "starting the workers",
    ],
)
def test_ctrl_c_ends_a_start_at_once(pretrain, run, workshop, owner, name, interrupt):
    with before_calling(owner, name, lambda *_, **__: interrupt()):
        result = pretrain()

    assert result.status == INTERRUPTED
    assert "Traceback" not in result.err
    assert run.checkpoints.all() == []
    assert_the_same_command_completes(pretrain, run, workshop)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["Ctrl-C", "SIGTERM", "SIGHUP", "raylm stop"])
def test_a_stop_request_before_the_first_step_saves_that_step(pretrain, run, workshop, way):
    requests = {"Ctrl-C": press_ctrl_c, "SIGTERM": terminate, "SIGHUP": hang_up, "raylm stop": lambda: raylm.stop(run)}

    def request_stop(cluster, job, listener, stop):
        requests[way]()
        assert stop.wait(timeout=30)

    with before_calling(Cluster, "train", request_stop):
        result = pretrain()

    assert result.status == INTERRUPTED
    assert "Stopped at step 1, with a checkpoint" in result.err
    assert [checkpoint.step for checkpoint in run.checkpoints.all()] == [1]
    assert run.state().status == "stopped"
    assert_the_same_command_completes(pretrain, run, workshop)


def test_a_stop_before_any_worker_has_started_says_so(pretrain, run, workshop):
    """On Ray, `Cluster.train` returns False without a checkpoint if it is stopped while it waits for workers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cluster, "train", lambda *_: False)
        result = pretrain()

    assert result.status == INTERRUPTED
    assert "Stopped before the first step" in result.err
    assert_the_same_command_completes(pretrain, run, workshop)


def test_an_interrupted_resume_keeps_its_checkpoint(pretrain, run, workshop):
    workshop.train(run=run, stop_at=5)
    records = run.metrics

    with before_calling(Cluster, "train", lambda *_: press_ctrl_c_twice()):
        assert pretrain().status == INTERRUPTED

    assert run.checkpoints.newest_whole(warn=pytest.fail).step == 5
    assert run.metrics == records
    assert_the_same_command_completes(pretrain, run, workshop)


@pytest.mark.parametrize("has_old_request", [False, True])
def test_a_stop_that_comes_as_soon_as_the_lock_is_held_counts(run, has_old_request):
    if has_old_request:
        (run.place / STOP).write(b"")
        os.utime((run.place / STOP).path, (0, 0))

    @contextmanager
    def lock_and_request_stop(folder):
        with locked(folder) as fence:
            assert raylm.stop(run)
            yield fence

    stop = threading.Event()
    with locked_until_stopped(run.place, stop, lock_and_request_stop):
        assert stop.is_set()


def test_a_stop_file_from_an_earlier_process_is_discarded(run):
    (run.place / STOP).write(b"")
    stop = threading.Event()
    with locked_until_stopped(run.place, stop):
        assert not (run.place / STOP).exists()
        assert not stop.is_set()


def test_the_stop_file_works_outside_the_main_thread(run):
    def request_and_wait():
        stop = threading.Event()
        with locked_until_stopped(run.place, stop):
            assert raylm.stop(run)
            return stop.wait(timeout=30)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(request_and_wait).result()


def test_under_nohup_a_hangup_changes_nothing(pretrain):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with before_calling(Cluster, "train", lambda *_: hang_up()):
        assert pretrain().status == 0


@pytest.mark.parametrize("open_output", [pty.openpty, os.pipe])
@pytest.mark.parametrize(("then", "status"), [(hang_up, INTERRUPTED), (lambda: None, 0)], ids=["SIGHUP", "disowned"])
def test_a_run_outlives_its_terminal(pretrain, run, monkeypatch, open_output, then, status):
    reader, writer = open_output()

    def close_the_terminal(*_):
        os.close(reader)
        then()

    with open(writer, "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", output)
        with before_calling(Cluster, "train", close_the_terminal):
            assert pretrain().status == status
    assert run.checkpoints.newest_whole(warn=pytest.fail).step == (1 if status else 12)


def test_the_folder_that_the_first_release_left_when_interrupted_is_taken(pretrain, run):
    Path(run.path).mkdir()
    Path(run.path, "ray.log").write_text("a user's own")
    assert "holds ray.log and is no run" in pretrain().err

    Path(run.path, ".lock").touch()
    assert pretrain().status == 0
