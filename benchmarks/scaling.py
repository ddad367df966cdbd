"""`fit_scaling` on Chinchilla's runs, and how often its intervals hold the truth on simulated ladders."""

import time

import numpy as np
import pandas as pd

import raylm
from benchmarks.measure import Bench, show
from raylm.results.scaling import COEFFICIENTS, COLUMNS, predict

TRUTH = np.array([30, 60, 1.2, 0.34, 0.30])
NOISE = 0.003  # The standard deviation of log loss between seeds.
SHARED_NOISE = 0.8  # The fraction of that variance which the branches of a trunk have in common.
BUDGETS = (1e13, 4e13, 1.6e14)
LADDERS = 100


def run(bench: Bench) -> None:
    points = pd.read_csv(bench.corpus("scaling/chinchilla_points.csv"))
    seconds = []
    for _ in range(bench.repeats):
        start = time.process_time()
        law = raylm.fit_scaling(points[points["excluded"] == 0])
        seconds.append(time.process_time() - start)
    print(law)
    show("CPU seconds", seconds, ".2f")

    generator = np.random.default_rng(0)
    for sizes, seeds in ((4, 3), (6, 5)):
        ladders = [_ladder(sizes, seeds, generator) for _ in range(LADDERS)]
        for label, run_column in (("whole runs", "trunk"), ("single rows", None)):
            laws = [raylm.fit_scaling(ladder, run_column=run_column) for ladder in ladders]
            coverage = np.mean([_holds_truth(law) for law in laws], axis=0)
            shares = ", ".join(f"{name} {share:.0%}" for name, share in zip(COEFFICIENTS, coverage, strict=True))
            print(f"{sizes} sizes, {seeds} seeds, resampling {label}: {shares}", flush=True)


def _ladder(sizes: int, seeds: int, generator: np.random.Generator) -> pd.DataFrame:
    rows = []
    for parameters in np.geomspace(1e5, 1.5e6, sizes):
        for seed in range(seeds):
            trunk_luck = SHARED_NOISE**0.5 * generator.normal()
            for budget in BUDGETS:
                tokens = budget / (6 * parameters)
                luck = trunk_luck + (1 - SHARED_NOISE) ** 0.5 * generator.normal()
                loss = predict(TRUTH, parameters, tokens) * np.exp(NOISE * luck)
                rows.append((parameters, tokens, loss, f"{parameters}-{seed}"))
    return pd.DataFrame(rows, columns=[*COLUMNS, "trunk"])


def _holds_truth(law: raylm.ScalingLaw) -> list[bool]:
    return [low <= value <= high for value, (low, high) in zip(TRUTH, law.intervals.values(), strict=True)]
