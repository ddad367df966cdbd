"""Measures how much `gpt-speedrun` learns from the same tokens as the plain modern style, and what each part adds.

The validation losses do not depend on the machine's speed, so two runs go on at once. The steps are timed apart.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from benchmarks.measure import Bench, alternate, fill_cache, pretrain, show, show_ratio
from raylm.models.blueprint import Blueprint
from raylm.settings import recipe
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup
from raylm.training.speed import WARMUP_STEPS, RandomSteps
from raylm.vocabulary import Vocabulary

SETTINGS = ["gpt-speedrun", "cluster.workers=0", "cluster.threads=1", "train.eval_every=0", "train.sample_every=0"]
WITHOUT = {
    "value embeddings": "model.value_embeddings=false",
    "residual weights": "model.residual_weights=false",
    "token shift": "model.token_shift=false",
    "bigram embedding": "model.bigram_rows=null",
}
MODERN = list(WITHOUT.values())
TIMED_STEPS = 30


def run(bench: Bench) -> None:
    time_steps()
    speeches = f"data.path={bench.corpus('sotu/sotu.jsonl.gz')}"
    stories = f"data.path={bench.corpus('tinystories/stories.jsonl.gz')}"
    poems = f"data.path={bench.corpus('chinese/song_ci.jsonl.gz')}"
    variants = {
        "State of the Union, modern": ([speeches, *MODERN], bench.repeats),
        "State of the Union, gpt-speedrun": ([speeches], bench.repeats),
        "Song poems, modern": ([poems, *MODERN], 1),
        "Song poems, gpt-speedrun": ([poems], 1),
        "TinyStories, modern": ([stories, *MODERN], 1),
        "TinyStories, gpt-speedrun": ([stories], 1),
    }
    variants |= {f"State of the Union, without {part}": ([speeches, setting], 1) for part, setting in WITHOUT.items()}
    for corpus in (speeches, poems, stories):
        fill_cache(*SETTINGS, corpus)

    with ThreadPoolExecutor(2) as pool:
        losses = {
            label: [pool.submit(_loss, bench, label, settings, seed) for seed in range(seeds)]
            for label, (settings, seeds) in variants.items()
        }
        for label, futures in losses.items():
            values = [future.result() for future in futures]
            by_seed = ", ".join(f"{value:.3f}" for value in values)
            print(f"{label}: mean validation loss {statistics.mean(values):.3f} ({by_seed})", flush=True)


def _loss(bench: Bench, label: str, settings: list[str], seed: int) -> float:
    _, report = pretrain(bench.folder / f"{label} {seed}", *SETTINGS, *settings, f"train.seed={seed}")
    return report["val"]["loss"]


def time_steps() -> None:
    with hardware.torch_settings(torch.device("cpu"), threads=1):
        variants = {"modern": partial(_seconds, _steps(*MODERN)), "gpt-speedrun": partial(_seconds, _steps())}
        alternate(variants, WARMUP_STEPS)
        seconds = alternate(variants, TIMED_STEPS)
    show("A step of modern, seconds", seconds["modern"])
    show_ratio("A step of gpt-speedrun against that", seconds["gpt-speedrun"], seconds["modern"])


def _steps(*settings: str) -> RandomSteps:
    config = recipe.load(*SETTINGS, *settings)
    vocabulary = Vocabulary(config.data.bpe_size, end_id=config.data.bpe_size - 1)
    return RandomSteps(config, Blueprint(config.model, vocabulary, config.data.seq_len), ProcessGroup())


def _seconds(steps: RandomSteps, round_number: int) -> float:
    start = time.perf_counter()
    steps.step()
    return time.perf_counter() - start
