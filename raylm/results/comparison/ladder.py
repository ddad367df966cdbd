"""What a ladder of sizes shows: a scaling law for each candidate, its best sizes, and where two candidates cross."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from raylm.errors import UserError
from raylm.results import scaling
from raylm.results.comparison.cells import Cell
from raylm.results.comparison.records import BudgetUnit, Evidence
from raylm.results.comparison.wording import budget_text
from raylm.results.scaling import Interval, ScalingLaw, fit_scaling, percentile_interval
from raylm.terminal import short

MAX_EXTRAPOLATION = 100  # Crossings are looked for up to this many times the largest budget.
CROSSING_GRID_POINTS = 400
MIN_COST_EXPONENT = 0.05  # If a token's cost grows more slowly than this with the size, no size is the best.


@dataclass(frozen=True, kw_only=True)
class BestSize:
    """The size with the lowest loss at one budget, according to a candidate's law."""

    budget: float
    parameters: float
    interval: Interval | None  # Of the parameters.
    tokens: float
    bits_per_byte: float
    is_extrapolated: bool  # The size or the budget lies outside those that were trained.


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """How well a law that was fitted without the largest size predicts that size, at one budget."""

    budget: float
    parameters: int
    predicted: float
    measured: float
    error: float  # As a fraction of the measured score. It is negative if the law was too hopeful.


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One candidate's law. A token costs it `cost_scale * parameters**cost_exponent` in the unit of the budgets."""

    candidate: str
    law: ScalingLaw
    is_bound: bool
    cost_scale: float
    cost_exponent: float
    sizes: Interval  # The fewest and the most parameters that were trained.
    budgets: list[float]
    held_out: list[HeldOut]  # Empty if the smaller sizes alone cannot determine a law.

    @property
    def has_best_size(self) -> bool:
        return self.cost_exponent >= MIN_COST_EXPONENT

    def tokens(self, budget: Any, parameters: Any) -> Any:
        """How many tokens the budget buys at this size."""
        return budget / (self.cost_scale * parameters**self.cost_exponent)

    def best_size(self, budget: float) -> BestSize:
        """Return the best size for any budget, which is in the comparison's unit."""
        if not 0 < budget < math.inf:
            raise UserError(f"The budget must be a positive number, and is {budget}.")
        if not self.has_best_size:
            raise UserError(_no_best_size(self.candidate))
        parameters = float(self._best_parameters(self.law.coefficients, budget))
        resampled = self._best_parameters(self.law.resamples, budget)
        is_within = self.sizes.low <= parameters <= self.sizes.high and self.budgets[0] <= budget <= self.budgets[-1]
        return BestSize(
            budget=budget,
            parameters=parameters,
            interval=percentile_interval(resampled) if len(resampled) else None,
            tokens=self.tokens(budget, parameters),
            bits_per_byte=float(self.best_loss(self.law.coefficients, budget)),
            is_extrapolated=not is_within,
        )

    def best_sizes(self) -> list[BestSize]:
        """The best size at each budget that was trained."""
        return [self.best_size(budget) for budget in self.budgets] if self.has_best_size else []

    def best_loss(self, coefficients: np.ndarray, budget: Any) -> np.ndarray:
        """The loss at the best size, under the laws [..., 5]."""
        parameters = self._best_parameters(coefficients, budget)
        return scaling.predict(coefficients, parameters, self.tokens(budget, parameters))

    def _best_parameters(self, coefficients: np.ndarray, budget: Any) -> np.ndarray:
        return scaling.best_parameters(coefficients, budget, self.cost_scale, self.cost_exponent)

    def sentence(self) -> str:
        subject = f"The upper bound of {self.candidate}" if self.is_bound else self.candidate
        error = self.law.typical_error
        text = f"{subject} follows {self.law.formula()} bits per byte, with a typical error of {error:.1%}."
        if not self.held_out:
            return f"{text} The law is untested: without the largest size, too few runs are left to fit one."
        worst = max(self.held_out, key=lambda check: abs(check.error))
        return (
            f"{text} Fitted without the largest size, of {short(worst.parameters)} parameters, it misses that size by "
            f"up to {abs(worst.error):.1%}."
        )


