"""Compares the recipe `gpt-shakespeare` with nanoGPT's recipe, which was not tuned for time.

It measures the seconds of training that each takes for about the same loss on Shakespeare, and the loss that a larger
model reaches in the baseline's time. It then repeats the comparison on WikiText-2, on which neither was tuned.
"""

import json
import statistics
from typing import NamedTuple

from benchmarks.measure import Bench, TextFiles, alternate, pretrain, run_python, show, show_ratio

# The model that is given the baseline's training time on a CPU.
LARGER_MODEL = [
    "model.width=96",
    "model.layers=3",
    "model.heads=3",
    "model.mlp_width=256",
    "train.batch_size=24",
    "optim.lr=0.004",
    "optim.muon_lr_scale=5",
    "optim.weight_decay=0.03",
    "optim.momentum=0.9",
]
CALIBRATION_STEPS = 60  # A short run of that model measures its seconds per step.
BUDGET_FRACTION = 0.85  # It is planned to use only this much of the time, because the machine's speed drifts.

# On a GPU, raylm's model has the sizes of nanoGPT's GPU recipe.
GPU_MODEL = [
    "model.width=384",
    "model.layers=6",
    "model.heads=6",
    "model.kv_heads=6",
    "model.mlp_width=1536",
    "model.rope_base=10000",
    "model.dropout=0.2",
    "data.seq_len=256",
    "train.batch_size=64",
    "train.steps=1500",
    "train.eval_every=250",
    "optim.lr=0.002",
    "optim.weight_decay=0.1",
]


class Result(NamedTuple):
    loss: float
    train_seconds: float
    command_seconds: float


def run(bench: Bench) -> None:
    shakespeare = bench.shakespeare()
    wikitext = TextFiles(bench.corpus("wikitext2/valid.txt.gz"), bench.corpus("wikitext2/test.txt.gz"))

    baseline_seconds = _compare(bench, "Shakespeare", shakespeare, seeds=bench.repeats)
    if bench.device == "cpu":
        _show_loss_within(bench, shakespeare, baseline_seconds)
    _compare(bench, "WikiText-2", wikitext, seeds=1)


def _compare(bench: Bench, corpus_name: str, files: TextFiles, seeds: int) -> float:
    """Train both recipes once for each seed, and print the results. Return the baseline's median training seconds."""

    def train_baseline(seed: int) -> Result:
        command = run_python("-m", "benchmarks.nanogpt", files.train, files.validation, bench.device, seed)
        output = json.loads(command.output)
        return Result(loss=output["loss"], train_seconds=output["train_seconds"], command_seconds=command.seconds)

    def train_raylm(seed: int) -> Result:
        sizes = GPU_MODEL if bench.device == "cuda" else []
        return _train(bench, f"{corpus_name}-{seed}", files, *sizes, f"train.seed={seed}", f"data.seed={seed}")

    results = alternate({"baseline": train_baseline, "raylm": train_raylm}, seeds)

    train_seconds = {}
    for variant, rounds in results.items():
        label = f"{corpus_name}, {variant}"
        losses = [result.loss for result in rounds]
        seconds = [result.train_seconds for result in rounds]
        show(f"{label}: loss (mean {statistics.mean(losses):.3f})", losses, ".3f")
        show(f"{label}: training seconds (mean {statistics.mean(seconds):.3g})", seconds)
        show(f"{label}: seconds of the whole command", [result.command_seconds for result in rounds])
        train_seconds[variant] = seconds
    show_ratio(f"{corpus_name}: speed-up in training", train_seconds["baseline"], train_seconds["raylm"])
    return statistics.median(train_seconds["baseline"])


def _show_loss_within(bench: Bench, files: TextFiles, budget_seconds: float) -> None:
    calibration = _train(bench, "calibration", files, *LARGER_MODEL, f"train.steps={CALIBRATION_STEPS}")
    seconds_per_step = calibration.train_seconds / CALIBRATION_STEPS
    steps = int(BUDGET_FRACTION * budget_seconds / seconds_per_step)
    result = _train(bench, "larger", files, *LARGER_MODEL, f"train.steps={steps}")
    print(f"Loss within the baseline's {budget_seconds:.0f} s: {result.loss:.3f}, after {result.train_seconds:.0f} s")


def _train(bench: Bench, run_name: str, files: TextFiles, *settings: str) -> Result:
    command, report = pretrain(
        bench.folder / run_name,
        "gpt-shakespeare",
        *files.settings(),
        "cluster.workers=0",
        f"cluster.device={bench.device}",
        *settings,
    )
    # As in the baseline, the GPU recipe's result is its best loss, and the CPU recipe's is its last.
    loss = report["best"]["val_loss"] if bench.device == "cuda" else report["val"]["loss"]
    return Result(loss=loss, train_seconds=report["train_seconds"], command_seconds=command.seconds)
