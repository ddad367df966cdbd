"""Writes samples of today's stored formats: `python -m tests.stored.write FOLDER`. Then copy them beside the old ones.

Stored files name the folder that they were written in, so choose one that tells nothing of your machine.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import raylm
from raylm import recipe
from raylm.jobs import Draft
from raylm.section import nest
from tests import support

PROMPT = "the cat"
SMALLER = {
    "gpt": {"width": 8, "heads": 2, "kv_heads": 1, "mlp_width": 8, "style": "modern", "dropout": 0},
    "moe": {"width": 8, "mlp_width": 8, "expert_width": 4, "kv_rank": 4, "plain_head_size": 4, "value_head_size": 4},
    "denoiser": {"width": 8, "layers": 1, "heads": 2},
    "rwkv7": {"width": 8, "head_size": 4},
    "srcn": {"columns": 4, "neurons": 4, "partners": 2, "width": 4, "mlp_width": 8},
}


def settings(family):
    return {
        "model": {"family": family} | support.MODELS[family] | SMALLER[family],
        "data": {"path": "corpus.jsonl", "tokenizer": "char", "seq_len": 16, "validation_fraction": 0.2},
        "train": {"steps": 6, "batch_size": 4, "log_every": 1, "eval_every": 2, "keep_checkpoints": 1},
        "optim": {"name": "muon" if family == "gpt" else "adamw", "lr": 0.01, "warmup": 0},
        "cluster": {"workers": 0},
        "train.sample_every": 0,
        "train.precision": "fp64" if family == "srcn" else "fp32",
    }


def main():
    support.write_jsonl("corpus.jsonl", support.sentences(30))
    expected = {}
    for family in support.FAMILIES:
        config = recipe.load(raylm.Config.checked(nest(recipe.parse([settings(family)]))), f"run.dir={family}")
        draft = Draft.of(config)
        job = draft.job(family, draft.prepare(map))
        job.run.open(job)
        support.work(job, stop_at=4)
        unbroken = raylm.pretrain(config, f"run.dir=unbroken/{family}")
        logits = raylm.load(family).logits(PROMPT)[-1, :8].tolist()
        expected[family] = {"logits": logits, "losses": support.column(unbroken)}
    shutil.copytree(job.dataset.path, "dataset")
    space = {"recipe": "gpt/config.yaml", "search": {"optim.lr": [0.001, 0.01]}, "sweep": {"trials": 1}}
    Path("space.yaml").write_text(json.dumps(space))
    raylm.sweep("space.yaml", "run.dir=sweep")
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    for unneeded in ("unbroken", "cache"):
        shutil.rmtree(unneeded)
    for unneeded in [*Path().rglob(".lock"), *Path().rglob("ray.log")]:
        unneeded.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main()
