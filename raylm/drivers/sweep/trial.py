"""Trains the trials of one point, one after another, in a process that Ray Tune has placed.

Training runs in a thread, and Tune polls it for results. A trial that Tune killed could leak its workers' resources
and hang the sweep, so Tune never kills this one: it is asked to stop, and then ends in order.
"""

import queue
import threading
import traceback
from contextlib import suppress
from typing import Any

from raylm.artifacts.attempt import describe_error
from raylm.artifacts.job import Job
from raylm.artifacts.leaks import LEAK_KEY
from raylm.artifacts.run import Run
from raylm.artifacts.sweep_folder import NO_METRIC
from raylm.cluster import environment
from raylm.drivers.pretraining import Train, train_to_end
from raylm.drivers.stopping import locked_until_stopped
from raylm.errors import Diverged, RaylmError, Stopped, UserError
from raylm.settings.section import flatten, suggestion
from raylm.settings.space import task_of
from raylm.storage import outages
from raylm.storage.lock import locked_in_turn
from raylm.storage.place import as_storage_error
from raylm.training.events import Event, Notice, Recorded, Started, Stepped, WorkersPlaced

# A result is a dictionary, because Tune carries nothing else. Besides TRIAL_FIELDS, it may have these keys:
#   "trial"            the name of the trial that it is about
#   "fraction_done"    marks an evaluation, after which the trial waits to learn whether it may go on
#   "placement_group"  the id of the resources that the trial's Ray Train workers hold
#   "warning"          a warning of the trial, for the driver to show
#   "storage_error"    why the trial could not read or write; it stays unfinished, since that is no fault of its own
#   "done"             marks the point's last result
Result = dict[str, Any]
TRIAL_FIELDS = ("status", "score", "steps", "parameters", "flops", "reason", "leak")  # Named as in `Trial`.

ERROR_FILE = "error.txt"
RESULT_TIMEOUT_SECONDS = 1.0  # Tune can stop a point only between results, so it must never wait long for one.
_STOP_POLL_SECONDS = 0.05


