"""Sharded training against plain training, and checkpoints that are written in parts."""

import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

import raylm
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.settings import recipe
from raylm.training import checkpointer, sharding_plan
from raylm.training.file_backed import FileBackedTensors
from tests.support import FAMILIES, ROOT, assert_same_weights, column, random_model, weights, work

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fsdp")]  # These tests share their reference runs.

FSDP = {"train.parallel": "fsdp"}
SHARDABLE = [family for family in FAMILIES if family != "srcn"]
# Each run has seven sequences in a batch, rotates moe's experts, evaluates, samples and scores a test split.
EVERYTHING = {"train.precision": "fp64", "train.steps": 8, "train.sample_every": 1, "data.test_fraction": 0.1}

OWN = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("noise", torch.randn(16), persistent=False)

    def forward(self, x):
        return x + self.gain * self.mix(x.cumsum(1) + self.noise).tanh()

class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 16)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(16, vocab_size, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)
"""


def assert_same_run(run, expected, tolerance=1e-8):
    assert column(run) == pytest.approx(column(expected), abs=tolerance)
    assert column(run, "train/grad_norm") == pytest.approx(column(expected, "train/grad_norm"), rel=100 * tolerance)
    for split in ("val", "test"):
        assert run.report[split] == pytest.approx(expected.report[split], rel=100 * tolerance)
    assert_same_weights(run.final, expected.final, 100 * tolerance)
    assert_same_weights(run.best, expected.best, 100 * tolerance)


def samples(run):
    return [json.loads(line)["text"] for line in run.samples_file.read().splitlines()]


@pytest.mark.parametrize("family", SHARDABLE)
@pytest.mark.parametrize(
    ("workers", "changes"), [(2, {"optim.name": "adamw"}), (3, {"optim.name": "muon", "train.recompute": True})]
)
def test_sharding_changes_only_rounding(workshop, family, workers, changes):
    run = workshop.train(family, EVERYTHING | changes | FSDP, workers)
    expected = workshop.trained(family, EVERYTHING | changes)
    assert_same_run(run, expected)
    assert samples(run) == samples(expected) != []


@pytest.mark.parametrize("family", SHARDABLE)
def test_a_run_goes_from_fsdp_on_three_to_ddp_on_one_to_fsdp_on_two(workshop, family):
    changes = EVERYTHING | {"optim.name": "muon", "train.recompute": True}
    run = workshop.train(family, changes | FSDP, workers=3, stop_at=2)
    assert len(list(Path(run.checkpoints.of(2).place.path).glob("*.distcp"))) == 3
    workshop.train(family, changes, run=run, stop_at=5)
    workshop.train(family, changes | FSDP, workers=2, run=run)
    assert workshop.events[0].step == 5
    assert_same_run(run, workshop.trained(family, changes))


@pytest.mark.parametrize("family", SHARDABLE)
def test_a_run_of_the_first_release_goes_on_sharded(workshop, family):
    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)
    # That release took moe's balance loss over a micro-batch, and its runs go on as they began.
    changes = FSDP | {"data.path": "dataset", "run.dir": family, "train.micro_batch_size": 4}
    builder = JobBuilder.of(recipe.load(f"{family}/config.yaml", changes))
    run = workshop.train_job(builder.job(family, builder.prepare(map)), workers=3)
    assert workshop.events[0].step == 4
    assert column(run) == pytest.approx(json.loads(Path("expected.json").read_text())[family]["losses"], abs=1e-4)


def test_two_nodes_shard_within_each_and_replicate_across(workshop):
    changes = EVERYTHING | {"optim.name": "muon", "train.recompute": True, "train.micro_batch_size": 1}
    run = workshop.train_job(workshop.job("moe", changes | FSDP), workers=4, stop_at=4, ranks_per_node=2)
    workshop.train_job(workshop.job("moe", changes | FSDP | {"run.dir": run.path}), workers=4, ranks_per_node=2)
    assert_same_run(run, workshop.train("moe", changes))

    from torch.distributed.checkpoint import FileSystemReader

    stored = FileSystemReader(run.checkpoints.of(8).place.path).read_metadata().state_dict_metadata
    assert len(stored["model/embedding.weight"].chunks) == 2


@pytest.mark.parametrize(("parameters", "shards"), [(7e9, 8), (30e9, 64)])
def test_a_model_that_is_too_large_for_a_node_is_sharded_across_all(parameters, shards):
    assert sharding_plan.shard_count(parameters, world_size=64, ranks_per_node=8, memory_per_rank=80e9) == shards


def test_a_users_own_module_is_sharded(workshop):
    Path("own.py").write_text(OWN)
    family = f"{Path('own.py').absolute()}:Net"
    assert_same_run(workshop.train(family, EVERYTHING | FSDP, workers=3), workshop.train(family, EVERYTHING))


def test_a_block_that_is_never_called_is_explained(workshop):
    Path("own.py").write_text(OWN.replace("x = block(x)", "x = block.mix(x)"))
    with pytest.raises(UserError, match="gathers a block's weights when the block is called"):
        workshop.train(f"{Path('own.py').absolute()}:Net", FSDP, workers=2)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["srcn-tiny"], "it is one layer"),
        (["gpt-tiny", "optim.name=adamw8bit"], "cannot shard the state"),
        (["gpt-tiny", "model.family=own.py:Net"], "blocks.0.gain is a scalar"),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_the_start(cli, words, reason):
    Path("own.py").write_text(OWN.replace("torch.ones(1)", "torch.ones(())"))
    result = cli("pretrain", *words, "train.parallel=fsdp", "cluster.workers=2")
    assert result.status == 2 and reason in " ".join(result.err.split())
    assert not Path("cache").exists()


def test_a_compiled_and_sharded_run_in_bf16_stays_near_the_plain_one(workshop):
    changes = {"model.dropout": 0, "model.layers": 1, "train.batch_size": 8, "train.steps": 4}
    run = workshop.train(changes=changes | FSDP | {"train.compile": True, "train.precision": "bf16"}, workers=2)
    assert "compile" in json.loads(Path(run.final, "provenance.json").read_text())["fast_paths"]
    assert column(run) == pytest.approx(column(workshop.train(changes=changes)), abs=0.02)


def test_fine_tuning_and_branching_take_a_checkpoint_in_parts(workshop):
    source = workshop.train(changes=FSDP | {"train.keep_checkpoints": 9, "train.precision": "fp64"}, workers=2)
    checkpoint = source.checkpoints.of(12).place.path
    assert raylm.load(checkpoint).logits("the").equal(raylm.load(source.final).logits("the"))
    assert raylm.evaluate(checkpoint)["loss"] == pytest.approx(source.report["val"]["loss"])

    changes = {"train.precision": "fp64", "train.steps": 2}
    from_parts = workshop.train(changes=changes | FSDP | {"train.init_from": checkpoint}, workers=3)
    assert_same_weights(
        from_parts.final, workshop.train(changes=changes | {"train.init_from": source.final}).final, 1e-8
    )

    branch = workshop.train(
        changes={"train.precision": "fp64", "train.resume_from": source.checkpoints.of(8).place.path}
    )
    assert_same_weights(branch.final, source.final, 1e-8)


def test_one_damaged_part_costs_only_its_checkpoint(workshop):
    changes = EVERYTHING | FSDP | {"train.checkpoint_every": 1, "optim.name": "adamw"}
    run = workshop.train(changes=changes, workers=3, stop_at=6)
    part = Path(run.checkpoints.of(6).place.path, "__2_0.distcp")
    content = bytearray(part.read_bytes())
    content[len(content) // 2] ^= 1
    part.write_bytes(content)

    workshop.train(changes=changes, workers=2, run=run)
    assert "step-6: its __2_0.distcp is damaged" in workshop.events[0].text and workshop.events[1].step == 5
    assert_same_run(run, workshop.trained("gpt", EVERYTHING | {"optim.name": "adamw"}))


def work_until_killed(job, rank, rendezvous, victim, fatal_file):
    """Train as one rank. The victim dies in its writer's thread, as it is about to finish writing `fatal_file`."""
    from raylm.storage import Place

    writing = Place.writing

    def writing_or_dying(self):
        if rank == victim and self.path.endswith(fatal_file):
            os.kill(os.getpid(), signal.SIGKILL)
        return writing(self)

    checkpointer.BACKGROUND_MIN_PARAMETERS = 0
    Place.writing = writing_or_dying
    work(job, rank, 2, rendezvous)


