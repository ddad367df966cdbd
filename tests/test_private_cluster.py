"""Runs on the cluster that raylm starts for itself."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import raylm
from raylm.storage import Place
from tests.clusters import Gates, raylm_command
from tests.support import assert_same_weights, column, results, sentences, write_jsonl

pytestmark = pytest.mark.ray
FORTY = {"train.steps": 40, "train.checkpoint_every": 10, "train.eval_every": 20}


def test_ray_data_and_a_killed_worker_change_nothing(workshop):
    """User reports 2 and 26: all paths are relative."""
    write_jsonl("large.jsonl", sentences(8000))  # Large enough to go through Ray Data.
    changes, gates = FORTY | {"data.path": "large.jsonl", "data.validation_fraction": 0.005}, Gates(25)
    recipe = workshop.recipe_file(changes=changes | gates.settings)
    words = ["data.path=large.jsonl", "data.cache_dir=cache", "run.dir=out", "cluster.workers=2", "cluster.threads=1"]
    with raylm_command("pretrain", recipe, *words) as command:
        victim, _ = gates.reached(25, 2, command)
        listening = [it for process in command.family() for it in process.net_connections() if it.status == "LISTEN"]
        assert listening and {it.laddr.ip.removeprefix("::ffff:") for it in listening} == {"127.0.0.1"}
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in command.family())
        victim.kill()
        gates.open(25)
        output = command.ends_with(0)
    assert output.index("Starting Ray") < output.index("Starting the run") and "Resuming at step 20 on 2" in output
    assert "Traceback" not in output and "INFO" not in output and "INFO" in Path("out/ray.log").read_text()
    assert "step-40" in Path("out/checkpoint_manager_snapshot.json").read_text()  # Ray was told of the checkpoints.
    run, unbroken = raylm.Run(Place.of("out")), workshop.train(changes=changes, workers=2)
    assert run.record()["identity"]["data"] == unbroken.record()["identity"]["data"]
    assert_same_weights(run.final, unbroken.final)
    assert results(run) == results(unbroken)


def test_a_run_begun_on_two_workers_goes_on_on_three_and_ends_in_process(workshop, cli):
    """The first driver is killed during a save, and the second stopped by Ctrl-C."""
    gates, changes = Gates(15, 25), FORTY | {"model.mlp_width": 6000}  # A save that takes a moment.
    words = ["pretrain", workshop.recipe_file(changes=changes | gates.settings), "run.dir=out"]
    with raylm_command(*words, "cluster.workers=2") as command:
        workers = gates.reached(15, 2, command)
        assert "Another process is working in" in cli(*words).err
        gates.open(15)
        while not list(Path("out/checkpoints").glob(".draft-*")):
            assert not Path("out/checkpoints/step-20").exists()
        for worker in workers:  # They would outlive the driver for long enough to finish.
            worker.suspend()
        command.process.kill()
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        command.ends_with(-signal.SIGKILL)
    assert not Path("out/checkpoints/step-20").exists()
    with raylm_command(*words, "cluster.workers=3") as command:
        gates.reached(25, 3, command)
        os.killpg(command.process.pid, signal.SIGINT)  # As a terminal does.
        command.says("Stopping after a checkpoint")
        time.sleep(2)
        gates.open(25)
        output = command.ends_with(130)
    assert "Resuming at step 10 on 3" in output and "Stopped at step 26, with a checkpoint" in output
    assert cli(*words).status == 0 and not list(Path("out").rglob(".draft-*"))
    run = raylm.Run(Place.of("out"))
    assert column(run, "step") == list(range(1, 41))
    assert_same_weights(run.final, workshop.train(changes=changes).final, 1e-3)
