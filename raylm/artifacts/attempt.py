"""attempt.json, which describes the latest start of a run or a sweep, and how that start ended.

It is written when the folder is opened, and again when the command ends. So a folder whose lock is free, and whose
attempt has no ending, belongs to a process that was killed. Nothing in the file is needed to resume.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from raylm.errors import Diverged, RaylmError, Stopped
from raylm.storage import Place, outages
from raylm.storage.lock import Fence, is_locked

FILE = "attempt.json"
KILLED = "Its process was killed, or its machine went down."
NOT_RECORDED = "How it ended was not recorded."
MAX_REASON_CHARACTERS = 1000

Status = Literal["running", "stopped", "crashed", "diverged", "completed"]


@dataclass(frozen=True)
class State:
    """What a run or a sweep is doing. A folder from before there was an attempt.json has only a status and a reason."""

    status: Status
    reason: str = ""  # Why it stopped, crashed or diverged, in one line.
    started: str | None = None  # When the latest attempt began, in ISO format.
    datasets: list[str] = field(default_factory=list)  # The paths of the prepared data sets that it trains on.
    steps: int | None = None  # The whole length of a run.
    trials: int | None = None  # The number of trials that a sweep is to have.


@dataclass(frozen=True)
class Attempt:
    """The latest attempt in a run's or a sweep's folder."""

    folder: Place

    def begin(self, datasets: list[str], **facts: Any) -> None:
        """Replace the record of the previous attempt. `facts` adds keys. The caller must hold the folder's lock."""
        (self.folder / FILE).write_json({"started": now(), "datasets": datasets, **facts})

    @contextmanager
    def recording_end(self, fence: Fence) -> Iterator[None]:
        """Record how the block ends, unless `end` was called within it."""
        try:
            yield
        except Stopped as error:
            self.end(fence, "stopped", str(error))
            raise
        except (KeyboardInterrupt, SystemExit):
            self.end(fence, "stopped", "It was ended at once, without a last checkpoint.")
            raise
        except Exception as error:
            self.end(fence, "diverged" if isinstance(error, Diverged) else "crashed", describe_error(error))
            raise
        self.end(fence, "completed")

    def end(self, fence: Fence, status: Status, reason: str = "") -> None:
        """Record the attempt's end. A failure to do so is ignored, since it would hide why the attempt ended."""
        with outages.without_waiting(), suppress(RaylmError, OSError), fence.guarding():
            record = self.record()
            if record and "ended" not in record:
                (self.folder / FILE).write_json(record | {"ended": now(), "status": status, "reason": reason})

    def state(self) -> State:
        """Return the attempt's state. This changes nothing in the folder, and waits for nothing."""
        # The lock is looked at first. A process writes its ending before it lets go, so it is never taken for killed.
        is_running = is_locked(self.folder, wait=False)
        record = self.record()
        facts = {key: record[key] for key in ("started", "datasets", "steps", "trials") if key in record}
        if is_running:
            return State("running", **facts)
        if not record:
            return State("stopped", NOT_RECORDED)
        return State(record.get("status", "crashed"), record.get("reason", KILLED), **facts)

    def record(self) -> dict[str, Any]:
        """Return the content of attempt.json, or nothing if it is missing or damaged."""
        try:
            return json.loads((self.folder / FILE).read())
        except (FileNotFoundError, ValueError):
            return {}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def describe_error(error: Exception) -> str:
    """Put an error into one line. Its message may hold a worker's whole traceback, of which the end says the most."""
    message = str(error) if isinstance(error, RaylmError) else f"{type(error).__name__}: {error}"
    first_line, *other_lines = message.strip().splitlines() or [type(error).__name__]
    is_traceback = any(line.startswith("Traceback") for line in other_lines)
    shown = other_lines[-1:] if is_traceback else other_lines
    return " ".join(line.strip() for line in [first_line, *shown])[:MAX_REASON_CHARACTERS]
