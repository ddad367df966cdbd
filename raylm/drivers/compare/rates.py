"""The search for a learning rate: a grid around the candidate's own rate, which grows while its best is at an edge."""

import math
from collections.abc import Callable
from typing import NamedTuple

from raylm.settings.study import CompareSettings


class RateSearch(NamedTuple):
    rates: list[float]  # Those that are tried so far, the lowest first.
    is_over: bool
    best: float | None = None  # It is None until the search is over, and then if no rate gave a score.
    is_at_edge: bool = False


def search_rates(
    centre: float, settings: CompareSettings, score_of: Callable[[float], float | None], gives_up: Callable[[], bool]
) -> RateSearch:
    """Replay the search as far as the scores are known.

    `score_of` returns None for a rate whose run has not ended, and infinity for one that gave no score. If no rate has
    a score, lower ones are tried, unless `gives_up` says that they would fare no better.
    """
    lowest = -((settings.lr_trials - 1) // 2)
    highest = lowest + settings.lr_trials - 1
    while True:
        rates = [_rate(centre, settings.lr_factor, power) for power in range(lowest, highest + 1)]
        scores = {rate: score_of(rate) for rate in rates}
        ended = {rate: score for rate, score in scores.items() if score is not None}
        if len(ended) < len(scores):
            return RateSearch(rates, is_over=False)

        best = min(ended, key=ended.__getitem__)  # Of equal scores, this takes the lowest rate.
        has_score = math.isfinite(ended[best])
        is_at_edge = best in (rates[0], rates[-1])
        is_at_limit = len(rates) == settings.lr_trials + settings.lr_extensions
        if not has_score and (is_at_limit or gives_up()):
            return RateSearch(rates, is_over=True)
        if is_at_limit or not is_at_edge:
            return RateSearch(rates, is_over=True, best=best, is_at_edge=is_at_edge)

        if best == rates[0]:
            lowest -= 1
        else:
            highest += 1


def _rate(centre: float, factor: float, power: int) -> float:
    """Rounding gives a rate the same digits in a folder's name, in the results and in the run's settings."""
    return float(f"{centre * factor**power:.6g}")
