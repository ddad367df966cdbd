"""Optuna's next point. The study is rebuilt from the ledger each time, so a resumed sweep has no other state."""

import statistics
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from raylm.artifacts.sweep_folder import SweepFolder
from raylm.settings.space import Dimension, Point, Space

RANDOM_POINTS = 5  # Before it has anything to learn from.


def _distribution(dimension: Dimension) -> BaseDistribution:
    if not dimension.bounds:  # By index, since a value may be a list.
        return CategoricalDistribution(range(len(dimension.listed or [])))
    if dimension.integer:
        return IntDistribution(*dimension.bounds)
    return FloatDistribution(*dimension.bounds, log=bool(dimension.log_uniform))


def suggest(space: Space, ledger: SweepFolder, number: int) -> Point:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: _distribution(dimension) for key, dimension in space.search.items()}
    listed: dict[str, Any] = {key: dimension.listed for key, dimension in space.search.items() if dimension.listed}
    seed = (space.sweep.seed * 1_000_003 + number) % 2**32
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_POINTS, seed=seed))
    for point, trials in ledger.points().items():
        if all(trial.status != "unfinished" for trial in trials):
            params = {key: listed[key].index(it) if key in listed else it for key, it in trials[0].values.items()}
            scores = ledger.scores(point)
            value = ledger.sign * statistics.mean(scores) if scores else None
            state = TrialState.COMPLETE if scores else TrialState.PRUNED  # It learns to avoid what fails, too.
            study.add_trial(create_trial(state=state, value=value, params=params, distributions=distributions))
    return {key: listed[key][it] if key in listed else it for key, it in study.ask(distributions).params.items()}
