"""Faster ways to the ids of `tokenizers`, each used only where it provably gives the same."""

import sys
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tiktoken
import tokenizers

Spec = dict[str, Any]  # A parsed tokenizer.json.
Encoder = Callable[[str], np.ndarray | None]  # None: this text needs the plain way.

# GPT-2's pattern. The group holds all that needs no look-ahead, which lets one automaton try it in a single go.
_WORDS = r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s+"
# Byte-level vocabularies spell a byte as itself if it is visible, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF_SYMBOL = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_OTHERS)}


def _takes_text_as_it_is(spec: Spec) -> bool:
    model = spec["model"]
    return (
        model.get("type") == "BPE"
        and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix") or model.get("dropout"))
        and spec["normalizer"] is None
        and all(token["special"] for token in spec["added_tokens"])
    )


def splits_like_gpt2(spec: Spec) -> bool:
    split = spec["pre_tokenizer"] or {}
    is_gpt2 = split.get("type") == "ByteLevel" and split.get("use_regex", True) and not split["add_prefix_space"]
    return bool(is_gpt2) and _takes_text_as_it_is(spec)


def is_per_character(spec: Spec) -> bool:
    model = spec["model"]
    return (
        _takes_text_as_it_is(spec)
        and spec["pre_tokenizer"] is None
        and model.get("unk_token") in model["vocab"]
        and not any(model.get(key) for key in ("merges", "fuse_unk", "byte_fallback", "ignore_merges"))
    )


def build(spec: Spec, backend: tokenizers.Tokenizer) -> Encoder | None:
    if is_per_character(spec):
        return _by_table(spec["model"])
    return _by_tiktoken(spec, backend) if splits_like_gpt2(spec) else None


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _by_table(model: Spec) -> Encoder:
    ids = np.full(sys.maxunicode + 1, model["vocab"][model["unk_token"]], np.uint32)
    for symbol, id in model["vocab"].items():
        if len(symbol) == 1:
            ids[ord(symbol)] = id
    return lambda text: ids[_code_points(text)]


def _by_tiktoken(spec: Spec, backend: tokenizers.Tokenizer) -> Encoder | None:
    """`tokenizers` merges the listed pair that comes first; tiktoken merges any pair whose result does.

    They agree if every merged token comes from one merge and encodes as itself. For suppose that they first part where
    tiktoken joins an unlisted pair into the token t. All merges inside that stretch so far were listed ones, the same
    that t alone would go through; so t alone would be stuck at that pair, and would not encode as itself.
    """
    model = spec["model"]
    vocab = model["vocab"]
    merged = ["".join(pair) for pair in model["merges"]]
    ranked = [*BYTE_OF_SYMBOL, *merged]
    special = {token["content"] for token in spec["added_tokens"]}
    sound = (
        len(set(ranked)) == len(ranked)
        and vocab.keys() >= set(ranked)
        and special.isdisjoint(ranked)
        and not model.get("ignore_merges")
        and BYTE_OF_SYMBOL.keys() >= set("".join(merged))
        and all(len(backend.model.tokenize(token)) == 1 for token in merged)
    )
    if not sound:
        return None
    to_bytes = str.maketrans(BYTE_OF_SYMBOL)
    ranks = {token.translate(to_bytes).encode("latin-1"): rank for rank, token in enumerate(ranked)}
    # Never allowed, so it stays text. With no special token, tiktoken finds an empty one at each byte: half the speed.
    unused = {"<|unused|>": len(ranks)}
    encoding = tiktoken.Encoding("raylm", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens=unused)
    id_of_rank = np.array([vocab[token] for token in ranked], np.uint32)

    def encode(text: str) -> np.ndarray | None:
        if not text.isascii() and _is_unassigned()[_code_points(text)].any():
            return None
        try:
            return id_of_rank[encoding.encode_to_numpy(text, disallowed_special=())]
        except ValueError:  # Its pattern matcher gives up on a million spaces in a row.
            return None

    return encode


@cache
def _is_unassigned() -> np.ndarray:
    """The two libraries may know different Unicode versions, and so disagree on whether a new character is a letter."""
    known = (unicodedata.category(chr(point)) != "Cn" for point in range(0x40000))
    return ~np.pad(np.fromiter(known, bool), (0, sys.maxunicode + 1 - 0x40000))
