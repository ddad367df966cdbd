"""Writes samples of checkpoints in parts: `python -m tests.stored.write_parts FOLDER`.

Each is a run that was stopped at step 4 on two workers. The data set is the one of the first samples.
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

KINDS = {"gpt": "fsdp", "srcn": "ddp"}


def write_runs(workshop):
    first_samples = support.ROOT / "tests/stored/v1"
    shutil.copytree(first_samples / "dataset", "dataset")
    expected = {}
    for family, kind in KINDS.items():
        changes = {"data.path": "dataset", "data.cache_dir": "cache", "train.parallel": kind}
        shutil.copy(first_samples / family / "config.yaml", "recipe.yaml")
        builder = JobBuilder.of(recipe.load("recipe.yaml", changes, f"run.dir={family}"))
        workshop.train_job(builder.job(family, builder.prepare(map)), workers=2, stop_at=4)
        unbroken = raylm.pretrain("recipe.yaml", changes, f"run.dir={workshop.folder / family}")
        logits = raylm.load(family).logits(PROMPT)[-1, :8].tolist()
        expected[family] = {"logits": logits, "losses": support.column(unbroken)}
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    Path("recipe.yaml").unlink()
    shutil.rmtree("dataset")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    Path("scratch").mkdir()
    shop = support.Workshop(Path("scratch").absolute())
    write_runs(shop)
    shop.close()
    shutil.rmtree("scratch")
