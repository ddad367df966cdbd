"""Times distilgpt2 on ARC-Easy, in `Model.loglikelihood` and in lm-eval's transformers backend, and compares scores.

Both get the same pairs of texts, so tokenizing counts and loading does not. lm-eval's batch size is the one that is
fastest on a part of the questions. It needs the extra `bench`.
"""

import gzip
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import raylm
from benchmarks.measure import Bench, alternate, show, show_ratio

MODEL = "distilbert/distilgpt2"
BATCH_SIZES = {"cpu": (1, 4, 16, 64), "cuda": (32, 128, 512)}
TUNING_STRIDE = 4  # The batch size is chosen on every fourth question.

Pairs = list[tuple[str, str]]
Scores = list[tuple[float, bool]]


class Timed(NamedTuple):
    seconds: float
    cpu_seconds: float
    scores: Scores


def run(bench: Bench, stride: int = 1) -> None:
    """With a `stride`, only every Nth question is scored."""
    with gzip.open(bench.corpus("tasks/arc_easy.jsonl.gz"), "rt") as file:
        questions = [json.loads(line) for line in file][::stride]
    pairs = _pairs(questions)
    print(f"{len(questions):,} questions, {len(pairs):,} choices, {torch.get_num_threads()} threads")

    ours = raylm.load(MODEL, bench.device).loglikelihood
    backend = HFLM(MODEL, device=bench.device, dtype="float32")
    ours(pairs[:8])  # The first calls page in the weights.
    _score_in_lm_eval(backend, 1, pairs[:8])
    theirs = partial(_score_in_lm_eval, backend, _best_batch_size(backend, questions, bench.device))

    variants = {"raylm": lambda _: _timed(ours, pairs), "lm-eval": lambda _: _timed(theirs, pairs)}
    results = alternate(variants, bench.repeats)
    for name, rounds in results.items():
        show(f"{name}, seconds", [timed.seconds for timed in rounds], ".1f")
        show(f"{name}, CPU seconds", [timed.cpu_seconds for timed in rounds], ".1f")
        print(f"{name}, accuracy: {_accuracy(questions, rounds[0].scores):.4f}")
    for label, clock in (("seconds", "seconds"), ("CPU seconds", "cpu_seconds")):
        by_name = {name: [getattr(timed, clock) for timed in rounds] for name, rounds in results.items()}
        show_ratio(f"times fewer {label}", by_name["lm-eval"], by_name["raylm"])

    differences = np.abs(np.array(results["raylm"][0].scores) - np.array(results["lm-eval"][0].scores))
    print(f"largest difference of log-likelihoods: {differences[:, 0].max():.1e}")
    print(f"choices that only one of them finds greedy: {differences[:, 1].sum():.0f}")


def _pairs(questions: list[dict[str, Any]]) -> Pairs:
    return [(question["context"], f" {choice}") for question in questions for choice in question["choices"]]


def _score_in_lm_eval(backend: HFLM, batch_size: int, pairs: Pairs) -> Scores:
    backend.batch_size_per_gpu = batch_size
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    return backend.loglikelihood(requests, disable_tqdm=True)


def _best_batch_size(backend: HFLM, questions: list[dict[str, Any]], device: str) -> int:
    pairs = _pairs(questions[::TUNING_STRIDE])
    costs = {}
    for batch_size in BATCH_SIZES[device]:
        timed = _timed(partial(_score_in_lm_eval, backend, batch_size), pairs)
        # On one thread, CPU time is the time that the work takes without other programs in its way.
        costs[batch_size] = timed.cpu_seconds if device == "cpu" and torch.get_num_threads() == 1 else timed.seconds
        print(f"lm-eval at batch size {batch_size}, on {len(pairs):,} choices: {costs[batch_size]:.1f} s", flush=True)
    return min(costs, key=costs.__getitem__)


def _timed(score: Callable[[Pairs], Scores], pairs: Pairs) -> Timed:
    start = time.perf_counter()
    cpu_start = time.process_time()
    scores = score(pairs)
    return Timed(time.perf_counter() - start, time.process_time() - cpu_start, scores)


def _accuracy(questions: list[dict[str, Any]], scores: Scores) -> float:
    remaining = iter(scores)
    correct = 0
    for question in questions:
        log_likelihoods = [next(remaining)[0] for _ in question["choices"]]
        correct += np.argmax(log_likelihoods) == question["answer"]
    return correct / len(questions)
