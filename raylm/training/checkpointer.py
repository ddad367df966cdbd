"""Saving a run's training state and restoring it. The folder's format is in `raylm.artifacts.checkpoints`.

A save holds up training only while each rank copies its part to host memory. A thread on each rank then writes that
part. When all have, rank 0 seals the folder, rewrites `best/` and `average/` if need be, and deletes older
checkpoints.
"""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from raylm.artifacts.checkpoints import SHUFFLE_KEY, WEIGHTED_KEY, Checkpoint, Progress
from raylm.artifacts.job import Job
from raylm.artifacts.leaks import LEAK_KEY
from raylm.artifacts.metrics_log import finite_only
from raylm.errors import RaylmError, StorageError
from raylm.ops import dispatch
from raylm.settings.config import seconds_in
from raylm.storage import Place, digest
from raylm.storage.lock import Fence
from raylm.training import keeping_best, snapshot
from raylm.training.events import Notice, Saved
from raylm.training.logger import RunLogger
from raylm.training.parts import METADATA, write_parts
from raylm.training.publishing import publish_model
from raylm.training.resuming import Verified, on_this_node
from raylm.training.step import Counters, TrainStep
from raylm.training.weights import load_into, load_into_larger_vocabulary, small_files

# A smaller model on a local disk is written so quickly that training waits for it, and is safe a step sooner.
BACKGROUND_MIN_PARAMETERS = 10_000_000


class _Save(NamedTuple):
    """All that goes into a checkpoint from this rank."""

    checkpoint: Checkpoint
    tensors: dict[str, Tensor]
    progress: Progress
    provenance: dict[str, Any]
    manifest: dict[str, Any]


