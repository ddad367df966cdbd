"""ASHA against the full search, on 16 learning rates."""

import csv
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.measure import Bench, alternate, execute, show, show_ratio
from raylm import Run
from raylm.storage import Place

SPACE = {
    "recipe": "gpt-shakespeare",
    "settings": {"train.steps": 200, "train.eval_every": 20, "train.eval_rows": 64, "cluster.workers": 0},
    "search": {"optim.lr": {"grid": [round(1e-4 * 10 ** (n / 5), 6) for n in range(16)]}},
}


class Result(NamedTuple):
    loss: float
    steps: int
    seconds: float


def run(bench: Bench) -> None:
    (bench.folder / "space.yaml").write_text(yaml.safe_dump(SPACE))
    files = bench.corpus("tinyshakespeare/train.txt"), bench.corpus("tinyshakespeare/val.txt")

    def search(early: bool, number: int) -> Result:
        folder = bench.folder / f"{early}-{number}"
        settings = [f"data.path={files[0]}", f"data.validation_path={files[1]}", f"run.dir={folder}"]
        execute("-m", "raylm", "prepare", "gpt-shakespeare", *settings, "cluster.workers=0")
        settings += [f"sweep.early_stopping={early}", f"sweep.seed={number}"]
        finished = execute("-m", "raylm", "sweep", bench.folder / "space.yaml", *settings)
        with Path(folder, "trials.csv").open() as file:
            trials = list(csv.DictReader(file))
        # A stopped trial goes a little further than where it was judged. Its checkpoint tells how far.
        saved = [Run(Place.of(folder / trial["trial"])).checkpoints.all() for trial in trials]
        steps = sum(
            max([int(trial["steps"]), *(it.step for it in own)]) for trial, own in zip(trials, saved, strict=True)
        )
        return Result(float(trials[0]["val/loss"]), steps, finished.seconds)

    results = alternate({"Full": lambda n: search(False, n), "ASHA": lambda n: search(True, n)}, bench.repeats)
    full, asha = (Result(*zip(*rounds, strict=True)) for rounds in results.values())
    for name, result in (("Full search", full), ("ASHA", asha)):
        show(f"{name}: best loss", result.loss, ".4f")
        show(f"{name}: seconds", result.seconds)
    show_ratio("ASHA's share of the steps", asha.steps, full.steps)
