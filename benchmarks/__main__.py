import importlib
import os
import platform
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.measure import Bench

NAMES = ["time_to_loss", "throughput", "overhead", "preparation", "early_stopping", "drill"]


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(NAMES)}. By default all.")] = None,
    corpora: Annotated[Path, typer.Option(help="The folder of corpora; see docs/performance.md.")] = Path("corpora"),
    repeats: Annotated[int, typer.Option(min=1, help="Rounds, in each of which every variant runs once.")] = 3,
    device: Annotated[str, typer.Option(help="cpu, or cuda for time_to_loss and throughput.")] = "cpu",
) -> None:
    """Measure figures beside their baselines: alternating, as a median with its range."""
    if unknown := set(names or []) - set(NAMES):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(NAMES)}")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, device {device}")
    for name in names or NAMES:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="raylm-bench-") as folder:
            os.environ["RAYLM_STORAGE"] = folder
            bench = Bench(Path(folder), corpora.absolute(), repeats, device)
            importlib.import_module(f"benchmarks.{name}").run(bench)


if __name__ == "__main__":
    typer.run(main)
