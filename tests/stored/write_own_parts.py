"""Writes a sample of a run with a user's parts: `python -m tests.stored.write_own_parts FOLDER`.

The run is stopped at step 4. It also keeps an average of its weights, and its mixer leaks, so it has those files too.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import raylm
from raylm.drivers.jobs import JobBuilder
from raylm.settings import recipe
from tests import support
from tests.stored.write import PROMPT

SOURCE = """from torch import nn


class LookingAhead(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, x):
        return super().forward(x.roll(-1, dims=1))


class Dense(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
"""
COMMAND = ["gpt-tiny", "model.mixer=parts.py:LookingAhead", "model.mlp=parts.py:Dense", "model.width=8"]
COMMAND += ["model.layers=1", "model.heads=2", "data.path=dataset", "data.seq_len=16", "data.cache_dir=cache"]
COMMAND += ["optim.average=0.5", "train.steps=6", "train.batch_size=4", "train.log_every=1", "train.eval_every=2"]
COMMAND += ["train.sample_every=0", "cluster.workers=0"]


def write_sample():
    shutil.copytree(support.ROOT / "tests/stored/v1/dataset", "dataset")
    Path("parts.py").write_text(SOURCE)
    builder = JobBuilder.of(recipe.load(*COMMAND, "run.dir=run"))
    job = builder.job("gpt-tiny", builder.prepare(map))
    job.run.open(job)
    support.work(job, stop_at=4)

    unbroken = raylm.pretrain(*COMMAND, "run.dir=unbroken")
    expected = {
        "command": COMMAND,
        "logits": raylm.load("run").logits(PROMPT)[-1, :8].tolist(),
        "losses": support.column(unbroken),
        "averaged losses": support.column(unbroken, "average/val/loss"),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    for folder in ("dataset", "unbroken", "cache"):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_sample()
