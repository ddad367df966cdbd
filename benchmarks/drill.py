"""A fault drill: 20 kills at seeded, random moments over all five families. No run may be lost, no weight changed."""

import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measure import Bench, execute, pretrain, show

STEPS = 80
SETTINGS = [f"train.steps={STEPS}", "train.batch_size=4", "data.seq_len=40", "train.log_every=1", "cluster.threads=1"]
SETTINGS += ["train.checkpoint_every=2", "train.eval_every=10", "train.eval_rows=4", "train.sample_every=0"]
SETTINGS += ["data.tokenizer=char", "data.max_tokens=100000", "data.test_fraction=0", "data.validation_fraction=0.01"]
# Families on two workers lose workers and drivers; those in-process lose their one process.
WORKERS = {"gpt": 0, "moe": 2, "denoiser": 0, "rwkv7": 0, "srcn": 2}
KILLS = 4  # For each family.


def run(bench: Bench) -> None:
    draws = random.Random(0)
    recoveries: dict[str, list[float]] = {}
    for family, workers in WORKERS.items():
        settings = [f"{family}-tiny", *SETTINGS, f"cluster.workers={workers}"]
        execute("-m", "raylm", "prepare", *settings, "cluster.workers=0")
        unbroken, broken = bench.folder / f"{family}-unbroken", bench.folder / family
        pretrain(unbroken, *settings)
        victims = draws.sample(["worker", "driver"] * (KILLS // 2), KILLS) if workers else ["in-process run"] * KILLS
        steps = sorted(draws.sample(range(3, STEPS - 20, 6), KILLS))
        for victim, seconds in zip(victims, _torment(broken, settings, victims, steps, draws), strict=True):
            recoveries.setdefault(victim, []).append(seconds)
        for name in ("final/model.safetensors", "best/model.safetensors"):
            if (broken / name).read_bytes() != (unbroken / name).read_bytes():
                sys.exit(f"{family}: {name} differs from the unbroken run's.")
        if _losses(broken) != _losses(unbroken):
            sys.exit(f"{family}: the log differs from the unbroken run's.")
        print(f"{family}: {KILLS} kills ({', '.join(victims)}); weights and log equal the unbroken run's", flush=True)
    for victim, seconds in recoveries.items():
        show(f"Seconds from killing the {victim} ({len(seconds)} times) to a step beyond the last logged", seconds)


def _losses(folder: Path) -> list[tuple[int, float | None]]:
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [(record["step"], record.get("train/loss")) for record in map(json.loads, lines)]


def _torment(
    folder: Path, settings: list[str], victims: list[str], steps: list[int], draws: random.Random
) -> list[float]:
    def start() -> subprocess.Popen[bytes]:
        words = [sys.executable, "-m", "raylm", "pretrain", *settings, f"run.dir={folder}"]
        return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def logged() -> int:
        return (folder / "metrics.jsonl").read_bytes().count(b"\n") if (folder / "metrics.jsonl").exists() else 0

    def wait_for(step: int) -> None:
        while logged() < step:
            if driver.poll() is not None:
                sys.exit(f"The run in {folder} was lost: its command ended with {driver.returncode}.")
            time.sleep(0.005)

    driver, recoveries = start(), []
    for victim, step in zip(victims, steps, strict=True):
        wait_for(step)
        time.sleep(draws.uniform(0, 0.1))
        family = psutil.Process(driver.pid).children(recursive=True)
        killed_at = time.monotonic()
        if victim == "worker":
            draws.choice([it for it in family if _is_worker(it)]).kill()
            time.sleep(0.3)
            reached = logged()
        else:
            driver.kill()
            driver.wait()
            driver = start()
            psutil.wait_procs([it for it in family if _is_worker(it)], timeout=10)
            reached = logged()
        if reached >= STEPS:
            sys.exit(f"The run in {folder} was over before the kill took effect. Make the drill's runs longer.")
        wait_for(reached + 1)
        recoveries.append(time.monotonic() - killed_at)
    if driver.wait():
        sys.exit(f"The run in {folder} was lost: its command ended with {driver.returncode}.")
    return recoveries


def _is_worker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "".join(process.cmdline()).startswith("ray::RayTrainWorker")
    return False
