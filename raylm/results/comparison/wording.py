"""How a comparison writes its numbers and its cells, the same in sentences, tables and figures."""

import math
from collections.abc import Iterable

from raylm.results.comparison.records import BudgetUnit
from raylm.results.scaling import Interval
from raylm.settings.study import label

BOUND_MARK = "≤"
MIN_DECIMALS = 3
MAX_DECIMALS = 10


def scientific(number: float, digits: int = 3) -> str:
    """Format 4e12 as "4e12", the way in which a user types it."""
    mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def budget_text(budget: float, unit: BudgetUnit, digits: int = 4) -> str:
    if unit == "flops":
        return f"{scientific(budget, digits)} FLOPs"
    rounded = float(f"{budget:.{digits}g}")
    return f"{rounded:,.10g} {'second' if rounded == 1 else 'seconds'}"


def cell_text(candidate: str, budget: float | None, size: str | None, unit: BudgetUnit) -> str:
    """Name a cell, as in "gpt (size small) at 4e12 FLOPs"."""
    text = label(candidate, size)
    return text if budget is None else f"{text} at {budget_text(budget, unit)}"


def decimals_for(values: Iterable[float]) -> int:
    """The decimals that keep each of the values from being rounded to zero, which would hide its sign."""
    smallest = min((abs(value) for value in values if value), default=1.0)
    return min(MAX_DECIMALS, max(MIN_DECIMALS, math.ceil(-math.log10(smallest))))


def range_text(interval: Interval, decimals: int) -> str:
    return f"{interval.low:.{decimals}f} to {interval.high:.{decimals}f}"


def as_sentence(text: str) -> str:
    """End a reason with a full stop, unless it has one."""
    text = text.strip()
    return text if not text or text.endswith((".", "!", "?")) else f"{text}."
