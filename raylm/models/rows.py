"""Sequences of token ids of which only a part is scored. This module imports without torch."""

from __future__ import annotations

import numpy as np


class PromptedRow(np.ndarray):
    """The token ids of one example, such as a prompt with its response. A family can use it as any other row.

    `Batch.of_next_tokens` makes targets only of its scored tokens. A slice or a copy of it is a plain row.
    """

    is_scored: np.ndarray | None = None  # [length] bool

    @classmethod
    def of(cls, ids: np.ndarray, is_scored: np.ndarray) -> PromptedRow:
        row = np.asarray(ids).view(cls)
        row.is_scored = is_scored
        return row


def is_prompted(row: np.ndarray) -> bool:
    """Whether the row is one example with a prompt. An end id inside it ends a turn of a chat, and not a document."""
    return getattr(row, "is_scored", None) is not None


def target_mask(row: np.ndarray) -> np.ndarray:
    """For each token of a row, whether it is a target. The first never is, since nothing comes before it."""
    is_scored = getattr(row, "is_scored", None)
    mask = np.ones(len(row), bool) if is_scored is None else is_scored.copy()
    mask[:1] = False
    return mask


def scored_targets(row: np.ndarray) -> np.ndarray:
    """The token ids of a row that are targets."""
    return np.asarray(row)[target_mask(row)]
