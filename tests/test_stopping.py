"""A run that is interrupted before its first step loses nothing, frees its lock, and works when started again."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import raylm
from raylm.artifacts.run import Run
from raylm.cluster.session import Cluster
from raylm.data.build import prepare
from raylm.drivers.stopping import STOP, stop_requests
from raylm.storage import Place
from raylm.storage.lock import is_locked
from tests.support import assert_same_weights, results

INTERRUPTED = 130  # The exit status after Ctrl-C or a stop request.


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def press_ctrl_c_twice():
    press_ctrl_c()
    press_ctrl_c()


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell makes its background jobs ignore SIGINT, and pytest may be one of those."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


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
    uninterrupted = workshop.trained()
    assert results(run) == results(uninterrupted)
    assert_same_weights(run.final, uninterrupted.final)


@pytest.mark.parametrize(
    ("owner", "name", "interrupt"),
    [
        (prepare, "prepare", press_ctrl_c),
        (Place, "write_json", press_ctrl_c),
        (Run, "nearest_sibling", press_ctrl_c),
        (Run, "open", press_ctrl_c_twice),
        (Cluster, "train", press_ctrl_c_twice),
    ],
    ids=["before the data", "preparing the data", "holding the lock", "before run.json", "after run.json"],
)
def test_ctrl_c_ends_a_start_at_once(pretrain, run, workshop, owner, name, interrupt):
    with before_calling(owner, name, lambda *_: interrupt()):
        result = pretrain()

    assert result.status == INTERRUPTED
    assert "Traceback" not in result.err
    assert run.checkpoints.all() == []
    assert_the_same_command_completes(pretrain, run, workshop)


@pytest.mark.parametrize("way", ["Ctrl-C", "SIGTERM", "raylm stop"])
def test_a_stop_request_before_the_first_step_saves_that_step(pretrain, run, workshop, way):
    requests = {"Ctrl-C": press_ctrl_c, "SIGTERM": terminate, "raylm stop": lambda: raylm.stop(run)}

    def request_stop(cluster, job, listener, stop):
        requests[way]()
        assert stop.wait(timeout=30)

    with before_calling(Cluster, "train", request_stop):
        result = pretrain()

    assert result.status == INTERRUPTED
    assert "Stopped at step 1, with a checkpoint" in result.err
    assert [checkpoint.step for checkpoint in run.checkpoints.all()] == [1]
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


def test_a_stop_file_from_an_earlier_process_is_discarded(run):
    (run.place / STOP).write(b"")
    with stop_requests(run.place) as stop:
        assert not (run.place / STOP).exists()
        assert not stop.is_set()


def test_the_stop_file_works_outside_the_main_thread(run):
    def request_and_wait():
        with stop_requests(run.place) as stop:
            (run.place / STOP).write(b"")
            return stop.wait(timeout=30)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(request_and_wait).result()
