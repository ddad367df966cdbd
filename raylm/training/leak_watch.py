"""Testing a run's model for leaks before training and after it, and recording what is found."""

from collections.abc import Callable
from typing import Any

from raylm.artifacts.job import Job
from raylm.artifacts.leaks import LEAK_FILE, LEAK_KEY, describe_leak
from raylm.artifacts.model_folder import PROVENANCE
from raylm.storage import Place
from raylm.storage.lock import Fence
from raylm.training.causality import Causality, check_model
from raylm.training.logger import RunLogger
from raylm.training.parallelize import Parallel


class LeakWatch:
    """Every rank calls every public method. A leak that was once found stays on the run's record."""

    def __init__(self, job: Job, parallel: Parallel, logger: RunLogger, fence: Fence) -> None:
        self.job = job
        self.parallel = parallel
        self.process_group = parallel.process_group
        self.logger = logger
        self.fence = fence
        self.leak: str | None = self.process_group.broadcast_object(
            job.run.leak if self.process_group.is_rank_zero else None
        )

    def check_at_start(self, step: int) -> None:
        # A user's model may have begun under the first release, which did not test it.
        is_due = step == 0 or bool(self.job.blueprint.sources)
        if is_due and self.leak is None and not self.job.is_tested_for_leaks:
            self._check(is_trained=False)
        if self.leak:
            self.logger.warn(describe_leak(self.leak))

    def check_at_end(self) -> None:
        """Call this once the run's models are published. It marks those that were saved before the leak was known."""
        if self.leak is None:
            self._check(is_trained=True)
        if self.leak is None or not self.process_group.is_rank_zero:
            return
        run = self.job.run
        for folder in (run.best, run.final, run.average):
            file = Place.of(folder) / PROVENANCE
            if file.exists():
                with self.fence.guarding():
                    file.write_json(file.read_json() | {LEAK_KEY: self.leak})

    def _check(self, *, is_trained: bool) -> None:
        parallel = self.parallel
        verdict = Causality()
        if parallel.needs_lockstep or self.process_group.is_rank_zero:
            verdict = check_model(
                parallel.model,
                is_trained=is_trained,
                is_thorough=bool(self.job.blueprint.sources),
                precision=parallel.precision,
                infer=self._infer_together if parallel.needs_lockstep else None,
            )
        if verdict.untested:
            when = "after" if is_trained else "before"
            self.logger.warn(f"The model could not be tested for leaks {when} training, because {verdict.untested}.")
        self.leak = self.process_group.broadcast_object(verdict.leak)
        if self.leak and self.process_group.is_rank_zero:
            with self.fence.guarding():
                (self.job.run.place / LEAK_FILE).write_json({LEAK_KEY: self.leak})

    def _infer_together(self, function: Callable[[], Any]) -> Any:
        """All ranks go by rank 0's result, so that they decide on the same further passes."""
        return self.process_group.broadcast_object(self.parallel.infer(function))
