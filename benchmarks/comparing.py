"""Times a whole comparison of three candidates, and finds how much of that time is spent in training steps."""

import json
from pathlib import Path

from benchmarks.measure import Bench, run_raylm, show

BUDGETS = "[1.5e11,4.5e11]"
CONCURRENCY = 2
MODEL = """
from torch import nn


class Net(nn.Module):
    def __init__(self, vocab_size, width=64):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids):
        hidden, _ = self.gru(self.embedding(ids))
        return self.head(hidden)
"""


def run(bench: Bench) -> None:
    """Each round starts from nothing, so its time includes preparing the data, starting Ray and drawing the figure."""
    (bench.folder / "mine.py").write_text(MODEL)
    seconds = []
    percentages = []
    for round_number in range(bench.repeats):
        folder = bench.folder / f"comparison-{round_number}"
        command = run_raylm(
            "compare",
            "gpt-tiny",
            "rwkv7-tiny",
            f"{bench.folder}/mine.py:Net",
            f"data.path={bench.corpus('tinyshakespeare')}",
            f"data.cache_dir={bench.folder}/cache-{round_number}",
            f"compare.flops={BUDGETS}",
            f"compare.concurrency={CONCURRENCY}",
            f"run.dir={folder}",
        )
        step_seconds = _seconds_in_steps(folder)
        print(f"{command.output}{len(step_seconds)} runs, {sum(step_seconds):.0f} s in steps", flush=True)
        seconds.append(command.seconds)
        percentages.append(100 * sum(step_seconds) / (CONCURRENCY * command.seconds))

    show("Seconds for the whole command", seconds, ".0f")
    show(f"Percent of that time, on {CONCURRENCY} cores, in training steps", percentages, ".1f")


def _seconds_in_steps(folder: Path) -> list[float]:
    """Steps that a branch took over count once, and those of a run that diverged not at all."""
    trials = json.loads((folder / "comparison.json").read_text())["trials"]
    return [trial["own_seconds"] for trial in trials.values()]
