"""The command line of the benchmarks."""

import importlib
import os
import platform
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.measure import Bench

# Each is a module of this package with a function `run(bench)`.
NAMES = [
    "counts",
    "peer",
    "speedrun",
    "time_to_loss",
    "throughput",
    "overhead",
    "preparation",
    "tokenizing",
    "encoding",
    "early_stopping",
    "comparing",
    "verdicts",
    "scaling",
    "drill",
    "status",
    "stores",
    "outage",
    "sharding",
    "cluster_drill",
    "tasks",
    "speech",
]


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(NAMES)}. By default all.")] = None,
    corpora: Annotated[Path, typer.Option(help="The folder of corpora; see docs/performance.md.")] = Path("corpora"),
    repeats: Annotated[int, typer.Option(min=1, help="Rounds, in each of which every variant runs once.")] = 3,
    device: Annotated[str, typer.Option(help="cpu, or cuda for peer, throughput and time_to_loss.")] = "cpu",
) -> None:
    """Measure raylm beside its baselines. Each figure is the median over the rounds, followed by the range."""
    names = names or NAMES
    unknown = [name for name in names if name not in NAMES]
    if unknown:
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(NAMES)}")

    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, device {device}")
    for name in names:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="raylm-bench-") as folder:
            os.environ["RAYLM_STORAGE"] = folder  # Each benchmark starts with an empty cache.
            bench = Bench(folder=Path(folder), corpora=corpora.absolute(), repeats=repeats, device=device)
            # A benchmark is imported only when it runs, because some need torch or transformers.
            importlib.import_module(f"benchmarks.{name}").run(bench)


if __name__ == "__main__":
    typer.run(main)
