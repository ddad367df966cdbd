"""Noticing that a local run folder was moved or deleted during training, and finding a place for a last checkpoint."""

import fcntl
import os
import sys
from contextlib import suppress

from raylm.artifacts.job import Job
from raylm.artifacts.run import RECORD, Run
from raylm.errors import UserError
from raylm.storage import Place, not_visible

MAX_PATH_BYTES = 1024  # The buffer that macOS's F_GETPATH fills.


class RunWatch:
    """Holds a local run folder open, so that the kernel can say where it has gone. A remote one is not watched."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._record = job.run.record()
        if self._record is None:
            raise not_visible(job.run.place)
        self._descriptor = os.open(job.run.path, os.O_RDONLY) if job.run.place.is_local else None
        self._was_recreated = False

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def is_disturbed(self) -> bool:
        """Whether the folder has been moved or deleted."""
        return self._descriptor is not None and (self._was_recreated or not _holds_run(self.job.run))

    def locate(self) -> Run:
        """Where the run is now. If its folder cannot be found, it is made again, with what a resume needs."""
        run = self._moved_run() or self.job.run
        if self._descriptor is not None and not _holds_run(run):
            (run.place / RECORD).write_json(self._record)
            run.config_file.write(self.job.config.to_yaml().encode())
            self._was_recreated = True
        return run

    def error(self, saved_step: int | None) -> UserError:
        """The error that ends a disturbed run. `saved_step` is that of a checkpoint written since the disturbance."""
        folder = self.job.run.path
        moved = self._moved_run()
        saved = f" A checkpoint of step {saved_step:,} was saved there." if saved_step else ""
        if moved:
            return UserError(
                f"The run folder {folder} was moved to {moved.path} during training.{saved} "
                f"To resume, add run.dir={moved.path} to the same command."
            )
        problem = f"The run folder {folder} was deleted or moved away during training."
        if saved_step:
            return UserError(
                f"{problem} It was made again, without its earlier files.{saved} The same command resumes the run."
            )
        return UserError(f"{problem} If you have a copy, resume it by giving its path as run.dir.")

    def _moved_run(self) -> Run | None:
        if self._descriptor is None or not self.is_disturbed():
            return None
        with suppress(OSError):
            run = Run(Place.of(_path_of(self._descriptor)))
            if _holds_run(run) and os.path.realpath(run.path) != os.path.realpath(self.job.run.path):
                return run
        return None


def _holds_run(run: Run) -> bool:
    return (run.place / RECORD).exists()


def _path_of(descriptor: int) -> str:
    """The present path of an open folder."""
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(MAX_PATH_BYTES)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")
