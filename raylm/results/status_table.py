"""The rows of `raylm status` as a table, for a terminal or a notebook."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from raylm import terminal
from raylm.artifacts.leaks import LEAK_MARK, LEAK_NOTE
from raylm.results.run_folders import common_parent, name_within
from raylm.results.status import NEED_A_NOTE, UNREADABLE
from raylm.storage import Place
from raylm.terminal import plural, printable, short

HEADER = ("run", "status", "step", "loss", "val loss", "tokens/s", "left", "updated")
STYLES = {"running": "green", "stopped": "yellow", "crashed": "red", "diverged": "red", UNREADABLE: "red"}
_MINOR_COLUMNS = ("updated", "val loss")
_COLUMN_GAP = 2
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60))
_LINES_BESIDE_THE_ROWS = 4  # The header, a blank line, and a summary that may take two lines.

Row = dict[str, Any]


class StatusTable(list[Row]):
    """A list with a dict for each run and sweep. A notebook shows it as a table."""

    def _repr_html_(self) -> str:
        names = self._names()
        rows = [[*_cells(row, names[row["path"]]), " ".join(_notes(row))] for row in self]
        return terminal.html_table([*HEADER, "note"], rows)

    def for_terminal(self, width: int | None = None, height: int | None = None) -> Group:
        """Lay out the rows, their notes and a summary. To fit a screen, minor columns and the oldest rows give way."""
        names = self._names()
        rows = self if height is None else self._most_recent(max(1, height - _LINES_BESIDE_THE_ROWS))
        cells = [_cells(row, names[row["path"]]) for row in rows]
        for row, row_cells in zip(rows, cells, strict=True):
            row_cells[1] = Text(printable(row["status"]), STYLES.get(row["status"], ""))
        summary = self._summary()
        if len(rows) < len(self):
            summary += f" Not shown: {plural(len(self) - len(rows), 'row')}."
        notes = [f"{names[row['path']].strip()}: {note}" for row in rows for note in _notes(row)]
        if any(row["leak"] for row in rows):
            notes.insert(0, f"{LEAK_MARK} {LEAK_NOTE}")
        footer = Text(printable("\n".join(["", summary, *notes])), no_wrap=False, overflow="fold")
        return Group(_fitted_table(cells, width), footer)

    def _most_recent(self, count: int) -> list[Row]:
        by_interest = sorted(self, key=lambda row: (row["status"] == "running", row["updated"] or ""), reverse=True)
        paths = {row["path"] for row in by_interest[:count]}
        return [row for row in self if row["path"] in paths]

    def _parent(self) -> Place | None:
        return common_parent([Place.of(row["path"]) for row in self])

    def _names(self) -> dict[str, str]:
        """Return each row's name by its path. A trial stands below its sweep, so its own name is enough."""
        parent = self._parent()
        names = {}
        for row in self:
            place = Place.of(row["path"])
            names[row["path"]] = f"  {place.name}" if row["kind"] == "trial" else name_within(parent, place)
        return names

    def _summary(self) -> str:
        parts = []
        for kind in ("run", "sweep", "comparison", "trial"):
            counts = Counter(row["status"] for row in self if row["kind"] == kind)
            if counts:
                statuses = ", ".join(f"{count} {status}" for status, count in counts.most_common())
                parts.append(f"{plural(counts.total(), kind)} ({statuses})")
        parent = self._parent()
        return f"{', '.join(parts)} in {parent}." if parent else f"{', '.join(parts)}."


def _fitted_table(rows: list[list[Any]], width: int | None) -> Table:
    columns = {name: cells for name, *cells in zip(HEADER, *rows, strict=True) if any(cells)}
    for name in _MINOR_COLUMNS:
        needed = sum(max(map(len, [header, *cells])) + _COLUMN_GAP for header, cells in columns.items()) - _COLUMN_GAP
        if width is not None and needed > width:
            columns.pop(name, None)
    grid = terminal.table(list(columns), zip(*columns.values(), strict=True))
    for column in grid.columns[1:]:
        column.no_wrap = True  # If it still does not fit, only the names are folded.
    return grid


def _cells(row: Row, name: str) -> list[Any]:
    if row["kind"] in ("sweep", "comparison"):
        progress = _fraction(row["trials_done"], row["trials"], unit=" trials")
    else:
        progress = _fraction(row["step"], row["steps"])
    age = None
    if row["updated"]:
        age = max(0.0, (datetime.now(UTC) - datetime.fromisoformat(row["updated"])).total_seconds())
    return [
        name,
        row["status"],
        progress,
        _loss(row["loss"], row["leak"]),
        _loss(row["val_loss"], row["leak"]),
        short(row["tokens_per_s"]) if row["tokens_per_s"] else "",
        "" if row["seconds_left"] is None else _roughly(row["seconds_left"]),
        "" if age is None else f"{_roughly(age)} ago",
    ]


def _notes(row: Row) -> Sequence[str]:
    return [row["reason"]] if row["status"] in NEED_A_NOTE else row["warnings"]


def _fraction(done: int | None, total: int | None, unit: str = "") -> str:
    if done is None:
        return ""
    return f"{done:,}/{'?' if total is None else f'{total:,}'}{unit}"


def _loss(value: float | None, leak: str | None) -> str:
    if value is None:
        return ""
    text = f"{value:.3f}" if abs(value) < 100 else short(value)
    return text + LEAK_MARK if leak else text


def _roughly(seconds: float) -> str:
    """Format a time in one unit, such as "3 h", which keeps the table narrow."""
    for unit, length in _TIME_UNITS:
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
