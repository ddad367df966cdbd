"""Times the whole `raylm status` command on a hundred local runs with long logs, half of them running."""

import json
import resource
import shutil
from contextlib import ExitStack

from benchmarks.measure import Bench, pretrain, read_metrics, run_raylm, show
from raylm.storage import Place
from raylm.storage.lock import locked

RUNS = 100
RECORDS = 20_000
SETTINGS = ["gpt-tiny", "cluster.workers=0", "data.tokenizer=byte", "data.max_tokens=100000", "train.steps=2"]


def run(bench: Bench) -> None:
    original = bench.folder / "original"
    pretrain(original, *SETTINGS)
    # Only the first record has an evaluation, which makes the command read as much of each log as it ever does.
    record = {key: value for key, value in read_metrics(original)[-1].items() if not key.startswith("val/")}
    log = original / "metrics.jsonl"
    with log.open("a") as file:
        file.writelines(json.dumps(record | {"step": step}) + "\n" for step in range(3, RECORDS))

    with ExitStack() as locks:
        for number in range(RUNS):
            folder = bench.folder / f"runs/run-{number}"
            shutil.copytree(original, folder, ignore=shutil.ignore_patterns("best", "final", "*.distcp", log.name))
            (folder / log.name).hardlink_to(log)
            if number % 2:
                (folder / "report.json").unlink()
                locks.enter_context(locked(Place.of(folder)))

        seconds = []
        cpu_seconds = []
        for _ in range(bench.repeats):
            cpu_before = _children_cpu_seconds()
            seconds.append(run_raylm("status").seconds)
            cpu_seconds.append(_children_cpu_seconds() - cpu_before)
    print(f"{RUNS} runs, each with a log of {log.stat().st_size / 1e6:.0f} MB")
    show("seconds", seconds, ".2f")
    show("CPU seconds", cpu_seconds, ".2f")


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
