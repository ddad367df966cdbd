"""The training loop. Every family, and every worker in or outside Ray, runs this one."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from raylm.artifacts.job import Job
from raylm.data.loader import BatchLoader
from raylm.errors import Diverged, UserError
from raylm.settings.config import Config, seconds_in
from raylm.storage import Place
from raylm.training import evaluation, hardware, schedule
from raylm.training.checkpointer import Checkpointer
from raylm.training.distributed import ProcessGroup
from raylm.training.events import Hooks, Notice, Started, Stepped
from raylm.training.step import StepResult, TrainStep, Update
from raylm.training.weights import load_into


def train(job: Job, process_group: ProcessGroup, hooks: Hooks) -> bool:
    """Train from the run's newest checkpoint until its end (True), or until asked to stop (False)."""
    with _torch_set_up(job.config, process_group):
        job.dataset.fetch()
        return _Training(job, process_group, hooks).run()


class _Training:
    def __init__(self, job: Job, process_group: ProcessGroup, hooks: Hooks) -> None:
        self.job, self.config, self.process_group, self.hooks = job, job.config, process_group, hooks
        self.feed = BatchLoader(job.dataset, job.config)
        self.steps = self.feed.steps
        self.learner = TrainStep(job.blueprint.build(job.config.train.seed), job.config, process_group)
        self.model = self.learner.model
        self.archive = Checkpointer(job, self.learner, hooks)
        self.progress = self.archive.restore()
        self.flops_per_token = self.model.flops_per_token()
        self.peak_flops = hardware.peak_flops(process_group.device, self.learner.precision) * process_group.world_size
        self.logged = (self.progress.tokens, self.progress.train_seconds)
        self.saved_at = time.monotonic()

    def run(self) -> bool:
        config, progress, archive = self.config, self.progress, self.archive
        self._begin()
        began = time.perf_counter()
        for tokens, updates in self._batches():
            lr_scale = schedule.lr_scale(config.optim, progress.step, self.steps)
            result = self.learner.step(updates, progress.step, lr_scale)
            stop, save_is_due = self.process_group.leaders_flags(self.hooks.should_stop(), self._clock_says_save())
            seconds = time.perf_counter() - began
            progress.step += 1
            progress.tokens += tokens
            progress.train_seconds += seconds
            step, is_last = progress.step, progress.step == self.steps
            self._tell(result, tokens / seconds)

            record: dict[str, Any] = {}
            evaluates = is_last or _every(config.train.eval_every, step)
            if evaluates or step == 1 or _every(config.train.log_every, step):
                record = self._training_record(result, lr_scale)
            if evaluates:
                record |= self._validate()
            if record:
                archive.record({"step": step} | record)
            if evaluates:
                self._sample(record)

            before_decay = step == schedule.decay_start(config.optim, self.steps)
            if stop or is_last or before_decay or save_is_due or self._count_says_save() or progress.best_step == step:
                archive.save(progress, record.get("val/loss"), before_decay)
                self.saved_at = time.monotonic()
            if stop and not is_last:
                return False
            began = time.perf_counter()
        self._finish()
        return True

    def _begin(self) -> None:
        progress, train = self.progress, self.config.train
        if progress.step > self.steps or (progress.step == self.steps and not self.job.run.checkpoints.all()):
            raise UserError(
                f"train.resume_from is at step {progress.step} already, and this run ends at step {self.steps}. "
                "Raise train.steps."
            )
        started = Started(
            progress.step,
            self.steps,
            self.model.parameter_count(),
            self.flops_per_token,
            self.feed.tokens_per_row * train.batch_size,
            self.feed.epochs(self.steps),
            self.process_group.world_size,
            hardware.device_name(self.process_group.device),
            self.learner.precision,
        )
        self.archive.tell(started)
        self.model.begin_step(max(0, progress.step - 1))  # As an unbroken run would have left it.
        if progress.step == 0 and train.eval_at_start:
            self.archive.record({"step": 0, "tokens": 0} | _prefixed("val", self._evaluate("validation", True)))

    def _batches(self) -> Iterator[tuple[int, list[Update]]]:
        """Each step's tokens and work. On a GPU, a thread has the next on the device while this one trains."""

        def load(step: int) -> tuple[int, list[Update]]:
            rows = self.feed.batch(step)
            return self.feed.tokens_in(rows), self.learner.load(rows, step)

        steps = range(self.progress.step, self.steps)
        if self.process_group.device.type == "cpu":  # A thread would only take turns with the model.
            yield from map(load, steps)
            return
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(self.process_group.device,)) as pool:
            yield from prefetched(pool, load, steps)

    def _tell(self, result: StepResult, tokens_per_s: float) -> None:
        step = self.progress.step
        self.archive.tell(Stepped(step, _mean_loss(result), tokens_per_s))
        for warning in result.warnings:
            self.archive.warn(warning)
        if self._ends_epoch() and step < self.steps:
            done = step * self.config.train.batch_size // self.feed.rows_per_epoch
            if done & (done - 1) == 0:  # Ever more rarely, since a tiny corpus ends one with every step.
                self.archive.tell(Notice(f"Epoch {done} ended at step {step}; the rows come again in a new order."))

    def _ends_epoch(self) -> bool:
        size = self.config.train.batch_size
        return self.progress.step * size % self.feed.rows_per_epoch < size

    def _count_says_save(self) -> bool:
        every = self.config.train.checkpoint_every
        return self._ends_epoch() if every == "epoch" else isinstance(every, int) and _every(every, self.progress.step)

    def _clock_says_save(self) -> bool:
        every = self.config.train.checkpoint_every
        return isinstance(every, str) and every != "epoch" and time.monotonic() - self.saved_at >= seconds_in(every)

    def _training_record(self, result: StepResult, lr_scale: float) -> dict[str, Any]:
        progress, (tokens, seconds) = self.progress, self.logged
        self.logged = (progress.tokens, progress.train_seconds)
        speed = (progress.tokens - tokens) / (progress.train_seconds - seconds)
        record: dict[str, Any] = {"tokens": progress.tokens}
        if result.norms:
            record["train/loss"] = _mean_loss(result)
            record["train/grad_norm"] = sum(result.norms) / len(result.norms)
            record |= self.model.training_metrics(result.sums)
        record["train/lr"] = self.config.optim.lr * lr_scale
        for source, epochs in self.feed.epochs(progress.step).items():
            record[f"train/{source}/epochs" if source else "train/epochs"] = epochs
        if self.learner.counters.skipped:
            record["train/skipped_updates"] = self.learner.counters.skipped
        record["perf/train_seconds"] = progress.train_seconds
        record["perf/tokens_per_s"] = speed
        record["perf/utilisation"] = speed * self.flops_per_token / self.peak_flops
        if self.process_group.device.type == "cuda":
            record["perf/memory_bytes"] = torch.cuda.memory_allocated(self.process_group.device)
            record["perf/peak_memory_bytes"] = torch.cuda.max_memory_allocated(self.process_group.device)
        return record

    def _evaluate(self, split: str, in_part: bool = False) -> dict[str, float]:
        most_rows = self.config.train.eval_rows if in_part else None
        metrics = evaluation.evaluate(
            self.model, self.feed, split, self.process_group, self.learner.precision, most_rows
        )
        if metrics and not math.isfinite(metrics["loss"]):
            raise Diverged(
                f"At step {self.progress.step}, the {split} loss is not finite: the run has diverged. "
                "Its checkpoints are untouched. Lower optim.lr."
            )
        return metrics

    def _validate(self) -> dict[str, float]:
        metrics, progress = self._evaluate("validation", in_part=True), self.progress
        if metrics and (progress.best_loss is None or metrics["loss"] < progress.best_loss):
            progress.best_step, progress.best_loss = progress.step, metrics["loss"]
        return _prefixed("val", metrics)

    def _sample(self, record: dict[str, Any]) -> None:
        train, step = self.config.train, self.progress.step
        is_due = step == self.steps or _every(train.sample_every * train.eval_every, step)
        if self.process_group.is_rank_zero and train.sample_every and is_due:
            tokenizer = self.job.dataset.tokenizer
            text = evaluation.sample(self.model, tokenizer, train.sample_prompt, self.learner.precision)
            self.archive.record_sample({"step": step, "val/loss": record.get("val/loss"), "text": text})

    def _finish(self) -> None:
        progress = self.progress
        self.archive.publish_final(progress)
        speed = progress.tokens / progress.train_seconds
        report = {
            "status": "completed",
            "steps": progress.step,
            "tokens": progress.tokens,
            "epochs": progress.step * self.config.train.batch_size / self.feed.rows_per_epoch,
            "parameters": self.model.parameter_count(),
            "flops": self.flops_per_token * progress.tokens,
            "workers": self.process_group.world_size,
            "device": hardware.device_name(self.process_group.device),
            "precision": self.learner.precision,
            "train_seconds": progress.train_seconds,
            "tokens_per_s": speed,
            "utilisation": speed * self.flops_per_token / self.peak_flops,
            "skipped_updates": self.learner.counters.skipped,
            "best": {"step": progress.best_step or progress.step, "val_loss": progress.best_loss},
            "val": self._evaluate("validation") or None,
            "test": None,
        }
        if self.feed.held_out("test"):
            load_into(self.model, Place.of(self.job.run.best))
            report["test"] = self._evaluate("test")
        if self.process_group.is_rank_zero:
            self.job.run.report_file.write_json(report)