def test_kills_in_the_middle_of_a_background_save_lose_nothing_that_was_sealed(workshop):
    changes = EVERYTHING | FSDP | {"train.checkpoint_every": 2, "optim.name": "adamw", "run.dir": "run"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["raylm.training.loop", "raylm.training.fsdp", "torch._dynamo"])
    kills = [(1, "step-4/__1_0.distcp", 2), (0, "step-6/manifest.json", 4)]
    for victim, fatal_file, sealed_step in kills:
        job = workshop.job(changes=changes)
        job.run.open(job)
        rendezvous = Path(f"rendezvous-{sealed_step}").absolute()
        ranks = [
            context.Process(target=work_until_killed, args=(job, it, rendezvous, victim, fatal_file)) for it in (0, 1)
        ]
        for process in ranks:
            process.start()
        ranks[victim].join(240)
        ranks[1 - victim].kill()
        ranks[1 - victim].join()
        assert ranks[victim].exitcode == -signal.SIGKILL
        assert job.run.checkpoints.newest_whole(lambda text: None).step == sealed_step

    assert_same_run(
        workshop.train(changes=changes, workers=3), workshop.trained("gpt", EVERYTHING | {"optim.name": "adamw"})
    )


@pytest.mark.parametrize("family", SHARDABLE)
def test_building_into_files_gives_the_same_initial_weights(family, monkeypatch):
    monkeypatch.setattr("raylm.training.file_backed.MIN_BYTES", 256)
    with FileBackedTensors():
        in_files = random_model(family)
    torch.testing.assert_close(in_files.state_dict(), random_model(family).state_dict(), rtol=0, atol=0)


def test_building_into_files_keeps_the_model_out_of_memory():
    process = psutil.Process()
    with FileBackedTensors():
        torch.nn.Linear(1024, 1024)  # The first use imports a good deal.
        before = process.memory_info().rss
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(50)))
    assert process.memory_info().rss - before < sum(parameter.nbytes for parameter in model.parameters()) / 10


def test_best_is_the_checkpoints_weights_as_torch_reads_them(workshop):
    run = workshop.trained("srcn", workers=2)
    torch.testing.assert_close(weights(run.final), weights(run.checkpoints.of(12).place), rtol=0, atol=0)


def test_the_wall_time_is_split_up_and_lasts_through_a_restart(workshop):
    run = workshop.train(stop_at=6)
    before = run.checkpoints.of(6).progress().other_seconds
    workshop.train(run=run)
    seconds = run.report["wall_seconds"]
    assert list(seconds) == ["steps", "data", "evaluation", "saving", "restarts"]
    assert seconds["steps"] + seconds["data"] == pytest.approx(run.report["train_seconds"])
    assert all(seconds[kind] > before[kind] > 0 for kind in ("data", "evaluation", "saving", "restarts"))
    assert column(run, "perf/seconds/saving") == sorted(column(run, "perf/seconds/saving"))
    assert "Wall-clock seconds" in Path(raylm.report(run)).read_text()
