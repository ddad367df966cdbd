"""Measures FSDP against DDP on CPU workers, and the time for which a save holds up training.

The workers are processes that run the training loop without Ray. DDP's four workers need some 19 GB in all.
"""

import os
import resource
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from benchmarks.measure import Bench, alternate, show, show_ratio
from benchmarks.synthetic import write_dataset
from raylm.artifacts.job import Job
from raylm.cluster.environment import LOOPBACK_COLLECTIVES
from raylm.drivers.jobs import JobBuilder
from raylm.settings import recipe
from raylm.storage import Place
from raylm.training import fsdp, loop, weights  # noqa: F401 (FSDP's imports belong to a worker's idle size.)
from raylm.training.distributed import ProcessGroup, keep_gloo_from_preempting
from raylm.training.events import Hooks
from raylm.training.speed import RandomSteps

T = TypeVar("T")

COMMON = ["gpt-tiny", "optim.name=adamw", "optim.schedule=cosine", "cluster.threads=1", "train.sample_every=0"]
# 201M parameters. The run saves after its second step, and again at its end.
LARGE = ["model.width=1024", "model.layers=16", "model.heads=8", "data.seq_len=16", "train.batch_size=4"]
LARGE_RUN = ["train.steps=3", "train.checkpoint_every=2", "train.log_every=1"]
# 13M parameters, and 2,048 tokens for each worker.
COMPUTING = ["model.width=512", "model.layers=4", "model.heads=4", "data.seq_len=256", "train.batch_size=16"]


def run(bench: Bench) -> None:
    os.environ.update(LOOPBACK_COLLECTIVES)
    dataset = write_dataset(Place.of(bench.folder / "data"), shard_count=1, shard_tokens=10_000, validation_tokens=60)

    def job(*settings: str) -> Job:
        config = recipe.load(*COMMON, *settings, f"data.path={dataset.path}", f"run.dir={bench.folder}/{uuid.uuid4()}")
        return JobBuilder.of(config).job("sharding", dataset)

    (blocking_seconds,) = _on_workers(bench, 1, partial(_blocking_save_seconds, job(*LARGE)))
    print(f"A blocking save by one worker, seconds: {blocking_seconds:.2f}")
    peaks = {}
    for kind, workers in (("ddp", 1), ("fsdp", 4), ("ddp", 4)):
        large = job(*LARGE, *LARGE_RUN, f"train.parallel={kind}")
        large.run.open(large)
        peaks[kind] = max(_on_workers(bench, workers, partial(_train_and_measure_peak, large)))
        held_up = large.run.metrics[-1]["perf/seconds/saving"]
        print(f"{kind} on {workers}: a peak of {peaks[kind] / 1e9:.2f} GB above idle", end="; ")
        print(f"a save holds up training for {held_up:.2f} s, {held_up / blocking_seconds:.2f} of that", flush=True)
        large.run.place.remove()
    print(f"Peak memory of FSDP against DDP, on 4 workers: {peaks['fsdp'] / peaks['ddp']:.2f}")

    jobs = {kind: job(*COMPUTING, f"train.parallel={kind}") for kind in ("ddp", "fsdp")}
    seconds = _on_workers(bench, 2, partial(_step_seconds, jobs, 2 * bench.repeats + 1))[0]
    show("A step of DDP on 2 workers, seconds", seconds["ddp"])
    show_ratio("Tokens/s of FSDP against DDP", seconds["ddp"], seconds["fsdp"])


def _on_workers(bench: Bench, workers: int, work: Callable[[ProcessGroup], T]) -> list[T]:
    rendezvous = str(bench.folder / f"rendezvous-{uuid.uuid4()}")
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        futures = [pool.submit(_as_rank, work, rank, workers, rendezvous) for rank in range(workers)]
        return [future.result() for future in futures]


def _as_rank(work: Callable[[ProcessGroup], T], rank: int, workers: int, rendezvous: str) -> T:
    torch.set_num_threads(1)
    process_group = ProcessGroup(rank=rank, world_size=workers)
    if workers > 1:
        process_group.connect(rendezvous, timeout=1800)
    result = work(process_group)
    process_group.barrier()
    return result


def _train_and_measure_peak(job: Job, process_group: ProcessGroup) -> int:
    """The peak covers building the model, training, evaluating, saving, and writing best/ and final/."""
    idle_bytes = psutil.Process().memory_info().rss
    loop.train(job, process_group, Hooks())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle_bytes


def _blocking_save_seconds(job: Job, process_group: ProcessGroup) -> float:
    """Time a save as format 1 made it: one worker writes, hashes and flushes everything while the others wait."""
    steps = RandomSteps(job.config, job.blueprint, process_group)
    steps.step()
    model = steps.train_step.model
    start = time.perf_counter()
    with job.run.place.publishing("manifest.json") as folder:
        weights.write_model(folder, job.blueprint, model.state_dict(), job.dataset.tokenizer, {})
        torch.save(steps.train_step.optimizer.state_dict(model), Path(folder, "optimizer.pt"))
        for file in folder.iterdir():
            Place.of(file).digest()
    seconds = time.perf_counter() - start
    job.run.place.remove()
    return seconds


def _step_seconds(jobs: dict[str, Job], rounds: int, process_group: ProcessGroup) -> dict[str, list[float]]:
    def timed(steps: RandomSteps, round_number: int) -> float:
        process_group.barrier()
        start = time.perf_counter()
        steps.step()
        return time.perf_counter() - start

    variants: dict[str, Any] = {
        kind: partial(timed, RandomSteps(job.config, job.blueprint, process_group)) for kind, job in jobs.items()
    }
    keep_gloo_from_preempting()
    alternate(variants, rounds=1)
    return alternate(variants, rounds)
