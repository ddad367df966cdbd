"""Decides for each pair of candidates at each budget whether one is better, and says so in a sentence.

docs/verdicts.md explains the rules. A verdict names a winner only if its interval leaves zero out.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from raylm.results.comparison.cells import Cell
from raylm.results.comparison.intervals import MAX_SEEDS, POWER, ROUNDING, Estimate, difference_of
from raylm.results.comparison.records import BudgetUnit
from raylm.results.comparison.wording import budget_text, decimals_for, range_text
from raylm.results.scaling import Interval
from raylm.settings.study import label
from raylm.terminal import plural

Outcome = Literal["better", "no_difference", "bound", "diverged", "one_seed", "no_variance"]

# A verdict mentions it if one candidate spent this fraction more than the other. Time is the less exact of the two.
UNEQUAL_SPENDING = {"flops": 0.05, "seconds": 0.15}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    budget: float
    ahead: str  # The candidate with the lower bits per byte on the seeds that were compared.
    behind: str
    outcome: Outcome
    winner: str | None  # `ahead` if the outcome is "better", and otherwise None.
    difference: float  # The bits per byte of `behind` less those of `ahead`, so it is never negative.
    interval: Interval | None  # Of the difference. The intervals of all verdicts hold together with 95%.
    p_value: float | None  # Corrected in the same way.
    comparisons: int  # How many intervals the correction allows for.
    seeds: int
    is_paired: bool
    seeds_needed: int | None  # In all, if more seeds could settle it.
    sentence: str

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True)
class _Pair:
    ahead: Cell
    behind: Cell
    lead: Estimate

    @classmethod
    def of(cls, one: Cell, other: Cell) -> "_Pair":
        lead = difference_of(other.scores, one.scores)
        return cls(one, other, lead) if lead.mean >= 0 else cls(other, one, difference_of(one.scores, other.scores))


def judge(cells: Sequence[Cell], unit: BudgetUnit) -> list[Verdict]:
    """Compare all pairs of cells with equal budgets. At each budget, the best candidate comes first."""
    ranked = sorted(cells, key=lambda cell: (cell.budget, cell.mean))
    pairs = [_Pair.of(one, other) for one, other in itertools.combinations(ranked, 2) if one.budget == other.budget]
    comparisons = max(1, sum(pair.lead.standard_error > 0 for pair in pairs))
    return [_verdict(pair, comparisons, unit) for pair in pairs]


def _verdict(pair: _Pair, comparisons: int, unit: BudgetUnit) -> Verdict:
    interval = pair.lead.interval(comparisons)
    outcome = _outcome(pair, interval)
    can_be_settled = outcome == "no_difference" and not pair.ahead.diverged_seeds
    seeds_needed = pair.lead.seeds_needed(comparisons) if can_be_settled else None

    finding = _finding(pair, outcome, _evidence_text(pair.lead, interval, comparisons))
    sentences = [f"At {budget_text(pair.ahead.budget, unit)}, {finding}"]
    if can_be_settled:
        sentences.append(_advice(seeds_needed))
    sentences += _caveats(pair, outcome, unit)
    return Verdict(
        budget=pair.ahead.budget,
        ahead=pair.ahead.candidate,
        behind=pair.behind.candidate,
        outcome=outcome,
        winner=pair.ahead.candidate if outcome == "better" else None,
        difference=pair.lead.mean,
        interval=interval,
        p_value=pair.lead.p_value(comparisons),
        comparisons=comparisons,
        seeds=pair.lead.seeds,
        is_paired=pair.lead.is_paired,
        seeds_needed=seeds_needed,
        sentence=" ".join(sentences),
    )


def _outcome(pair: _Pair, interval: Interval | None) -> Outcome:
    if interval is None:
        return "one_seed" if pair.lead.seeds < 2 else "no_variance"
    if pair.behind.is_bound:
        return "bound"  # Its true score may be anywhere below the bound, so it cannot lose.
    if interval.low <= 0:
        return "no_difference"
    if pair.ahead.diverged_seeds:
        return "diverged"  # A mean over the seeds that survived flatters it.
    return "better"


def _evidence_text(lead: Estimate, interval: Interval | None, comparisons: int) -> str:
    """The difference with its interval, as in "0.052 bits per byte (95% interval 0.031 to 0.073; 3 paired seeds)"."""
    difference = lead.mean if lead.mean > ROUNDING else 0.0
    decimals = decimals_for([difference, *(interval or ())])
    text = f"{difference:.{decimals}f} bits per byte"
    if interval is None:
        return text
    correction = f", corrected for {comparisons} comparisons" if comparisons > 1 else ""
    seeds = plural(lead.seeds, "paired seed" if lead.is_paired else "unpaired seed")
    return f"{text} (95% interval {range_text(interval, decimals)}{correction}; {seeds})"


def _finding(pair: _Pair, outcome: Outcome, evidence: str) -> str:
    ahead = _name(pair.ahead)
    behind = _name(pair.behind)
    lower = f"{_score_of(pair.ahead)} is lower than {_score_of(pair.behind)} by {evidence}"
    match outcome:
        case "better" if pair.ahead.is_bound:
            return f"{ahead} is better than {behind}: even its upper bound is lower, by {evidence}."
        case "better":
            return f"{ahead} is better than {behind} by {evidence}."
        case "no_difference":
            return f"there is no detectable difference between {ahead} and {behind}: {lower}."
        case "bound":
            return f"{lower}. That is no verdict, because the true score of {behind} may be anywhere below its bound."
        case "diverged":
            return f"{lower}. That is no verdict, because it leaves out the seeds on which {ahead} diverged."
        case "one_seed":
            return f"{lower}. That is no verdict, because one seed cannot tell a difference from noise."
        case "no_variance" if pair.lead.mean <= ROUNDING:
            return (
                f"there is no detectable difference between {ahead} and {behind}: they have the same score on every "
                "seed, so they are probably the same model."
            )
        case "no_variance":
            return (
                f"{lower} on every seed. That is no verdict, because the noise is unknown. Check that the seed reaches "
                "the weights and the order of the data."
            )


def _advice(seeds_needed: int | None) -> str:
    if seeds_needed is None:
        return f"A difference of this size would take more than {MAX_SEEDS:,} seeds to detect."
    return f"If that difference is real, about {seeds_needed} seeds in all would settle it, with {POWER:.0%} power."


def _caveats(pair: _Pair, outcome: Outcome, unit: BudgetUnit) -> list[str]:
    caveats = []
    for cell in (pair.ahead, pair.behind):
        if cell.diverged_seeds:
            total = len(cell.runs) + cell.diverged_seeds
            caveats.append(f"{_name(cell)} diverged on {cell.diverged_seeds} of {total} seeds.")
        # A better rate could only add to a winner's lead.
        if cell.is_at_edge and not (outcome == "better" and cell is pair.ahead):
            caveats.append(f"The learning rate of {_name(cell)} is at the edge of its search, so it may do better.")

    thrifty, lavish = sorted((pair.ahead, pair.behind), key=lambda cell: cell.mean_spent(unit))
    if lavish.mean_spent(unit) > (1 + UNEQUAL_SPENDING[unit]) * thrifty.mean_spent(unit) > 0:
        excess = lavish.mean_spent(unit) / thrifty.mean_spent(unit) - 1
        quantity = "FLOPs" if unit == "flops" else "time"
        caveats.append(f"{_name(lavish)} spent {excess:.0%} more {quantity} than {_name(thrifty)}.")
    return caveats


def _name(cell: Cell) -> str:
    return label(cell.candidate, cell.size)


def _score_of(cell: Cell) -> str:
    return f"the upper bound of {_name(cell)}" if cell.is_bound else _name(cell)
