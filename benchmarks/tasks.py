"""Task scores and their speed, against lm-eval's own backend for transformers (`HFLM`).

- `agreement` scores distilgpt2 on each task file with both, and compares accuracies and log-likelihoods.
- `speed` times both on a part of ARC-Easy, on one thread. Loading the model is not timed.
- `lambada` scores GPT-2 on all of LAMBADA, for which there is a published result.
"""

import gzip
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# `datasets` reads this when it is imported. It would report even the loading of a local file to its makers.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("DISABLE_MULTIPROC", "1")

import lm_eval
import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import raylm
from benchmarks.measure import Bench, alternate, show, show_ratio
from raylm.results.lm_eval import RaylmLM

MODEL = "distilbert/distilgpt2"
LAMBADA_MODEL = "openai-community/gpt2"
PUBLISHED_LAMBADA = "accuracy 0.3256, perplexity 40.06"  # EleutherAI/lm-evaluation-harness, issue 2159.

AGREEMENT_ITEMS = 300  # The first of each file.
AGREEMENT_BATCH_SIZE = 8
SPEED_STRIDE = 3  # Every Nth item is timed. A part understates raylm, which batches contexts of equal length.
BATCH_SIZES = (2, 4, 8, 16, 32, 64)
TUNING_ITEMS = 32  # The backend's batch size is chosen on this many.

# These are lm-eval's own definitions of the tasks, with the field names of the files.
_CHOICES = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{context}}",
    "doc_to_choice": "{{choices}}",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
DEFINITIONS: dict[str, dict[str, Any]] = {
    "arc_easy": _CHOICES,
    "piqa": _CHOICES,
    "blimp_small": _CHOICES | {"doc_to_text": "", "doc_to_choice": "{{[good, bad]}}", "doc_to_target": 0},
    "lambada_openai": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' '+text.split(' ')[-1]}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
}

Backend = Callable[[list[Instance]], list[tuple[float, bool]]]


class Timed(NamedTuple):
    seconds: float
    cpu_seconds: float
    log_likelihoods: list[float]


def run(bench: Bench) -> None:
    agreement(bench)
    lambada(bench)
    speed(bench)


def agreement(bench: Bench) -> None:
    theirs = HFLM(MODEL, device="cpu", dtype="float32", batch_size=AGREEMENT_BATCH_SIZE)
    ours = raylm.load(MODEL, device="cpu")
    for name, definition in DEFINITIONS.items():
        file = _task_file(bench, name)
        data = {"data_files": {"test": str(file)}, "cache_dir": str(bench.folder / "datasets")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", **definition}
        output = lm_eval.simple_evaluate(
            theirs,
            tasks=[task],
            task_manager=TaskManager(include_defaults=False),
            limit=AGREEMENT_ITEMS,
            bootstrap_iters=0,
        )
        scores = _evaluate(MODEL, file, AGREEMENT_ITEMS)

        samples = output["samples"][name]
        expected = [value for sample in samples for value, _ in sample["filtered_resps"]]
        answers = ours.loglikelihood([pair for sample in samples for pair in sample["arguments"]])
        difference = np.abs(np.subtract(expected, [value for value, _ in answers])).max()
        print(f"{name}, {scores['items']:,} items: log-likelihoods differ by at most {difference:.1e}")
        for entry in definition["metric_list"]:
            metric = entry["metric"]
            print(f"  {metric}: raylm {scores[metric]:.4f}, lm-eval {output['results'][name][f'{metric},none']:.4f}")


def speed(bench: Bench) -> None:
    torch.set_num_threads(1)
    with gzip.open(_task_file(bench, "arc_easy"), "rt", encoding="utf-8") as file:
        items = [json.loads(line) for line in file][::SPEED_STRIDE]
    theirs = HFLM(MODEL, device="cpu", dtype="float32")

    def their_backend(batch_size: int, requests: list[Instance]) -> list[tuple[float, bool]]:
        theirs.batch_size_per_gpu = batch_size
        return theirs.loglikelihood(requests, disable_tqdm=True)

    our_backend = RaylmLM(MODEL, device="cpu").loglikelihood
    for backend in (our_backend, partial(their_backend, 1)):
        _time(backend, items[:1])  # A first call has costs of its own.

    # The backend sorts by length, so its batches of many items have little padding. A random few would have more.
    by_length = sorted(items, key=lambda item: len(item["context"]) + max(map(len, item["choices"])))
    typical = by_length[(len(items) - TUNING_ITEMS) // 2 :][:TUNING_ITEMS]
    tuning = {size: _time(partial(their_backend, size), typical).cpu_seconds for size in BATCH_SIZES}
    print("lm-eval's CPU seconds by batch size:", {size: round(seconds, 1) for size, seconds in tuning.items()})
    best_size = min(tuning, key=tuning.__getitem__)

    # Both sides batch better on many items at once. So raylm runs on each side of lm-eval's long turn.
    results = alternate(
        {
            "raylm before": lambda _: _time(our_backend, items),
            "lm-eval": lambda _: _time(partial(their_backend, best_size), items),
            "raylm after": lambda _: _time(our_backend, items),
        },
        bench.repeats,
    )
    for name, rounds in results.items():
        print(f"{name}: accuracy {_accuracy(items, rounds[0].log_likelihoods):.4f} on {len(items):,} items")
        show("  seconds", [timed.seconds for timed in rounds], ".0f")
        show("  CPU seconds", [timed.cpu_seconds for timed in rounds], ".0f")
    differences = np.subtract(results["raylm before"][0].log_likelihoods, results["lm-eval"][0].log_likelihoods)
    print(f"log-likelihoods differ by at most {np.abs(differences).max():.1e}")
    for unit in ("seconds", "cpu_seconds"):
        times = {name: [getattr(timed, unit) for timed in rounds] for name, rounds in results.items()}
        slower = list(map(max, times["raylm before"], times["raylm after"]))
        show_ratio(f"{unit}, lm-eval at batch size {best_size} over raylm's slower turn", times["lm-eval"], slower)


def lambada(bench: Bench) -> None:
    scores = _evaluate(LAMBADA_MODEL, _task_file(bench, "lambada_openai"))
    print(f"GPT-2 on {scores['items']:,} items: accuracy {scores['acc']:.4f}, perplexity {scores['perplexity']:.2f}")
    print(f"published: {PUBLISHED_LAMBADA}")


def _task_file(bench: Bench, name: str) -> Path:
    return bench.corpus(f"tasks/{name}.jsonl.gz")


def _evaluate(model: str, file: Path, limit: int | None = None) -> dict[str, Any]:
    settings = {"eval.tasks": file, "eval.limit": limit, "cluster.workers": 0, "cluster.device": "cpu"}
    (scores,) = raylm.evaluate(model, settings)["tasks"].values()
    return scores


def _time(backend: Backend, items: list[dict[str, Any]]) -> Timed:
    pairs = [(item["context"], f" {choice}") for item in items for choice in item["choices"]]
    requests = [Instance("loglikelihood", doc={}, arguments=pair, idx=0) for pair in pairs]
    start = time.perf_counter()
    cpu_start = time.process_time()
    answers = backend(requests)
    return Timed(time.perf_counter() - start, time.process_time() - cpu_start, [value for value, _ in answers])


def _accuracy(items: list[dict[str, Any]], log_likelihoods: list[float]) -> float:
    values = iter(log_likelihoods)
    picks = [np.argmax([next(values) for _ in item["choices"]]) for item in items]
    return float(np.mean([pick == item["answer"] for pick, item in zip(picks, items, strict=True)]))