def prefetched(pool: ThreadPoolExecutor, load: Any, steps: range) -> Iterator[Any]:
    """`map(load, steps)`, one ahead."""
    coming = [pool.submit(load, step) for step in steps[:1]]
    for step in steps[1:]:
        coming.append(pool.submit(load, step))
        yield coming.pop(0).result()
    yield from (future.result() for future in coming)


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


def _mean_loss(result: StepResult) -> float | None:
    return float(result.sums["loss"]) / float(result.sums["targets"]) if result.norms else None


def _prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


@contextmanager
def _torch_set_up(config: Config, process_group: ProcessGroup) -> Iterator[None]:
    """Threads, TF32 and the random state belong to the process, which may be a notebook's; so they are put back."""
    threads, matmul = torch.get_num_threads(), torch.get_float32_matmul_precision()
    on_gpu = process_group.device.type == "cuda"
    torch.set_num_threads(config.cluster.threads or threads)
    if on_gpu:
        torch.set_float32_matmul_precision("high")
    try:
        with torch.random.fork_rng([process_group.device] if on_gpu else []):
            yield
    except (RuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        rows = config.train.micro_batch_size or -(-config.train.batch_size // process_group.world_size)
        remedy = f"Lower train.micro_batch_size from {rows}, which keeps the batch and the run" if rows > 1 else ""
        raise UserError(
            f"The {hardware.device_name(process_group.device)} ran out of memory. "
            f"{remedy or 'Lower data.seq_len or the size of the model'}; or set train.recompute=true."
        ) from error
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(matmul)
