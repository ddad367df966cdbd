"""Where a run's metrics, samples and notices go: into its two log files, and as events to whoever started it."""

from typing import Any

from raylm.artifacts.metrics_log import MetricsLog, read_records
from raylm.storage import Place
from raylm.storage.lock import Fence
from raylm.training.distributed import ProcessGroup
from raylm.training.events import Event, Listener, Notice, Recorded, Sampled
from raylm.training.run_watch import RunWatch


class RunLogger:
    """Every rank may call these methods. Only rank 0 writes or emits anything."""

    def __init__(self, watch: RunWatch, process_group: ProcessGroup, listener: Listener) -> None:
        self.watch = watch
        self.is_enabled = process_group.is_rank_zero
        self.listener = listener

    def open(self, up_to_step: int | None, fence: Fence) -> None:
        """Open the log files, keeping their records up to this step, or none of them."""
        if not self.is_enabled:
            return
        run = self.watch.job.run
        if up_to_step is None:
            self._set_aside(run.metrics_file, fence)
        self.metrics = MetricsLog(run.metrics_file, up_to_step, fence)
        self.samples = MetricsLog(run.samples_file, up_to_step, fence)

    def _set_aside(self, log: Place, fence: Fence) -> None:
        """Keep a copy of the log of an attempt that left no checkpoint, and is therefore trained again."""
        records = read_records(log)
        if records:
            copy = log.parent / f"metrics-to-step-{records[-1]['step']}.jsonl"
            with fence.guarding():
                log.copy_to(copy)
            self.warn(f"There is no whole checkpoint, so the run starts over. Its earlier log is kept as {copy}.")

    def emit(self, event: Event) -> None:
        if self.is_enabled:
            self.listener(event)

    def warn(self, text: str) -> None:
        self.emit(Notice(text, is_warning=True))

    def log_metrics(self, record: dict[str, Any]) -> None:
        if self.is_enabled:
            self.metrics.file = self.watch.locate().metrics_file
            self.metrics.add(record)
            self.listener(Recorded(record))

    def log_sample(self, record: dict[str, Any]) -> None:
        if self.is_enabled:
            self.samples.file = self.watch.locate().samples_file
            self.samples.add(record)
            self.listener(Sampled(record))

    def flush(self) -> None:
        if self.is_enabled:
            self.metrics.flush()
            self.samples.flush()
