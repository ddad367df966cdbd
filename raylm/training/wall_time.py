"""Where a run's wall-clock time goes, as rank 0 sees it. The totals last through restarts.

    steps       computing, in the steps that count
    data        waiting for a batch
    evaluation  scoring and writing samples
    saving      holding up training for checkpoints, `best/` and `final/`
    restarts    starting and restoring the workers, and after a failure also the steps that were lost

The time between two commands is not counted, and neither is preparing the data.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from raylm.artifacts.checkpoints import Progress

OTHER_KINDS = ("data", "evaluation", "saving", "restarts")


def add(progress: Progress, kind: str, seconds: float) -> None:
    progress.other_seconds[kind] = progress.other_seconds.get(kind, 0.0) + max(0.0, seconds)


@contextmanager
def spent_on(progress: Progress, kind: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    add(progress, kind, time.perf_counter() - start)


def totals(progress: Progress) -> dict[str, float]:
    others = {kind: progress.other_seconds.get(kind, 0.0) for kind in OTHER_KINDS}
    # `train_seconds`, from which the speed is computed, includes the wait for data.
    return {"steps": progress.train_seconds - others["data"], **others}
