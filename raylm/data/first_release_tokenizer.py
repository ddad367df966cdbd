"""Tokenizing as release 0.1.0 did, faults included, to rebuild the data of a run that began with that release."""

from __future__ import annotations

import re
from functools import cached_property
from itertools import pairwise

import numpy as np
import tokenizers

from raylm.data import special_tokens, tokenizer, tokenizer_forms
from raylm.data.tokenizer import Tokenizer


class FirstReleaseTokenizer(Tokenizer):
    """It cuts a text at the spelling of a special token, which can add a space there."""

    @cached_property
    def cuts_at_word_ends(self) -> bool:
        spec = self._spec
        return tokenizer_forms.splits_like_gpt2(spec) or tokenizer_forms.is_per_character(spec)

    def encode_plainly(self, text: str) -> np.ndarray:
        ids = self._encode_with(self.backend, text)
        pattern = self._special_token_pattern
        if not self._is_reserved[ids].any() or not pattern.search(text):
            return ids
        cuts = [0, *(match.start() + 1 for match in pattern.finditer(text)), len(text)]
        return np.concatenate([self._encode_with(self.backend, text[start:stop]) for start, stop in pairwise(cuts)])

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        tokens = [token for token_id, token in self._special_tokens.items() if self._is_reserved[token_id]]
        return re.compile("|".join(map(re.escape, tokens)))

    @classmethod
    def from_name(cls, name: str) -> FirstReleaseTokenizer:
        """Like `tokenizer.from_name`, but the end token is the first usual one, whatever the tokenizer declares."""
        file, revision = tokenizer.locate(name)
        backend = tokenizer.read_backend(file)
        adapted = Tokenizer.adapt(backend, _first_usual_end_token(backend))
        return cls(adapted.definition, adapted.vocabulary, revision)


def _first_usual_end_token(backend: tokenizers.Tokenizer) -> str:
    present = (token for token in special_tokens.COMMON_END_TOKENS if backend.token_to_id(token) is not None)
    return next(present, special_tokens.END)


from_name = FirstReleaseTokenizer.from_name
