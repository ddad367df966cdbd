"""Saving a run's training state and restoring it. The files' format is in `raylm.artifacts.checkpoints`."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raylm.artifacts import checkpoints
from raylm.artifacts.checkpoints import Checkpoint, Progress
from raylm.artifacts.job import Job
from raylm.artifacts.model_folder import ModelFolder
from raylm.artifacts.run import Run
from raylm.models.family import State
from raylm.ops import dispatch
from raylm.storage import Place, not_visible
from raylm.training.distributed import ProcessGroup
from raylm.training.events import Saved
from raylm.training.logger import RunLogger
from raylm.training.step import Counters, TrainStep
from raylm.training.weights import load_into, read_tensors, write_model, write_tensors

# From this size on, a checkpoint is written in a thread while training goes on. A smaller one takes too little time.
BACKGROUND_MIN_PARAMETERS = 10_000_000


class Snapshot(NamedTuple):
    """All that goes into a checkpoint."""

    progress: Progress
    before_decay: bool
    provenance: dict[str, Any]
    weights: dict[str, Tensor]
    optimizer_state: dict[str, Any]
    carried_state: State


def find_newest(run: Run, process_group: ProcessGroup, logger: RunLogger) -> Checkpoint | None:
    """Return the run's newest intact checkpoint. Rank 0 verifies it for all ranks."""
    if run.record() is None:
        raise not_visible(run.place)
    newest = run.checkpoints.newest_whole(logger.warn) if process_group.is_rank_zero else None
    return process_group.broadcast_object(newest)


