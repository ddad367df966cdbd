"""The text that token ids stand for: decoding it, its length in bytes, and what it lacks of the original."""

import re
from itertools import groupby

import numpy as np
import tokenizers

from raylm.data.fast_encoding import BYTE_OF_SYMBOL, code_points

# A model with byte fallback spells a character that it lacks with tokens of this form, one for each byte.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def decode(backend: tokenizers.Tokenizer, ids: list[int]) -> str:
    """Decode with special tokens spelled out. An unfinished character becomes one U+FFFD, and spoils no other."""
    text = backend.decode_batch([ids], skip_special_tokens=False)[0]  # Unlike `decode`, this releases the GIL.
    if "\ufffd" not in text or not _decodes_byte_tokens(backend):
        return text

    # `tokenizers` gives up a whole run of byte tokens if any part of it is invalid, so make each run valid first.
    tokens = [token for token in map(backend.id_to_token, ids) if token is not None]
    mended: list[str] = []
    for are_bytes, run in groupby(tokens, key=lambda token: bool(_BYTE_TOKEN.fullmatch(token))):
        if are_bytes:
            content = bytes(int(token[1:-1], 16) for token in run)
            mended.extend(f"<0x{byte:02X}>" for byte in content.decode(errors="replace").encode())
        else:
            mended.extend(run)
    return backend.decoder.decode(mended)


def _decodes_byte_tokens(backend: tokenizers.Tokenizer) -> bool:
    return backend.decoder is not None and backend.decoder.decode(["<0x41>"]) == "A"


def byte_lengths(backend: tokenizers.Tokenizer, size: int) -> np.ndarray:
    """For each id, the UTF-8 bytes that its token adds in the middle of a text."""
    join = " ".join if backend.decoder is None else backend.decoder.decode
    is_byte_level = join(["Ġ"]) == " "  # "Ġ" is the byte-level spelling of a space.
    has_byte_tokens = _decodes_byte_tokens(backend)
    neighbours_length = len(join(["a", "a"]))

    lengths = np.zeros(size, np.int64)
    for token, token_id in backend.get_vocab().items():
        if is_byte_level and BYTE_OF_SYMBOL.keys() >= set(token):
            lengths[token_id] = len(token)
        elif has_byte_tokens and _BYTE_TOKEN.fullmatch(token):
            lengths[token_id] = 1
        else:
            lengths[token_id] = len(join(["a", token, "a"]).encode()) - neighbours_length
    return lengths


def lost_bytes(text: str, decoded: str) -> int:
    """The UTF-8 bytes of the characters that `text` has more often than `decoded`, and at least 1 if the two differ.

    The one space that some tokenizers put before every text is no loss.
    """
    if decoded in (text, " " + text):
        return 0
    characters, counts = np.unique(code_points(text), return_counts=True)
    returned = np.sort(code_points(decoded))
    returned_counts = returned.searchsorted(characters, side="right") - returned.searchsorted(characters)
    missing = np.repeat(characters, np.maximum(counts - returned_counts, 0))
    return max(1, len(missing.tobytes().decode("utf-32-le").encode()))
