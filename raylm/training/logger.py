"""Where a run's metrics, samples and notices go: into its two log files, and as events to whoever started it."""

from typing import Any

from raylm.artifacts.metrics_log import MetricsLog
from raylm.artifacts.run import Run
from raylm.storage.lock import Fence
from raylm.training.distributed import ProcessGroup
from raylm.training.events import Event, Listener, Notice, Recorded, Sampled


class RunLogger:
    """Every rank may call these methods. Only rank 0 writes or emits anything."""

    def __init__(self, run: Run, process_group: ProcessGroup, listener: Listener) -> None:
        self.run = run
        self.is_enabled = process_group.is_rank_zero
        self.listener = listener

    def open(self, up_to_step: int | None, fence: Fence) -> None:
        """Open the log files, keeping their records up to this step, or none of them."""
        if self.is_enabled:
            self.metrics = MetricsLog(self.run.metrics_file, up_to_step, fence)
            self.samples = MetricsLog(self.run.samples_file, up_to_step, fence)

    def emit(self, event: Event) -> None:
        if self.is_enabled:
            self.listener(event)

    def warn(self, text: str) -> None:
        self.emit(Notice(text, is_warning=True))

    def log_metrics(self, record: dict[str, Any]) -> None:
        if self.is_enabled:
            self.metrics.add(record)
            self.listener(Recorded(record))

    def log_sample(self, record: dict[str, Any]) -> None:
        if self.is_enabled:
            self.samples.add(record)
            self.listener(Sampled(record))

    def flush(self) -> None:
        if self.is_enabled:
            self.metrics.flush()
            self.samples.flush()
