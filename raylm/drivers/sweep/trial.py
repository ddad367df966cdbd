"""Trains the trials of one point, one after another, in a process that Ray Tune has placed.

Training runs in a thread, and Tune polls it for results. A trial that Tune killed could leak its workers' resources
and hang the sweep, so Tune never kills this one: it is asked to stop, and then ends in order.
"""

import queue
import threading
import traceback
from typing import Any

from raylm.artifacts.job import Job
from raylm.drivers.pretraining import Train, train_to_end
from raylm.errors import Diverged, RaylmError, Stopped, UserError
from raylm.storage.lock import locked_in_turn
from raylm.training.events import Event, Recorded, Started, Stepped, WorkersPlaced

# A result is a dictionary, because Tune carries nothing else. Besides TRIAL_FIELDS, it may have these keys:
#   "trial"            the name of the trial that it is about
#   "fraction_done"    marks an evaluation, after which the trial waits to learn whether it may go on
#   "placement_group"  the id of the resources that the trial's Ray Train workers hold
#   "done"             marks the point's last result
Result = dict[str, Any]
TRIAL_FIELDS = ("status", "score", "steps", "parameters", "flops", "reason")  # Named as in `Trial`.

RESULT_TIMEOUT_SECONDS = 1.0  # Tune can stop a point only between results, so it must never wait long for one.
_STOP_POLL_SECONDS = 0.05


class PointRunner:
    """Starts training as soon as it is created. It is the `RunningPoint` of `raylm.cluster.tuning`."""

    def __init__(self, jobs: list[Job], *, metric: str, train: Train, may_stop_early: bool) -> None:
        """With `may_stop_early`, the first job waits at each evaluation for the decision whether to go on."""
        self.jobs = jobs
        self.metric = metric
        self.train = train
        self.stoppable_job = jobs[0] if may_stop_early else None

        self.results: queue.Queue[Result] = queue.Queue()
        self.progress: Result = {}  # The latest figures of the trial that is training.
        self.total_steps = 1  # The length of that trial, once it has started.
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
            try:
                outcome = self._run_trial(job)
            except Stopped:
                break
            except Diverged as error:
                outcome = {"status": "diverged", "reason": _first_and_last_line(error)}
            except RaylmError as error:
                outcome = {"status": "failed", "reason": _first_and_last_line(error)}
            except Exception as error:
                (job.run.place / "error.txt").write(traceback.format_exc().encode())
                outcome = {"status": "failed", "reason": f"{type(error).__name__}: {error} (see its error.txt)"}
            self.results.put(self.progress | outcome)
        self.results.put({"done": True})

    def _run_trial(self, job: Job) -> Result:
        # If the sweep was killed and started again, this trial's earlier process may hold the lock for another moment.
        # That process may also have ended the trial without the sweep recording it; then there is a report already.
        with locked_in_turn(job.run.place) as fence:
            if not job.run.report:
                train_to_end(job, fence, self.train, lambda event: self._on_event(job, event), self.stop)
        return self._read_outcome(job)

    def _on_event(self, job: Job, event: Event) -> None:
        match event:
            case Started():
                self.total_steps = event.steps
                flops = event.flops_per_token * event.tokens_per_step * event.steps
                self.progress.update(parameters=event.parameters, flops=flops)
            case WorkersPlaced(placement_group_id):
                self.progress["placement_group"] = placement_group_id
            case Stepped(step):
                self.progress["steps"] = step
            case Recorded(record) if "val/loss" in record and self.metric in record:
                step = record["step"]
                self.progress.update(steps=step, score=record[self.metric])
                if job is self.stoppable_job and 0 < step < self.total_steps:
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
        for name, value in (report["val"] or {}).items():
            metrics[f"val/{name}"] = value
        if self.metric not in metrics:
            raise UserError(f"There is no metric {self.metric}. Choose from {', '.join(metrics)}.")

        return {
            "status": "completed",
            "score": metrics[self.metric],
            "steps": report["steps"],
            "parameters": report["parameters"],
            "flops": report["flops"],
        }


def _first_and_last_line(error: Exception) -> str:
    """Shorten a message that may hold a worker's whole traceback."""
    lines = str(error).strip().splitlines()
    if lines[0] == lines[-1]:
        return lines[0]
    return f"{lines[0]} {lines[-1]}"
