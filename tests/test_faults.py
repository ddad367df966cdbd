"""Damaged checkpoints, full disks, lost stores, locks and signals."""

import errno
import json
import os
import pickle
import resource
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest

import raylm
from raylm.artifacts.run import Run
from raylm.data.dataset import Dataset
from raylm.data.loader import MAX_EAGER_SHARDS
from raylm.errors import StorageError, UserError
from raylm.models.gpt import GPT
from raylm.storage import Place, digest
from tests.clusters import Gates, raylm_command
from tests.support import ROOT, assert_same_weights, free_port, results, work

OFTEN = {"train.checkpoint_every": 2}


def steps_kept(run):
    return [checkpoint.step for checkpoint in run.checkpoints.all()]


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.slow
@pytest.mark.parametrize("damage", [halve, Path.unlink], ids=["halved", "missing"])
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(workshop, name, damage):
    """Step 10 is newer than step 8, though its name sorts first."""
    run = workshop.train(changes=OFTEN, stop_at=10)
    damage(Path(run.path, "checkpoints/step-10", name))
    with open(run.metrics_file.path, "a") as metrics:
        metrics.write('{"step": 11, "train/lo')
    workshop.train(changes=OFTEN, run=run)
    assert f"step-10: its {name} is" in workshop.events[0].text and workshop.events[1].step == 8
    assert_same_weights(run.final, workshop.trained().final)
    assert results(run) == results(workshop.trained())


def test_best_is_restored_from_a_checkpoint_that_pruning_spares(workshop, overfitting):
    changes = OFTEN | {"train.keep_checkpoints": 1}
    run = workshop.train(changes=changes, stop_at=10)
    assert steps_kept(run) == [4, 10]
    shutil.rmtree(run.best)
    workshop.train(changes=changes, run=run)
    assert_same_weights(run.best, run.checkpoints.of(4).place.path)


@pytest.mark.slow
@pytest.mark.parametrize("room", [100, 30_000, 100_000], ids=["metrics", "weights", "optimizer"])
def test_disk_use_is_bounded_and_a_full_disk_leaves_the_last_checkpoint(workshop, room):
    """The kernel refuses the writes, by a limit on the size of files."""
    changes = {"train.checkpoint_every": 1, "train.steps": 22, "train.eval_every": 0}
    run = workshop.train(changes=changes, stop_at=9)
    workshop.train(changes=changes, run=run, stop_at=20)
    assert steps_kept(run) == [19, 20]
    job, limits = workshop.job(changes=changes | {"run.dir": run.path}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"Cannot write .* What was saved before is intact"):
            work(job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_kept(run) == [19, 20] and not list(Path(run.path).rglob(".draft-*"))
    assert_same_weights(workshop.train(changes=changes, run=run).final, workshop.train(changes=changes).final)


def test_no_space_left_is_one_plain_message(workshop, cli, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recipe = workshop.recipe_file()
    monkeypatch.setattr("raylm.storage.place._sync", full)
    result = cli("pretrain", recipe)
    assert result.status == 1 and "No space left on device" in result.err and "Traceback" not in result.err


@pytest.mark.slow
def test_an_unreachable_store_is_one_plain_message(workshop, cli):
    nowhere = f"s3://bucket/run?endpoint_override=127.0.0.1:{free_port()}&scheme=http&region=us-east-1"
    result = cli("pretrain", workshop.recipe_file(), f"run.dir={nowhere}")
    assert result.status == 1 and result.err.startswith("Error: Cannot reach s3://bucket/run")


@pytest.mark.parametrize("every", ["epoch", "0s"])
def test_checkpoints_by_epoch_and_by_time(workshop, every):
    changes = {"train.checkpoint_every": every, "train.keep_checkpoints": 99, "train.eval_every": 0}
    run = workshop.train(changes=changes | {"data.max_tokens": 24 * 30 + 1})
    assert steps_kept(run) == ([5, 9, 12] if every == "epoch" else list(range(1, 13)))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def reseal(checkpoint, **changes):
    manifest = checkpoint.manifest() | changes
    manifest["files"] = {name: (checkpoint.place / name).digest() for name in manifest["files"]}
    (checkpoint.place / "manifest.json").write_json(manifest | {"hash": digest(manifest)})


def test_nothing_is_loaded_through_unrestricted_pickle(workshop):
    run = workshop.train(stop_at=2)
    (run.checkpoints.of(2).place / ".metadata").write(pickle.dumps(Trap()))
    reseal(run.checkpoints.of(2))
    with pytest.raises(UserError, match="mkdir has no place"):
        workshop.train(run=run)
    assert not Path("sprung").exists()


def test_nor_is_anything_in_a_checkpoint_of_format_1():
    import torch

    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)
    checkpoint = Run(Place.of("gpt")).checkpoints.of(4)
    torch.save(Trap(), checkpoint.place.path + "/optimizer.pt")
    reseal(checkpoint)
    with pytest.raises(pickle.UnpicklingError):
        raylm.pretrain("gpt/config.yaml", "data.path=dataset", "data.cache_dir=cache", "run.dir=gpt")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("checkpoints/step-4/manifest.json", "checkpoint"),
        ("run.json", "run folder"),
        ("best/config.json", "model folder"),
    ],
)
def test_a_newer_format_is_refused_by_name(workshop, file, kind):
    run = workshop.train(stop_at=4)
    Path(run.path, file).write_text(json.dumps(json.loads(Path(run.path, file).read_text()) | {"version": 99}))
    with pytest.raises(UserError, match=f"{kind} of format version 99"):
        raylm.load(run) if kind == "model folder" else workshop.train(run=run)


