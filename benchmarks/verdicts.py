"""How often `raylm compare` names a winner between copies of one model, and how often it finds a true difference.

It trains one small model on many seeds. Each simulated comparison then deals those real runs out to its candidates.
"""

import statistics
from collections.abc import Sequence

import numpy as np

import raylm
from benchmarks.measure import Bench
from raylm.results.comparison.analysis import analyse
from raylm.results.comparison.records import Evidence, ScoredRun
from raylm.results.comparison.verdicts import Verdict

RUNS = 24
DRAWS = 2000
FIRST_DRAWS = 40
SETTINGS = [
    "model.width=32",
    "data.tokenizer=char",
    "train.steps=150",
    "train.sample_every=0",
    "cluster.workers=0",
]


def run(bench: Bench) -> None:
    scores = [_train(bench, seed) for seed in range(RUNS)]
    deviation = statistics.stdev(scores)
    print(f"{RUNS} runs: {statistics.fmean(scores):.4f} bits per byte, with a standard deviation of {deviation:.4f}")

    generator = np.random.default_rng(0)
    for copies, seeds in ((2, 3), (2, 5), (5, 3)):
        draws = [_compare(scores, [0.0] * copies, seeds, generator) for _ in range(DRAWS)]
        has_winner = [any(verdict.winner for verdict in verdicts) for verdicts in draws]
        print(
            f"{copies} copies, {seeds} seeds: a winner in {sum(has_winner[:FIRST_DRAWS])} of the first {FIRST_DRAWS} "
            f"comparisons, and in {statistics.fmean(has_winner):.1%} of {DRAWS:,}"
        )
    for gap in (2, 5):
        for seeds in (3, 5, 10):
            draws = [_compare(scores, [0.0, gap * deviation], seeds, generator) for _ in range(DRAWS)]
            found = statistics.fmean(verdict.winner == "0" for (verdict,) in draws)
            print(f"a gap of {gap} standard deviations, {seeds} seeds: found in {found:.0%}")


def _train(bench: Bench, seed: int) -> float:
    seeds = [f"train.seed={seed}", f"data.seed={seed}"]
    with raylm.quiet():
        trained = raylm.pretrain(
            "gpt-tiny", *SETTINGS, *bench.shakespeare().settings(), *seeds, f"run.dir={bench.folder}/seed-{seed}"
        )
    return trained.report["val"]["bits_per_byte"]


def _compare(
    scores: Sequence[float], handicaps: Sequence[float], seeds: int, generator: np.random.Generator
) -> list[Verdict]:
    """Give each candidate runs of its own, and add its handicap to their scores."""
    dealt = generator.choice(scores, size=(len(handicaps), seeds), replace=False)
    names = [str(number) for number in range(len(handicaps))]
    alike = {"budget": 1.0, "flops": 1.0, "seconds": 1.0, "parameters": 1, "tokens": 1, "lr": 1.0}
    runs = [
        ScoredRun(candidate=name, seed=seed, bits_per_byte=float(score + handicap), **alike)
        for name, handicap, own_scores in zip(names, handicaps, dealt, strict=True)
        for seed, score in enumerate(own_scores)
    ]
    return analyse(Evidence(candidates=names, runs=runs)).verdicts
