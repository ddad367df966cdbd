"""An example: a record of several fields, of which some are only read and the others are scored.

A prompt with its response is one, and so is a chat. An example is never divided between sequences or splits.

    read/example_records.py   fields of a record → `Example`, for a chat through `messages.py` and `chat_template.py`
    example_encoding.py       `Example` → token ids, and which of them are scored
    example_rows.py           shards → one sequence for each example
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Content = str | np.ndarray  # Text or token ids.


class Part(NamedTuple):
    """A stretch of an example that is encoded in one way, and is either all scored or not at all."""

    content: Content
    is_scored: bool = False
    is_marker: bool = False  # It spells a special token that a chat template wrote, and is encoded as that token.


@dataclass(frozen=True)
class Example:
    """The parts of a record, in the order in which a model reads them. The last one is scored."""

    parts: tuple[Part, ...]
    question: tuple[Content, ...]  # What is asked. All examples that ask the same belong in the same split.
    is_chat: bool = False  # A template laid it out, and ended it. Any other example is followed by the end id.

    def __len__(self) -> int:
        """The number of its characters and token ids."""
        return sum(len(part.content) for part in self.parts)

    @property
    def texts(self) -> list[str]:
        return [part.content for part in self.parts if isinstance(part.content, str) and not part.is_marker]

    def tobytes(self) -> bytes:
        """Bytes that only an equal example has, for hashing."""
        scored = bytes(part.is_scored for part in self.parts)
        return _joined(part.content for part in self.parts) + scored

    def question_bytes(self) -> bytes:
        """Bytes that all examples with this question share. One that asks nothing shares them only with its copies."""
        return _joined(self.question) if any(map(len, self.question)) else self.tobytes()


def _joined(contents: Iterable[Content]) -> bytes:
    """Each content follows its length, so that ("ab", "c") differs from ("a", "bc")."""
    encoded = [content.encode() if isinstance(content, str) else content.tobytes() for content in contents]
    return b"".join(len(data).to_bytes(8) + data for data in encoded)
