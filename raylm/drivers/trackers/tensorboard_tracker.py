"""Logging to TensorBoard, as an event file in the run folder's `tensorboard/`.

Each attempt writes a new file with the whole history, and deletes the earlier one. So every reader sees each step once,
whether or not it follows TensorBoard's rules for discarding the steps that a crash made void.
"""

import tempfile
import time
from contextlib import suppress
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from raylm.artifacts.job import Job
from raylm.artifacts.metrics_log import UPLOAD_SECONDS
from raylm.drivers.trackers.tracker import Outcome
from raylm.errors import StorageError
from raylm.storage import Place, outages
from raylm.storage.lock import Fence
from raylm.terminal import printable
from raylm.training.events import Listener

FOLDER = "tensorboard"
FILE_SUFFIX = ".raylm"  # It tells raylm's event files from any that the user has put beside them.


class TensorBoardTracker:
    def __init__(self, job: Job, notify: Listener) -> None:
        self.job = job
        self.folder = job.run.place / FOLDER
        self.fence = job.fence or Fence(job.run.place)
        # An object store cannot append, so there the file is written on the local disk and uploaded now and then.
        self.scratch = None if self.folder.is_local else tempfile.TemporaryDirectory(prefix="raylm-")
        self.uploaded_at = time.monotonic()
        self.writer: Any = None  # An attempt that never begins to train leaves the earlier file as it is.
        self.step = 0
        self.train_seconds = 0.0
        self.time_zero = time.time()

    def resume(self, step: int) -> int:
        with self.fence.guarding():
            for file in self.folder.children():
                if file.name.endswith(FILE_SUFFIX):
                    file.remove()
        # `purge_step` makes a TensorBoard that is running forget the earlier file.
        local_folder = self.scratch.name if self.scratch else self.folder.path
        self.writer = SummaryWriter(local_folder, purge_step=0, filename_suffix=FILE_SUFFIX)
        self.writer.add_text("settings", _as_code(self.job.config.to_yaml()), 0)
        return -1

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.step = step
        self.train_seconds = metrics.get("perf/train_seconds", self.train_seconds)
        for name, value in metrics.items():
            # The clock times of earlier attempts are not known, so TensorBoard's relative time is the time in steps.
            self.writer.add_scalar(name, value, step, walltime=self.time_zero + self.train_seconds)
        self.writer.flush()
        if time.monotonic() - self.uploaded_at > UPLOAD_SECONDS:
            with outages.without_waiting(), suppress(StorageError):  # The next upload has these records too.
                self._upload()

    def log_sample(self, sample: dict[str, Any]) -> None:
        self.writer.add_text("samples", _as_code(sample["text"]), sample["step"])
        self.writer.flush()

    def close(self, outcome: Outcome, final_metrics: dict[str, float]) -> None:
        if self.writer is not None:
            self.log_metrics(self.step, final_metrics)
            self.writer.close()
            self._upload()
        if self.scratch:
            self.scratch.cleanup()

    def _upload(self) -> None:
        self.uploaded_at = time.monotonic()
        if self.scratch is None:
            return
        with self.fence.guarding():
            for file in Place.of(self.scratch.name).children():
                file.copy_to(self.folder / file.name)


def _as_code(text: str) -> str:
    """TensorBoard renders text as Markdown. An indented block is shown as it is, whatever it holds."""
    return "\n".join(f"    {line}" for line in printable(text).split("\n"))
