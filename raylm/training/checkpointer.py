"""What a run writes as it goes, and how a run is taken up again from it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from raylm.artifacts import checkpoints
from raylm.artifacts.checkpoints import Checkpoint, Progress
from raylm.artifacts.job import Job
from raylm.artifacts.metrics_log import MetricsLog
from raylm.artifacts.model_folder import ModelFolder
from raylm.storage import Place, not_visible
from raylm.training.events import Event, Hooks, Notice, Recorded, Sampled, Saved
from raylm.training.step import Counters, TrainStep
from raylm.training.weights import load_into, read_tensors, write_model, write_tensors


class Checkpointer:
    """All workers call every method; the leader does the writing."""

    def __init__(self, job: Job, learner: TrainStep, hooks: Hooks) -> None:
        self.job, self.learner, self.hooks = job, learner, hooks
        self.run, self.process_group = job.run, learner.process_group

    def tell(self, event: Event) -> None:
        if self.process_group.is_rank_zero:
            self.hooks.tell(event)

    def warn(self, text: str) -> None:
        self.tell(Notice(text, is_warning=True))

    def restore(self) -> Progress:
        """Load the newest whole checkpoint, or else what the run starts from."""
        job, origin = self.job, self.job.origin
        if self.run.record() is None:
            raise not_visible(self.run.place)
        newest = self.process_group.leaders(
            self.run.checkpoints.newest_whole(self.warn) if self.process_group.is_rank_zero else None
        )
        progress = Progress()
        if newest:
            progress = self._load(newest)
        elif origin and not origin.place.exists():
            raise not_visible(origin.place)
        elif origin and job.config.train.resume_from:
            progress = replace(self._load(Checkpoint(0, origin.place)), best_step=None, best_loss=None)
        elif origin:
            load_into(self.learner.model, origin.place)
            self.learner.state = self.learner.model.initial_state(job.config.train.batch_size)
        if self.process_group.is_rank_zero:
            self.metrics = MetricsLog(self.run.metrics_file, newest.step if newest else None)
            self.samples = MetricsLog(self.run.samples_file, newest.step if newest else None)
            self._restore_best(progress)
        return self.process_group.leaders(progress)

    def _load(self, checkpoint: Checkpoint) -> Progress:
        learner, progress = self.learner, checkpoint.progress()
        load_into(learner.model, checkpoint.place)
        with (checkpoint.place / checkpoints.OPTIMIZER).fetched() as file:
            learner.optimizer.load_state_dict(learner.model, torch.load(file, "cpu", weights_only=True))
        if learner.state:
            state = read_tensors(checkpoint.place / checkpoints.ROW_STATE)
            learner.state = {name: tensor.to(self.process_group.device) for name, tensor in state.items()}
        learner.counters = Counters(**progress.counters)
        return progress

    def _restore_best(self, progress: Progress) -> None:
        """A crash may have left `best/` half replaced, or ahead of the checkpoint."""
        if progress.best_step is None:
            return
        best = self.run.checkpoints.of(progress.best_step)
        if progress.best_step == progress.step or not (fault := best.fault()):
            self.folder(best.place).copy_to(Place.of(self.run.best))
        elif ModelFolder.at(Place.of(self.run.best)):
            self.warn(f"The best checkpoint, {best.place}, is not whole: {fault}. best/ stays as it is.")
        else:
            self.warn(f"The best weights are lost: best/ is missing, and of {best.place}, {fault}. Choosing anew.")
            progress.best_step = progress.best_loss = None

    def folder(self, place: Place) -> ModelFolder:
        return ModelFolder(place, self.job.blueprint, {})

    def record(self, record: dict[str, Any]) -> None:
        if self.process_group.is_rank_zero:
            self.metrics.add(record)
            self.hooks.tell(Recorded(record))

    def record_sample(self, record: dict[str, Any]) -> None:
        if self.process_group.is_rank_zero:
            self.samples.add(record)
            self.hooks.tell(Sampled(record))

    def save(self, progress: Progress, val_loss: float | None, before_decay: bool = False) -> None:
        """Write a checkpoint, then `best/` if it is the best, and only then delete older ones."""
        place = self.run.checkpoints.of(progress.step).place
        if self.process_group.is_rank_zero:
            self.metrics.flush()
            self.samples.flush()
            progress.counters = asdict(self.learner.counters)
            with self.run.checkpoints.writing(progress, self.job.identity, before_decay) as draft:
                self._write(draft, progress, val_loss)
            if progress.best_step == progress.step:
                self.folder(place).copy_to(Place.of(self.run.best))
            self.run.checkpoints.prune(progress.step, self.job.config.train.keep_checkpoints)
            self.hooks.tell(Saved(progress.step))
        self.hooks.saved(place, progress.step)

    def _write(self, draft: Path, progress: Progress, val_loss: float | None) -> None:
        job, learner, model = self.job, self.learner, self.learner.model
        reached = {
            "step": progress.step,
            "tokens": progress.tokens,
            "val_loss": val_loss,
            "parameters": model.parameter_count(),
            "precision": learner.precision,
        }
        write_model(draft, job.blueprint, model.state_dict(), job.dataset.tokenizer, reached | job.provenance)
        if learner.state:
            write_tensors(learner.state, draft / checkpoints.ROW_STATE)
        try:
            with (draft / checkpoints.OPTIMIZER).open("wb") as file:
                torch.save(learner.optimizer.state_dict(model), file)
        except RuntimeError as error:  # torch's writer hides the full disk behind its own failure to close.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def publish_final(self, progress: Progress) -> None:
        if self.process_group.is_rank_zero:
            last = self.folder(self.run.checkpoints.of(progress.step).place)
            last.copy_to(Place.of(self.run.final))
            if progress.best_step is None:  # There was no validation split to choose by.
                last.copy_to(Place.of(self.run.best))
        self.process_group.leaders(None)
