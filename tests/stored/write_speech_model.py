"""Writes two models of speech: `python -m tests.stored.write_speech_model FOLDER RELEASE`.

RELEASE is a checkout of release 0.1.0, which trains `first-stage` on bare token ids. `model` is its second stage.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import raylm

SPEECH = {"one": [3, 515, 1027, 1043, 4, 516, 1028, 1044], "two": [7, 519, 1031, 1047]}
SHARED = ["data.path=speech.jsonl", "data.seq_len=32", "data.validation_fraction=0", "data.cache_dir=cache"]
SHARED += ["train.batch_size=2", "train.sample_every=0", "cluster.workers=0"]
FIRST_STAGE = ["rwkv7-tiny", "model.width=8", "model.layers=1", "model.head_size=4", "train.steps=20"]
FIRST_STAGE += ["data.tokenizer=none", "data.vocab_size=1105", "data.field=audio_token"]


def write_sample(release):
    records = [{"audio_token": ids, "text": text, "speaker": "ann"} for text, ids in SPEECH.items()]
    Path("speech.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    command = [sys.executable, "-m", "raylm", "pretrain", *FIRST_STAGE, *SHARED, "run.dir=first"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": release}, check=True)
    shutil.copytree("first/best", "first-stage")

    second_stage = ["train.init_from=first-stage", "data.prompt_field=[speaker,text]", "train.steps=300"]
    run = raylm.pretrain("rwkv7-speech", *SHARED, *second_stage, "optim.lr=0.02", "run.dir=second")
    shutil.copytree(run.best, "model")
    for file in Path().glob("*/provenance.json"):
        file.write_text(file.read_text().replace(os.getcwd(), "/example"))
    for folder in ("first", "second", "cache"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_sample(release=sys.argv[2])
