"""A run folder, and the job that fills it. It imports without torch."""

from __future__ import annotations

import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from raylm.artifacts.checkpoints import Checkpoints
from raylm.artifacts.metrics_log import read_records
from raylm.errors import RaylmError, UserError, check_version
from raylm.storage import Place

if TYPE_CHECKING:
    from raylm.artifacts.job import Job

VERSION = 1
RECORD = "run.json"
DATA_KEY = "data"  # In an identity, the entry for the prepared data.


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
    def report(self) -> dict[str, Any]:
        """The content of report.json; empty until the run has completed or diverged."""
        return self.report_file.read_json() if self.report_file.exists() else {}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl."""
        return read_records(self.metrics_file)

    @property
    def is_completed(self) -> bool:
        return self.report.get("status") == "completed"

    def record(self) -> dict[str, Any] | None:
        """What the run is, or None if there is no run here."""
        if not (self.place / RECORD).exists():
            return None
        record = (self.place / RECORD).read_json()
        if not isinstance(record, dict) or record.get("format") != "raylm run":
            return None
        check_version("run folder", self.place, record["version"], VERSION)
        return record

    def check(self, identity: dict[str, Any]) -> None:
        """Refuse a folder that holds anything but this very run."""
        if (record := self.record()) is None:
            if strangers := [child.name for child in self.place.children() if not child.name.startswith(".")]:
                raise UserError(f"run.dir: {self.place} holds {strangers[0]} and is no run. Choose a new folder.")
        elif changed := differences(record["identity"], identity):
            raise UserError(
                f"{self.place} holds a run with other settings: {'; '.join(changed)}. Resume it with those that it "
                "had, or choose another run.dir. To train it longer, start a new run with train.resume_from."
            )

    def open(self, job: Job) -> None:
        """Make the folder ready for the job. Only the holder of its lock may."""
        self.check(job.identity)
        if self.record() is None:
            created = datetime.now(UTC).isoformat(timespec="seconds")
            record = {"format": "raylm run", "version": VERSION, "id": uuid.uuid4().hex[:12], "created": created}
            (self.place / RECORD).write_json(
                record | {"identity": job.identity, "yardstick": job.validation_fingerprint()}
            )
        self.config_file.write(job.config.to_yaml().encode())
        self.report_file.remove()
        self.place.remove_drafts()
        self.checkpoints.folder.remove_drafts()

    def nearest_sibling(self, identity: dict[str, Any]) -> tuple[Run, list[str]] | None:
        """The run in the same parent folder that differs least, and how."""
        compared = []
        for other in map(Run, self.place.parent.children()[-200:]):
            with suppress(RaylmError, OSError):
                if other != self and (record := other.record()):
                    compared.append((other, differences(record["identity"], identity)))
        return min(compared, key=lambda pair: len(pair[1]), default=None)


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Settings that are unset are left out of an identity, so a setting added later changes no old one."""
    changed = []
    for key in sorted(old.keys() | new.keys(), key=lambda key: (key != "model.family", key)):
        if old.get(key) == new.get(key):
            continue
        if key == DATA_KEY:
            changed.append("the data differs (the text at data.path, its splits, or data.tokenizer)")
        else:
            changed.append(f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}")
    return changed
