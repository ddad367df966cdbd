"""The interface of a tracker."""

from typing import Any, Literal, Protocol

from raylm.artifacts.job import Job
from raylm.training.events import Listener

Outcome = Literal["completed", "stopped", "failed"]  # A run that diverged has failed.


class Tracker(Protocol):
    """One attempt's connection to a tracker. All calls come from one thread, and any of them may block or raise."""

    def __init__(self, job: Job, notify: Listener) -> None:
        """Begin the run in the tracker, or find it again. `notify` takes a `Notice` for the user."""

    def resume(self, step: int) -> int:
        """Training begins after `step` steps. Return the last step that need not be logged, or -1 for none."""

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Log finite numbers. Their steps never fall."""

    def log_sample(self, sample: dict[str, Any]) -> None:
        """Log a record of samples.jsonl."""

    def close(self, outcome: Outcome, final_metrics: dict[str, float]) -> None:
        """Send all that is left. Only a completed run has final metrics."""