def test_paths_that_a_worker_cannot_see_are_reported_before_training(workshop):
    job = workshop.job()
    job.run.open(job)
    for blind in (
        {"run": Run(Place.of("elsewhere"))},
        {"dataset": Dataset(Place.of("elsewhere"), job.dataset.manifest)},
    ):
        with pytest.raises(UserError, match=r"elsewhere cannot be seen from the node .* RAYLM_STORAGE"):
            work(replace(job, **blind))
    assert not Path("elsewhere").exists()


@pytest.mark.slow
def test_each_way_of_stopping(workshop, cli):
    gates = Gates(2, 5, 9)
    words = ["pretrain", workshop.recipe_file(changes=gates.settings), "run.dir=out"]
    run = Run(Place.of("out"))
    for step, ask in ((2, lambda command: command.process.terminate()), (5, lambda _: cli("stop", "out"))):
        with raylm_command(*words) as command:
            gates.reached(step, 1, command)
            ask(command)
            time.sleep(1)
            gates.open(step)
            assert f"Stopped at step {step + 1}, with a checkpoint" in command.ends_with(130)
    with raylm_command(*words) as command:
        gates.reached(9, 1, command)
        command.process.send_signal(signal.SIGINT)
        command.says("Press Ctrl-C again")
        command.process.send_signal(signal.SIGINT)
        assert "Traceback" not in command.ends_with(130) and steps_kept(run)[-1] == 8
    gates.open(9)
    assert "Nothing is working" in cli("stop", "out").err and cli("stop", "nowhere").status == 2
    assert cli(*words).status == 0 and results(run) == results(workshop.trained())


def files_of(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def damage_all(checkpoints):
    for part in checkpoints.glob("*/__0_0.distcp"):
        halve(part)


@pytest.mark.parametrize("lose", [shutil.rmtree, damage_all], ids=["deleted", "damaged"])
def test_a_run_with_a_best_model_and_no_checkpoint_does_not_start_over(workshop, cli, lose):
    run = workshop.train(stop_at=5)
    lose(Path(run.path, "checkpoints"))
    before = (files_of(run.best), run.metrics)
    result = cli("pretrain", workshop.recipe_file(), f"run.dir={run.path}")
    assert result.status == 2 and f"train.init_from={run.best}" in result.err
    assert (files_of(run.best), run.metrics) == before


def test_a_run_with_neither_starts_over_and_keeps_its_log(workshop):
    run = workshop.train(stop_at=3)
    run.checkpoints.folder.remove()
    log = run.metrics_file.read()
    workshop.train(run=run)
    assert (run.place / "metrics-to-step-3.jsonl").read() == log and "starts over" in workshop.events[0].text
    assert results(run) == results(workshop.trained())


@pytest.mark.parametrize("replay_is_worse", [False, True])
def test_a_best_model_that_is_newer_than_the_checkpoint_has_to_be_beaten(workshop, monkeypatch, replay_is_worse):
    run = workshop.train(stop_at=8)
    run.checkpoints.of(8).remove()
    best = files_of(run.best)
    if replay_is_worse:
        metrics = GPT.evaluation_metrics
        monkeypatch.setattr(GPT, "evaluation_metrics", lambda *arguments: {"loss": metrics(*arguments)["loss"] + 1})
    for stop_at in (6, 9):
        workshop.train(run=run, stop_at=stop_at)
        assert files_of(run.best) == best
    workshop.train(run=run)
    assert run.report["best"]["step"] == raylm.load(run.best).provenance["step"] == (8 if replay_is_worse else 12)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "provenance.json", "tokenizer.json"])