@dataclass(frozen=True, kw_only=True)
class Crossing:
    """The budget at which one candidate's law overtakes another's, each at its best size."""

    better_below: str
    better_above: str
    budget: float
    low: float | None  # The ends of the 95% interval. An end that lies outside the budgets looked at is None.
    high: float | None
    is_extrapolated: bool
    sentence: str


@dataclass(frozen=True, kw_only=True)
class Scaling:
    fits: dict[str, Fit] = field(default_factory=dict)  # By candidate.
    unfitted: dict[str, str] = field(default_factory=dict)  # For each candidate that has no law, the reason.
    crossings: list[Crossing] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)  # All of the above in words.


def fit_ladder(cells: Sequence[Cell], evidence: Evidence) -> Scaling:
    fits = {}
    unfitted = {}
    sentences = []
    for candidate in evidence.candidates:
        own_cells = [cell for cell in cells if cell.candidate == candidate]
        if not own_cells:
            continue
        try:
            fits[candidate] = _fit(own_cells, evidence.unit)
        except UserError as error:
            unfitted[candidate] = str(error)
            sentences.append(f"{candidate} has no law. {error}")
            continue
        fit = fits[candidate]
        sentences.append(" ".join([fit.sentence(), *fit.law.notes, _best_size_sentence(fit, evidence.unit)]))

    crossings = []
    for one, other in itertools.combinations([fit for fit in fits.values() if fit.has_best_size], 2):
        found = _crossings(one, other, evidence.unit)
        crossings += found
        sentences += [crossing.sentence for crossing in found] or [_no_crossing(one, other, evidence.unit)]
    if fits:
        sentences.append(f"D counts the training tokens, and N counts {evidence.parameter_counting}.")
    return Scaling(fits=fits, unfitted=unfitted, crossings=crossings, sentences=sentences)


def _fit(cells: Sequence[Cell], unit: BudgetUnit) -> Fit:
    law = fit_scaling(_frame(cells), run_column="trunk")
    log_sizes = np.log([cell.parameters for cell in cells])
    # The cost is measured. Six FLOPs for each parameter is far off for small models, whose embeddings cost little.
    log_costs = np.log([(cell.mean_spent(unit) or cell.budget) / cell.mean_spent("tokens") for cell in cells])
    cost_exponent, log_cost_scale = np.polyfit(log_sizes, log_costs, 1)
    sizes = [cell.parameters for cell in cells]
    return Fit(
        candidate=cells[0].candidate,
        law=law,
        is_bound=any(cell.is_bound for cell in cells),
        cost_scale=math.exp(log_cost_scale),
        cost_exponent=float(cost_exponent),
        sizes=Interval(min(sizes), max(sizes)),
        budgets=sorted({cell.budget for cell in cells}),
        held_out=_hold_out_largest(cells),
    )


def _frame(cells: Sequence[Cell]) -> pd.DataFrame:
    rows = [(run.parameters, run.tokens, run.bits_per_byte, run.trunk) for cell in cells for run in cell.runs]
    return pd.DataFrame(rows, columns=[*scaling.COLUMNS, "trunk"], dtype=object)


def _hold_out_largest(cells: Sequence[Cell]) -> list[HeldOut]:
    largest = max(cell.parameters for cell in cells)
    try:
        law = fit_scaling(_frame([cell for cell in cells if cell.parameters < largest]), resamples=0)
    except UserError:
        return []
    checks = []
    for cell in cells:
        if cell.parameters == largest:
            predicted = float(law.predict(largest, cell.mean_spent("tokens")))
            error = predicted / cell.mean - 1
            checks.append(
                HeldOut(budget=cell.budget, parameters=largest, predicted=predicted, measured=cell.mean, error=error)
            )
    return checks


def _best_size_sentence(fit: Fit, unit: BudgetUnit) -> str:
    if not fit.has_best_size:
        return _no_best_size(fit.candidate)
    best = fit.best_size(fit.budgets[-1])
    text = f"Its best size for {budget_text(best.budget, unit)} is {short(best.parameters)} parameters"
    if best.interval:
        text += f" (95% interval {short(best.interval.low)} to {short(best.interval.high)})"
    return f"{text}, which is outside the ladder." if best.is_extrapolated else f"{text}."


