"""A run folder, which holds all that a run produces and all that it needs to resume.

run.json       the run's id and identity, written once
attempt.json   the run's length and data set, and how its latest start ended
config.yaml    the settings of the latest start, usable as a recipe
metrics.jsonl  the metrics log
samples.jsonl  text, or the ids of speech, that the model generated during training
checkpoints/   a folder step-N for each checkpoint
best/, final/  model folders
average/       a model folder with the moving average of the weights, if `optim.average` is set
report.json    the outcome, once the run has completed or diverged
leak.json      what the model sees that it must not, if it leaks
ray.log        Ray's log records of the latest start, if it used Ray

A run's identity maps each setting that determines the result to its value, and also holds a hash of the data.
"""

from __future__ import annotations

import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from raylm.artifacts.attempt import Attempt, State, now
from raylm.artifacts.checkpoints import MICRO_BATCHES_KEY, SHUFFLE_KEY, Checkpoints
from raylm.artifacts.leaks import LEAK_FILE, LEAK_KEY, describe_leak, noting_leak
from raylm.artifacts.metrics_log import read_records
from raylm.artifacts.user_files import check_unused, rewrite
from raylm.errors import RaylmError, UserError, check_version
from raylm.storage import Place
from raylm.terminal import duration, html_facts, short

if TYPE_CHECKING:
    from raylm.artifacts.job import Job

FORMAT = "raylm run"
VERSION = 1
RECORD = "run.json"
DATA_KEY = "data"  # The key of the data's hash in an identity.
FINGERPRINT_KEY = "yardstick"  # The key of `Job.validation_fingerprint()` in run.json, as the format spells it.
# This is `raylm.data.dataset.READING`, which takes NumPy to import. Without the key, run.json and sweep.json mean 1.
READING_KEY = "reading"
READING = 2
RUN_ID_DIGITS = 12
MAX_SIBLINGS_COMPARED = 200  # Each one costs a read, which is slow on an object store.


