"""What Ray Train costs: steady speed against this process, two workers against one, and the start."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Bench, alternate, execute, pretrain, show, show_ratio

SETTINGS = ["gpt-tiny", "cluster.threads=1", "train.batch_size=64", "train.micro_batch_size=16", "train.steps=60"]
SETTINGS += ["train.log_every=1", "train.sample_every=0", "train.eval_rows=2", "data.validation_fraction=0.002"]
EMPTY_TRAINER = """
import sys, time, ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

ray.init("local", include_dashboard=False, log_to_driver=False)
folder = sys.argv[1]
def work():
    with open(f"{folder}/began", "w") as file:
        print(time.time(), file=file)
TorchTrainer(work, scaling_config=ScalingConfig(num_workers=1), run_config=RunConfig(storage_path=folder)).fit()
"""


class Result(NamedTuple):
    start_seconds: float  # To the end of the first step.
    first_step_seconds: float = 0.0
    tokens_per_s: float = 0.0


def run(bench: Bench) -> None:
    execute("-m", "raylm", "prepare", *SETTINGS, "cluster.workers=0")

    def empty(_: int) -> Result:
        began = execute("-c", EMPTY_TRAINER, bench.folder).began
        return Result(float((bench.folder / "began").read_text()) - began)

    def apart(number: int) -> Result:
        """The most that two workers could give: two runs that never wait for each other, at the slower one's pace."""
        with ThreadPoolExecutor() as pool:
            both = pool.map(lambda name: _train(bench.folder / f"{name}-{number}", 0), "ab")
        return Result(0, 0, 2 * min(result.tokens_per_s for result in both))

    variants = {
        f"cluster.workers={n}": lambda number, n=n: _train(bench.folder / f"{n}-{number}", n) for n in (0, 1, 2)
    }
    *trained, trivial = alternate(variants | {"apart": apart, "empty": empty}, bench.repeats).values()
    here, one, two, ceiling = ([result.tokens_per_s for result in rounds] for rounds in trained)
    show("In-process, tokens/s", here, ",.0f")
    show_ratio("Ray Train against in-process", one, here)
    show_ratio("Two workers against one", two, one)
    show_ratio("Two separate in-process runs against one", ceiling, here)
    theirs = [result.start_seconds for result in trivial]
    show("Seconds to an empty TorchTrainer's first line", theirs)
    starts = [result.start_seconds - result.first_step_seconds for result in trained[1]]
    show_ratio("Start of the first step against that", starts, theirs)
    show_ratio("End of the first step against that", [result.start_seconds for result in trained[1]], theirs)


def _train(folder: Path, workers: int) -> Result:
    log, first_record = folder / "metrics.jsonl", []

    def watch() -> None:
        while not (log.exists() and log.stat().st_size):
            time.sleep(0.02)
        first_record.append(time.time())

    threading.Thread(target=watch, daemon=True).start()
    finished, _ = pretrain(folder, *SETTINGS, f"cluster.workers={workers}")
    first, second, *_, last = map(json.loads, log.read_text().splitlines())
    speed = (last["tokens"] - second["tokens"]) / (last["perf/train_seconds"] - second["perf/train_seconds"])
    return Result(first_record[0] - finished.began, first["perf/train_seconds"], speed)
