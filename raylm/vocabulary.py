"""The facts about a tokenizer that a model needs."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Vocabulary:
    """The number of token ids, and the ids that have a special meaning."""

    size: int  # The largest token id, plus one.
    end_id: int  # The id that follows every document.
    is_text: bool = True  # False for a corpus that comes as token ids, such as those of a speech codec.
    unknown_id: int | None = None  # The id for text that the tokenizer cannot represent, if it has such an id.
    prompt_only: int = 0  # How many of the last ids are read but never predicted: the text ids of a model of speech.

    @property
    def scored_size(self) -> int:
        """The number of ids that can be targets. They come first."""
        return self.size - self.prompt_only

    def to_dict(self) -> dict[str, Any]:
        """What is stored. A vocabulary without `prompt_only` ids is stored as the first release did it."""
        return {key: value for key, value in asdict(self).items() if key != "prompt_only" or value}
