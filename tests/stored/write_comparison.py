"""Writes a sample of a comparison's folder: `python -m tests.stored.write_comparison FOLDER`.

The weights and the drawings are left out, since other samples cover the former and the latter are always drawn anew.
"""

import os
import shutil
import sys
from pathlib import Path

import yaml

import raylm
from tests.support import sentences, write_jsonl
from tests.without_tune import in_process_tune

RECIPE = {
    "model": {"family": "gpt", "width": 16, "layers": 1, "heads": 2},
    "data": {"path": "corpus.jsonl", "tokenizer": "byte", "seq_len": 16, "validation_fraction": 0.1},
    "train": {"batch_size": 5},
}
STUDY = {
    "candidates": {"small": "recipe.yaml"},
    "compare": {"flops": 2e7, "seeds": 1, "lr_trials": 1, "lr_extensions": 0},
}

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_jsonl("corpus.jsonl", sentences(40))
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    with in_process_tune():
        raylm.compare("study.yaml", "run.dir=comparison")

    shutil.rmtree("cache")
    for name in ("checkpoints", "best", "final"):
        for folder in Path("comparison").glob(f"*/{name}"):
            shutil.rmtree(folder)
    for name in ("figure.*", "report.html", ".written.json", "**/.lock"):
        for file in Path("comparison").glob(name):
            file.unlink()
    for file in Path("comparison").rglob("*"):
        if file.is_file():
            file.write_text(file.read_text().replace(os.getcwd(), "/example"))