class Checkpointer:
    """Every rank calls every public method."""

    def __init__(
        self, job: Job, train_step: TrainStep, logger: RunLogger, on_saved: Callable[[Place, dict[str, Any]], None]
    ) -> None:
        self.job = job
        self.run = job.run
        self.fence = job.fence or Fence(job.run.place)
        self.train_step = train_step
        self.process_group = train_step.process_group
        self.logger = logger
        self.on_saved = on_saved
        is_large = train_step.model.parameter_count() >= BACKGROUND_MIN_PARAMETERS
        self.saves_in_background = is_large or not job.run.place.is_local
        self.last_saved_step = 0
        self.leak: str | None = None  # It is noted in each model's provenance; see `raylm.artifacts.leaks`.
        self._step_of_average: int | None = None  # The step that this process last wrote as `average/`.
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._writers_group = self.process_group.side_group(seconds_in(job.config.cluster.timeout))
        self._unfinished: tuple[_Save, Future[None]] | None = None
        self._log_error: StorageError | None = None

    def close(self) -> None:
        """Let a write in the background end, so that it does not outlive the lock on the run folder."""
        self._writer.shutdown()

    def restore(self, found: Verified | None) -> Progress:
        """Load the checkpoint, or else the weights of `train.init_from`, and cut the logs back to match."""
        train_step = self.train_step
        progress = Progress()
        if found:
            progress = Progress(**found.manifest["progress"])
            snapshot.restore(train_step, found.folder, found.manifest)
            train_step.counters = Counters(**progress.counters)
            if found.is_branch and train_step.average and train_step.average.is_empty:
                self.logger.emit(Notice("train.resume_from has no average of its weights, so one begins here."))
        elif self.job.origin:
            with on_this_node(self.job.origin.place, self.job, self.process_group) as origin:
                if self.job.adds_token_ids:
                    load_into_larger_vocabulary(train_step.model, replace(self.job.origin, place=origin))
                else:
                    load_into(train_step.model, origin)
            train_step.state = train_step.model.initial_state(self.job.config.train.batch_size)

        is_own = found is not None and not found.is_branch
        if not is_own:
            # The other run's best checkpoint is not in this run's folder, so a branch chooses its own.
            progress = replace(progress, best_step=None, best_loss=None)
        elif self.process_group.is_rank_zero:
            keeping_best.restore_best(
                self.job, progress, partial(self._publish, target=self.run.best), self.logger.warn
            )
            if found and not found.manifest.get(WEIGHTED_KEY):
                keeping_best.reweigh_best_loss(self.job, progress)
        self.logger.open(up_to_step=progress.step if is_own else None, fence=self.fence)
        self.last_saved_step = progress.step
        return self.process_group.broadcast_object(progress)

    def start_save(self, progress: Progress, record: dict[str, Any], *, before_decay: bool) -> None:
        """Begin to save the training state. `record` has this step's metrics. `finish_save` must follow."""
        self.finish_save()
        if self.run.place.is_local:  # The folder may have been moved.
            is_rank_zero = self.process_group.is_rank_zero
            self.run = self.process_group.broadcast_object(self.logger.watch.locate() if is_rank_zero else self.run)
        self.last_saved_step = progress.step
        train_step = self.train_step
        tensors, entries = snapshot.take(train_step)
        progress = replace(deepcopy(progress), counters=asdict(train_step.counters))
        provenance = {
            "step": progress.step,
            "tokens": progress.tokens,
            "val_loss": record.get("val/loss"),
            "parameters": train_step.model.parameter_count(),
            "precision": train_step.precision,
            "fast_paths": dispatch.used_paths(),
            **self.job.provenance,
        }
        if self.leak:
            provenance[LEAK_KEY] = self.leak
        manifest = {
            "before_decay": before_decay,
            "identity": self.job.identity,
            SHUFFLE_KEY: self.job.shuffle_shards,
            WEIGHTED_KEY: True,
            "metrics": finite_only(record),
            "saved_at": time.time(),
            **entries,
        }
        save = _Save(self.run.checkpoints.of(progress.step), tensors, progress, provenance, manifest)
        self._unfinished = (save, self._writer.submit(self._write_fenced, save))
        if not self.saves_in_background:
            self.finish_save()

    def is_written(self) -> bool:
        """On rank 0, whether a save has ended on all ranks, so that `finish_save` would not have to wait."""
        return self._unfinished is not None and self._unfinished[1].done()

    def finish_save(self) -> None:
        """Wait for the save that was started last, raise its error if it failed, and announce the checkpoint."""
        if self._unfinished is None:
            return
        save, written = self._unfinished
        self._unfinished = None
        written.result()
        if self._log_error:
            self.logger.warn(f"The logs could not be uploaded, and will be with the next checkpoint. {self._log_error}")
            self._log_error = None
        self.logger.emit(Saved(save.checkpoint.step))
        if self.run == self.job.run:
            self.on_saved(save.checkpoint.place, save.manifest["metrics"])

    def _write_fenced(self, save: _Save) -> None:
        with self.fence.guarding():
            self._write(save)

    def _write(self, save: _Save) -> None:
        """This runs in the writer's thread. No rank writes before rank 0 has joined it in `write_parts`."""
        is_rank_zero = self.process_group.is_rank_zero
        if is_rank_zero:
            save.checkpoint.remove()  # An earlier attempt may have left a damaged checkpoint of this step.
        try:
            hashes = write_parts(save.tensors, save.checkpoint.place, self._writers_group)
            save.tensors.clear()
            if is_rank_zero:
                self._seal(save, hashes)
        except StorageError:
            if is_rank_zero and save.checkpoint.place.is_local:
                with suppress(RaylmError):
                    save.checkpoint.remove()  # On a full disk, the parts would keep the room that a resume needs.
            raise

        if is_rank_zero:
            step = save.progress.step
            # A step that is trained a second time may score worse than the `best/` that it left the first time.
            if (save.progress.best_step, save.progress.best_loss) == (step, save.provenance["val_loss"]):
                self._publish(step, self.run.best)
            self._publish_average(step)
            self.run.checkpoints.prune(step, self.job.config.train.keep_checkpoints)
            self.run.checkpoints.write_ray_index()

    def _seal(self, save: _Save, hashes: dict[str, str]) -> None:
        weights_hash = digest({name: hash for name, hash in hashes.items() if name != METADATA})
        provenance = {"weights_hash": weights_hash} | save.provenance
        for name, content in small_files(self.job.blueprint, self.job.dataset.tokenizer, provenance).items():
            (save.checkpoint.place / name).write(content)
            hashes[name] = hashlib.sha256(content).hexdigest()
        try:
            self.logger.flush()
        except StorageError as error:
            self._log_error = error
        save.checkpoint.seal(save.progress, hashes, **save.manifest)

    def publish_final(self, progress: Progress) -> None:
        """Write the last checkpoint's model as `final/`. Without a validation split, it is `best/` too."""
        if self.process_group.is_rank_zero:
            self._publish(progress.step, self.run.final)
            if progress.best_step is None:
                self._publish(progress.step, self.run.best)
            self._publish_average(progress.step)  # An earlier attempt may have ended just before writing it.
        self.process_group.wait_for_rank_zero()

    def _publish(self, step: int, target: str) -> None:
        with self.fence.guarding():
            publish_model(self.run.checkpoints.of(step).place, Place.of(target))

    def _publish_average(self, step: int) -> None:
        average = self.train_step.average
        if average is None or step == self._step_of_average:
            return
        checkpoint = self.run.checkpoints.of(step)
        manifest = checkpoint.manifest() or {}
        if snapshot.AVERAGE_KEY not in manifest:
            return  # Every update so far was skipped.
        provenance = {"average": average.decay, "val_loss": manifest["metrics"].get("average/val/loss")}
        with self.fence.guarding():
            publish_model(checkpoint.place, Place.of(self.run.average), snapshot.AVERAGE_PREFIX, **provenance)
        self._step_of_average = step