@dataclass(frozen=True)
class Run:
    """A run folder, finished or not."""

    place: Place

    @property
    def path(self) -> str:
        return str(self.place)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.place / "checkpoints")

    @property
    def metrics_file(self) -> Place:
        return self.place / "metrics.jsonl"

    @property
    def samples_file(self) -> Place:
        return self.place / "samples.jsonl"

    @property
    def report_file(self) -> Place:
        return self.place / "report.json"

    @property
    def config_file(self) -> Place:
        return self.place / "config.yaml"

    @property
    def best(self) -> str:
        """The model folder with the lowest validation loss."""
        return str(self.place / "best")

    @property
    def final(self) -> str:
        """The model folder of the last step."""
        return str(self.place / "final")

    @property
    def average(self) -> str:
        """The model folder with the averaged weights of the newest checkpoint. It needs `optim.average`."""
        return str(self.place / "average")

    @property
    def report(self) -> dict[str, Any]:
        """The content of report.json; empty until the run has completed or diverged."""
        return self.report_file.read_json() if self.report_file.exists() else {}

    @property
    def leak(self) -> str | None:
        """What the model sees of later tokens or other rows, if anything. Such a run's figures are not valid."""
        file = self.place / LEAK_FILE
        return file.read_json()[LEAK_KEY] if file.exists() else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl."""
        return read_records(self.metrics_file)

    @property
    def is_completed(self) -> bool:
        return self.report.get("status") == "completed"

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.place)

    def state(self) -> State:
        """Whether the run is running, stopped, crashed, diverged or completed, and why."""
        state = self.attempt.state()
        report = self.report
        if report:
            return replace(state, status=report["status"], reason=report.get("reason", ""))
        if state.status == "completed":
            return replace(state, status="stopped", reason="Its report.json is missing.")
        return state

    def _repr_html_(self) -> str:
        """A notebook shows this table."""
        if self.record() is None:
            return html_facts({"Run": self.path, "Status": "There is no run in this folder."})
        state = self.state()
        report = self.report
        records = self.metrics
        step = records[-1]["step"] if records else 0
        total_steps = state.steps or report.get("steps")
        facts: dict[str, object] = {
            "Run": self.path,
            "Status": f"{state.status}: {state.reason}" if state.reason else state.status,
            "Step": f"{step:,} of {total_steps:,}" if total_steps else f"{step:,}",
        }
        if "parameters" in report:
            facts["Parameters"] = f"{report['parameters']:,}"
            facts["Trained"] = f"{short(report['tokens'])} tokens in {duration(report['train_seconds'])}"
        facts |= _latest("Training loss", "train/loss", records)
        if report.get("val"):
            facts["Validation loss"] = f"{report['val']['loss']:.4f} (final weights, whole split)"
        else:
            facts |= _latest("Validation loss", "val/loss", records)
        if report.get("average", {}).get("val"):
            facts["Averaged weights"] = f"{report['average']['val']['loss']:.4f} (validation loss, whole split)"
        if report.get("test"):
            facts["Test loss"] = f"{report['test']['loss']:.4f} (best weights, whole split)"
        leak = self.leak
        if leak:
            scored = [label for label in facts if label.endswith(("loss", "weights"))]
            facts |= {label: noting_leak(str(facts[label]), leak) for label in scored}
            facts["Warning"] = describe_leak(leak)
        if Place.of(self.best).exists():
            facts["Model"] = self.best
        return html_facts(facts)

    def record(self) -> dict[str, Any] | None:
        """The content of run.json, or None if there is no run here."""
        if not (self.place / RECORD).exists():
            return None
        record = (self.place / RECORD).read_json()
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            return None
        check_version("run folder", self.place, record["version"], VERSION)
        return record

    def check(self, identity: dict[str, Any]) -> None:
        """Raise unless the folder is absent, is empty but for hidden files, or holds the run with this identity."""
        record = self.record()
        if record is None:
            check_unused(self.place, "run")
            return
        changes = differences(record["identity"], identity)
        if changes:
            raise UserError(
                f"{self.place} holds a run with other settings: {'; '.join(changes)}. Resume it with those that it "
                "had, or choose another run.dir. To train it longer, start a new run with train.resume_from."
            )

    def open(self, job: Job) -> None:
        """Make the folder ready for the job to start or resume. The caller must hold the folder's lock."""
        from raylm.data.loader import BatchLoader  # It imports NumPy, which looking at a run does not need.

        self.check(job.identity)
        steps = BatchLoader(job.dataset, job.config).steps
        if self.record() is None:
            record = {
                "format": FORMAT,
                "version": VERSION,
                "id": uuid.uuid4().hex[:RUN_ID_DIGITS],
                "created": now(),
                "identity": job.identity,
                FINGERPRINT_KEY: job.validation_fingerprint(),
                SHUFFLE_KEY: job.shuffle_shards,
                MICRO_BATCHES_KEY: job.depends_on_micro_batches,
                READING_KEY: READING,
            }
            (self.place / RECORD).write_json(record)
        config_hash = rewrite(self.config_file, job.config.to_yaml().encode(), self.attempt.record().get("config_hash"))
        self.attempt.begin([job.dataset.path], steps=steps, config_hash=config_hash)

        # Clear what an earlier attempt left: the report of a divergence, and files that were half written.
        self.report_file.remove()
        self.place.remove_drafts()
        self.checkpoints.folder.remove_drafts()

    def nearest_sibling(self, identity: dict[str, Any]) -> tuple[Run, list[str]] | None:
        """The run in the same parent folder that differs least from this identity, with the differences."""
        if self.place.scheme in ("gs", "gcs"):
            return None  # Listing the parent would list every object below it, which may be the whole bucket.
        if not self.place.parent.path:
            return None  # The run has a whole bucket, and other buckets are no siblings.
        try:
            places = self.place.parent.children()
        except RaylmError:  # The user's rights may end at the run folder.
            return None
        candidates = []
        for place in places[-MAX_SIBLINGS_COMPARED:]:
            sibling = Run(place)
            if sibling == self:
                continue
            with suppress(RaylmError, OSError):  # A neighbour that cannot be read must not stop this run.
                record = sibling.record()
                if record:
                    candidates.append((sibling, differences(record["identity"], identity)))
        return min(candidates, key=lambda candidate: len(candidate[1]), default=None)


def _latest(label: str, key: str, records: list[dict[str, Any]]) -> dict[str, str]:
    """A labelled line for a metric's last logged value, or nothing if it has none."""
    for record in reversed(records):
        if record.get(key) is not None:
            return {label: f"{record[key]:.4f} (step {record['step']:,})"}
    return {}


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A phrase for each difference between two identities. A change of family comes first, as it explains the rest.

    An identity leaves out the settings that are unset, so a setting that a later release adds changes no old identity.
    """
    changes = []
    for key in sorted(old.keys() | new.keys(), key=lambda key: (key != "model.family", key)):
        if old.get(key) == new.get(key):
            continue
        if key == DATA_KEY:
            changes.append("the data differs (the text at data.path, its splits, or data.tokenizer)")
        else:
            changes.append(f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}")
    return changes
