"""Chooses a run's trackers and feeds them. A tracker that is slow or fails never delays or ends training.

The trackers live in the driver, so one tracker run spans all restarts of the workers.
"""

import importlib
import importlib.util
import math
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from raylm.artifacts.job import Job
from raylm.artifacts.leaks import LEAK_KEY
from raylm.artifacts.metrics_log import read_records
from raylm.drivers.trackers.tracker import Outcome, Tracker
from raylm.errors import Stopped, UserError
from raylm.settings.config import Config
from raylm.training.events import Event, Listener, Notice, Recorded, Sampled, Started
from raylm.training.tasks.suite import as_metrics

QUIET_WAIT_SECONDS = 5.0  # A shorter wait for a tracker at the end of a run is not worth a message.
MAX_WAIT_SECONDS = 90.0

# These are defaults, which the libraries read when they are imported.
_QUIET_AND_PRIVATE = {
    "WANDB_SILENT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


class _Kind(NamedTuple):
    title: str
    class_name: str  # In the module NAME_tracker, where NAME is the key in `_KINDS` and the library's own name.


_KINDS = {
    "tensorboard": _Kind("TensorBoard", "TensorBoardTracker"),
    "mlflow": _Kind("MLflow", "MlflowTracker"),
    "wandb": _Kind("Weights & Biases", "WandbTracker"),
}


def check_installed(config: Config) -> None:
    """Raise a `UserError` if the library of a tracker is missing."""
    for name in config.run.trackers:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # A folder of logs with that name has a spec too, but no origin.
            raise UserError(
                f"run.trackers: {_KINDS[name].title} is not installed. Install raylm's extra `{name}`, as in "
                f"pip install 'raylm[{name}]', or leave it out."
            )


@contextmanager
def tracking(job: Job, listener: Listener) -> Iterator[Listener]:
    """Yield a listener that passes each event on to `listener` and to the job's trackers."""
    names = [*dict.fromkeys(job.config.run.trackers), *(["wandb"] if job.config.wandb.project else [])]
    feeds = [_Feed(name, job, listener) for name in names]

    def on_event(event: Event) -> None:
        for feed in feeds:
            feed.put(event)
        listener(event)

    outcome: Outcome = "failed"
    try:
        yield on_event
        outcome = "completed"
    except (Stopped, KeyboardInterrupt):
        outcome = "stopped"
        raise
    finally:
        for feed in feeds:
            feed.put(outcome)
        for feed in feeds:
            feed.wait()


class _Feed:
    """Passes events to one tracker, in a thread of its own. The last item that it is given is the `Outcome`."""

    def __init__(self, name: str, job: Job, notify: Listener) -> None:
        self.title = _KINDS[name].title
        self.job = job
        self.notify = notify
        self.items: queue.SimpleQueue[Event | Outcome] = queue.SimpleQueue()
        self.has_failed = False
        self.has_started = False
        # The last steps that the tracker has. Restarted workers repeat those since their checkpoint.
        self.metrics_step = -1
        self.sample_step = -1

        self.thread = threading.Thread(target=self._run, daemon=True)
        with self._giving_up_on_error():
            for variable, value in _QUIET_AND_PRIVATE.items():
                os.environ.setdefault(variable, value)
            # The thread does not import this, because two threads that both import torch can deadlock.
            module = importlib.import_module(f"{__package__}.{name}_tracker")
            self.tracker_class: type[Tracker] = getattr(module, _KINDS[name].class_name)
            self.thread.start()

    def put(self, item: Event | Outcome) -> None:
        if not self.has_failed and isinstance(item, str | Started | Recorded | Sampled):
            self.items.put(item)

    def wait(self) -> None:
        if self.thread.is_alive():
            self.thread.join(QUIET_WAIT_SECONDS)
        if self.thread.is_alive():
            self.notify(Notice(f"Waiting for {self.title}."))
            self.thread.join(MAX_WAIT_SECONDS)
        if self.thread.is_alive():
            self.notify(Notice(f"{self.title} does not answer, so it may lack the last metrics.", is_warning=True))

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.has_failed = True
            self.notify(Notice(f"Going on without {self.title}, which failed: {error}", is_warning=True))

    def _run(self) -> None:
        with self._giving_up_on_error():
            tracker = self.tracker_class(self.job, self.notify)
            while not isinstance(item := self.items.get(), str):
                self._handle(tracker, item)
            # The storage may be what made a run fail, so only a completed run's report is read.
            report = self.job.run.report if item == "completed" else {}
            scores = (report.get("val") or {}) | as_metrics(report.get("tasks", {}))
            if report.get(LEAK_KEY):
                scores[LEAK_KEY] = 1
            tracker.close(item, _numbers({f"final/{name}": value for name, value in scores.items()}))

    def _handle(self, tracker: Tracker, event: Event) -> None:
        match event:
            case Started(step) if not self.has_started:
                self.has_started = True
                self.metrics_step = self.sample_step = tracker.resume(step)
                if step > 0 and self.metrics_step < step:
                    self._catch_up(tracker, step)
            case Recorded(record) if record["step"] > self.metrics_step:
                self.metrics_step = record["step"]
                metrics = _numbers(record)
                del metrics["step"]
                tracker.log_metrics(record["step"], metrics)
            case Sampled(record) if record["step"] > self.sample_step:
                self.sample_step = record["step"]
                tracker.log_sample(record)

    def _catch_up(self, tracker: Tracker, step: int) -> None:
        """Log what the run folder has up to this step and the tracker lacks."""
        run = self.job.run
        earlier: list[Recorded | Sampled] = [*map(Recorded, run.metrics), *map(Sampled, read_records(run.samples_file))]
        for event in earlier:
            if event.record["step"] <= step:
                self._handle(tracker, event)


def _numbers(record: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in record.items() if isinstance(value, int | float) and math.isfinite(value)}
