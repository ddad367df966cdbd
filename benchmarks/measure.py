"""What the benchmarks share: running variants in turn, timing commands, and printing figures.

The speed of a shared machine drifts. So a benchmark runs in rounds, in each of which every variant runs once, and a
ratio is only ever taken between two measurements of the same round.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

T = TypeVar("T")

MEMORY_SAMPLE_SECONDS = 0.5


class TextFiles(NamedTuple):
    """A corpus that is already split."""

    train: Path
    validation: Path

    def settings(self) -> list[str]:
        return [f"data.path={self.train}", f"data.validation_path={self.validation}"]


@dataclass(frozen=True)
class Bench:
    """The options of one benchmark."""

    folder: Path  # A temporary folder, which also holds raylm's cache.
    corpora: Path
    repeats: int  # The number of rounds.
    device: str

    def corpus(self, name: str) -> Path:
        path = self.corpora / name
        if not path.exists():
            sys.exit(f"{path} is missing. docs/performance.md says where it comes from.")
        return path

    def shakespeare(self) -> TextFiles:
        return TextFiles(self.corpus("tinyshakespeare/train.txt"), self.corpus("tinyshakespeare/val.txt"))


def alternate(variants: Mapping[str, Callable[[int], T]], rounds: int) -> dict[str, list[T]]:
    """Call every variant once in each round, with the round's number. Return each variant's results, by round."""
    results: dict[str, list[T]] = {name: [] for name in variants}
    for round_number in range(rounds):
        for name, variant in variants.items():
            results[name].append(variant(round_number))
    return results


def show(label: str, values: Sequence[float], format_spec: str = ".3g") -> None:
    """Print the median of the values, followed by their range if there are several."""
    text = f"{statistics.median(values):{format_spec}}"
    if len(values) > 1:
        text += f" ({min(values):{format_spec}} to {max(values):{format_spec}})"
    print(f"{label}: {text}", flush=True)


def show_ratio(label: str, numerators: Sequence[float], denominators: Sequence[float]) -> None:
    """Divide round by round, and print the median and the range of the ratios."""
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    show(label, ratios, ".2f")


class FinishedCommand(NamedTuple):
    started_at: float  # By the wall clock, so that it can be compared with times from other processes.
    seconds: float
    peak_bytes: int  # Zero unless the memory was measured.
    output: str


def run_python(*arguments: object, measure_memory: bool = False) -> FinishedCommand:
    """Run Python with these arguments in a new process. If it fails, end the benchmark with its error output."""
    words = [str(argument) for argument in arguments]
    timeout = MEMORY_SAMPLE_SECONDS if measure_memory else None
    peak_bytes = 0
    started_at = time.time()
    with subprocess.Popen(
        [sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        while True:
            try:
                output, errors = process.communicate(timeout=timeout)
                break
            except subprocess.TimeoutExpired:
                peak_bytes = max(peak_bytes, _unshared_bytes(process.pid))
    if process.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{errors}")
    seconds = time.time() - started_at
    return FinishedCommand(started_at=started_at, seconds=seconds, peak_bytes=peak_bytes, output=output)


def _unshared_bytes(pid: int) -> int:
    """Return the resident memory that a process and its descendants do not share, or zero if one has just ended."""
    try:
        parent = psutil.Process(pid)
        usages = [process.memory_info() for process in [parent, *parent.children(recursive=True)]]
    except psutil.Error:
        return 0
    return sum(usage.rss - usage.shared for usage in usages)


def run_raylm(*arguments: object, measure_memory: bool = False) -> FinishedCommand:
    return run_python("-m", "raylm", *arguments, measure_memory=measure_memory)


def fill_cache(*settings: str) -> None:
    """Prepare the data without Ray, so that the commands that are timed afterwards find it in the cache."""
    run_raylm("prepare", *settings, "cluster.workers=0")


def pretrain(run_folder: Path, *settings: str) -> tuple[FinishedCommand, dict[str, Any]]:
    """Time the whole `raylm pretrain` command. Return it with the run's report."""
    command = run_raylm("pretrain", *settings, f"run.dir={run_folder}")
    report = json.loads((run_folder / "report.json").read_text())
    return command, report


def read_metrics(run_folder: Path) -> list[dict[str, Any]]:
    lines = (run_folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
