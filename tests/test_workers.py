"""Keeping every worker busy: how a batch and Muon's work are divided, and saving without a pause."""

import errno
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raylm.errors import StorageError
from raylm.training import checkpointer, hardware, loop
from raylm.training.distributed import ProcessGroup
from raylm.training.events import Hooks, Saved, Stepped
from raylm.training.muon import Muon
from tests.support import FAMILIES, assert_same_weights, random_model, results

FP64 = {"train.precision": "fp64"}


@given(batch_size=st.integers(1, 600), size=st.none() | st.integers(1, 40), world_size=st.integers(1, 70))
def test_a_batch_that_may_be_recut_leaves_no_rank_idle(batch_size, size, world_size):
    by_rank = [
        ProcessGroup(rank=rank, world_size=world_size).split_batch(batch_size, size, may_shrink=True)
        for rank in range(world_size)
    ]
    parts = [range(part.start, part.stop) for parts in by_rank for part in parts]
    assert sorted(index for part in parts for index in part) == list(range(batch_size))
    assert max(map(len, parts)) <= (size or batch_size)
    assert sum(map(bool, by_rank)) == min(batch_size, world_size)
    assert max(map(len, by_rank)) - min(map(len, by_rank)) <= 1


@pytest.mark.slow
def test_more_workers_than_micro_batches_change_only_rounding(workshop):
    changes = FP64 | {"train.micro_batch_size": 7, "train.steps": 3}
    assert workshop.config(changes=changes).worker_limit().workers == 7
    assert_same_weights(workshop.train(changes=changes, workers=3).final, workshop.train(changes=changes).final, 1e-9)


@pytest.mark.parametrize(
    ("is_fixed", "size", "workers", "setting"),
    [(True, 2, 4, "train.micro_batch_size=2"), (True, 1, 7, "train.batch_size=7"), (False, 2, 7, "train.batch_size=7")],
)
def test_workers_that_would_idle_are_not_taken(workshop, is_fixed, size, workers, setting):
    from raylm.cluster.resources import WorkerResources

    wanted = WorkerResources(64, 64, {"GPU": 1, "CPU": 1}, threads=1, is_private=False, capacity=64)
    job = replace(workshop.job(changes={"train.micro_batch_size": size}), depends_on_micro_batches=is_fixed)
    notices = []
    taken = wanted.without_idle_workers(job, notices.append)
    assert taken == replace(wanted, min_workers=workers, max_workers=workers)
    assert taken.without_idle_workers(job, notices.append) == taken
    assert len(notices) == 1 and f"only {workers} of 64" in notices[0] and setting in notices[0]


class ThreadRanks:
    """Ranks as threads of this process, so that a test can use many."""

    def __init__(self, world_size):
        self.world_size = world_size
        self.barrier = threading.Barrier(world_size, timeout=60)
        self.sent = {}

    def group(self, rank):
        ranks = self

        class Group(ProcessGroup):
            def broadcast_from_each(self, tensor_by_rank):
                ranks.sent[rank] = tensor_by_rank.get(rank)
                ranks.barrier.wait()
                for owner, tensor in tensor_by_rank.items():
                    if owner != rank:
                        tensor.copy_(ranks.sent[owner])
                ranks.barrier.wait()

        return Group(rank=rank, world_size=self.world_size)


def muon_steps(process_group):
    generator = torch.Generator().manual_seed(0)
    shapes = [(48, 16)] * 5 + [(16, 48)] * 3 + [(16, 16)] * 7
    matrices = [torch.nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]
    groups = [{"params": matrices[:9], "weight_decay": 0.1}, {"params": matrices[9:], "lr": 0.3}]
    optimizer = Muon(groups, lr=0.1, momentum=0.9, process_group=process_group)
    for step in range(3):
        for matrix in matrices:
            matrix.grad = torch.randn(matrix.shape, generator=generator)
        matrices[step].grad = None  # A frozen matrix changes the stacks, and so their owners.
        optimizer.step()
    return matrices


@pytest.mark.parametrize("world_size", [2, 3, 16])
def test_muon_gives_the_same_bits_whoever_owns_a_matrix(world_size, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setattr("raylm.training.muon.MAX_STACK_ELEMENTS", 2 * 48 * 16)
    ranks = ThreadRanks(world_size)
    with ThreadPoolExecutor(world_size) as pool:
        replicas = list(pool.map(muon_steps, map(ranks.group, range(world_size))))
    alone = muon_steps(ProcessGroup())
    for replica in replicas:
        torch.testing.assert_close(replica, alone, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "moe"])
