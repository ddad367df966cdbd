"""Writes a data set with prompts, and a model trained on it: `python -m tests.stored.write_examples FOLDER`."""

import json
import os
import shutil
import sys
from pathlib import Path

import raylm

RECIPE = """\
model: {family: gpt, style: llama, width: 16, layers: 1, heads: 2, mlp_width: 32}
data:
  mixture:
    chats: {path: chats.jsonl}
    pairs: {path: pairs.jsonl, prompt_field: q, field: a}
  tokenizer: char
  seq_len: 32
  validation_fraction: 0
  cache_dir: cache
train: {steps: 600, batch_size: 12, sample_every: 0}
optim: {lr: 0.01}
cluster: {workers: 0}
"""


def write_sample():
    with open("pairs.jsonl", "w") as pairs, open("chats.jsonl", "w") as chats:
        for number in range(6):
            print(json.dumps({"q": f"Say {number}:", "a": f" {number}"}), file=pairs)
            messages = [{"role": "user", "content": f"Say {number}"}, {"role": "assistant", "content": str(number)}]
            print(json.dumps({"messages": messages}), file=chats)
    Path("recipe.yaml").write_text(RECIPE)

    shutil.copytree(raylm.prepare("recipe.yaml").path, "dataset", ignore=shutil.ignore_patterns(".*", "lock*"))
    run = raylm.pretrain("recipe.yaml", "run.dir=run")
    shutil.copytree(run.best, "model")
    answer = raylm.load("model").chat("Say 1", temperature=0, max_tokens=8)
    Path("expected.json").write_text(json.dumps({"answer": answer}))
    for file in (Path("dataset/manifest.json"), Path("model/provenance.json")):
        file.write_text(file.read_text().replace(os.getcwd(), "/example"))
    shutil.rmtree("run")
    shutil.rmtree("cache")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_sample()