def test_a_damaged_best_model_is_repaired(workshop, name):
    run = workshop.train(stop_at=5)
    best = files_of(run.best)
    halve(Path(run.best, name))
    workshop.train(run=run, stop_at=6)
    assert files_of(run.best) == best


def disturbed(step, action):
    """Settings for a `gpt` whose rank 0 runs a statement as the step after `step` begins, once."""
    done = os.path.abspath("done")
    action = action.replace("'./", f"'{os.getcwd()}/")  # Other ranks have another working directory.
    Path("disturbed.py").write_text(f"""
import os, shutil
import torch.distributed as dist
from raylm.models.gpt import GPT
from raylm.models.settings import GPTSettings

class Disturbed(GPT):
    def __init__(self, settings, vocabulary, seq_len):
        super().__init__(GPTSettings(**settings.model_extra), vocabulary, seq_len)

    def begin_step(self, step):
        if step == {step} and not (dist.is_initialized() and dist.get_rank()) and not os.path.exists({done!r}):
            open({done!r}, "w").close()
            {action}
        return False
""")
    return {"model.family": "disturbed.py:Disturbed", "run.dir": "out", "data.cache_dir": "cache"}


@pytest.mark.slow
@pytest.mark.parametrize(("step", "workers"), [(5, 1), (7, 1), (11, 1), (5, 2)])
def test_a_run_folder_that_is_moved_gets_its_checkpoint_where_it_went(workshop, step, workers):
    changes = disturbed(step, "os.rename('./out', './moved')")
    with pytest.raises(UserError, match=rf"moved to \S+/moved during training. A checkpoint of step {step + 1} was"):
        workshop.train(changes=changes, workers=workers)
    assert not Path("out").exists()
    run = workshop.train(changes=changes | {"run.dir": "moved"}, workers=workers)
    assert results(run) == results(workshop.trained(workers=workers))


def test_a_run_folder_that_is_deleted_is_made_again_with_a_checkpoint(workshop, cli):
    recipe = workshop.recipe_file(changes=disturbed(5, "shutil.rmtree('./out')"))
    result = cli("pretrain", recipe, "run.dir=out")
    assert result.status == 2 and "made again" in result.err and "checkpoint of step 6" in result.err
    assert cli("pretrain", recipe, "run.dir=out").status == 0
    assert_same_weights("out/final", workshop.trained().final)


def test_training_outlives_a_deleted_cache(workshop, cli):
    result = cli("pretrain", workshop.recipe_file(changes=disturbed(1, "shutil.rmtree('./cache')")), "run.dir=out")
    assert result.status == 0 and result.err.count("was deleted or moved. Training goes on") == 1
    assert results(Run(Place.of("out"))) == results(workshop.trained())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_shards_that_vanish_before_they_are_mapped_end_the_run_with_a_checkpoint(workshop, workers):
    changes = disturbed(1, "shutil.rmtree('./cache')")
    job = workshop.job(changes=changes)
    test_shards = [job.dataset.manifest["shards"][0] | {"split": "test"}] * MAX_EAGER_SHARDS  # They are never reached.
    shards = job.dataset.manifest["shards"] + test_shards
    many_shards = Dataset(job.dataset.place, job.dataset.manifest | {"shards": shards})
    with pytest.raises(UserError, match=r"is damaged or missing.* A checkpoint of step 4 was saved"):
        workshop.train_job(replace(job, dataset=many_shards), workers)
    assert_same_weights(workshop.train(changes=changes, workers=workers).final, workshop.trained(workers=workers).final)
