"""Student's t intervals for means over seeds and for their differences, and the seeds that a difference needs."""

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy import special

from raylm.results.scaling import Interval

ERROR_RATE = 0.05
POWER = 0.8  # The chance of a verdict for which the number of seeds is worked out.
MAX_SEEDS = 1000
ROUNDING = 1e-9  # Scores that differ by less are equal but for rounding.


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, or the difference of two."""

    mean: float
    seeds: int  # For a difference that is not paired, those of the candidate that has fewer.
    standard_error: float = 0.0  # Zero if the noise is unknown: there is one seed, or all seeds gave the same value.
    degrees_of_freedom: float = 0.0
    is_paired: bool = False

    def interval(self, comparisons: int = 1) -> Interval | None:
        """The 95% interval, widened by Bonferroni's rule so that it holds for so many comparisons at once."""
        if not self.standard_error:
            return None
        margin = _critical_t(self.degrees_of_freedom, comparisons) * self.standard_error
        return Interval(self.mean - margin, self.mean + margin)

    def p_value(self, comparisons: int = 1) -> float | None:
        """The two-sided p-value against zero. It is below 0.05 exactly if `interval` leaves zero out."""
        if not self.standard_error:
            return None
        tail = special.stdtr(self.degrees_of_freedom, -abs(self.mean) / self.standard_error)
        return min(1.0, 2 * comparisons * float(tail))

    def seeds_needed(self, comparisons: int = 1) -> int | None:
        """How many seeds in all would detect a difference of this size and noise, or None if over `MAX_SEEDS`."""
        choices = range(self.seeds + 1, MAX_SEEDS + 1)
        first = bisect.bisect_left(choices, True, key=lambda seeds: self._power(seeds, comparisons) >= POWER)
        return choices[first] if first < len(choices) else None

    def _power(self, seeds: int, comparisons: int) -> float:
        """The chance that so many seeds would show this difference, from the noncentral t distribution."""
        degrees_of_freedom = (seeds - 1) * self.degrees_of_freedom / (self.seeds - 1)
        expected_t = abs(self.mean) / self.standard_error * math.sqrt(seeds / self.seeds)
        miss = special.nctdtr(degrees_of_freedom, expected_t, _critical_t(degrees_of_freedom, comparisons))
        return 1.0 if math.isnan(miss) else 1 - float(miss)  # scipy gives NaN for a chance too small to compute.


def mean_of(values: Sequence[float], *, is_paired: bool = False) -> Estimate:
    varies = max(values) - min(values) > ROUNDING
    return Estimate(
        mean=statistics.fmean(values),
        seeds=len(values),
        standard_error=statistics.stdev(values) / math.sqrt(len(values)) if varies else 0.0,
        degrees_of_freedom=len(values) - 1,
        is_paired=is_paired,
    )


def difference_of(first: Mapping[int, float], second: Mapping[int, float]) -> Estimate:
    """The first's mean less the second's, from their scores by seed.

    The seeds that both have are paired. If they share fewer than two, all their seeds enter Welch's interval instead.
    """
    shared_seeds = sorted(first.keys() & second.keys())
    if len(shared_seeds) >= 2:
        return mean_of([first[seed] - second[seed] for seed in shared_seeds], is_paired=True)

    one = mean_of(list(first.values()))
    other = mean_of(list(second.values()))
    seeds = min(one.seeds, other.seeds)
    variance = one.standard_error**2 + other.standard_error**2
    if seeds < 2 or not variance:
        return Estimate(mean=one.mean - other.mean, seeds=seeds)
    return Estimate(
        mean=one.mean - other.mean,
        seeds=seeds,
        standard_error=math.sqrt(variance),
        degrees_of_freedom=variance**2 / sum(side.standard_error**4 / side.degrees_of_freedom for side in (one, other)),
    )


def _critical_t(degrees_of_freedom: float, comparisons: int) -> float:
    return -float(special.stdtrit(degrees_of_freedom, ERROR_RATE / comparisons / 2))
