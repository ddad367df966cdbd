"""The training loop. Every family runs this one, on every rank, with or without Ray.

Each pass through `TrainingLoop.run` trains one step, then logs, evaluates, samples and saves if any of those is due.
The position in the data and all randomness are computed from the step number, so a checkpoint stores neither.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from raylm.artifacts.job import Job
from raylm.artifacts.leaks import LEAK_KEY, describe_leak
from raylm.data.loader import BatchLoader
from raylm.errors import Diverged, StorageError, UserError
from raylm.ops import dispatch
from raylm.settings.config import seconds_in
from raylm.storage import Place
from raylm.training import evaluation, hardware, schedule, speech_samples, wall_time
from raylm.training.checkpointer import Checkpointer
from raylm.training.distributed import ProcessGroup, keep_gloo_from_preempting
from raylm.training.events import Hooks, Notice, Stepped
from raylm.training.leak_watch import LeakWatch
from raylm.training.logger import RunLogger
from raylm.training.metrics import TrainingMetrics
from raylm.training.parallelize import parallelize
from raylm.training.prefetch import load_batches
from raylm.training.profiling import StepProfiler, steps_to_trace
from raylm.training.resuming import checkpoint_to_resume, on_this_node
from raylm.training.run_watch import RunWatch
from raylm.training.step import StepResult, TrainStep, Update
from raylm.training.tasks.answering import Answerer, score_together
from raylm.training.tasks.scores import Scores
from raylm.training.tasks.suite import as_metrics
from raylm.training.weights import load_into

T = TypeVar("T")

SIGNALS_TO_END = {"stop", "folder_disturbed"}
SIGNALS_TO_SAVE = {*SIGNALS_TO_END, "save_timer_expired"}
RESCUE_SECONDS = 60.0  # How long a rank that has lost its data waits for the others to lose theirs, to save together.


def train(job: Job, process_group: ProcessGroup, hooks: Hooks) -> bool:
    """Train from the run's newest checkpoint. Return True at the run's end, and False if asked to stop before it."""
    job.run.place.assume_reachable()
    with closing(RunWatch(job)) as watch:
        logger = RunLogger(watch, process_group, hooks.on_event)
        with (
            _explaining_missing_files(watch),
            hardware.explaining_out_of_memory(job.config, process_group, job.depends_on_micro_batches),
            hardware.torch_settings(process_group.device, job.config.cluster.threads),
            dispatch.watching(notify=logger.warn),
        ):
            job.dataset.fetch()
            loop = TrainingLoop(job, process_group, hooks, logger)
            with closing(loop.checkpointer), closing(loop.profiler):
                return loop.run()


@contextmanager
def _explaining_missing_files(watch: RunWatch) -> Iterator[None]:
    """Files can also vanish while they are being written or read, when it is too late to save."""
    try:
        yield
    except (FileNotFoundError, StorageError) as error:
        if watch.is_disturbed():
            raise watch.error(saved_step=None) from error
        file = str(getattr(error, "filename", ""))
        if file.startswith((watch.job.run.path, watch.job.dataset.path)):
            raise UserError(f"{file} was deleted during training. The same command resumes the run.") from error
        raise


class TrainingLoop:
    def __init__(self, job: Job, process_group: ProcessGroup, hooks: Hooks, logger: RunLogger) -> None:
        self.job = job
        self.config = job.config
        self.process_group = process_group
        self.hooks = hooks
        self.loader = BatchLoader(job.dataset, job.config, job.shuffle_shards)
        self.total_steps = self.loader.steps
        self.logger = logger
        self._watches_data = self.loader.map_shards()
        self.tokenizer = job.dataset.tokenizer  # Checkpoints need it, so it is read before its file can vanish.
        with checkpoint_to_resume(job, process_group, logger) as found:
            has_stored_weights = found is not None or (job.origin is not None and not job.adds_token_ids)
            self.parallel = parallelize(job.blueprint, job.config, process_group, for_loading=has_stored_weights)
            self.model = self.parallel.model
            self.train_step = TrainStep(self.parallel, job.depends_on_micro_batches)
            self.checkpointer = Checkpointer(job, self.train_step, logger, on_saved=hooks.saved)
            self.progress = self.checkpointer.restore(found)
        self._rescue_group = process_group.side_group(RESCUE_SECONDS)
        keep_gloo_from_preempting()  # The checkpointer and FSDP have made groups of their own by now.
        self.metrics = TrainingMetrics(self.train_step, self.loader, self.progress)
        traced_steps, profile_warning = steps_to_trace(job.config.train.profile, self.progress.step, self.total_steps)
        if profile_warning:
            logger.warn(profile_warning)
        self.profiler = StepProfiler(traced_steps, self.train_step, logger, self.checkpointer.fence)
        self.leak_watch = LeakWatch(job, self.parallel, logger, self.checkpointer.fence)
        self.last_save_time = time.monotonic()
        self._last_task_scores: dict[bool, dict[str, Scores]] = {}  # Of the last step, by whether they are averaged.

        # If this command wrote the checkpoint, then all the time since was lost to a restart.
        saved_at = found.manifest.get("saved_at", 0.0) if found else 0.0
        wall_time.add(self.progress, "restarts", time.time() - max(saved_at, job.started_at))

    def run(self) -> bool:
        self._start()
        remaining_steps = range(self.progress.step, self.total_steps)
        with closing(load_batches(self._load_batch, remaining_steps, self.process_group.device)) as batches:
            for step in remaining_steps:
                lr_scale = schedule.lr_scale(self.config.optim, step, self.total_steps)
                with self.profiler.tracing(step + 1):
                    result = self._train_one_step(batches, lr_scale)

                if "checkpoint_written" in result.signals:
                    self._finish_save()
                record = self._log_and_evaluate(result, lr_scale)
                if result.signals & SIGNALS_TO_SAVE or self._step_needs_checkpoint():
                    self._save(record or self.metrics.of_step(result, lr_scale))
                if result.signals & SIGNALS_TO_END and not self._is_last_step:
                    self._finish_save()
                    self._check_run_folder()
                    return False
        self._finish()
        return True

    def _train_one_step(self, batches: Iterator[tuple[int, list[Update]]], lr_scale: float) -> StepResult:
        progress = self.progress
        start = time.perf_counter()
        with self._saving_if_data_is_lost(), wall_time.spent_on(progress, "data"), self.train_step.phase("data"):
            tokens, updates = next(batches)
        with_layer_norms = self.config.train.log_layer_norms and self._is_logged(progress.step + 1)
        result = self.train_step.step(
            updates, progress.step, lr_scale, self._signals, with_layer_norms=with_layer_norms
        )
        seconds = time.perf_counter() - start

        progress.step += 1
        progress.tokens += tokens
        progress.train_seconds += seconds
        self.metrics.note_peaks(result)
        self._announce_step(result, tokens / seconds)
        return result

    def _check_run_folder(self) -> None:
        """End the run if its folder was moved or deleted. All ranks must call this, after the last save has ended."""
        watch = self.logger.watch
        error = None
        if self.process_group.is_rank_zero and watch.is_disturbed():
            is_saved = watch.locate().checkpoints.of(self.progress.step).manifest() is not None
            error = watch.error(self.progress.step if is_saved else None)
        error = self.process_group.broadcast_object(error)
        if error:
            raise error

    @contextmanager
    def _saving_if_data_is_lost(self) -> Iterator[None]:
        """A block that reads shards. If they are gone, save the steps so far before the error ends the run."""
        try:
            yield
        except (UserError, FileNotFoundError) as error:
            step = self.progress.step
            message = str(error) if isinstance(error, UserError) else f"A file of {self.job.dataset.path} is missing."
            if step > self.checkpointer.last_saved_step and self.process_group.all_arrive(self._rescue_group):
                self._save({"step": step, "tokens": self.progress.tokens})
                self._finish_save()
                message += f" A checkpoint of step {step:,} was saved, from which the same command resumes."
            raise UserError(message) from error

    def _signals(self) -> dict[str, bool]:
        """Rank 0 decides these for all, since clocks differ and a stop request reaches each rank at its own time."""
        return {
            "stop": self.hooks.should_stop(),
            "save_timer_expired": self._save_timer_expired(),
            "checkpoint_written": self.checkpointer.is_written(),
            "folder_disturbed": self.process_group.is_rank_zero and self.logger.watch.is_disturbed(),
        }

    @property
    def _is_last_step(self) -> bool:
        return self.progress.step == self.total_steps

    def _is_due(self, interval: int) -> bool:
        return _is_multiple(self.progress.step, interval)

    def _is_evaluated(self, step: int) -> bool:
        return step == self.total_steps or _is_multiple(step, self.config.train.eval_every)

    def _is_logged(self, step: int) -> bool:
        return step == 1 or self._is_evaluated(step) or _is_multiple(step, self.config.train.log_every)

    def _start(self) -> None:
        step = self.progress.step
        # A run that crashed after its last checkpoint has no step left, but must still write its report.
        only_report_is_left = self._is_last_step and self.job.run.checkpoints.all()
        if step >= self.total_steps and not only_report_is_left:
            raise UserError(
                f"train.resume_from is at step {step} already, and this run ends at step {self.total_steps}. "
                "Raise train.steps."
            )
        self.logger.emit(self.metrics.start_event())
        for warning in schedule.peak_warnings(self.config.optim, self.total_steps):
            self.logger.warn(warning)

        # A family may freeze parameters by step. Put a resumed model in the state that its last step left it in.
        self.model.begin_step(max(0, step - 1))
        with wall_time.spent_on(self.progress, "evaluation"):
            self.leak_watch.check_at_start(step)
        self.checkpointer.leak = self.leak_watch.leak
        if step == 0 and self.config.train.eval_at_start:
            scores = self._evaluate("validation", self.config.train.eval_rows)
            task_metrics = as_metrics(self._score_tasks())
            self.logger.log_metrics({"step": 0, "tokens": 0} | _prefixed("val/", scores) | task_metrics)

    def _load_batch(self, step: int) -> tuple[int, list[Update]]:
        """The number of tokens in a step's batch, and this rank's micro-batches."""
        sequences = self.loader.batch(step)
        return self.loader.tokens_in(sequences), self.train_step.load(sequences, step)

    def _announce_step(self, result: StepResult, tokens_per_s: float) -> None:
        step = self.progress.step
        self.logger.emit(Stepped(step, result.mean_loss, tokens_per_s))
        for warning in result.warnings:
            self.logger.warn(warning)
        if self._step_ends_epoch() and not self._is_last_step:
            epochs = step * self.config.train.batch_size // self.loader.sequences_per_epoch
            # Only epochs 1, 2, 4, 8 and so on are announced, since a tiny corpus ends an epoch with every step.
            if epochs.bit_count() == 1:
                self.logger.emit(Notice(f"Epoch {epochs} ended at step {step}; the data repeats in a new order."))

    def _step_ends_epoch(self) -> bool:
        batch_size = self.config.train.batch_size
        sequences_seen = self.progress.step * batch_size
        return sequences_seen % self.loader.sequences_per_epoch < batch_size

    def _log_and_evaluate(self, result: StepResult, lr_scale: float) -> dict[str, Any] | None:
        """Write this step's record and sample if they are due, and return the record."""
        settings = self.config.train
        if not self._is_logged(self.progress.step):
            return None

        record = self.metrics.of_step(result, lr_scale) | self.metrics.of_speed()
        if self._is_evaluated(self.progress.step):
            record |= _prefixed("val/", self._validate()) | as_metrics(self._score_tasks())
            if self.train_step.average:
                record |= _prefixed("average/val/", self._evaluate("validation", settings.eval_rows, averaged=True))
                record |= _prefixed("average/", as_metrics(self._score_tasks(averaged=True)))
        record |= self.metrics.take_peaks()
        self.logger.log_metrics(record)

        should_sample = self._is_last_step or self._is_due(settings.sample_every * settings.eval_every)
        if should_sample and settings.sample_every:
            self._write_sample(record.get("val/loss"))
        return record

    def _evaluate(self, split: str, max_sequences: int | None = None, *, averaged: bool = False) -> dict[str, float]:
        evaluate = partial(
            evaluation.evaluate,
            self.model,
            self.loader,
            split,
            self.process_group,
            self.train_step.precision,
            max_sequences,
            in_lockstep=self.parallel.needs_lockstep,
        )
        # The model must have its own weights back before a lost shard makes the run save.
        with self._saving_if_data_is_lost():
            scores = self._infer(evaluate, averaged=averaged)
        if scores and not averaged and not math.isfinite(scores["loss"]):
            raise Diverged(
                f"At step {self.progress.step}, the {split} loss is not finite: the run has diverged. "
                "Its checkpoints are untouched. Lower optim.lr."
            )
        return scores

    def _score_tasks(self, *, averaged: bool = False) -> dict[str, Scores]:
        """The scores on `eval.tasks`. Those of the last step are kept, since the report needs them again."""
        if not self.job.tasks:
            return {}
        if averaged in self._last_task_scores:
            return self._last_task_scores[averaged]

        answerer = Answerer(
            self.model,
            self.tokenizer,
            self.train_step.precision,
            self.process_group,
            in_lockstep=self.parallel.needs_lockstep,
        )
        scores = self._infer(partial(score_together, self.job.tasks, self.job.blueprint, answerer), averaged=averaged)
        if self._is_last_step:
            self._last_task_scores[averaged] = scores
        return scores

    def _infer(self, function: Callable[[], T], *, averaged: bool = False) -> T:
        """Call a function that runs the model, with the moving average of the weights if `averaged` is set."""
        average = self.train_step.average
        weights = average.applied() if average and averaged else nullcontext()
        with wall_time.spent_on(self.progress, "evaluation"), weights:
            return self.parallel.infer(function)

    def _validate(self) -> dict[str, float]:
        """Score a fixed part of the validation split, and note whether this step is the best so far."""
        progress = self.progress
        scores = self._evaluate("validation", self.config.train.eval_rows)
        if scores and (progress.best_loss is None or scores["loss"] < progress.best_loss):
            progress.best_step = progress.step
            progress.best_loss = scores["loss"]
        return scores

    def _write_sample(self, val_loss: float | None) -> None:
        if not (self.process_group.is_rank_zero or self.parallel.needs_lockstep):
            return
        model = self.model
        precision = self.train_step.precision
        if model.vocabulary.codec and model.is_causal:
            in_lockstep = self.parallel.needs_lockstep
            sample = self._infer(partial(speech_samples.sample, model, self.loader, precision, in_lockstep=in_lockstep))
        else:
            sample = {"text": self._infer(partial(evaluation.sample, model, self.tokenizer, self.loader, precision))}
        self.logger.log_sample({"step": self.progress.step, "val/loss": val_loss} | sample)

    def _save_timer_expired(self) -> bool:
        """Whether `train.checkpoint_every` is a time, and that much has passed since the last checkpoint."""
        interval = self.config.train.checkpoint_every
        if isinstance(interval, int) or interval == "epoch":
            return False
        return time.monotonic() - self.last_save_time >= seconds_in(interval)

    def _step_needs_checkpoint(self) -> bool:
        """The reasons to save that follow from the step and its scores, on which all ranks agree."""
        is_new_best = self.progress.best_step == self.progress.step
        if self._is_last_step or is_new_best or self._is_last_step_before_decay():
            return True
        interval = self.config.train.checkpoint_every
        if interval == "epoch":
            return self._step_ends_epoch()
        return isinstance(interval, int) and self._is_due(interval)

    def _is_last_step_before_decay(self) -> bool:
        """A longer run with the `wsd` schedule is identical up to this step, so it can branch off here."""
        return self.progress.step == schedule.decay_start(self.config.optim, self.total_steps)

    def _save(self, record: dict[str, Any]) -> None:
        with wall_time.spent_on(self.progress, "saving"):
            self.checkpointer.start_save(self.progress, record, before_decay=self._is_last_step_before_decay())
        self.last_save_time = time.monotonic()

        dataset = self.job.dataset
        if self._watches_data and not dataset.place.exists():
            self._watches_data = False  # So the warning comes only once.
            self.logger.warn(
                f"The prepared data, {dataset.path}, was deleted or moved. Training goes on with the shards that are "
                "open, and a resume will prepare the data again."
            )

    def _finish_save(self) -> None:
        with wall_time.spent_on(self.progress, "saving"):
            self.checkpointer.finish_save()

    def _score_whole(self, split: str, *, averaged: bool = False) -> dict[str, float] | None:
        if split not in self.job.final_splits:
            return None
        return self._evaluate(split, averaged=averaged) or None

    def _finish(self) -> None:
        """Score the final weights on the whole validation split and the tasks, and the best on the test split."""
        self._finish_save()
        self._check_run_folder()
        with wall_time.spent_on(self.progress, "saving"):
            self.checkpointer.publish_final(self.progress)
        with wall_time.spent_on(self.progress, "evaluation"):
            self.leak_watch.check_at_end()
        report = self.metrics.final_report()
        report[LEAK_KEY] = self.leak_watch.leak
        report["val"] = self._score_whole("validation")
        if self.train_step.average:
            report["average"] = {
                "val": self._score_whole("validation", averaged=True),
                "test": self._score_whole("test", averaged=True),
            }
        if self.job.tasks:
            report["tasks"] = self._score_tasks()
            if self.train_step.average:
                report["average"]["tasks"] = self._score_tasks(averaged=True)
        report["test"] = None
        if "test" in self.job.final_splits and self.loader.held_out("test"):
            with on_this_node(Place.of(self.job.run.best), self.job, self.process_group) as best:
                load_into(self.model, best)
            report["test"] = self._evaluate("test")
        report["wall_seconds"] = wall_time.totals(self.progress)
        self._check_run_folder()
        if self.process_group.is_rank_zero:
            records = self.job.run.metrics
            report["warnings"] = self.metrics.baseline_warnings(report["val"], records[-1] if records else {})
            if self.leak_watch.leak:
                report["warnings"].insert(0, describe_leak(self.leak_watch.leak))
            with self.checkpointer.fence.guarding():
                self.job.run.report_file.write_json(report)
            for warning in report["warnings"]:
                self.logger.warn(warning)


def _is_multiple(step: int, interval: int) -> bool:
    """An interval of 0 means never."""
    return interval > 0 and step % interval == 0


def _prefixed(prefix: str, scores: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}{key}": value for key, value in scores.items()}
