"""Printing and formatting for the terminal. Results go to standard output, and progress goes to standard error.

Corpora, prompts and file names may contain anything, so rich's markup is off and control characters are escaped.
"""

import html
import importlib
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

T = TypeVar("T")

IN_NOTEBOOK = Console().is_jupyter


class _Console(Console):
    def __init__(self, stderr: bool = False) -> None:
        # In a notebook, rich would make a separate block of each line, so it is told to write plain text.
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)

    @property
    def is_terminal(self) -> bool:
        """Bars and live tables are drawn only where this is true."""
        return super().is_terminal and not self.quiet and not IN_NOTEBOOK


progress_console = _Console(stderr=not IN_NOTEBOOK)  # A notebook shows standard error in red.
result_console = _Console()
_alert_console = _Console(stderr=True)

MIN_NAME_WIDTH = 10  # In `facts`, so that the values of consecutive calls line up.
UNWRAPPED_WIDTH = 1000  # Wide enough that rich does not wrap a table's cells.
PROGRESS_LINE_SECONDS = 10  # The time between progress lines when there is no terminal to draw a bar on.
NEXT_UNIT_AT = 999.5  # With three significant digits, this number would be rounded to 1e+03.

# Control characters other than tab and newline, and lone surrogates, which UTF-8 cannot encode.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Escape the characters that a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def quiet(enabled: bool = True, *, show_results: bool = False) -> AbstractContextManager[object]:
    """Print only warnings and errors from now on, or, in a `with` statement, until the block ends.

        with raylm.quiet():
            run = raylm.pretrain("gpt-tiny")

    Args:
        enabled: False ends the quiet mode.
        show_results: Still print the summary at the end of a run or a sweep.
    """
    restore = ExitStack()
    for console, is_quiet in ((progress_console, enabled), (result_console, enabled and not show_results)):
        restore.callback(setattr, console, "quiet", console.quiet)
        console.quiet = is_quiet
    return restore


def without_results() -> AbstractContextManager[object]:
    """For the length of a `with` block, keep standard output free for results in another form, such as JSON."""
    restore = ExitStack()
    restore.callback(setattr, result_console, "quiet", result_console.quiet)
    result_console.quiet = True
    return restore


def say(message: str, style: str = "") -> None:
    """Print a message about progress, unless the quiet mode is on."""
    progress_console.print(Text(printable(message), style))


def alert(message: str, style: str = "") -> None:
    """Print a message to standard error, even in the quiet mode."""
    # Only the console that draws a bar can print above it.
    console = progress_console if progress_console.is_terminal else _alert_console
    console.print(Text(printable(message), style))


def warn(message: str) -> None:
    alert(f"Warning: {message}", "yellow")


class ProgressLine:
    """Progress where no bar can be drawn. A log file gets a line for each update, and a notebook rewrites one line."""

    def __init__(self) -> None:
        self._display: Any = None

    def update(self, message: str) -> None:
        if not IN_NOTEBOOK or progress_console.quiet:
            say(message)
            return
        content = {"text/plain": printable(message)}
        if self._display is None:
            # IPython is no dependency of raylm, but every notebook has it.
            self._display = importlib.import_module("IPython.display").display(content, raw=True, display_id=True)
        else:
            self._display.update(content, raw=True)


def facts(pairs: Mapping[str, object], console: Console = progress_console) -> None:
    """Print names and values in two columns. Lines are never wrapped, so that paths and commands can be copied."""
    width = max(MIN_NAME_WIDTH, *map(len, pairs))
    for name, value in pairs.items():
        label = f"{printable(name):<{width}}  "
        console.print(Text.assemble((label, "bold"), printable(value)))


def html_facts(pairs: Mapping[str, object]) -> str:
    """Return names and values as an HTML table, for a `_repr_html_` method. All of them are shown as text."""
    rows = [f"<tr>{_html_cell('th', name)}{_html_cell('td', value)}</tr>" for name, value in pairs.items()]
    return f"<table>{''.join(rows)}</table>"


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return an HTML table with a header, for a `_repr_html_` method. All cells are shown as text."""
    head = "".join(_html_cell("th", name) for name in header)
    body = ["".join(_html_cell("td", value) for value in row) for row in rows]
    return f"<table><tr>{'</tr><tr>'.join([head, *body])}</tr></table>"


def _html_cell(tag: str, value: object) -> str:
    text = html.escape(printable(cell(value)))
    # The two classes keep a notebook from typesetting what lies between dollar signs.
    return (
        f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align: left; white-space: pre-wrap">{text}</{tag}>'
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table for `show`. A cell that needs a style is given as a `Text`."""
    result = Table(box=None, pad_edge=False)
    for name in header:
        result.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        result.add_row(*(value if isinstance(value, Text) else Text(printable(cell(value))) for value in row))
    return result


def show(grid: RenderableType, console: Console = result_console) -> None:
    """Print a table. In a log file or a pipe, it is as wide as its content."""
    if not console.is_terminal and not console.quiet:
        console = Console(file=console.file, width=UNWRAPPED_WIDTH, force_terminal=False, force_jupyter=False)
    console.print(grid)


def cell(value: object) -> str:
    """Format a value for a table. None and NaN are left blank."""
    if value is None or value != value:  # Only NaN differs from itself.
        return ""
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def short(number: float) -> str:
    """Format 1234567 as "1.23M"."""
    for suffix in ("", "k", "M", "B", "T"):
        if abs(number) < NEXT_UNIT_AT:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number * 1e15:.2e}"  # The factor undoes the five divisions above.


def size(count: float) -> str:
    """Format 1234567 bytes as "1.23 MB"."""
    for power, unit in enumerate(("B", "kB", "MB", "GB")):
        if count < NEXT_UNIT_AT * 1000**power:
            return f"{count / 1000**power:.3g} {unit}"
    return f"{count / 1000**4:.3g} TB"


def duration(seconds: float) -> str:
    """Format 125 seconds as "2 min 5 s"."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 60:
        return f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {seconds} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min"


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 step" and "1,200 steps"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def command(*words: object) -> str:
    """Return a `raylm` command line, quoted so that it can be pasted into a shell."""
    return shlex.join(["raylm", *map(str, words)])


def tracked(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield the items while showing progress: a bar on a terminal, and an occasional line in a log file."""
    if progress_console.is_terminal:
        from rich.progress import track  # Imported late, to keep the command line's start quick.

        yield from track(items, label, total, console=progress_console, transient=True)
        return
    line = ProgressLine()
    last_line_time = time.monotonic()
    for done, item in enumerate(items, start=1):
        if time.monotonic() - last_line_time > PROGRESS_LINE_SECONDS:
            line.update(f"{label}: {done:,} of {total:,}")
            last_line_time = time.monotonic()
        yield item
