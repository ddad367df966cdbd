"""Faster ways to compute the token ids of `tokenizers`, which is their plain twin.

A character-level tokenizer becomes a lookup table. A byte-level BPE runs in fastokens, which follows the same
tokenizer.json by the same rules. `tokenizer_forms.py` says which forms it is trusted with.
"""

import json
import os
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache

import numpy as np

from raylm.data import tokenizer_forms
from raylm.data.tokenizer_forms import Spec

_CODE_POINTS = sys.maxunicode + 1
_CHECKED_CODE_POINTS = 0x40000  # Unicode's planes 0 to 3. The higher ones hold no letters or digits so far.
_MONGOLIAN_VOWEL_SEPARATOR = 0x180E  # It is white space to the regex engine of fastokens, but not to `tokenizers`.
_LONG_S = "ſ"  # A pattern that ignores case reads "'ſ" as "'s" in `tokenizers`, but not in fastokens.


def _byte_of_symbol() -> dict[str, int]:
    """GPT-2's byte-level alphabet: a printable byte is its own Latin-1 character, and the others are U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    table = {chr(byte): byte for byte in printable}
    for index, byte in enumerate(others):
        table[chr(0x100 + index)] = byte
    return table


BYTE_OF_SYMBOL = _byte_of_symbol()


class UnsupportedError(Exception):
    """No fast encoder can do this. The message is a phrase that says why."""


class Encoder(ABC):
    """A fast encoder. Several threads may use it at once."""

    @abstractmethod
    def accepts(self, text: str) -> bool:
        """Whether this text is sure to get the ids of `tokenizers`, and the vocabulary has all of its characters."""

    def may_alter(self, text: str) -> bool:
        """Whether the ids of an accepted text could stand for a different text."""
        return False

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of accepted texts, end to end, and the number of ids of each text."""

    def __call__(self, text: str) -> np.ndarray | None:
        """The ids of one text, or None if it must be left to `tokenizers`."""
        return self.encode([text])[0] if self.accepts(text) else None


def build(spec: Spec) -> Encoder:
    """The fast encoder for this tokenizer. It raises `UnsupportedError` if there is none."""
    if tokenizer_forms.is_per_character(spec):
        return _LookupEncoder(spec["model"])
    if obstacle := tokenizer_forms.obstacle(spec):
        raise UnsupportedError(obstacle)
    return _ByteLevelEncoder(spec)


class _LookupEncoder(Encoder):
    def __init__(self, model: Spec) -> None:
        self._unknown_id = model["vocab"][model["unk_token"]]
        self._id_of_code_point = np.full(_CODE_POINTS, self._unknown_id, np.uint32)
        for symbol, token_id in model["vocab"].items():
            if len(symbol) == 1:
                self._id_of_code_point[ord(symbol)] = token_id

    def accepts(self, text: str) -> bool:
        return self._unknown_id not in self._id_of_code_point.take(code_points(text))

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        ids = self._id_of_code_point.take(code_points("".join(texts)))
        return ids, np.array([len(text) for text in texts], np.int64)


class _ByteLevelEncoder(Encoder):
    def __init__(self, spec: Spec) -> None:
        import fastokens  # It is imported here, so that only preparing data with a byte-level tokenizer needs it.

        # raylm runs an encoder on each core. By default, each would start a thread with a cache for every core too.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        encoding_steps = {
            **spec,
            "pre_tokenizer": tokenizer_forms.simplified_pre_tokenizer(spec),
            "post_processor": None,
            "decoder": None,
        }
        try:
            self._backend = fastokens.Tokenizer.from_json_str(json.dumps(encoding_steps))
        except ValueError as error:
            raise UnsupportedError(f"fastokens cannot load it ({error})") from None

        # Some vocabularies lack rare bytes. `tokenizers` drops those, or puts the unknown token in their place.
        missing_bytes = [byte for symbol, byte in BYTE_OF_SYMBOL.items() if symbol not in spec["model"]["vocab"]]
        self._missing_ascii = [chr(byte) for byte in missing_bytes if byte < 0x80]
        self._is_declined = _is_classed_differently()
        if missing_bytes:
            self._is_declined = self._is_declined | _contains_any_byte(missing_bytes)
        self._composes = tokenizer_forms.composes_characters(spec)

    def accepts(self, text: str) -> bool:
        if self._missing_ascii and any(character in text for character in self._missing_ascii):
            return False
        if text.isascii():  # This takes constant time.
            return True
        if _LONG_S in text and f"'{_LONG_S}" in text:  # The search for one character is by far the quicker.
            return False
        points = code_points(text)
        return not np.count_nonzero(self._is_declined.take(points[points >= 0x80]))

    def may_alter(self, text: str) -> bool:
        return self._composes and not text.isascii() and not unicodedata.is_normalized("NFC", text)

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        # It releases the GIL. `split_special_tokens` makes it encode the spelling of a special token as plain text.
        ids, offsets = self._backend.encode_batch_flat(list(texts), split_special_tokens=True)
        return np.frombuffer(ids, np.uint32), np.diff(np.frombuffer(offsets, np.int64))


def code_points(text: str) -> np.ndarray:
    """The number of each character."""
    return np.frombuffer(text.encode("utf-32-le", errors="surrogatepass"), np.uint32)


@cache
def _is_classed_differently() -> np.ndarray:
    """For each code point, whether the two libraries could disagree that it is a letter, a digit or white space.

    They may know different Unicode versions. So all that Python's version leaves unassigned count, as do all of the
    higher planes, and the surrogates, which are not text.
    """
    categories = (unicodedata.category(chr(point)) for point in range(_CHECKED_CODE_POINTS))
    mask = np.ones(_CODE_POINTS, bool)
    mask[:_CHECKED_CODE_POINTS] = np.fromiter((category in ("Cn", "Cs") for category in categories), bool)
    mask[_MONGOLIAN_VOWEL_SEPARATOR] = True
    return mask


def _contains_any_byte(values: list[int]) -> np.ndarray:
    """For each code point, whether its UTF-8 has one of these bytes."""
    characters = np.arange(_CODE_POINTS, dtype=np.uint32).tobytes().decode("utf-32-le", errors="surrogatepass")
    utf8 = np.frombuffer(characters.encode(errors="surrogatepass"), np.uint8)
    starts = np.flatnonzero((utf8 & 0xC0) != 0x80)  # All bytes of a character but the first have the form 10xxxxxx.
    return np.logical_or.reduceat(np.isin(utf8, values), starts)
