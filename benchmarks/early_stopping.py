"""Compares a sweep that stops poor trials early (ASHA) with the full search, on 16 learning rates."""

import csv
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.measure import Bench, alternate, fill_cache, run_raylm, show, show_ratio
from raylm import Run
from raylm.storage import Place

RECIPE = "gpt-shakespeare"
LEARNING_RATES = [round(1e-4 * 10 ** (index / 5), 6) for index in range(16)]  # From 1e-4 to 0.1, five to a decade.
SPACE = {
    "recipe": RECIPE,
    "settings": {"train.steps": 200, "train.eval_every": 20, "train.eval_rows": 64, "cluster.workers": 0},
    "search": {"optim.lr": {"grid": LEARNING_RATES}},
}


class Result(NamedTuple):
    best_loss: float
    steps: int  # Summed over all trials.
    seconds: float  # Of the whole command.


def run(bench: Bench) -> None:
    (bench.folder / "space.yaml").write_text(yaml.safe_dump(SPACE))
    fill_cache(RECIPE, *bench.shakespeare().settings())

    variants = {
        "Full search": partial(_sweep, bench, early_stopping=False),
        "ASHA": partial(_sweep, bench, early_stopping=True),
    }
    results = alternate(variants, bench.repeats)

    for name, rounds in results.items():
        show(f"{name}: best loss", [result.best_loss for result in rounds], ".4f")
        show(f"{name}: seconds", [result.seconds for result in rounds])
    asha_steps = [result.steps for result in results["ASHA"]]
    full_steps = [result.steps for result in results["Full search"]]
    show_ratio("Fraction of the steps that ASHA trained", asha_steps, full_steps)


def _sweep(bench: Bench, round_number: int, *, early_stopping: bool) -> Result:
    folder = bench.folder / f"early-stopping-{early_stopping}-{round_number}"
    command = run_raylm(
        "sweep",
        bench.folder / "space.yaml",
        *bench.shakespeare().settings(),
        f"run.dir={folder}",
        f"sweep.early_stopping={early_stopping}",
        f"sweep.seed={round_number}",
    )
    with (folder / "trials.csv").open() as file:
        trials = list(csv.DictReader(file))  # The best trial comes first.
    steps = sum(_steps_trained(folder, trial) for trial in trials)
    return Result(best_loss=float(trials[0]["val/loss"]), steps=steps, seconds=command.seconds)


def _steps_trained(sweep_folder: Path, trial: dict[str, str]) -> int:
    """A stopped trial trains a little beyond the step at which it was scored. Its last checkpoint shows how far."""
    checkpoints = Run(Place.of(sweep_folder / trial["trial"])).checkpoints.all()
    checkpoint_steps = [checkpoint.step for checkpoint in checkpoints]
    return max([int(trial["steps"]), *checkpoint_steps])
