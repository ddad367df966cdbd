"""The facts about a tokenizer that a model needs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """The number of token ids, and the ids that have a special meaning."""

    size: int  # The largest token id, plus one.
    end_id: int  # The id that follows every document.
    is_text: bool = True  # False for a corpus that comes as token ids, such as those of a speech codec.
    unknown_id: int | None = None  # The id for text that the tokenizer cannot represent, if it has such an id.
