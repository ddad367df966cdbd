"""What a person sees. Results go to standard output, progress to standard error."""

import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Markup is off, and control characters are shown rather than obeyed: corpora, prompts and names are only text.
progress_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
result_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
T = TypeVar("T")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def say(message: str, style: str = "") -> None:
    progress_console.print(Text(printable(message), style))


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


def facts(pairs: Mapping[str, object], console: Console = progress_console) -> None:
    """Aligned names and values. Lines are never wrapped, so that paths and commands can be copied."""
    width = max(10, *map(len, pairs))
    for name, value in pairs.items():
        console.print(Text.assemble((f"{printable(name):<{width}}  ", "bold"), printable(value)))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False)
    for name in header:
        grid.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell(value))) for value in row))
    return grid


def show(grid: Table, console: Console = result_console) -> None:
    """Print a table; into a log or a pipe, as wide as it needs."""
    if not console.is_terminal:
        console = Console(file=console.file, width=1000)
    console.print(grid)


def cell(value: object) -> str:
    if value is None or value != value:  # NaN
        return ""
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def short(number: float) -> str:
    """1234567 as 1.23M."""
    for unit in ("", "k", "M", "B", "T"):
        if abs(number) < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number * 1e15:.2e}"


def size(count: float) -> str:
    """1234567 bytes as 1.23 MB."""
    units = ("B", "kB", "MB", "GB", "TB")
    power = next((power for power in range(4) if count < 999.5 * 1000**power), 4)
    return f"{count / 1000**power:.3g} {units[power]}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def command(*words: object) -> str:
    """A command line that can be pasted into a shell."""
    return shlex.join(["raylm", *map(str, words)])


def tracked(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """The items, with a bar on a terminal and an occasional line in a log."""
    if progress_console.is_terminal:
        from rich.progress import track

        yield from track(items, label, total, console=progress_console, transient=True)
        return
    said = time.monotonic()
    for done, item in enumerate(items, 1):
        if time.monotonic() - said > 10:
            say(f"{label}: {done:,} of {total:,}")
            said = time.monotonic()
        yield item
