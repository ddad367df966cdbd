"""A fault drill: kill runs of all five families at seeded, random moments, 20 times in all.

The drill fails if a run is lost, or if its weights or losses differ from those of an uninterrupted run. It reports the
time from each kill to the first new step in the metrics log.
"""

import random
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.measure import Bench, fill_cache, pretrain, read_metrics, show

STEPS = 80
SETTINGS = [
    f"train.steps={STEPS}",
    "train.batch_size=4",
    "train.log_every=1",  # So the number of lines in the metrics log is the number of the step.
    "train.checkpoint_every=2",
    "train.eval_every=10",
    "train.eval_rows=4",
    "train.sample_every=0",
    "data.seq_len=40",
    "data.tokenizer=char",
    "data.max_tokens=100000",
    "data.test_fraction=0",
    "data.validation_fraction=0.01",
    "cluster.threads=1",
]

# A run on two workers loses workers and drivers. A run without Ray loses its only process.
WORKERS_BY_FAMILY = {"gpt": 0, "moe": 2, "denoiser": 0, "rwkv7": 0, "srcn": 2}
KILLS_PER_FAMILY = 4

# The steps after which a kill may come. They are spaced out, and leave the run time to go on after the last one.
KILL_STEPS = range(3, STEPS - 20, 6)
MAX_KILL_DELAY_SECONDS = 0.1  # A random delay lets a kill land in any part of a step or a checkpoint.
LOG_SETTLE_SECONDS = 0.3  # After a worker's death, a step that was already done may still be logged.
WORKER_EXIT_SECONDS = 10  # The longest wait for the workers of a killed driver to exit.
POLL_SECONDS = 0.005


def run(bench: Bench) -> None:
    generator = random.Random(0)
    recovery_seconds: dict[str, list[float]] = defaultdict(list)

    for family, workers in WORKERS_BY_FAMILY.items():
        settings = [f"{family}-tiny", *SETTINGS, f"cluster.workers={workers}"]
        fill_cache(*settings)
        reference_folder = bench.folder / f"{family}-uninterrupted"
        pretrain(reference_folder, *settings)

        targets = _choose_targets(workers, generator)
        steps = sorted(generator.sample(KILL_STEPS, KILLS_PER_FAMILY))
        interrupted = InterruptedRun(bench.folder / family, settings, generator)
        for target, step in zip(targets, steps, strict=True):
            recovery_seconds[target].append(interrupted.kill_and_recover(target, step))
        interrupted.finish()

        _check_same_result(family, interrupted.folder, reference_folder)
        kills = f"{KILLS_PER_FAMILY} kills ({', '.join(targets)})"
        print(f"{family}: {kills}; the weights and losses equal those of the uninterrupted run", flush=True)

    for target, seconds in recovery_seconds.items():
        show(f"Seconds from killing the {target} ({len(seconds)} times) to the first new step", seconds)


def _choose_targets(workers: int, generator: random.Random) -> list[str]:
    """Return which process each kill is aimed at."""
    if workers == 0:
        return ["in-process run"] * KILLS_PER_FAMILY
    targets = ["worker", "driver"] * (KILLS_PER_FAMILY // 2)
    return generator.sample(targets, KILLS_PER_FAMILY)


def _check_same_result(family: str, folder: Path, reference_folder: Path) -> None:
    for name in ("final/model.safetensors", "best/model.safetensors"):
        if (folder / name).read_bytes() != (reference_folder / name).read_bytes():
            sys.exit(f"{family}: {name} differs from that of the uninterrupted run.")
    if _losses(folder) != _losses(reference_folder):
        sys.exit(f"{family}: the logged losses differ from those of the uninterrupted run.")


def _losses(folder: Path) -> list[tuple[int, float | None]]:
    return [(record["step"], record.get("train/loss")) for record in read_metrics(folder)]


class InterruptedRun:
    """A running `raylm pretrain` command whose processes can be killed."""

    def __init__(self, folder: Path, settings: list[str], generator: random.Random) -> None:
        self.folder = folder
        self.settings = settings
        self.generator = generator
        self.driver = self._start_driver()

    def kill_and_recover(self, target: str, step: int) -> float:
        """Kill a process soon after `step`. Return the seconds until the run logs a new step."""
        self._wait_for_step(step)
        time.sleep(self.generator.uniform(0, MAX_KILL_DELAY_SECONDS))
        descendants = psutil.Process(self.driver.pid).children(recursive=True)

        killed_at = time.monotonic()
        if target == "worker":
            # raylm restarts the workers by itself.
            self.generator.choice(train_workers(descendants)).kill()
            time.sleep(LOG_SETTLE_SECONDS)
        else:
            # The user has to run the same command again.
            self.driver.kill()
            self.driver.wait()
            self.driver = self._start_driver()
            psutil.wait_procs(train_workers(descendants), timeout=WORKER_EXIT_SECONDS)

        last_step = self._logged_steps()
        if last_step >= STEPS:
            sys.exit(f"The run in {self.folder} was over before the kill took effect. Make the drill's runs longer.")
        self._wait_for_step(last_step + 1)
        return time.monotonic() - killed_at

    def finish(self) -> None:
        if self.driver.wait() != 0:
            sys.exit(self._lost_message())

    def _start_driver(self) -> subprocess.Popen[bytes]:
        words = [sys.executable, "-m", "raylm", "pretrain", *self.settings, f"run.dir={self.folder}"]
        return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _logged_steps(self) -> int:
        log = self.folder / "metrics.jsonl"
        return log.read_bytes().count(b"\n") if log.exists() else 0

    def _wait_for_step(self, step: int) -> None:
        while self._logged_steps() < step:
            if self.driver.poll() is not None:
                sys.exit(self._lost_message())
            time.sleep(POLL_SECONDS)

    def _lost_message(self) -> str:
        return f"The run in {self.folder} was lost: its command ended with status {self.driver.returncode}."


def train_workers(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Pick out Ray Train's workers by their process titles."""
    workers = []
    for process in processes:
        try:
            title = "".join(process.cmdline())
        except psutil.Error:  # The process has ended.
            continue
        if title.startswith("ray::RayTrainWorker"):
            workers.append(process)
    return workers
