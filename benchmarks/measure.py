"""Measuring side by side. A shared machine drifts, so only ratios within one round count."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

T = TypeVar("T")


@dataclass(frozen=True)
class Bench:
    folder: Path
    corpora: Path
    repeats: int
    device: str

    def corpus(self, name: str) -> Path:
        if not (self.corpora / name).exists():
            sys.exit(f"{self.corpora / name} is missing. docs/performance.md says where it comes from.")
        return self.corpora / name


def alternate(variants: Mapping[str, Callable[[int], T]], rounds: int) -> dict[str, list[T]]:
    """Each variant is called with the round's number."""
    results: dict[str, list[T]] = {name: [] for name in variants}
    for number in range(rounds):
        for name, variant in variants.items():
            results[name].append(variant(number))
    return results


def spread(values: Sequence[float], form: str = ".3g") -> str:
    median = f"{statistics.median(values):{form}}"
    return f"{median} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else median


def show(label: str, values: Sequence[float], form: str = ".3g") -> None:
    print(f"{label}: {spread(values, form)}", flush=True)


def show_ratio(label: str, over: Sequence[float], under: Sequence[float]) -> None:
    show(label, [one / other for one, other in zip(over, under, strict=True)], ".2f")


class Finished(NamedTuple):
    began: float  # By the wall clock, which other processes share.
    seconds: float
    peak_bytes: int
    output: str


def execute(*words: object, weigh: bool = False) -> Finished:
    """Run Python with these arguments. `weigh` samples the memory that it and all its children do not share."""
    began, peak = time.time(), 0
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=pipe, stderr=pipe, text=True) as process:
        while True:
            with suppress(subprocess.TimeoutExpired):
                output, errors = process.communicate(timeout=0.5 if weigh else None)
                break
            with suppress(psutil.Error):
                family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                peak = max(peak, sum(memory.rss - memory.shared for memory in (it.memory_info() for it in family)))
    if process.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{errors}")
    return Finished(began, time.time() - began, peak, output)


def pretrain(folder: Path, *settings: str) -> tuple[Finished, dict[str, Any]]:
    """The whole command, and its report."""
    finished = execute("-m", "raylm", "pretrain", *settings, f"run.dir={folder}")
    return finished, json.loads((folder / "report.json").read_text())
