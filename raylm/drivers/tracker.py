"""Logging to Weights & Biases. It is optional, it never prompts for a login, and its failure never ends a run.

wandb is imported inside functions, so that a run without `wandb.project` does not need it.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raylm.artifacts.job import Job
from raylm.artifacts.metrics_log import read_records
from raylm.training.events import Event, Listener, Notice, Recorded, Sampled

INIT_TIMEOUT_SECONDS = 30  # How long an unreachable server may delay the start of training.


@contextmanager
def tracking(job: Job, listener: Listener) -> Iterator[Listener]:
    """Yield a listener that passes each event on to `listener` and then logs it to the tracker.

    It runs in the driver, so one tracker run spans all restarts of the workers.
    """
    if not job.config.wandb.project:
        yield listener
        return
    tracker = _WandbTracker(job, listener)
    try:
        yield tracker.on_event
    except BaseException:  # A run that diverges raises too. One that is asked to stop does not.
        tracker.close(failed=True)
        raise
    tracker.close(failed=False)


class _WandbTracker:
    def __init__(self, job: Job, listener: Listener) -> None:
        self.job = job
        self.listener = listener
        self.wandb_run: Any = None  # It is None again after a failure.
        self.last_logged_step = -1
        self.samples_by_step = {record["step"]: record for record in read_records(job.run.samples_file)}
        with self._disabling_on_error():
            self._open()

    def on_event(self, event: Event) -> None:
        self.listener(event)
        if self.wandb_run is None:
            return
        with self._disabling_on_error():
            if isinstance(event, Recorded):
                self._log_metrics(event.record)
            elif isinstance(event, Sampled):
                self._log_sample(event.record)

    def close(self, *, failed: bool) -> None:
        if self.wandb_run is None:
            return
        with self._disabling_on_error():
            if not failed:  # A failed run has no final metrics, and its storage may be what failed.
                final_metrics = self.job.run.report.get("val") or {}
                self.wandb_run.summary.update({f"final/{key}": value for key, value in final_metrics.items()})
            self.wandb_run.finish(exit_code=1 if failed else 0)

    @contextmanager
    def _disabling_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.wandb_run = None
            self.listener(Notice(f"Going on without Weights & Biases, which failed: {error}", is_warning=True))

    def _open(self) -> None:
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        run = self.job.run
        settings = self.job.config.wandb
        folder = run.place.path if run.place.is_local else tempfile.mkdtemp(prefix="raylm-wandb-")
        mode: Any = wandb.setup().settings.mode
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            self.listener(Notice(f"No Weights & Biases login. Send the log later: wandb sync {folder}/wandb/offline-*"))

        self.wandb_run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            name=settings.name or run.place.name,
            id=(run.record() or {})["id"],  # The id is stored in run.json, so a resume continues the same tracker run.
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=folder,
            config=self.job.config.model_dump(mode="json"),
            reinit="create_new",
            settings=wandb.Settings(console="off", init_timeout=INIT_TIMEOUT_SECONDS),
        )
        # The x axis is raylm's step. wandb's own step can only rise, so it would drop what a resume logs again.
        self.wandb_run.define_metric("*", step_metric="step")
        if self.wandb_run.url:
            self.listener(Notice(f"Weights & Biases: {self.wandb_run.url}"))

    def _log_metrics(self, record: dict[str, Any]) -> None:
        # Restarted workers repeat the steps since their checkpoint, and those are logged already.
        if record["step"] > self.last_logged_step:
            self.last_logged_step = record["step"]
            self.wandb_run.log(dict(record))

    def _log_sample(self, record: dict[str, Any]) -> None:
        """Log all samples so far, since each table replaces the one before it."""
        import wandb

        self.samples_by_step[record["step"]] = record
        columns: list[Any] = ["step", "val/loss", "text"]
        rows = [[sample.get(column) for column in columns] for _, sample in sorted(self.samples_by_step.items())]
        self.wandb_run.log({"samples": wandb.Table(columns, rows), "step": record["step"]})
