"""Logging to Weights & Biases. It never prompts for a login."""

import tempfile
from typing import Any

import wandb

from raylm.artifacts.job import Job
from raylm.artifacts.metrics_log import read_records
from raylm.drivers.trackers.tracker import Outcome
from raylm.training.events import Listener, Notice

INIT_TIMEOUT_SECONDS = 30  # How long to try a server that cannot be reached.


class WandbTracker:
    def __init__(self, job: Job, notify: Listener) -> None:
        run = job.run
        settings = job.config.wandb
        self.samples_by_step = {sample["step"]: sample for sample in read_records(run.samples_file)}

        folder = run.place.path if run.place.is_local else tempfile.mkdtemp(prefix="raylm-wandb-")
        mode: Any = wandb.setup().settings.mode
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            notify(Notice(f"No Weights & Biases login. Send the log later: wandb sync {folder}/wandb/offline-*"))

        self.wandb_run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            name=settings.name or run.place.name,
            id=(run.record() or {})["id"],  # The id is stored in run.json, so a resume continues the same tracker run.
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=folder,
            config=job.config.model_dump(mode="json"),
            reinit="create_new",
            settings=wandb.Settings(console="off", init_timeout=INIT_TIMEOUT_SECONDS),
        )
        # The x axis is raylm's step. wandb's own step can only rise, so it would drop what a resume logs again.
        self.wandb_run.define_metric("*", step_metric="step")
        if self.wandb_run.url:
            notify(Notice(f"Weights & Biases: {self.wandb_run.url}"))

    def resume(self, step: int) -> int:
        """An offline run cannot be asked what it has, so it is taken to have all earlier steps."""
        return step if step > 0 else -1

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.wandb_run.log({"step": step, **metrics})

    def log_sample(self, sample: dict[str, Any]) -> None:
        """Log all samples so far, since each table replaces the one before it."""
        self.samples_by_step[sample["step"]] = sample
        columns: list[Any] = ["step", "val/loss", "text"]
        rows = [[each.get(column) for column in columns] for _, each in sorted(self.samples_by_step.items())]
        self.wandb_run.log({"samples": wandb.Table(columns, rows), "step": sample["step"]})

    def close(self, outcome: Outcome, final_metrics: dict[str, float]) -> None:
        self.wandb_run.summary.update(final_metrics)
        self.wandb_run.finish(exit_code=1 if outcome == "failed" else 0)
