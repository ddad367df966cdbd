"""Finds stop strings in generated token ids. A stop string may begin or end inside a token, and span several."""

import os
from collections.abc import Sequence

from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError

# A token's text can depend on the tokens before it: a character has up to four bytes, and some tokenizers drop the
# space at the start of a text. So this many earlier tokens are decoded with those that are searched during generation.
LEAD_IN_TOKENS = 4


class StopStrings:
    """Only generated text is searched, and never the prompt. Without any strings, nothing is cut."""

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str]) -> None:
        if not all(isinstance(string, str) and string for string in strings):
            raise UserError(f"stop={list(strings)!r} is not valid: each stop string must be a text that is not empty.")
        self._tokenizer = tokenizer
        self._strings = list(strings)
        # Pre-tokenized data is spelled as numbers. A space around both sides keeps "7" from being found in "17".
        self._margin = "" if tokenizer.vocabulary.is_text else " "
        self._longest_in_tokens = max((len(string.encode(errors="replace")) for string in strings), default=0)

    def is_reached(self, prompt: list[int], generated: list[int]) -> bool:
        """Whether the latest token completes a stop string."""
        if not self._strings:
            return False
        start = max(0, len(generated) - self._longest_in_tokens)
        earlier = (prompt + generated[:start])[-LEAD_IN_TOKENS:]
        _, added = self._decode(earlier, generated[start:])
        return self._find(added) is not None

    def text(self, prompt: list[int], generated: list[int], with_prompt: bool = False) -> str:
        """The text that the generated ids add to the prompt, up to the first stop string."""
        before, added = self._decode(prompt, generated)
        kept = added[: self._find(added)]
        return before + kept if with_prompt else kept

    def ids(self, prompt: list[int], generated: list[int]) -> list[int]:
        """The generated ids whose text lies wholly before the first stop string."""
        if not self._strings:
            return generated
        kept_text = self.text(prompt, generated)
        count = len(generated)
        while count and not kept_text.startswith(self._decode(prompt, generated[:count])[1]):
            count -= 1
        return generated[:count]

    def _decode(self, earlier: list[int], generated: list[int]) -> tuple[str, str]:
        """Decode both together, and split the text where the generated ids begin to change it."""
        text = self._tokenizer.decode(earlier + generated)
        # The two differ at the end if the earlier ids stop inside a character.
        shared = os.path.commonprefix([self._tokenizer.decode(earlier), text])  # noqa: RUF071
        return shared, text.removeprefix(shared)

    def _find(self, text: str) -> int | None:
        """Where the first stop string begins, if there is one."""
        margin = self._margin
        starts = [f"{margin}{text}{margin}".find(f"{margin}{string}{margin}") for string in self._strings]
        return min((max(0, start - len(margin)) for start in starts if start >= 0), default=None)
