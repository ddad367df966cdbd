"""Writes samples of today's stored formats: `python -m tests.stored.write FOLDER`. Then copy them beside the old ones.

Stored files name the folder that they were written in, so choose one that tells nothing of your machine.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import raylm
from raylm.drivers.jobs import JobBuilder
from raylm.settings import recipe
from raylm.settings.section import nest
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


# Runs that begin in other ways, by the arguments of `raylm pretrain` that begin them.
COMMANDS = {
    "mixture": [
        "gpt/config.yaml",
        "data.mixture.words.path=corpus.jsonl",
        "data.mixture.words.weight=3",
        "data.mixture.digits.path=digits.jsonl",
    ],
    "continued": ["gpt/config.yaml", "train.init_from=gpt", "data.path=digits.jsonl"],
    "own": ["gpt/config.yaml", "model.family=own_family.py:Own", "model.width=8", "data.path=corpus.jsonl"],
}


def write_run(config, name):
    """Writes a run that was stopped at step 4. Returns its logits, and the losses of the same run unbroken."""
    draft = JobBuilder.of(recipe.load(config, f"run.dir={name}"))
    job = draft.job(name, draft.prepare(map))
    job.run.open(job)
    support.work(job, stop_at=4)
    unbroken = raylm.pretrain(config, f"run.dir=unbroken/{name}")
    return {"logits": raylm.load(name).logits(PROMPT)[-1, :8].tolist(), "losses": support.column(unbroken)}


def write_families():
    support.write_jsonl("corpus.jsonl", support.sentences(30))
    expected = {}
    for family in support.FAMILIES:
        config = raylm.Config.checked(nest(recipe.parse([settings(family)])))
        expected[family] = write_run(config, family)
    shutil.copytree(raylm.prepare(config).path, "dataset")
    space = {"recipe": "gpt/config.yaml", "search": {"optim.lr": [0.001, 0.01]}, "sweep": {"trials": 1}}
    Path("space.yaml").write_text(json.dumps(space))
    raylm.sweep("space.yaml", "run.dir=sweep")
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def write_commands():
    support.write_jsonl("digits.jsonl", [f"{number} 0123456789 {number}" for number in range(20)])
    shutil.copy(Path(__file__).with_name("own_family.py"), ".")
    expected = {name: {"command": words} | write_run(recipe.load(*words), name) for name, words in COMMANDS.items()}
    Path("commands.json").write_text(json.dumps(expected, indent=1))


def tidy():
    for unneeded in ("unbroken", "cache"):
        shutil.rmtree(unneeded)
    for unneeded in [*Path().rglob(".lock"), *Path().rglob("ray.log")]:
        unneeded.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_families()
    write_commands()
    tidy()
