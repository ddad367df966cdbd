"""Faster ways to compute the token ids of `tokenizers`. Each is used only where it provably gives the same ids.

A character-level tokenizer becomes a lookup table, and a byte-level BPE like GPT-2's runs in tiktoken.
"""

import sys
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tokenizers

Spec = dict[str, Any]  # A parsed tokenizer.json.
Encoder = Callable[[str], np.ndarray | None]  # It returns None for a text that it must leave to `tokenizers`.

# GPT-2's pre-tokenizer pattern. The outer group holds all alternatives that need no look-ahead, which lets the regex
# engine try them together in one automaton.
_GPT2_PATTERN = r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s+"

_CODE_POINTS = sys.maxunicode + 1
_CHECKED_CODE_POINTS = 0x40000  # Unicode's planes 0 to 3. The higher ones hold no letters or digits so far.


def _byte_of_symbol() -> dict[str, int]:
    """GPT-2's byte-level alphabet: a printable byte is its own Latin-1 character, and the others are U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    table = {chr(byte): byte for byte in printable}
    for index, byte in enumerate(others):
        table[chr(0x100 + index)] = byte
    return table


BYTE_OF_SYMBOL = _byte_of_symbol()


def build(spec: Spec, backend: tokenizers.Tokenizer) -> Encoder | None:
    """A fast encoder for this tokenizer, or None if there is none that is sure to agree with it."""
    if is_per_character(spec):
        return _lookup_encoder(spec["model"])
    if splits_like_gpt2(spec) and _tiktoken_agrees(spec, backend):
        return _tiktoken_encoder(spec["model"])
    return None


def splits_like_gpt2(spec: Spec) -> bool:
    """Whether this is a byte-level BPE that splits text into words by GPT-2's pattern and by nothing else."""
    pre_tokenizer = spec["pre_tokenizer"] or {}
    return (
        pre_tokenizer.get("type") == "ByteLevel"
        and bool(pre_tokenizer.get("use_regex", True))
        and not pre_tokenizer["add_prefix_space"]
        and _is_plain_bpe(spec)
    )


def is_per_character(spec: Spec) -> bool:
    """Whether each character becomes exactly one token, whatever its neighbours are."""
    model = spec["model"]
    return (
        _is_plain_bpe(spec)
        and spec["pre_tokenizer"] is None
        and model.get("unk_token") in model["vocab"]
        and not any(model.get(key) for key in ("merges", "fuse_unk", "byte_fallback", "ignore_merges"))
    )


def _is_plain_bpe(spec: Spec) -> bool:
    """Whether this is a deterministic BPE that neither alters the text nor looks for added words in it."""
    model = spec["model"]
    return (
        model.get("type") == "BPE"
        and not any(model.get(key) for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"))
        and spec["normalizer"] is None
        and all(token["special"] for token in spec["added_tokens"])
    )


def _lookup_encoder(model: Spec) -> Encoder:
    vocab = model["vocab"]
    unknown_id = vocab[model["unk_token"]]
    id_of_code_point = np.full(_CODE_POINTS, unknown_id, np.uint32)
    for symbol, token_id in vocab.items():
        if len(symbol) == 1:
            id_of_code_point[ord(symbol)] = token_id
    return lambda text: id_of_code_point[_code_points(text)]


def _merged_tokens(model: Spec) -> list[str]:
    """The result of each merge, in the order of the merges."""
    return ["".join(pair) for pair in model["merges"]]


def _tiktoken_agrees(spec: Spec, backend: tokenizers.Tokenizer) -> bool:
    """Whether tiktoken merges every text as `tokenizers` does.

    `tokenizers` merges the listed pair that comes first; tiktoken merges any pair whose result comes first.

    They agree if every merged token comes from one merge and encodes as itself. To see why, suppose that they first
    differ where tiktoken joins an unlisted pair into the token t. All merges inside that stretch so far were listed
    ones, the same that t alone would go through. So t alone would be stuck at that pair and not encode as itself.
    """
    model = spec["model"]
    merged = _merged_tokens(model)
    tokens = [*BYTE_OF_SYMBOL, *merged]
    special = {token["content"] for token in spec["added_tokens"]}
    return (
        len(set(tokens)) == len(tokens)
        and model["vocab"].keys() >= set(tokens)
        and special.isdisjoint(tokens)
        and not model.get("ignore_merges")
        and BYTE_OF_SYMBOL.keys() >= set("".join(merged))
        and all(len(backend.model.tokenize(token)) == 1 for token in merged)
    )


def _tiktoken_encoder(model: Spec) -> Encoder:
    import tiktoken  # It is imported here, so that only preparing data with a byte-level tokenizer needs it.

    # tiktoken numbers tokens by merge priority, which it calls their rank. A table turns ranks back into token ids.
    tokens = [*BYTE_OF_SYMBOL, *_merged_tokens(model)]
    id_of_rank = np.array([model["vocab"][token] for token in tokens], np.uint32)
    to_latin1 = str.maketrans(BYTE_OF_SYMBOL)
    ranks = {token.translate(to_latin1).encode("latin-1"): rank for rank, token in enumerate(tokens)}

    # Without any special token, tiktoken matches an empty one at each byte, which halves its speed. This one is never
    # allowed in a call, so a text that spells it stays text.
    special_tokens = {"<|unused|>": len(ranks)}
    encoding = tiktoken.Encoding("raylm", pat_str=_GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=special_tokens)

    def encode(text: str) -> np.ndarray | None:
        # The two libraries may know different Unicode versions, and so disagree on whether a new character is a letter.
        if not text.isascii() and _unassigned_mask()[_code_points(text)].any():
            return None
        try:
            return id_of_rank[encoding.encode_to_numpy(text, disallowed_special=())]
        except ValueError:  # tiktoken's regex engine gives up on a million spaces in a row.
            return None

    return encode


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


@cache
def _unassigned_mask() -> np.ndarray:
    """For each code point, whether Python's Unicode version leaves it unassigned. All of the higher planes count."""
    categories = (unicodedata.category(chr(point)) for point in range(_CHECKED_CODE_POINTS))
    mask = np.ones(_CODE_POINTS, bool)
    mask[:_CHECKED_CODE_POINTS] = np.fromiter((category == "Cn" for category in categories), bool)
    return mask
