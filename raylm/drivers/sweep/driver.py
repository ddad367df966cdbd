"""Seeing a sweep through, from its space to its winner."""

import itertools
import threading
from contextlib import ExitStack
from typing import Any

from rich.live import Live
from rich.table import Table

from raylm import terminal
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.cluster.session import Cluster
from raylm.drivers.jobs import JobBuilder
from raylm.drivers.stopping import stop_requests
from raylm.drivers.sweep.points import Datasets, pending, trial_settings
from raylm.drivers.sweep.points import identity as sweep_identity
from raylm.errors import RaylmError, Stopped
from raylm.settings import recipe
from raylm.settings.config import seconds_in
from raylm.settings.space import Space
from raylm.storage import Place, digest, storage_root
from raylm.storage.lock import locked
from raylm.terminal import cell, command, facts, plural, say, short, show, table

LIVE_ROWS = 20


def sweep(space: Space) -> SweepFolder:
    base = recipe.load(space.base, trial_settings(space.base))
    if JobBuilder.of(base).source is not None:
        JobBuilder.of(recipe.load(base, {"run.dir": None})).check()
    facts({"Output": base.run.dir or storage_root() / "runs"})
    with Cluster(base.cluster, needs_ray=True) as cluster:
        cluster.check()
        datasets = Datasets()
        datasets.prepare_for(space, cluster.map)
        space = datasets.fair_space(space)
        identity = sweep_identity(space, datasets)
        place = Place.of(base.run.dir or str(storage_root() / f"runs/sweep-{space.name}-{digest(identity)[:8]}"))
        with locked(place):
            ledger = SweepFolder.open(place, identity, space.metric, space.sign)
            done = sum(trial.status != "unfinished" for trial in ledger.trials)
            say(
                f"Resuming the sweep {place}: {done} trials are over."
                if ledger.trials
                else f"Starting the sweep {place}"
            )
            _search(space, ledger, datasets, cluster)
    _conclude(ledger)
    return ledger


def _search(space: Space, ledger: SweepFolder, datasets: Datasets, cluster: Cluster) -> None:
    def changed(trial: Trial) -> None:
        ledger.save()
        values = ", ".join(f"{key}={cell(value)}" for key, value in trial.values.items())
        score = f" at step {trial.steps:,}, {ledger.metric} {trial.score:.4f}" if trial.score is not None else ""
        say(f"{trial.name} ({values}) {trial.status}{score}{f': {trial.reason}' if trial.reason else ''}")

    points = pending(space, ledger, datasets, changed)
    if not (first := next(points, None)):
        return
    cluster.connect(log_to=ledger.place)
    from raylm.cluster.tuning import tune

    crew, is_late = cluster.crew, threading.Event()
    concurrency = min(crew.capacity // crew.most or 1, space.sweep.concurrency or space.size, space.size)
    say(f"Trying {plural(space.size, 'point')}, {concurrency} at a time.")
    with ExitStack() as stack:
        stop = stack.enter_context(stop_requests(ledger.place))
        if space.sweep.time:
            timer = threading.Timer(seconds_in(space.sweep.time), is_late.set)
            stack.callback(timer.cancel)
            timer.start()
        if terminal.progress_console.is_terminal:
            console = terminal.progress_console
            live = Live(get_renderable=lambda: _table(ledger.rows()[:LIVE_ROWS]), console=console, transient=True)
            stack.enter_context(live)
        stack.callback(ledger.save)
        points = itertools.chain([first], points)
        tune(points, ledger, space.sweep, cluster, concurrency, changed, lambda: stop.is_set() or is_late.is_set())
    if stop.is_set():
        raise Stopped(f"Stopped. The same command resumes {ledger.place}.")
    if is_late.is_set():
        say(f"The budget of {space.sweep.time} is spent. The same command would go on.")


def _table(rows: list[dict[str, Any]]) -> Table:
    for row in rows:
        del row["reason"]
        row |= {key: row[key] and short(row[key]) for key in ("parameters", "flops")}
    return table(list(rows[0]) if rows else [], [list(row.values()) for row in rows])


def _conclude(ledger: SweepFolder) -> None:
    show(_table(ledger.rows()))
    if not (best := ledger.best()):
        reasons = [trial.reason for trial in ledger.trials if trial.reason]
        raise RaylmError(f"No trial completed. {f'The first reason: {reasons[0]}' if reasons else 'Allow more time.'}")
    print()
    lines = {
        "Best": f"{best.name}: {', '.join(f'{key}={cell(value)}' for key, value in best.values.items())}",
        "Trials": ledger.place / "trials.csv",
        "Train it": command("pretrain", ledger.place / "best.yaml"),
    }
    facts(lines, terminal.result_console)
