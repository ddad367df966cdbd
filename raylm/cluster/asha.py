"""Ray Tune's ASHA scheduler as a plain object that is asked about one evaluation at a time. It needs no cluster.

ASHA (asynchronous successive halving) compares trials at fixed stages of their training, called rungs. At each rung,
it stops a trial that is not among the best of those that got there before it.
"""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

# Progress is measured in thousandths of a trial, and not in steps, so that trials of different lengths compare.
_FULL_PROGRESS = 1000
# The rungs lie this much early, so that rounding cannot put an evaluation just before the rung that it is meant for.
_RUNG_SLACK = 1e-6


class Asha:
    def __init__(self, *, grace: float, reduction: float) -> None:
        """The first rung is at the fraction `grace` of a trial, and each further one is `reduction` times later.

        About one in `reduction` trials passes each rung.
        """
        first_rung: Any = _FULL_PROGRESS * grace - _RUNG_SLACK  # Tune's annotation says int, but a float works.
        self._scheduler: Any = ASHAScheduler(
            time_attr="progress",
            metric="loss",
            mode="min",
            max_t=_FULL_PROGRESS,
            grace_period=first_rung,
            reduction_factor=reduction,
        )
        self._first_rung = first_rung
        self._reduction = reduction
        self._rungs_reached: dict[str, int] = {}  # By the name of the trial.

    def should_continue(self, trial_name: str, fraction_done: float, loss: float) -> bool:
        """Record one evaluation, and return whether its trial may go on. A lower `loss` is better.

        Only a trial's first evaluation at or after a rung counts. Tune would enter a later one at any earlier rung that
        the trial has no score for, where it would beat the early scores of better trials.
        """
        progress = _FULL_PROGRESS * fraction_done
        rungs = self._count_rungs(progress)
        if rungs <= self._rungs_reached.get(trial_name, 0):
            return True

        # The scheduler reads only the id of a trial, and nothing of Tune's controller, for which None stands in.
        trial = SimpleNamespace(trial_id=trial_name)
        if trial_name not in self._rungs_reached:
            self._scheduler.on_trial_add(None, trial)
        self._rungs_reached[trial_name] = rungs
        return self._scheduler.on_trial_result(None, trial, {"progress": progress, "loss": loss}) != TrialScheduler.STOP

    def _count_rungs(self, progress: float) -> int:
        count = 0
        while self._first_rung * self._reduction**count <= progress:
            count += 1
        return count
