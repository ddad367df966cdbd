"""What the terminal shows of a sweep: its start, its trials as they end, and its summary."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.live import Live
from rich.table import Table

from raylm import terminal
from raylm.artifacts.leaks import LEAK_KEY, describe_leak, noting_leak
from raylm.artifacts.sweep_folder import (
    BEST_RECIPE,
    LOST_COLUMN,
    TRIALS_TABLE,
    SweepFolder,
    Trial,
    describe_lost_text,
    final_scores,
)
from raylm.errors import RaylmError
from raylm.settings.space import Space, mode_by_name
from raylm.terminal import cell, command, facts, say, short, show, table, warn

LIVE_ROWS = 20  # The table that is redrawn during a sweep must fit on a screen.


def announce_start(space: Space, folder: SweepFolder) -> None:
    if folder.trials:
        ended = [trial for trial in folder.trials if trial.status != "unfinished"]
        say(f"Resuming the sweep {folder.place}: {len(ended)} trials are over.")
    else:
        say(f"Starting the sweep {folder.place}")

    if space.sweep.mode or mode_by_name(space.metric):
        say(f"The {'lowest' if space.sign == 1 else 'highest'} {space.metric} wins.")
    else:
        warn(f"raylm does not know which way {space.metric} is better, and takes the lowest. Set sweep.mode.")


@contextmanager
def live_table(folder: SweepFolder) -> Iterator[None]:
    """On a terminal, keep redrawing a table of the best trials for the length of the block."""
    console = terminal.progress_console
    if not console.is_terminal:
        yield
        return
    with Live(get_renderable=lambda: _trials_table(folder.rows()[:LIVE_ROWS]), console=console, transient=True):
        yield


def announce_end(folder: SweepFolder, trial: Trial) -> None:
    line = f"{trial.name} ({_describe_values(trial)}) {trial.status}"
    if trial.score is not None:
        line += noting_leak(f" at step {trial.steps:,}, {folder.metric} {trial.score:.4f}", trial.leak)
        if trial.lost_fraction:
            line += " (its tokenizer lost text)"
    if trial.reason:
        line += f": {trial.reason}"
    say(line)


def show_summary(folder: SweepFolder) -> None:
    """Show the table and the best trial, or raise a `RaylmError` if no trial completed."""
    show(_trials_table(folder.rows()))
    best = folder.best()
    if best is None:
        reasons = [trial.reason for trial in folder.trials if trial.reason]
        advice = f"The first reason: {reasons[0]}" if reasons else "Allow more time."
        raise RaylmError(f"No trial completed. {advice}")

    terminal.result_console.print()
    summary = {
        "Best": _describe_best(folder, best),
        "Trials": folder.place / TRIALS_TABLE,
        "Train it": command("pretrain", folder.place / BEST_RECIPE),
    }
    facts(summary, terminal.result_console)
    _warn_of_lost_text(folder, best)
    leaky = next((trial for trial in folder.ranked() if trial.leak), None)
    if leaky:
        warn(f"{leaky.name}: {describe_leak(str(leaky.leak))} Such trials rank last.")


def _describe_best(folder: SweepFolder, best: Trial) -> str:
    line = f"{best.name}: {_describe_values(best)}"
    scores = final_scores(folder.points()[best.point])
    if len(scores) > 1:
        line += f" (mean {folder.metric} {statistics.mean(scores):.4f} over {len(scores)} seeds)"
    if best.lost_fraction:
        line += " (its tokenizer lost text)"
    return noting_leak(line, best.leak)


def _warn_of_lost_text(folder: SweepFolder, best: Trial) -> None:
    if best.lost_fraction:
        warn(describe_lost_text(best, folder.metric))
    lossy = [trial for trial in folder.ranked() if trial.is_lossy]
    if lossy and not best.is_lossy:
        warn(f"{describe_lost_text(lossy[0], folder.metric)} Such trials rank behind the others.")


def _trials_table(rows: list[dict[str, Any]]) -> Table:
    """Lay out the rows of `SweepFolder.rows` for a screen: without the long reasons, and with short numbers."""
    for row in rows:
        del row["reason"]
        for column in ("parameters", "flops"):
            if row[column]:
                row[column] = short(row[column])
        if row.get(LOST_COLUMN):
            row[LOST_COLUMN] = f"{100 * row[LOST_COLUMN]:.3g}%"
        if row.get(LEAK_KEY):
            row[LEAK_KEY] = "not valid"
    header = list(rows[0]) if rows else []
    return table(header, [list(row.values()) for row in rows])


def _describe_values(trial: Trial) -> str:
    return ", ".join(f"{key}={cell(value)}" for key, value in trial.values.items())
