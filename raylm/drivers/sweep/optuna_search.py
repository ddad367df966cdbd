"""Asks Optuna's TPE sampler for a sweep's next point.

The study is rebuilt from the sweep folder for each point, so a resumed sweep needs no other state. Optuna sees a listed
value as its index in the list, because a value may itself be a list, which Optuna does not support.
"""

import statistics
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from raylm.artifacts.sweep_folder import SweepFolder, final_scores
from raylm.settings.space import Dimension, Point, Space

RANDOM_POINTS = 5  # Points are drawn at random until the sampler has this many results to learn from.
_SEED_STRIDE = 1_000_003  # More than any sweep has points, so that sweeps with nearby seeds share no draws.
_SEED_LIMIT = 2**32  # NumPy takes seeds below this.


def suggest(space: Space, folder: SweepFolder, number: int) -> Point:
    """Return the values of the point with this number, chosen in the light of all points that have ended."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = (space.sweep.seed * _SEED_STRIDE + number) % _SEED_LIMIT
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_POINTS, seed=seed))
    distributions = {key: _distribution(dimension) for key, dimension in space.search.items()}

    has_lossless_trial = any(trial.status == "completed" and not trial.is_lossy for trial in folder.trials)
    for trials in folder.points().values():
        if any(trial.status == "unfinished" for trial in trials):
            continue
        params = {key: _to_param(space.search[key], value) for key, value in trials[0].values.items()}
        scores = final_scores(trials)
        is_unfair = (trials[0].is_lossy and has_lossless_trial) or any(trial.leak for trial in trials)
        if scores and not is_unfair:
            state = TrialState.COMPLETE
            loss = folder.sign * statistics.mean(scores)
        else:  # It failed, was stopped, lost text or leaked. Reporting it as pruned teaches the sampler to avoid it.
            state = TrialState.PRUNED
            loss = None
        study.add_trial(create_trial(state=state, value=loss, params=params, distributions=distributions))

    suggested = study.ask(distributions).params
    return {key: _from_param(space.search[key], param) for key, param in suggested.items()}


def _distribution(dimension: Dimension) -> BaseDistribution:
    if not dimension.bounds:
        return CategoricalDistribution(range(len(dimension.listed or [])))
    low, high = dimension.bounds
    if dimension.integer:
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=bool(dimension.log_uniform))


def _to_param(dimension: Dimension, value: Any) -> Any:
    return dimension.listed.index(value) if dimension.listed else value


def _from_param(dimension: Dimension, param: Any) -> Any:
    return dimension.listed[param] if dimension.listed else param
