"""Training seconds to nanoGPT's loss on Shakespeare; the loss in nanoGPT's time; and a corpus that was not tuned on."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Bench, alternate, execute, pretrain, show, show_ratio

LARGER = """
    model.width=96 model.layers=3 model.heads=3 model.mlp_width=256 train.batch_size=24
    optim.lr=0.004 optim.muon_lr_scale=5 optim.weight_decay=0.03 optim.momentum=0.9
""".split()  # noqa: SIM905
ON_A_GPU = """
    model.width=384 model.layers=6 model.heads=6 model.kv_heads=6 model.mlp_width=1536 model.rope_base=10000
    model.dropout=0.2 data.seq_len=256 train.batch_size=64 train.steps=1500 train.eval_every=250
    optim.lr=0.002 optim.weight_decay=0.1
""".split()  # noqa: SIM905


class Result(NamedTuple):
    loss: float
    train_seconds: float
    whole_seconds: float


def run(bench: Bench) -> None:
    shakespeare = bench.corpus("tinyshakespeare/train.txt"), bench.corpus("tinyshakespeare/val.txt")
    wikitext = bench.corpus("wikitext2/valid.txt.gz"), bench.corpus("wikitext2/test.txt.gz")
    budget = _contest(bench, "Shakespeare", shakespeare, bench.repeats)
    if bench.device == "cpu":
        pace = _ours(bench, "pace", shakespeare, *LARGER, "train.steps=60").train_seconds / 60
        result = _ours(bench, "long", shakespeare, *LARGER, f"train.steps={int(0.85 * budget / pace)}")
        print(f"Loss within the baseline's {budget:.0f} s: {result.loss:.3f}, after {result.train_seconds:.0f} s")
    _contest(bench, "WikiText-2", wikitext, 1)


def _contest(bench: Bench, name: str, files: tuple[Path, Path], seeds: int) -> float:
    def baseline(seed: int) -> Result:
        finished = execute("-m", "benchmarks.nanogpt", *files, bench.device, seed)
        return Result(**json.loads(finished.output), whole_seconds=finished.seconds)

    def ours(seed: int) -> Result:
        sizes = ON_A_GPU if bench.device == "cuda" else []
        return _ours(bench, f"{name}-{seed}", files, *sizes, f"train.seed={seed}", f"data.seed={seed}")

    results = alternate({"baseline": baseline, "raylm": ours}, seeds)
    for variant, rounds in results.items():
        losses, seconds, whole = zip(*rounds, strict=True)
        show(f"{name}, {variant}: loss (mean {statistics.mean(losses):.3f})", losses, ".3f")
        show(f"{name}, {variant}: training seconds (mean {statistics.mean(seconds):.3g})", seconds)
        show(f"{name}, {variant}: seconds of the whole command", whole)
    theirs, own = ([result.train_seconds for result in rounds] for rounds in results.values())
    show_ratio(f"{name}: times fewer training seconds", theirs, own)
    return statistics.median(theirs)


def _ours(bench: Bench, name: str, files: tuple[Path, Path], *settings: str) -> Result:
    places = f"data.path={files[0]}", f"data.validation_path={files[1]}"
    where = "cluster.workers=0", f"cluster.device={bench.device}"
    finished, report = pretrain(bench.folder / name, "gpt-shakespeare", *places, *where, *settings)
    loss = report["best"]["val_loss"] if bench.device == "cuda" else report["val"]["loss"]
    return Result(loss, report["train_seconds"], finished.seconds)