def _no_best_size(candidate: str) -> str:
    return f"The larger sizes of {candidate} cost hardly more for each token, so its law gives no best size."


def _budget_grid(one: Fit, other: Fit) -> np.ndarray:
    budgets = [*one.budgets, *other.budgets]
    return np.geomspace(min(budgets), MAX_EXTRAPOLATION * max(budgets), CROSSING_GRID_POINTS)


def _gap(one: Fit, other: Fit, budgets: np.ndarray) -> np.ndarray:
    """The loss of the one less that of the other, at each budget."""
    return one.best_loss(one.law.coefficients, budgets) - other.best_loss(other.law.coefficients, budgets)


def _crossings(one: Fit, other: Fit, unit: BudgetUnit) -> list[Crossing]:
    budgets = _budget_grid(one, other)
    crossings = []
    for below, above in ((one, other), (other, one)):
        for budget in _rises_through_zero(budgets, _gap(below, above, budgets)):
            low, high = _crossing_interval(below, above, budgets, budget)
            is_extrapolated = budget > min(one.budgets[-1], other.budgets[-1])
            sentence = _crossing_sentence(below, above, budget, (low, high), unit)
            if is_extrapolated:
                sentence += " That is beyond the budgets that were trained."
            sentence += "".join(
                f" The law of {fit.candidate} is for an upper bound." for fit in (one, other) if fit.is_bound
            )
            crossing = Crossing(
                better_below=below.candidate,
                better_above=above.candidate,
                budget=budget,
                low=low,
                high=high,
                is_extrapolated=is_extrapolated,
                sentence=sentence,
            )
            crossings.append(crossing)
    return sorted(crossings, key=lambda crossing: crossing.budget)


def _rises_through_zero(budgets: np.ndarray, gap: np.ndarray) -> list[float]:
    """The budgets at which the gap turns from negative to positive."""
    starts = np.flatnonzero((gap[:-1] < 0) & (gap[1:] >= 0))
    return [float(np.interp(0, gap[start : start + 2], budgets[start : start + 2])) for start in starts]


def _crossing_interval(below: Fit, above: Fit, budgets: np.ndarray, budget: float) -> tuple[float | None, float | None]:
    if not (len(below.law.resamples) and len(above.law.resamples)):
        return None, None
    # Both bootstraps drew with one seed. Shifting one of them makes the pairs of resamples independent.
    below_laws = below.law.resamples[:, None]
    above_laws = np.roll(above.law.resamples, 1, axis=0)[:, None]
    found = []
    for gap in below.best_loss(below_laws, budgets) - above.best_loss(above_laws, budgets):
        # A resample without this crossing still counts: it puts the crossing before or after all of the budgets.
        outside = 0.0 if gap[-1] >= 0 else math.inf
        found.append(min(_rises_through_zero(budgets, gap), key=lambda at: abs(math.log(at / budget)), default=outside))
    low, high = percentile_interval(np.array(found))
    return (low if 0 < low < math.inf else None), (high if 0 < high < math.inf else None)


def _crossing_sentence(
    below: Fit, above: Fit, budget: float, ends: tuple[float | None, float | None], unit: BudgetUnit
) -> str:
    text = f"By their laws, {above.candidate} overtakes {below.candidate} at {budget_text(budget, unit, digits=2)}"
    low, high = (end and budget_text(end, unit, digits=2) for end in ends)
    if low and high:
        return f"{text} (95% interval {low} to {high})."
    if low:
        return f"{text}, but the runs also allow anything from {low} to never."
    if high:
        return f"{text}, but the runs also allow anything up to {high}, or that it is ahead from the start."
    return f"{text}, but the runs do not show that they cross at all."


def _no_crossing(one: Fit, other: Fit, unit: BudgetUnit) -> str:
    budgets = _budget_grid(one, other)
    return (
        f"The laws of {one.candidate} and {other.candidate} do not cross between {budget_text(budgets[0], unit)} and "
        f"{budget_text(budgets[-1], unit)}."
    )
