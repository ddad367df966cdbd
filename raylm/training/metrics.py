"""The figures that a run reports about its training: the `train/` and `perf/` keys of metrics.jsonl, and report.json.

MFU, stored under the key "utilisation", is the model's FLOPs per second divided by the peak of all ranks' devices. It
counts the time in steps only. "wall_utilisation" counts all time, so evaluating and saving lower it.
"""

import math
import time
from typing import Any

import torch

from raylm.artifacts.checkpoints import Progress
from raylm.data.loader import BatchLoader
from raylm.training import evaluation, hardware, wall_time
from raylm.training.events import Started
from raylm.training.step import StepResult, TrainStep


class TrainingMetrics:
    """Builds records from a run's progress, which the loop keeps up to date."""

    def __init__(self, train_step: TrainStep, loader: BatchLoader, progress: Progress) -> None:
        self.train_step = train_step
        self.model = train_step.model
        self.config = train_step.config
        self.device = train_step.device
        self.world_size = train_step.process_group.world_size
        self.loader = loader
        self.progress = progress
        self.flops_per_token = self.model.flops_per_token()
        self.peak_flops = hardware.peak_flops(self.device, train_step.precision) * self.world_size
        self._has_measured_again = False
        self._tokens_at_last_record = progress.tokens
        self._seconds_at_last_record = progress.train_seconds
        self._clock_at_last_record = time.perf_counter()

    def mfu(self, tokens_per_s: float) -> float:
        flops_per_s = tokens_per_s * self.flops_per_token
        if flops_per_s > self.peak_flops and not self._has_measured_again:
            # The peak was timed while the device was busy with something else.
            self._has_measured_again = True
            peak = hardware.peak_flops_anew(self.device, self.train_step.precision) * self.world_size
            self.peak_flops = max(self.peak_flops, peak)
        return flops_per_s / self.peak_flops

    def start_event(self) -> Started:
        return Started(
            step=self.progress.step,
            steps=self.loader.steps,
            parameters=self.model.parameter_count(),
            flops_per_token=self.flops_per_token,
            tokens_per_step=self.loader.tokens_per_sequence * self.config.train.batch_size,
            epochs=self.loader.epochs(self.loader.steps),
            workers=self.world_size,
            device=hardware.device_name(self.device),
            precision=self.train_step.precision,
        )

    def of_step(self, result: StepResult, lr_scale: float) -> dict[str, Any]:
        """The figures of the step that just ended."""
        progress = self.progress
        record: dict[str, Any] = {"step": progress.step, "tokens": progress.tokens}
        if result.grad_norms:
            record["train/loss"] = result.mean_loss
            record["train/grad_norm"] = result.mean_grad_norm
            record |= self.model.training_metrics(result.sums)
        record["train/lr"] = self.config.optim.lr * lr_scale
        for source, epochs in self.loader.epochs(progress.step).items():
            key = f"train/{source}/epochs" if source else "train/epochs"
            record[key] = epochs
        if self.train_step.counters.skipped:
            record["train/skipped_updates"] = self.train_step.counters.skipped
        if result.layer_norms:
            record |= self.train_step.layer_norms.as_metrics(torch.stack(result.layer_norms).mean(0))
        return record

    def note_peaks(self, result: StepResult) -> None:
        """Remember the step that just ended if its loss or gradient norm is the largest since the last record."""
        peaks = self.progress.peaks
        for key, value in (("train/loss_max", result.mean_loss), ("train/grad_norm_max", result.mean_grad_norm)):
            if value is not None and value > peaks.get(key, -math.inf):
                peaks[key] = value
                peaks[f"{key}_step"] = self.progress.step

    def take_peaks(self) -> dict[str, float]:
        """Return the peaks for a record, and begin the next interval."""
        peaks = self.progress.peaks
        self.progress.peaks = {}
        return peaks

    def of_speed(self) -> dict[str, Any]:
        """The mean speed since the previous call, the memory in use, and where the time has gone so far."""
        progress = self.progress
        record: dict[str, Any] = {f"perf/seconds/{kind}": total for kind, total in wall_time.totals(progress).items()}
        tokens = progress.tokens - self._tokens_at_last_record
        seconds = progress.train_seconds - self._seconds_at_last_record
        self._tokens_at_last_record = progress.tokens
        self._seconds_at_last_record = progress.train_seconds
        record["perf/train_seconds"] = progress.train_seconds
        record["perf/tokens_per_s"] = tokens / seconds
        record["perf/utilisation"] = self.mfu(tokens / seconds)
        now = time.perf_counter()
        record["perf/wall_utilisation"] = self.mfu(tokens / (now - self._clock_at_last_record))
        self._clock_at_last_record = now
        if self.device.type == "cuda":
            record["perf/memory_bytes"] = torch.cuda.memory_allocated(self.device)
            record["perf/peak_memory_bytes"] = torch.cuda.max_memory_allocated(self.device)
        return record

    def final_report(self) -> dict[str, Any]:
        """The content of report.json, without the scores on the held-out splits."""
        progress = self.progress
        tokens_per_s = progress.tokens / progress.train_seconds
        return {
            "status": "completed",
            "steps": progress.step,
            "tokens": progress.tokens,
            "epochs": progress.step * self.config.train.batch_size / self.loader.sequences_per_epoch,
            "parameters": self.model.parameter_count(),
            "flops": self.flops_per_token * progress.tokens,
            "workers": self.world_size,
            "parallel": self.config.train.parallel,
            "device": hardware.device_name(self.device),
            "precision": self.train_step.precision,
            "train_seconds": progress.train_seconds,
            "tokens_per_s": tokens_per_s,
            "utilisation": self.mfu(tokens_per_s),
            "skipped_updates": self.train_step.counters.skipped,
            "best": {"step": progress.best_step or progress.step, "val_loss": progress.best_loss},
        }

    def baseline_warnings(self, val: dict[str, float] | None, last_record: dict[str, Any]) -> list[str]:
        """Return a warning if the run has ended worse than a model that ignores the context."""
        if val and "unigram_loss" in val:
            split, loss, baseline = "validation", val["loss"], val["unigram_loss"]
        elif self.model.is_causal and "train/loss" in last_record:
            log_probabilities = evaluation.unigram_log_probabilities(self.loader, torch.device("cpu"))
            counts = self.loader.unigram_counts
            baseline = -float(counts @ log_probabilities.numpy() / counts.sum())
            split, loss = "training", last_record["train/loss"]
        else:
            return []
        if loss <= baseline:
            return []
        return [
            f"The run ended with a {split} loss of {loss:,.3f}, which is worse than the {baseline:.3f} of the unigram "
            "baseline, a model that ignores the context. If the loss rose, lower optim.lr; if it was still falling, "
            "train for longer."
        ]
