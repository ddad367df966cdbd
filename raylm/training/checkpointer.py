"""Saving a run's training state and restoring it. The files' format is in `raylm.artifacts.checkpoints`."""

from dataclasses import asdict, replace
from pathlib import Path

import torch

from raylm.artifacts import checkpoints
from raylm.artifacts.checkpoints import Checkpoint, Progress
from raylm.artifacts.job import Job
from raylm.artifacts.model_folder import ModelFolder
from raylm.storage import Place, not_visible
from raylm.training.events import Saved
from raylm.training.logger import RunLogger
from raylm.training.step import Counters, TrainStep
from raylm.training.weights import load_into, read_tensors, write_model, write_tensors


class Checkpointer:
    """Every rank calls every public method. All ranks read, and only rank 0 writes."""

    def __init__(self, job: Job, train_step: TrainStep, logger: RunLogger) -> None:
        self.job = job
        self.run = job.run
        self.train_step = train_step
        self.process_group = train_step.process_group
        self.logger = logger

    def restore(self) -> Progress:
        """Load the newest intact checkpoint, or else what the run starts from, and cut the logs back to match."""
        if self.run.record() is None:
            raise not_visible(self.run.place)

        newest = None
        if self.process_group.is_rank_zero:
            newest = self.run.checkpoints.newest_whole(self.logger.warn)
        newest = self.process_group.broadcast_object(newest)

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

    def save(self, progress: Progress, val_loss: float | None, *, before_decay: bool) -> Checkpoint:
        """Write a checkpoint, then `best/` if it is the best, and only then delete older checkpoints."""
        if self.process_group.is_rank_zero:
            self.logger.flush()
            progress.counters = asdict(self.train_step.counters)
            with self.run.checkpoints.writing(progress, self.job.identity, before_decay) as folder:
                self._write_files(folder, progress, val_loss)
            if progress.best_step == progress.step:
                self._copy_model(progress.step, self.run.best)
            self.run.checkpoints.prune(progress.step, self.job.config.train.keep_checkpoints)
            self.logger.emit(Saved(progress.step))
        return self.run.checkpoints.of(progress.step)

    def _write_files(self, folder: Path, progress: Progress, val_loss: float | None) -> None:
        job = self.job
        train_step = self.train_step
        model = train_step.model
        provenance = {
            "step": progress.step,
            "tokens": progress.tokens,
            "val_loss": val_loss,
            "parameters": model.parameter_count(),
            "precision": train_step.precision,
            **job.provenance,
        }
        write_model(folder, job.blueprint, model.state_dict(), job.dataset.tokenizer, provenance)
        if train_step.state:
            write_tensors(train_step.state, folder / checkpoints.ROW_STATE)
        try:
            with (folder / checkpoints.OPTIMIZER).open("wb") as file:
                torch.save(train_step.optimizer.state_dict(model), file)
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
