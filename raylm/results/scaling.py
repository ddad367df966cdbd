"""`raylm.fit_scaling`: the scaling law of Hoffmann et al. (arXiv 2203.15556), with bootstrap intervals.

The fit follows the replication by Besiroglu et al. (arXiv 2404.10102). `scaling_solver.py` does the minimising.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raylm.errors import UserError
from raylm.results import scaling_solver
from raylm.results.scaling_solver import MAX_EXPONENT, Points
from raylm.terminal import html_table, plural

COLUMNS = ("parameters", "tokens", "loss")
COEFFICIENTS = ("A", "B", "E", "alpha", "beta")
RESAMPLES = 1000
MIN_LEVELS = 3  # A power law above a floor has three unknowns.
MIN_POINTS = 6  # One more than the law has unknowns.
MIN_RUNS_FOR_INTERVALS = 8  # Fewer runs have so few resamples that the intervals would be far too narrow.
MAX_DRAWS_PER_RESAMPLE = 20
SAME_WITHIN = 0.02  # Sizes or lengths whose logarithms are closer than this count as one.
MIN_EFFECT = 1e-4  # A term that changes the loss by a smaller fraction over all the runs has not been measured.


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True, kw_only=True, repr=False)
class ScalingLaw:
    """The law `loss = E + A / parameters**alpha + B / tokens**beta`."""

    A: float
    B: float
    E: float
    alpha: float
    beta: float
    intervals: dict[str, Interval]  # The 95% interval of each of the five. It is empty if there are too few runs.
    points: int
    runs: int  # The independent runs that the points came from.
    typical_error: float  # The root mean square of the errors in log loss, so 0.01 is about 1%.
    notes: list[str]  # Reasons for caution, as sentences.
    resamples: np.ndarray = field(compare=False)  # [resamples, 5]: the coefficients that the bootstrap found.

    @property
    def coefficients(self) -> np.ndarray:
        return np.array([getattr(self, name) for name in COEFFICIENTS])

    def predict(self, parameters: Any, tokens: Any) -> Any:
        """Return the loss of a model of this size after so many tokens. Both may be arrays."""
        return predict(self.coefficients, parameters, tokens)

    def best_size(self, flops: float) -> tuple[float, float]:
        """Return the parameters and tokens with the lowest loss, if a token costs 6 FLOPs for each parameter."""
        if not 0 < flops < np.inf:
            raise UserError(f"The budget must be a positive number of FLOPs, and is {flops}.")
        parameters = float(best_parameters(self.coefficients, flops, cost_scale=6, cost_exponent=1))
        return parameters, flops / (6 * parameters)

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in COEFFICIENTS},
            "intervals": {name: list(interval) for name, interval in self.intervals.items()},
            "points": self.points,
            "runs": self.runs,
            "typical_error": self.typical_error,
            "notes": self.notes,
        }

    def formula(self) -> str:
        return f"{self.E:.4g} + {self.A:.4g} / N^{self.alpha:.3g} + {self.B:.4g} / D^{self.beta:.3g}"

    def interval_text(self, name: str) -> str:
        interval = self.intervals.get(name)
        return f"{interval.low:.4g} to {interval.high:.4g}" if interval else "no interval"

    def __repr__(self) -> str:
        lines = [f"loss = {self.formula()}, for N parameters and D tokens, from {plural(self.points, 'point')}"]
        lines += [f"{name:<6}{getattr(self, name):<11.5g}({self.interval_text(name)})" for name in COEFFICIENTS]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        rows = [[name, getattr(self, name), self.interval_text(name)] for name in COEFFICIENTS]
        rows += [["note", None, note] for note in self.notes]
        return html_table(["loss = E + A / N^alpha + B / D^beta", "value", "95% interval"], rows)


def fit_scaling(frame: Any, *, run_column: str | None = None, resamples: int = RESAMPLES, seed: int = 0) -> ScalingLaw:
    """Fit `loss = E + A / parameters**alpha + B / tokens**beta` to finished runs.

        law = raylm.fit_scaling(pandas.read_csv("runs.csv"))
        print(law.alpha, law.intervals["alpha"], law.best_size(1e21))

    Args:
        frame: A data frame, or what pandas can make one of, with the columns `parameters`, `tokens` and `loss`.
        run_column: A column whose value is the same for rows that came from one run, such as the branches of one
            trunk. Their errors are alike, so they are resampled together. By default each row is a run.
        resamples: The number of bootstrap resamples behind the intervals. With 0 there are no intervals.
        seed: The seed of the resampling.

    Raises:
        UserError: A value is missing or not positive, or the runs cannot determine a law.
    """
    if not isinstance(resamples, int) or resamples < 0 or 0 < resamples < 100:
        raise UserError(f"resamples is {resamples!r}. A 95% interval needs at least 100; give 0 for no intervals.")
    table = _as_table(frame, [*COLUMNS, *([] if run_column is None else [run_column])])
    points = Points(*(np.log(_positive_column(table, name)) for name in COLUMNS))
    run_of_point = _run_numbers(table, run_column)
    obstacle = _why_undetermined(points)
    if obstacle:
        raise UserError(f"These runs cannot determine a scaling law. {obstacle}")

    solution = scaling_solver.best_solution(points)
    coefficients = scaling_solver.coefficients(points, solution)
    _check_that_loss_falls(points, coefficients)
    resampled = _bootstrap(points, run_of_point, solution, resamples, seed)
    intervals = {}
    if len(resampled):
        intervals = {name: percentile_interval(values) for name, values in zip(COEFFICIENTS, resampled.T, strict=True)}

    predicted = predict(coefficients, np.exp(points.log_parameters), np.exp(points.log_tokens))
    runs = int(run_of_point.max()) + 1
    notes = _notes(coefficients, intervals)
    if resamples and not intervals:
        notes.append(
            f"There are no intervals, because {plural(runs, 'independent run')} of these sizes and lengths are too few "
            f"to resample. It takes at least {MIN_RUNS_FOR_INTERVALS}, with more than one run of most sizes."
        )
    return ScalingLaw(
        **dict(zip(COEFFICIENTS, coefficients.tolist(), strict=True)),
        intervals=intervals,
        points=len(table),
        runs=runs,
        typical_error=float(np.sqrt(np.mean((np.log(predicted) - points.log_loss) ** 2))),
        notes=notes,
        resamples=resampled,
    )


def predict(coefficients: np.ndarray, parameters: Any, tokens: Any) -> Any:
    """The loss under the laws [..., 5], whose leading dimensions broadcast with the other arguments."""
    a, b, e, alpha, beta = np.moveaxis(coefficients, -1, 0)
    return e + a / np.asarray(parameters, float) ** alpha + b / np.asarray(tokens, float) ** beta


def best_parameters(coefficients: np.ndarray, budget: Any, cost_scale: float, cost_exponent: float) -> np.ndarray:
    """The size with the lowest loss under the laws [..., 5], if a token costs `cost_scale * size**cost_exponent`."""
    a, b, _, alpha, beta = np.moveaxis(coefficients, -1, 0)
    # A resample may have an exponent of zero. Its best size is then as small or as large as can be.
    alpha = np.maximum(alpha, 1e-9)
    beta = np.maximum(beta, 1e-9)
    # This is where the derivative of the loss by the size is zero, once the budget has replaced the tokens.
    log_balance = np.log(alpha * a / (cost_exponent * beta * b)) + beta * np.log(budget / cost_scale)
    return np.exp(np.clip(log_balance / (alpha + cost_exponent * beta), 0, np.log(1e18)))


def percentile_interval(values: np.ndarray) -> Interval:
    """The middle 95% of the values. Both ends are among the values, so these may be infinite."""
    low = np.percentile(values, 2.5, method="lower")
    high = np.percentile(values, 97.5, method="higher")
    return Interval(float(low), float(high))


def _as_table(frame: Any, columns: list[str]) -> pd.DataFrame:
    try:
        table = pd.DataFrame(frame)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"fit_scaling takes a data frame with the columns {', '.join(COLUMNS)}, and cannot make one of this "
            f"{type(frame).__name__}: {error} Read a file with pandas.read_csv first."
        ) from error
    for name in columns:
        count = list(table.columns).count(name)
        if count != 1:
            found = ", ".join(map(repr, table.columns)) or "none"
            raise UserError(
                f"fit_scaling needs one column named {name!r}, and found {count}. The columns are: {found}."
            )
    return table.dropna(how="all")  # A spreadsheet saves its empty rows.


def _positive_column(table: pd.DataFrame, name: str) -> np.ndarray:
    values = pd.to_numeric(table[name], errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    bad_rows = np.flatnonzero(~(np.isfinite(values) & (values > 0)))
    if len(bad_rows):
        first = bad_rows[0]
        raise UserError(
            f"The column {name!r} must hold positive numbers, but row {table.index[first]} has "
            f"{table[name].tolist()[first]!r}. Correct or remove the {plural(len(bad_rows), 'row')} like that."
        )
    return values


def _run_numbers(table: pd.DataFrame, run_column: str | None) -> np.ndarray:
    """Number the runs from 0, and return the run of each row. A row that names no run is one of its own."""
    if run_column is None:
        return np.arange(len(table))
    numbers = np.array(pd.factorize(table[run_column])[0])
    is_unnamed = numbers < 0
    numbers[is_unnamed] = numbers.max(initial=-1) + 1 + np.arange(is_unnamed.sum())
    return numbers


def _levels(logs: np.ndarray) -> np.ndarray:
    """Give nearly equal values the same number, counting from 0."""
    distinct, position = np.unique(logs, return_inverse=True)
    levels = np.zeros(len(distinct), dtype=int)
    level_start = 0
    for index in range(1, len(distinct)):
        if distinct[index] - distinct[level_start] > SAME_WITHIN:
            level_start = index
        levels[index] = level_start
    return np.unique(levels, return_inverse=True)[1][position]


def _why_undetermined(points: Points, levels: np.ndarray | None = None) -> str | None:
    """Say what these sizes and lengths lack, whatever their losses are. `levels` saves numbering them again."""
    size_levels, token_levels = _levels_of(points) if levels is None else levels
    for noun, numbers in (("model size", size_levels), ("token count", token_levels)):
        count = len(set(numbers.tolist()))
        if count < MIN_LEVELS:
            return f"They have {plural(count, noun)}, and it takes at least {MIN_LEVELS}."
    count = len(set(zip(size_levels.tolist(), token_levels.tolist(), strict=True)))
    if count < MIN_POINTS:
        return f"They have {count} combinations of size and tokens, and it takes at least {MIN_POINTS}."

    centred = points.centred()
    slope = centred.log_parameters @ centred.log_tokens / (centred.log_parameters @ centred.log_parameters)
    if np.std(centred.log_tokens - slope * centred.log_parameters) < SAME_WITHIN:
        return (
            "Their tokens follow from their size, as they do with one budget or with a fixed number of tokens for each "
            "parameter, so the effects of the two cannot be told apart. Train some sizes for several lengths."
        )
    return None


def _levels_of(points: Points) -> np.ndarray:
    return np.stack([_levels(points.log_parameters), _levels(points.log_tokens)])


def _check_that_loss_falls(points: Points, coefficients: np.ndarray) -> None:
    a, b, _, alpha, beta = coefficients
    terms = {"parameters": a * np.exp(-alpha * points.log_parameters), "tokens": b * np.exp(-beta * points.log_tokens)}
    for name, term in terms.items():
        if np.ptp(term) < MIN_EFFECT * np.exp(points.log_loss.mean()):
            raise UserError(f"These runs cannot determine a scaling law. Their loss does not fall with more {name}.")


def _bootstrap(points: Points, run_of_point: np.ndarray, solution: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """Refit the law to runs that are drawn with replacement. Returns [resamples, 5], or no rows if that cannot work."""
    no_resamples = np.empty((0, len(COEFFICIENTS)))
    runs = run_of_point.max() + 1
    if not resamples or runs < MIN_RUNS_FOR_INTERVALS:
        return no_resamples

    generator = np.random.default_rng(seed)
    levels = _levels_of(points)
    counts = []
    for _ in range(resamples * MAX_DRAWS_PER_RESAMPLE):
        draw = np.bincount(generator.integers(runs, size=runs), minlength=runs)[run_of_point]
        # A draw that has lost too many sizes fits a whole family of laws, and would only return the start.
        if not _why_undetermined(points.select(draw > 0), levels[:, draw > 0]):
            counts.append(draw)
        if len(counts) == resamples:
            starts = np.tile(solution, (resamples, 1))
            solutions, _ = scaling_solver.minimise(points, starts, np.array(counts, dtype=float))
            return scaling_solver.coefficients(points, solutions)
    return no_resamples


def _notes(coefficients: np.ndarray, intervals: dict[str, Interval]) -> list[str]:
    values = dict(zip(COEFFICIENTS, coefficients, strict=True))
    notes = []
    if values["E"] == 0:
        notes.append("E is at its limit of 0: the runs show no floor yet, so the law is too hopeful far beyond them.")
    for name in ("alpha", "beta"):
        if values[name] >= MAX_EXPONENT:
            notes.append(f"{name} is at its limit of {MAX_EXPONENT:g}, so the runs do not follow such a law.")
        elif name in intervals and intervals[name].high - intervals[name].low > values[name]:
            notes.append(f"The interval of {name} is wider than its value. More sizes and lengths would narrow it.")
    return notes
