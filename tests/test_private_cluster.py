"""Runs on the cluster that raylm starts for itself."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import raylm
from raylm.data.read.units import MAX_FILES_PER_UNIT
from raylm.storage import Place
from tests.clusters import Gates, raylm_command
from tests.support import assert_same_weights, column, results, sentences, write_jsonl

pytestmark = pytest.mark.ray
FORTY_STEPS = {"train.steps": 40, "train.checkpoint_every": 10, "train.eval_every": 20}


def listening_addresses(processes):
    sockets = [connection for process in processes for connection in process.net_connections()]
    return {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets if socket.status == "LISTEN"}


def test_ray_data_and_a_killed_worker_change_nothing(workshop):
    """All paths are relative, and Ray has its default settings, so the sockets are those that a user would have."""
    for seed in range(MAX_FILES_PER_UNIT + 1):  # Only a corpus of several work units goes through Ray Data.
        write_jsonl(f"large/{seed}.jsonl", sentences(16, seed))
    changes = FORTY_STEPS | {"data.path": "large", "data.validation_fraction": 0.005}
    gates = Gates(25)
    recipe = workshop.recipe_file(changes=changes | gates.settings)
    words = ["data.path=large", "data.cache_dir=cache", "run.dir=out", "cluster.workers=2", "cluster.threads=1"]
    with raylm_command("pretrain", recipe, *words, fast_ray=False) as command:
        victim, _ = gates.reached(25, 2, command)
        assert listening_addresses(command.processes()) == {"127.0.0.1"}
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in command.processes())
        victim.kill()
        gates.open(25)
        output = command.ends_with(0)

    assert output.index("Starting Ray") < output.index("Starting the run")
    assert "Resuming at step 20 on 2" in output
    assert "Traceback" not in output
    assert "INFO" not in output
    ray_log = Path("out/ray.log").read_text()
    assert "INFO ray.data" in ray_log
    assert Path(ray_log.partition("own logs are in ")[2].split()[0], "raylet.out").exists()
    assert "step-40" in Path("out/checkpoint_manager_snapshot.json").read_text()  # Ray was told of the checkpoints.

    run = raylm.Run(Place.of("out"))
    unbroken = workshop.train(changes=changes, workers=2)
    assert run.record()["identity"]["data"] == unbroken.record()["identity"]["data"]
    assert_same_weights(run.final, unbroken.final)
    assert results(run) == results(unbroken)


def test_a_run_begun_on_two_workers_goes_on_on_three_and_ends_in_process(workshop, cli):
    """The first driver is killed during a save, and the second gets Ctrl-C and then loses its terminal."""
    gates = Gates(15, 25)
    changes = FORTY_STEPS | {"model.mlp_width": 6000}  # Wide enough for a save to take a moment.
    words = ["pretrain", workshop.recipe_file(changes=changes | gates.settings), "run.dir=out"]
    torn = Path("out/checkpoints/step-20")  # A save makes this folder first, and writes its manifest last.

    with raylm_command(*words, "cluster.workers=2") as command:
        workers = gates.reached(15, 2, command)
        assert "Another process is working in" in cli(*words).err
        gates.open(15)
        while not torn.exists():
            assert command.process.poll() is None, command.output
        for worker in workers:  # They would outlive the driver for long enough to finish the save.
            worker.suspend()
        command.process.kill()
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        command.ends_with(-signal.SIGKILL)
    assert not (torn / "manifest.json").exists()

    with raylm_command(*words, "cluster.workers=3") as command:
        gates.reached(25, 3, command)
        os.killpg(command.process.pid, signal.SIGINT)  # A terminal signals the whole process group.
        command.says("Stopping after a checkpoint")
        os.killpg(command.process.pid, signal.SIGHUP)
        time.sleep(2)  # The request has to travel through the mailbox to the workers.
        gates.open(25)
        output = command.ends_with(130)
    assert "Resuming at step 10 on 3" in output
    assert "Stopped at step 26, with a checkpoint" in output

    assert cli(*words).status == 0
    assert not list(Path("out").rglob(".draft-*"))
    run = raylm.Run(Place.of("out"))
    assert column(run, "step") == list(range(1, 41))
    assert_same_weights(run.final, workshop.train(changes=changes).final, 1e-3)
