"""table.tex: the scores as a LaTeX table that needs no package, with the verdicts in comments below it."""

import itertools
import re

from raylm.results.comparison import tables
from raylm.results.comparison.cells import Cell
from raylm.results.comparison.records import BudgetUnit
from raylm.results.comparison.result import Comparison
from raylm.results.comparison.wording import scientific
from raylm.terminal import printable, short

_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    # LaTeX's default font has other glyphs in the places of these.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    # At the start of a row, these two would be read as options of the line break before it.
    "[": "{[}",
    "*": "{*}",
}
_LAST_LATIN_LETTER = "\u017f"
_EDGE_MARK = r"$^\dagger$"
_DIVERGED_MARK = r"$^\ddagger$"


def escape(text: str) -> str:
    """Return LaTeX that prints this text as it is, on one line."""
    one_line = re.sub(r"\s", " ", printable(text))
    escaped = "".join(_ESCAPES.get(character, character) for character in one_line)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # Two of these in a row would merge into one sign.


def render(comparison: Comparison) -> str:
    body = _table(comparison)
    comments = [r"Written by raylm compare. Use it with \input{table}. With booktabs loaded, it uses its rules."]
    if max(body) > _LAST_LATIN_LETTER:
        comments.append("Some names are not in Latin letters. Use XeLaTeX or LuaLaTeX, with a font that has them.")
    head = "".join(f"% {comment}\n" for comment in comments)
    sentences = [*(verdict.sentence for verdict in comparison.verdicts), *comparison.notes]
    return head + body + "".join(f"% {escape(sentence)}\n" for sentence in sentences)


def _table(comparison: Comparison) -> str:
    unit = comparison.evidence.unit
    decimals = tables.score_decimals(comparison.cells)
    header = ["FLOPs" if unit == "flops" else "Seconds", "Model", "Params", "Tokens", "LR", "Seeds", "Bits per byte"]
    lines = [
        r"\begin{table}[htbp]",
        *(rf"\providecommand{{\{rule}}}{{\hline}}" for rule in ("toprule", "midrule", "bottomrule")),
        r"\centering\small",
        r"\begin{tabular}{llrrrrr@{\,}l}",
        r"\toprule",
        " & ".join(header[:-1]) + rf" & \multicolumn{{2}}{{c}}{{{header[-1]}}} \\",
    ]
    for budget, cells in itertools.groupby(tables.ranked(comparison.cells), key=lambda cell: cell.budget):
        lines.append(r"\midrule")
        for number, cell in enumerate(cells):
            first_column = _budget(budget, unit) if number == 0 else ""
            row = [first_column, *_row(cell, decimals, _beats_all(comparison, cell))]
            lines.append(" & ".join(row) + r" \\")
    lines += [r"\bottomrule", r"\end{tabular}", rf"\caption{{{_caption(comparison)}}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _row(cell: Cell, decimals: int, is_bold: bool) -> list[str]:
    score = f"{cell.mean:.{decimals}f}"
    if is_bold:
        score = rf"\mathbf{{{score}}}"
    if cell.is_bound:
        score = rf"\leq {score}"
    return [
        escape(cell.candidate),
        short(cell.parameters),
        short(cell.mean_spent("tokens")),
        (f"{cell.lr:.3g}" if cell.lr >= 1e-4 else _power_of_ten(cell.lr)) + (_EDGE_MARK if cell.is_at_edge else ""),
        str(len(cell.runs)) + (_DIVERGED_MARK if cell.diverged_seeds else ""),
        f"${score}$",
        rf"$\pm\,{cell.interval.high - cell.mean:.{decimals}f}$" if cell.interval else "",
    ]


def _beats_all(comparison: Comparison, cell: Cell) -> bool:
    winners = [
        verdict.winner
        for verdict in comparison.verdicts
        if verdict.budget == cell.budget and cell.candidate in (verdict.ahead, verdict.behind)
    ]
    return set(winners) == {cell.candidate}


def _budget(budget: float, unit: BudgetUnit) -> str:
    return _power_of_ten(budget) if unit == "flops" else f"{budget:g}"


def _power_of_ten(number: float) -> str:
    mantissa, exponent = scientific(number, digits=4).split("e")
    return rf"${mantissa} \times 10^{{{exponent}}}$"


def _caption(comparison: Comparison) -> str:
    cells = comparison.cells
    sentences = [r"Held-out bits per byte (lower is better): the mean over seeds, with its 95\% interval."]
    if any(_beats_all(comparison, cell) for cell in cells):
        sentences.append("Bold marks a model that beats each other model at its budget, allowing for all comparisons.")
    if any(cell.is_bound for cell in cells):
        sentences.append(r"$\leq$ marks an upper bound.")
    if any(cell.is_at_edge for cell in cells):
        sentences.append(f"{_EDGE_MARK}The learning rate is at the edge of its search.")
    if any(cell.diverged_seeds for cell in cells):
        sentences.append(f"{_DIVERGED_MARK}Further seeds diverged, and are left out.")
    if comparison.scaling:
        sentences.append("Each model has the size that did best in the search for that budget.")
    sentences.append(f"Params counts {escape(comparison.evidence.parameter_counting)}.")
    return " ".join(sentences)
