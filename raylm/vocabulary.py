"""All that a model needs to know of a tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    size: int  # The largest id, plus one.
    end_id: int  # Follows every document.
    is_text: bool = True  # False for ready ids, such as those of a speech codec.
    unknown_id: int | None = None
