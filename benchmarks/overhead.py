"""Measures what Ray Train costs.

It compares one worker with a run without Ray, two workers with one, and raylm's start-up with that of an empty script.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import Bench, alternate, fill_cache, pretrain, read_metrics, run_python, show, show_ratio

SETTINGS = [
    "gpt-tiny",
    "cluster.threads=1",
    "train.batch_size=64",
    "train.micro_batch_size=16",
    "train.steps=60",
    "train.log_every=1",
    # Sampling and evaluation are not the subject, so they are cut to a minimum.
    "train.sample_every=0",
    "train.eval_rows=2",
    "data.validation_fraction=0.002",
]
POLL_SECONDS = 0.02


class Result(NamedTuple):
    tokens_per_second: float  # Without the first two steps, which are slower.
    seconds_to_first_step_start: float  # Both of these count from the start of the command.
    seconds_to_first_step_end: float


def run(bench: Bench) -> None:
    fill_cache(*SETTINGS)
    variants: dict[str, Any] = {
        "in-process": partial(_train, bench, "in-process", workers=0),
        "one worker": partial(_train, bench, "one-worker", workers=1),
        "two workers": partial(_train, bench, "two-workers", workers=2),
        "independent runs": partial(_speed_of_two_independent_runs, bench),
        "empty trainer": partial(_seconds_to_start_empty_trainer, bench),
    }
    results: dict[str, list[Any]] = alternate(variants, bench.repeats)

    in_process = [result.tokens_per_second for result in results["in-process"]]
    one_worker = [result.tokens_per_second for result in results["one worker"]]
    two_workers = [result.tokens_per_second for result in results["two workers"]]
    show("In-process, tokens/s", in_process, ",.0f")
    show_ratio("Ray Train against in-process", one_worker, in_process)
    show_ratio("Two workers against one", two_workers, one_worker)
    show_ratio("Two independent in-process runs against one", results["independent runs"], in_process)

    empty_trainer = results["empty trainer"]
    first_step_start = [result.seconds_to_first_step_start for result in results["one worker"]]
    first_step_end = [result.seconds_to_first_step_end for result in results["one worker"]]
    show("Seconds until an empty TorchTrainer's worker starts", empty_trainer)
    show_ratio("Start of the first step against that", first_step_start, empty_trainer)
    show_ratio("End of the first step against that", first_step_end, empty_trainer)


def _train(bench: Bench, name: str, round_number: int, *, workers: int) -> Result:
    folder = bench.folder / f"{name}-{round_number}"
    watcher = FirstRecordWatcher(folder / "metrics.jsonl")
    watcher.start()
    command, _ = pretrain(folder, *SETTINGS, f"cluster.workers={workers}")
    watcher.join()

    first, second, *_, last = read_metrics(folder)
    steady_tokens = last["tokens"] - second["tokens"]
    steady_seconds = last["perf/train_seconds"] - second["perf/train_seconds"]
    seconds_to_first_record = watcher.seen_at - command.started_at
    return Result(
        tokens_per_second=steady_tokens / steady_seconds,
        seconds_to_first_step_start=seconds_to_first_record - first["perf/train_seconds"],
        seconds_to_first_step_end=seconds_to_first_record,
    )


class FirstRecordWatcher(threading.Thread):
    """Notes the wall-clock time at which a metrics log gets its first record."""

    seen_at: float

    def __init__(self, log: Path) -> None:
        super().__init__(daemon=True)
        self.log = log

    def run(self) -> None:
        while not self.log.exists() or self.log.stat().st_size == 0:
            time.sleep(POLL_SECONDS)
        self.seen_at = time.time()


def _speed_of_two_independent_runs(bench: Bench, round_number: int) -> float:
    """Return the most tokens per second that two workers could reach on these cores.

    Two runs at once never wait for each other. Workers must keep in step, so both count at the slower run's speed.
    """
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(_train, bench, name, round_number, workers=0) for name in ("first", "second")]
    return 2 * min(future.result().tokens_per_second for future in futures)


def _seconds_to_start_empty_trainer(bench: Bench, round_number: int) -> float:
    command = run_python("-m", "benchmarks.empty_trainer", bench.folder)
    worker_started_at = float((bench.folder / "started_at").read_text())
    return worker_started_at - command.started_at