def test_muon_under_ddp_resumes_at_another_world_size(workshop, family):
    changes = FP64 | {"optim.name": "muon", "train.steps": 6}
    run = workshop.train(family, changes, workers=3, stop_at=3)
    workshop.train(family, changes, workers=2, run=run)
    assert_same_weights(run.final, workshop.train(family, changes).final, 1e-8)


@pytest.fixture
def in_background(monkeypatch):
    monkeypatch.setattr(checkpointer, "BACKGROUND_MIN_PARAMETERS", 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "srcn"])
def test_training_goes_on_while_a_checkpoint_is_written(workshop, in_background, monkeypatch, family):
    """The write of step 4, a new best, is held back until step 7 is done. It must still store the state of step 4."""
    expected = workshop.trained(family)
    step_7_is_done = threading.Event()
    write = checkpointer.Checkpointer._write

    def late_write(self, snapshot):
        assert step_7_is_done.wait(60)
        write(self, snapshot)

    def listen(event):
        events.append(event)
        if isinstance(event, Stepped) and event.step == 7:
            step_7_is_done.set()

    monkeypatch.setattr(checkpointer.Checkpointer, "_write", late_write)
    events = []
    job = workshop.job(family, {"train.keep_checkpoints": 9})
    job.run.open(job)
    assert loop.train(job, ProcessGroup(), Hooks(listen))
    assert [event.step for event in events if isinstance(event, Saved)] == [4, 8, 12]
    assert_same_weights(job.run.best, expected.best)

    for later in (job.run.checkpoints.of(8).place, job.run.checkpoints.of(12).place, job.run.report_file):
        later.remove()
    workshop.train(family, run=job.run)
    assert workshop.events[0].step == 4
    assert_same_weights(job.run.final, expected.final)
    assert results(job.run) == results(expected)


def test_a_stop_waits_for_its_checkpoint(workshop, in_background):
    run = workshop.train(stop_at=5)
    assert workshop.events[-1] == Saved(5) and run.checkpoints.of(5).fault() is None


@pytest.mark.slow
def test_a_write_that_fails_in_the_background_ends_the_run(workshop, in_background, monkeypatch):
    def full_in_a_thread(file):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, "No space left on device")

    run = workshop.train(stop_at=2)
    monkeypatch.setattr("raylm.storage.place._sync", full_in_a_thread)
    with pytest.raises(StorageError, match="No space left"):
        workshop.train(run=run)
    assert [checkpoint.step for checkpoint in run.checkpoints.all()] == [2] and not run.is_completed


def test_the_log_shows_the_time_outside_steps(workshop):
    for record in workshop.trained().metrics:
        assert 0 < record["perf/wall_utilisation"] < record["perf/utilisation"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_is_built_for_loading_draws_no_weights(family):
    from raylm.models.blueprint import Blueprint

    trained = random_model(family)
    blueprint = Blueprint(trained.settings, trained.vocabulary, trained.seq_len)
    model = blueprint.build(seed=1, for_loading=True)
    torch.testing.assert_close(model.state_dict(), blueprint.build(seed=2, for_loading=True).state_dict())
    model.load_state_dict(trained.state_dict())
    torch.testing.assert_close(dict(model.named_buffers()), dict(trained.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("message", "is_memory", "is_hardware"),
    [
        ("CUDA error: out of memory", True, False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True, False),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True, False),
        ("Triton Error [CUDA]: out of memory", True, False),
        ("CUDA error: uncorrectable NVLink error detected during the execution", False, True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", False, True),
        ("CUDA error: uncorrectable ECC error encountered", False, True),
        ("CUDA error: device-side assert triggered", False, False),
        ("mat1 and mat2 shapes cannot be multiplied", False, False),
    ],
)
def test_errors_of_a_gpu_are_told_apart(message, is_memory, is_hardware):
    from raylm.cluster.worker import is_transient

    assert hardware.is_out_of_memory(RuntimeError(message)) == is_memory
    assert is_transient(RuntimeError(message)) == is_hardware


@pytest.mark.slow
def test_float32_is_exact_in_training_whatever_the_caller_set():
    torch.set_float32_matmul_precision("high")
    try:
        with hardware.torch_settings(torch.device("cpu"), threads=None):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
