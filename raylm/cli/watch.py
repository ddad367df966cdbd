"""`raylm status --watch`: reads the status again and again, and shows what changes."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from rich.console import RenderableType
from rich.live import Live

from raylm import api
from raylm.errors import RaylmError
from raylm.results.status_table import StatusTable
from raylm.storage import Place, storage_root
from raylm.terminal import result_console, show, warn

LOCAL_POLL_SECONDS = 1.0
REMOTE_POLL_SECONDS = 10.0  # Each poll makes several requests for each run.
NOTHING_YET = "There is no run or sweep yet."


def watch_status(folders: Sequence[str], as_json: bool) -> None:
    """Follow the folders until Ctrl-C, or until nothing in them can change any more."""
    with suppress(KeyboardInterrupt):
        if result_console.is_terminal and not as_json:
            _redraw(_tables(folders))
        else:
            _print_changes(_tables(folders), as_json)


def _tables(folders: Sequence[str]) -> Iterator[StatusTable]:
    places = [Place.of(folder) for folder in folders]
    is_local = all(place.is_local for place in places or [storage_root()])
    table = api.status(*folders)  # Only the first failure is the user's mistake.
    last_problem = None
    while True:
        yield table
        # A folder of runs may gain another, and a run that has stopped may be resumed.
        ended = {row["path"] for row in table if row["status"] in ("completed", "diverged")}
        if places and all(str(place) in ended for place in places):
            return
        time.sleep(LOCAL_POLL_SECONDS if is_local else REMOTE_POLL_SECONDS)
        try:
            table = api.status(*folders)
            last_problem = None
        except RaylmError as error:
            if str(error) != last_problem:
                warn(f"The status is out of date. {error}")
            last_problem = str(error)


def _redraw(tables: Iterator[StatusTable]) -> None:
    table = next(tables)
    try:
        # On a screen of its own, a key press or a resize leaves no traces. The last table is printed again afterwards.
        with Live(console=result_console, auto_refresh=False, screen=True) as live:
            live.update(_laid_out(table, *result_console.size), refresh=True)
            for table in tables:
                live.update(_laid_out(table, *result_console.size), refresh=True)
    finally:
        show(_laid_out(table, result_console.width))


def _print_changes(tables: Iterator[StatusTable], as_json: bool) -> None:
    previous = None
    for table in tables:
        if table == previous:
            continue
        if as_json:
            print(json.dumps(table), flush=True)
        else:
            show(_laid_out(table))
            print(flush=True)
        previous = table


def _laid_out(table: StatusTable, width: int | None = None, height: int | None = None) -> RenderableType:
    return table.for_terminal(width, height) if table else NOTHING_YET
