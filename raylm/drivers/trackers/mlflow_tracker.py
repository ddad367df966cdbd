"""Logging to MLflow: to the store that MLFLOW_TRACKING_URI names, or else to a local database.

A tag holds the id from run.json, by which a resume finds its MLflow run again.
"""

import json
import os
import re
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import filelock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from raylm.artifacts import comparison_folder, sweep_folder
from raylm.artifacts.job import Job
from raylm.drivers.trackers.mlflow_store import SQLITE_PREFIX, tracking_uri
from raylm.drivers.trackers.tracker import Outcome
from raylm.settings.section import flatten
from raylm.training.events import Listener, Notice

DEFAULT_EXPERIMENT = "raylm"
ID_TAG = "raylm.run_id"
_STATUSES = {"completed": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class MlflowTracker:
    def __init__(self, job: Job, notify: Listener) -> None:
        self.notify = notify
        self.can_store_samples = True
        uri = tracking_uri()
        self.database = Path(uri.removeprefix(SQLITE_PREFIX)) if uri.startswith(SQLITE_PREFIX) else None
        with self._alone_in_database():
            self.client = MlflowClient(uri)
            run = self._find_or_create_run(job, self._experiment_id())
        self.run_id = run.info.run_id
        self.step = max((metric.step for metric in self.client.get_metric_history(self.run_id, "tokens")), default=-1)
        self.client.update_run(self.run_id, status="RUNNING")

        # MLflow refuses to change a parameter, so a setting that a resume changes keeps its first value.
        settings = {_valid_name(key): value for key, value in flatten(job.config.model_dump(mode="json")).items()}
        params = [Param(key, _as_text(value)) for key, value in settings.items() if key not in run.data.params]
        self.client.log_batch(self.run_id, params=params)
        if self.database:
            notify(Notice(f"MLflow: {uri}"))

    def _alone_in_database(self) -> AbstractContextManager[Any]:
        """MLflow makes the tables of a new database on first use, which fails if several trials do so at once."""
        if self.database is None:
            return nullcontext()
        self.database.parent.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.database.with_name(f".{self.database.name}.lock"))

    def _experiment_id(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        name = name or DEFAULT_EXPERIMENT
        experiment = self.client.get_experiment_by_name(name)
        if experiment:
            return experiment.experiment_id
        # By default, a database's artifacts would go below the working directory, which in a trial is temporary.
        artifacts = (self.database.parent / "mlruns").as_uri() if self.database else None
        try:
            return self.client.create_experiment(name, artifacts)
        except MlflowException:
            experiment = self.client.get_experiment_by_name(name)  # Another trial may just have made it.
            if experiment is None:
                raise
            return experiment.experiment_id

    def _find_or_create_run(self, job: Job, experiment_id: str) -> Any:
        place = job.run.place
        run_id = (job.run.record() or {})["id"]
        found = self.client.search_runs([experiment_id], f"tags.`{ID_TAG}` = '{run_id}'", max_results=1)
        if found:
            return found[0]
        name = place.name
        tags = {ID_TAG: run_id, "raylm.folder": job.run.path}
        if any((place.parent / record).exists() for record in (sweep_folder.RECORD, comparison_folder.RECORD)):
            name = f"{place.parent.name}/{name}"
            tags["raylm.sweep"] = place.parent.name
        return self.client.create_run(experiment_id, tags=tags, run_name=name)

    def resume(self, step: int) -> int:
        """MLflow cannot forget a metric, so the steps that it has are not logged again when they are repeated."""
        return self.step

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.step = step
        milliseconds = round(time.time() * 1000)
        batch = [Metric(_valid_name(name), float(value), milliseconds, step) for name, value in metrics.items()]
        self.client.log_batch(self.run_id, metrics=batch)

    def log_sample(self, sample: dict[str, Any]) -> None:
        if not self.can_store_samples:
            return
        try:
            self.client.log_text(self.run_id, sample["text"], f"samples/step-{sample['step']}.txt")
        except Exception as error:  # Artifacts have a store of their own, whose failure need not cost the metrics.
            self.can_store_samples = False
            self.notify(Notice(f"MLflow gets no samples, since it cannot store them: {error}", is_warning=True))

    def close(self, outcome: Outcome, final_metrics: dict[str, float]) -> None:
        if final_metrics:
            self.log_metrics(self.step, final_metrics)
        self.client.set_terminated(self.run_id, _STATUSES[outcome])


def _valid_name(name: str) -> str:
    """Replace the characters that MLflow refuses. A name may contain the user's name for a source of data."""
    return re.sub(r"[^\w./ -]", "_", name)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
