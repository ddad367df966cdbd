"""Weights & Biases. It is never required and never asks for a login, and its failure never ends a run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raylm.artifacts.job import Job
from raylm.artifacts.metrics_log import read_records
from raylm.training.events import Event, Listener, Notice, Recorded, Sampled


@contextmanager
def tracking(job: Job, tell: Listener) -> Iterator[Listener]:
    """A listener that sends events to the tracker and passes them on. It outlives restarts of the workers."""
    if not job.config.wandb.project:
        yield tell
        return
    tracker = _Tracker(job, tell)
    try:
        yield tracker.hear
    finally:
        tracker.close()


class _Tracker:
    def __init__(self, job: Job, tell: Listener) -> None:
        self.job, self.tell = job, tell
        self.run: Any = None
        self.last_step = -1
        self.samples = {record["step"]: record for record in read_records(job.run.samples_file)}
        with self._harmlessly():
            self._open()

    @contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            self.tell(Notice(f"Going on without Weights & Biases, which failed: {error}", is_warning=True))

    def _open(self) -> None:
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        job, settings = self.job, self.job.config.wandb
        folder = job.run.place.path if job.run.place.is_local else tempfile.mkdtemp(prefix="raylm-wandb-")
        mode: Any = wandb.setup().settings.mode
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            self.tell(Notice(f"No Weights & Biases login. Send the log later: wandb sync {folder}/wandb/offline-*"))
        self.run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            name=settings.name or job.run.place.name,
            id=(job.run.record() or {})["id"],
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=folder,
            config=job.config.model_dump(mode="json"),
            reinit="create_new",
            settings=wandb.Settings(console="off", init_timeout=30),
        )
        # The axis is our step, not the tracker's own, which drops all that a resume logs again.
        self.run.define_metric("*", step_metric="step")
        if self.run.url:
            self.tell(Notice(f"Weights & Biases: {self.run.url}"))

    def hear(self, event: Event) -> None:
        self.tell(event)
        if self.run is None:
            return
        with self._harmlessly():
            if isinstance(event, Recorded) and event.record["step"] > self.last_step:
                self.last_step = event.record["step"]
                self.run.log(dict(event.record))
            elif isinstance(event, Sampled):
                import wandb

                self.samples[event.record["step"]] = event.record
                columns: list[Any] = ["step", "val/loss", "text"]
                rows = [[record.get(key) for key in columns] for _, record in sorted(self.samples.items())]
                self.run.log({"samples": wandb.Table(columns, rows), "step": event.record["step"]})

    def close(self) -> None:
        if self.run is not None:
            with self._harmlessly():
                report = self.job.run.report
                self.run.summary.update({f"final/{key}": value for key, value in (report.get("val") or {}).items()})
                self.run.finish(exit_code=int(report.get("status") == "diverged"))