class PointRunner:
    """Starts training as soon as it is created. It is the `RunningPoint` of `raylm.cluster.tuning`."""

    def __init__(
        self,
        jobs: list[Job],
        *,
        metric: str,
        train: Train,
        may_stop_early: bool,
        variables: dict[str, str] | None = None,
    ) -> None:
        """With `may_stop_early`, the first job waits at each evaluation for the decision whether to go on."""
        self.jobs = jobs
        self.metric = metric
        self.train = train
        self.variables = variables or {}  # Environment variables to train with.
        self.stoppable_job = jobs[0] if may_stop_early else None

        self.results: queue.Queue[Result] = queue.Queue()
        self.progress: Result = {}  # The latest figures of the trial that is training.
        self.total_steps = 1  # The length of that trial, once it has started.
        self.has_started = False
        self.stop = threading.Event()
        self.may_go_on = threading.Event()

        self.thread = threading.Thread(target=self._run_trials, daemon=True)
        self.thread.start()

    def next_result(self) -> Result:
        """Return the next result, or just the progress if none comes soon."""
        # Tune asks again only if the point may go on. With an empty queue, that decision covers the last evaluation.
        if self.results.empty():
            self.may_go_on.set()
        try:
            return self.results.get(timeout=RESULT_TIMEOUT_SECONDS)
        except queue.Empty:
            return dict(self.progress) or {"waiting": True}  # Tune rejects an empty result.

    def close(self) -> None:
        """Ask the current trial to save a checkpoint and stop, and wait until it has."""
        self.stop.set()
        self.may_go_on.set()
        self.thread.join()

    def _run_trials(self) -> None:
        for job in self.jobs:
            self.progress = {"trial": job.run.place.name}
            self.has_started = False
            try:
                outcome = self._run_trial(job)
            except Stopped:
                break
            except Diverged as error:
                outcome = {"status": "diverged", "reason": describe_error(error)}
            except Exception as error:
                storage_error = as_storage_error(error)
                if storage_error:
                    self.results.put({"storage_error": str(storage_error)})
                    break
                outcome = {"status": "failed", "reason": record_failure(job.run, error)}
            self.results.put(self.progress | outcome)
        self.results.put({"done": True})

    def _run_trial(self, job: Job) -> Result:
        # If the sweep was killed and started again, this trial's earlier process may hold the lock for another moment.
        # That process may also have ended the trial without the sweep recording it; then there is a report already.
        with (
            environment.overriding(self.variables),
            locked_until_stopped(job.run.place, self.stop, locked_in_turn) as fence,
        ):
            if not job.run.report:
                train_to_end(job, fence, self.train, lambda event: self._on_event(job, event), self.stop)
        return self._read_outcome(job)

    def _on_event(self, job: Job, event: Event) -> None:
        match event:
            case Started():
                self.total_steps = event.steps
                flops = event.flops_per_token * event.tokens_per_step * event.steps
                self.progress.update(parameters=event.parameters, flops=flops)
                if not self.has_started:
                    self.has_started = True
                    # An earlier process may have logged evaluations that ASHA never got.
                    for record in job.run.metrics:
                        if record["step"] <= event.step:
                            self._on_record(job, record)
            case WorkersPlaced(placement_group_id):
                self.progress["placement_group"] = placement_group_id
            case Stepped(step):
                self.progress["steps"] = step
            case Recorded(record):
                self._on_record(job, record)
            case Notice(text, is_warning=True):
                self.results.put(self.progress | {"warning": text})

    def _on_record(self, job: Job, record: dict[str, Any]) -> None:
        is_evaluation = "val/loss" in record or task_of(self.metric)  # Tasks need no validation split.
        if not is_evaluation or record.get(self.metric) is None:
            return
        step = record["step"]
        self.progress.update(steps=step, score=record[self.metric], leak=job.run.leak)
        # ASHA must not see the score of a model that leaks, or it would stop the honest trials.
        if job is self.stoppable_job and not self.progress["leak"] and 0 < step < self.total_steps:
            self._wait_for_decision(fraction_done=step / self.total_steps)

    def _wait_for_decision(self, fraction_done: float) -> None:
        """Report an evaluation, and block until the trial may go on or must stop."""
        self.results.put(self.progress | {"fraction_done": fraction_done})
        self.may_go_on.clear()
        while not self.stop.is_set():
            if self.may_go_on.wait(_STOP_POLL_SECONDS):
                return

    def _read_outcome(self, job: Job) -> Result:
        """Return the final result of a trial that has ended, from its run folder."""
        report = job.run.report
        if report["status"] == "diverged":
            raise Diverged(report["reason"])

        # The report's figures cover the whole validation split, so they replace those of the last evaluation.
        metrics = dict(job.run.metrics[-1])
        metrics |= flatten({key: report.get(key) or {} for key in ("val", "tasks", "average")}, separator="/")
        metrics = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
        if self.metric not in metrics:
            raise UserError(f"{NO_METRIC} {self.metric}. {suggestion(self.metric, metrics)}")

        return {
            "status": "completed",
            "score": metrics[self.metric],
            "steps": report["steps"],
            "parameters": report["parameters"],
            "flops": report["flops"],
            "leak": report.get(LEAK_KEY),
        }


def record_failure(run: Run, error: Exception) -> str:
    """Write the error's traceback into the trial's folder, and return the trial's reason."""
    write_error(run, "".join(traceback.format_exception(error)))
    return str(error) if isinstance(error, UserError) else f"{describe_error(error)} (see its {ERROR_FILE})"


def write_error(run: Run, text: str) -> None:
    """Write a failed trial's error.txt. A failure to do so must not hide the error."""
    with outages.without_waiting(), suppress(RaylmError):
        (run.place / ERROR_FILE).write(text.encode(errors="backslashreplace"))