class Checkpointer:
    """Every rank calls every public method. All ranks read, and only rank 0 writes."""

    def __init__(
        self, job: Job, train_step: TrainStep, logger: RunLogger, on_saved: Callable[[Place, int], None]
    ) -> None:
        self.job = job
        self.run = job.run
        self.train_step = train_step
        self.process_group = train_step.process_group
        self.logger = logger
        self.on_saved = on_saved
        self.saves_in_background = train_step.model.parameter_count() >= BACKGROUND_MIN_PARAMETERS
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._unfinished: Checkpoint | None = None
        self._write_in_background: Future[None] | None = None

    def close(self) -> None:
        """Let a write in the background end, so that it does not outlive the lock on the run folder."""
        self._writer.shutdown()

    def restore(self, newest: Checkpoint | None) -> Progress:
        """Load the result of `find_newest`, or else what the run starts from, and cut the logs back to match."""
        if newest:
            progress = self._load_checkpoint(newest)
            self.logger.open(up_to_step=newest.step)
        else:
            progress = self._load_origin()
            self.logger.open(up_to_step=None)

        if self.process_group.is_rank_zero:
            self._restore_best(progress)
        return self.process_group.broadcast_object(progress)

    def _load_origin(self) -> Progress:
        """Load what `train.resume_from` or `train.init_from` names, if either is set."""
        origin = self.job.origin
        if origin is None:
            return Progress()
        if not origin.place.exists():
            raise not_visible(origin.place)

        if self.job.config.train.resume_from:
            progress = self._load_checkpoint(Checkpoint(0, origin.place))
            # The other run's best checkpoint is not in this run's folder, so this run chooses its own.
            return replace(progress, best_step=None, best_loss=None)

        model = self.train_step.model
        load_into(model, origin.place)
        self.train_step.state = model.initial_state(self.job.config.train.batch_size)
        return Progress()

    def _load_checkpoint(self, checkpoint: Checkpoint) -> Progress:
        train_step = self.train_step
        progress = checkpoint.progress()
        load_into(train_step.model, checkpoint.place)
        with (checkpoint.place / checkpoints.OPTIMIZER).fetched() as file:
            optimizer_state = torch.load(file, map_location="cpu", weights_only=True)
        train_step.optimizer.load_state_dict(train_step.model, optimizer_state)
        if train_step.state:
            state = read_tensors(checkpoint.place / checkpoints.ROW_STATE)
            train_step.state = {name: tensor.to(train_step.device) for name, tensor in state.items()}
        train_step.counters = Counters(**progress.counters)
        return progress

    def _restore_best(self, progress: Progress) -> None:
        """Rewrite `best/`, which a crash may have left half replaced, or newer than the restored checkpoint."""
        if progress.best_step is None:
            return
        best = self.run.checkpoints.of(progress.best_step)
        was_just_verified = progress.best_step == progress.step
        damage = None if was_just_verified else best.fault()
        if not damage:
            self._copy_model(best.step, self.run.best)
        elif ModelFolder.at(Place.of(self.run.best)):
            self.logger.warn(f"The best checkpoint, {best.place}, is not intact: {damage}. best/ stays as it is.")
        else:
            self.logger.warn(
                f"The best weights are lost: best/ is missing, and of {best.place}, {damage}. "
                "The next evaluation becomes the best."
            )
            progress.best_step = None
            progress.best_loss = None

    def start_save(self, progress: Progress, val_loss: float | None, *, before_decay: bool) -> None:
        """Save the training state. A large one is only copied to host memory here, and `finish_save` must follow."""
        self.finish_save()
        self._unfinished = self.run.checkpoints.of(progress.step)
        if self.process_group.is_rank_zero:
            self.logger.flush()
            snapshot = self._snapshot(progress, val_loss, before_decay)
            if self.saves_in_background:
                self._write_in_background = self._writer.submit(self._write, _copied_to_cpu(snapshot))
            else:
                self._write(snapshot)
        if not self.saves_in_background:
            self.finish_save()

    def is_written(self) -> bool:
        """On rank 0, whether a save in the background has ended, so that `finish_save` would not have to wait."""
        return self._write_in_background is not None and self._write_in_background.done()

    def finish_save(self) -> None:
        """Wait for the save that was started last, raise its error if it failed, and announce the checkpoint."""
        checkpoint = self._unfinished
        if checkpoint is None:
            return
        if self._write_in_background:
            self._write_in_background.result()
        self._write_in_background = None
        self._unfinished = None
        self.logger.emit(Saved(checkpoint.step))
        self.on_saved(checkpoint.place, checkpoint.step)

    def _snapshot(self, progress: Progress, val_loss: float | None, before_decay: bool) -> Snapshot:
        train_step = self.train_step
        model = train_step.model
        provenance = {
            "step": progress.step,
            "tokens": progress.tokens,
            "val_loss": val_loss,
            "parameters": model.parameter_count(),
            "precision": train_step.precision,
            "fast_paths": dispatch.used_paths(),
            **self.job.provenance,
        }
        return Snapshot(
            progress=replace(progress, counters=asdict(train_step.counters)),
            before_decay=before_decay,
            provenance=provenance,
            weights=model.state_dict(),
            optimizer_state=train_step.optimizer.state_dict(model),
            carried_state=train_step.state,
        )

    def _write(self, snapshot: Snapshot) -> None:
        """Write a checkpoint, then `best/` if it is the best, and only then delete older checkpoints."""
        progress = snapshot.progress
        with self.run.checkpoints.writing(progress, self.job.identity, snapshot.before_decay) as folder:
            self._write_files(folder, snapshot)
        if progress.best_step == progress.step:
            self._copy_model(progress.step, self.run.best)
        self.run.checkpoints.prune(progress.step, self.job.config.train.keep_checkpoints)

    def _write_files(self, folder: Path, snapshot: Snapshot) -> None:
        write_model(folder, self.job.blueprint, snapshot.weights, self.job.dataset.tokenizer, snapshot.provenance)
        if snapshot.carried_state:
            write_tensors(snapshot.carried_state, folder / checkpoints.ROW_STATE)
        try:
            with (folder / checkpoints.OPTIMIZER).open("wb") as file:
                torch.save(snapshot.optimizer_state, file)
        except RuntimeError as error:
            # On a full disk, torch.save raises a RuntimeError while closing its file. The OSError is the real cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise

    def publish_final(self, progress: Progress) -> None:
        """Copy the last checkpoint's model to `final/`. Without a validation split, it is `best/` too."""
        if self.process_group.is_rank_zero:
            self._copy_model(progress.step, self.run.final)
            if progress.best_step is None:
                self._copy_model(progress.step, self.run.best)
        self.process_group.wait_for_rank_zero()

    def _copy_model(self, step: int, target: str) -> None:
        source = ModelFolder(self.run.checkpoints.of(step).place, self.job.blueprint, {})
        source.copy_to(Place.of(target))


def _copied_to_cpu(snapshot: Snapshot) -> Snapshot:
    """Return a snapshot that shares no tensor with the model and the optimizer, which go on changing."""

    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to("cpu", copy=True)
        if isinstance(value, dict):
            return {key: copy(item) for key, item in value.items()}
        return value

    return Snapshot(*(copy(part) for part in snapshot))
