"""CSV files in which a user's text stays text when a spreadsheet opens them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # A spreadsheet may run a cell that begins with one of these.


def to_csv(frame: "pd.DataFrame") -> str:
    escaped = frame.copy()
    for column in frame.columns:
        may_hold_text = frame[column].dtype.kind == "O"
        if may_hold_text:
            escaped[column] = frame[column].map(_escape_formula)
    return escaped.to_csv(index=False)


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell
