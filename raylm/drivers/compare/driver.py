"""Runs a whole comparison: admits its candidates, opens or resumes its folder, trains, and writes the results."""

import threading

from raylm import terminal
from raylm.artifacts.cache_users import note_user
from raylm.artifacts.comparison_folder import ComparisonFolder
from raylm.artifacts.run import DATA_KEY
from raylm.cluster.session import Cluster
from raylm.drivers.compare import entrants, evidence, trials
from raylm.drivers.compare.display import Display
from raylm.drivers.compare.entrants import Lineup
from raylm.drivers.compare.schedule import Schedule
from raylm.drivers.stopping import locked_until_stopped
from raylm.drivers.trackers import mlflow_store
from raylm.drivers.trackers.tracking import check_installed
from raylm.errors import RaylmError, Stopped, UserError
from raylm.results.comparison.analysis import analyse
from raylm.results.comparison.files import write_files
from raylm.results.comparison.result import Comparison
from raylm.settings.study import Study
from raylm.storage import Place, digest, storage_root
from raylm.terminal import command, facts, plural, say
from raylm.training.tasks.suite import check_tasks

_DIGEST_CHARACTERS = 8  # How much of the identity's hash goes into a default folder name.


def compare(study: Study, dry_run: bool = False) -> Comparison:
    """Train what the study still lacks. Raise `Stopped` if asked to stop, or `RaylmError` if nothing gets a score."""
    shared = study.shared
    check_installed(shared)
    check_tasks(shared.eval)
    if shared.run.dir:
        ComparisonFolder.check(Place.of(shared.run.dir))
    checked, failures = entrants.check_variants(study)

    with Cluster(shared.cluster, needs_ray=True) as cluster:
        cluster.check()
        lineup = entrants.admit(study, checked, failures, cluster.map)

        # The folder is named after the data alone, so that a command with further candidates finds the same one.
        identity = {DATA_KEY: lineup.dataset.identity, "data.seq_len": shared.data.seq_len}
        default_place = storage_root() / f"runs/compare-{digest(identity)[:_DIGEST_CHARACTERS]}"
        place = Place.of(shared.run.dir) if shared.run.dir else default_place
        schedule = _plan(study, lineup, ComparisonFolder.open(place, identity))
        if dry_run:
            Display(study, lineup, schedule).announce_start(is_only_plan=True)
            return analyse(evidence.collect(study, lineup, schedule))

        stop = threading.Event()
        with locked_until_stopped(place, stop) as fence:
            # Another command may have changed the folder before the lock was taken.
            schedule = _plan(study, lineup, ComparisonFolder.open(place, identity))
            _begin(schedule.folder, lineup)
            with schedule.folder.attempt.recording_end(fence), fence.guarding():
                comparison = _train_and_analyse(study, lineup, schedule, cluster, stop)
                unfinished = [work.trial.name for work in schedule.unfinished()]
                if unfinished:
                    reason = f"Asked to stop: {', '.join(unfinished)}. The same command would go on."
                    schedule.folder.attempt.end(fence, "stopped", reason)
                    say(reason)
    comparison.show()
    facts({"Results": f"{place}, with report.html, figure.pdf, table.tex and results.csv"}, terminal.result_console)
    return comparison


def _plan(study: Study, lineup: Lineup, folder: ComparisonFolder) -> Schedule:
    schedule = Schedule(lineup.entrants, study.compare, folder)
    trials.reopen_for_new_tasks(schedule)
    if schedule.cells and all(cell.steps == 0 for cell in schedule.cells):
        cell = schedule.cells[-1]
        raise UserError(f"No budget is large enough. {evidence.describe(cell)}: {evidence.too_small(cell)}")
    return schedule


def _begin(folder: ComparisonFolder, lineup: Lineup) -> None:
    origins = [entrant.builder.origin.place for entrant in lineup.entrants if entrant.builder.origin]
    note_user(folder.place, [*(dataset.place for dataset in lineup.datasets), *origins])
    folder.place.remove_drafts()
    folder.save()
    folder.attempt.begin([dataset.path for dataset in lineup.datasets])


def _train_and_analyse(
    study: Study, lineup: Lineup, schedule: Schedule, cluster: Cluster, stop: threading.Event
) -> Comparison:
    folder = schedule.folder
    display = Display(study, lineup, schedule)
    display.announce_start()
    if schedule.unfinished() and not stop.is_set():  # If nothing is left to train, Ray need not start.
        cluster.connect(log_to=folder.place)
        _tune(study, schedule, display, cluster, stop)

    # The results are written after a stop too, so that those of an earlier command cannot pass for this one's.
    found = evidence.collect(study, lineup, schedule)
    comparison = analyse(found)
    write_files(comparison, folder.place)
    if stop.is_set() and schedule.unfinished():
        raise Stopped(f"Stopped. The same command resumes {folder.place}.")
    if not found.runs and not schedule.unfinished():
        first = found.failures[0]
        raise RaylmError(f"No candidate has a score. {first.candidate}: {first.reason}")
    return comparison


def _tune(study: Study, schedule: Schedule, display: Display, cluster: Cluster, stop: threading.Event) -> None:
    # These two import Ray Tune.
    from raylm.cluster import tuning
    from raylm.drivers.compare.search import CompareSearch

    resources = cluster.worker_resources
    concurrency = min(resources.runs_at_once(study.compare.concurrency), schedule.folder.expected)
    watch = command("status", "--watch", schedule.folder.place)
    say(f"Training {plural(concurrency, 'run')} at a time. To follow their steps: {watch}")
    if resources.capacity_now is not None and not study.compare.concurrency:
        say("raylm does not know how far this cluster can grow. Set compare.concurrency to train more runs at a time.")

    search = CompareSearch(
        schedule,
        train=cluster.train_function(),
        on_trial_end=display.announce_end,
        on_warning=display.pass_on_warning,
        is_asked_to_stop=stop.is_set,
        variables=mlflow_store.environment_for_trials() if "mlflow" in study.shared.run.trackers else {},
    )
    tuning.tune(search, cluster, concurrency=concurrency, scratch=schedule.folder.place.new_draft())
    display.announce_time(concurrency)
    if search.error:
        raise search.error
