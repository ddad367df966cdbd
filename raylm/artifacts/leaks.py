"""How a leak is recorded and worded. A model leaks if it is meant to be causal but sees later tokens or other rows.

`raylm.training.causality` describes what it finds in a clause, such as "position 3 sees later tokens". That clause is
kept under the key "leak": in the run's leak.json from the moment it is found, in its report.json, and in the provenance
of its models. Whatever shows a figure of that run marks it.
"""

LEAK_KEY = "leak"
LEAK_FILE = "leak.json"
LEAK_MARK = "‡"
LEAK_NOTE = "not valid: the model leaks"  # It stands beside a figure.


def describe_leak(leak: str) -> str:
    return (
        f"THE MODEL LEAKS: {leak}. It can read what it is meant to predict, so its losses and scores are not valid. "
        "Check its padding, masks and shifts, and any statistics over the length or the batch."
    )


def noting_leak(figure: str, leak: str | None) -> str:
    """Return the text of a figure, with a note if its model leaks."""
    return f"{figure}  ({LEAK_NOTE})" if leak else figure
