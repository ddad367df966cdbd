"""Which forms of tokenizer.json have a fast encoder, and where their texts can be cut."""

import re
from typing import Any

from raylm.data.word_ends import WORD_END, WORD_END_AT_SPACE

Spec = dict[str, Any]  # A parsed tokenizer.json, or a part of one.

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"

# Regex engines differ in the meaning of much syntax, such as `$`, `\w` and `{1,3}+`. So a split pattern must consist of
# the branches below, which they all read alike. None of these runs from a visible character into white space, and none
# looks at the text before it.
_WORD_BRANCHES = {
    *GPT2_PATTERN.split("|"),
    _CONTRACTION,
    r"'(?i:[sdmt]|ll|ve|re)",
    r"'(?:[sdmt]|ll|ve|re)",
    r"[^\r\n\p{L}\p{N}]?\p{L}+",
    r"[^\r\n\p{L}\p{N}]?+\p{L}+",
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"\p{N}",
    r"\p{N}+",
    r"\p{N}{1,2}",
    r"\p{N}{1,3}",
    r"\s*[\r\n]",
    r"\s*[\r\n]+",
}
# These run from punctuation into the line ends that follow it, but never into a space.
_LINE_END_BRANCHES = {
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r" ?[^\s\p{L}\p{N}]++[\r\n]*",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
}

# These patterns split words where their case changes. That can take a look far ahead, which is safe only in the
# scanners that fastokens has for exactly these two.
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+", f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*")
_NOT_WORDS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
GPT4O_PATTERN = "|".join([*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _NOT_WORDS])
TEKKEN_PATTERN = "|".join([*_CASED_WORDS, r"\p{N}", _NOT_WORDS])

_BRANCH = re.compile(r"(?:\([^()]*\)|[^|])+")  # A branch ends at a bar that is not in parentheses.


def obstacle(spec: Spec) -> str | None:
    """A phrase that says why this is not a byte-level BPE of a form that has a fast encoder, or None if it is."""
    model = spec["model"]
    steps = _pre_tokenizer_steps(spec["pre_tokenizer"])
    if model["type"] != "BPE":
        return f"its model is {model['type']}, not a byte-level BPE"
    if not steps or steps[-1]["type"] != "ByteLevel":
        return "its BPE is not byte-level"
    if not _merges_plainly(model):
        return "its BPE marks the starts or ends of words, or uses dropout"
    if steps[-1]["add_prefix_space"]:
        return "it adds a space before each text"
    for normalizer in _normalizer_steps(spec["normalizer"]):
        if normalizer["type"] != "NFC":
            return f"it has the normalizer {normalizer['type']}"
    for step in steps[:-1]:
        if step["type"] not in ("Digits", "Split"):
            return f"it has the pre-tokenizer {step['type']}"
        if step["type"] == "Split" and not _is_known_split(step):
            return "it splits text by a pattern of an unknown kind"
    for token in _added_words(spec):
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            return f"its added token {token['content']!r} depends on the text around it"
    return None


def is_per_character(spec: Spec) -> bool:
    """Whether each character becomes exactly one token, whatever its neighbours are."""
    model = spec["model"]
    return (
        _is_plain_bpe(spec)
        and spec["pre_tokenizer"] is None
        and model["unk_token"] in model["vocab"]
        and not any(model[key] for key in ("merges", "fuse_unk", "byte_fallback", "ignore_merges"))
    )


def splits_like_gpt2(spec: Spec) -> bool:
    """Whether this is a byte-level BPE that splits text into words by GPT-2's pattern and by nothing else."""
    pre_tokenizer = spec["pre_tokenizer"] or {}
    return (
        pre_tokenizer.get("type") == "ByteLevel"
        and pre_tokenizer["use_regex"]
        and not pre_tokenizer["add_prefix_space"]
        and _is_plain_bpe(spec)
    )


def safe_cuts(spec: Spec) -> re.Pattern[str] | None:
    """The pattern of the places where a text can be cut without changing its token ids, if any are known.

    BPE merges only within the pieces that the pre-tokenizer makes. A cut is safe if a piece always starts there, and
    no step looks across it. A branch that matches any white space starts a piece at each word end that no other branch
    runs over. NFC joins no character with the white space that follows it.
    """
    if is_per_character(spec):
        return WORD_END
    if obstacle(spec):
        return None
    # A special token is never produced, but its spelling hides an added word that overlaps it.
    if _added_words(spec) and any(re.search(r"\S\s", token["content"]) for token in spec["added_tokens"]):
        return None
    branches = {branch for pattern in _split_patterns(spec) for branch in _BRANCH.findall(pattern)}
    if r"\s+" not in branches:
        return None
    return WORD_END if branches <= _WORD_BRANCHES else WORD_END_AT_SPACE


def simplified_pre_tokenizer(spec: Spec) -> Spec:
    """An equivalent pre-tokenizer. SmolLM2's two steps become one pattern, which runs three times as fast."""
    match _pre_tokenizer_steps(spec["pre_tokenizer"]):
        case [{"type": "Digits"} as digits, {"type": "ByteLevel", "use_regex": True} as byte_level]:
            # Digits take no space before them. To the white space before them, they are the end of the text.
            pattern = GPT2_PATTERN.replace(r" ?\p{N}+", _digits_pattern(digits)).replace(r"(?!\S)", r"(?![^\s\p{N}])")
            split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            return {"type": "Sequence", "pretokenizers": [split, {**byte_level, "use_regex": False}]}
    return spec["pre_tokenizer"]


def composes_characters(spec: Spec) -> bool:
    """Whether the tokenizer applies NFC, which joins letters and their accents."""
    return any(step["type"] == "NFC" for step in _normalizer_steps(spec["normalizer"]))


def _is_known_split(step: Spec) -> bool:
    pattern = step["pattern"].get("Regex")
    if not pattern or (step["behavior"], step["invert"]) != ("Isolated", False):
        return False
    branches = _BRANCH.findall(pattern)
    has_known_branches = "|".join(branches) == pattern and set(branches) <= _WORD_BRANCHES | _LINE_END_BRANCHES
    return has_known_branches or pattern in (GPT4O_PATTERN, TEKKEN_PATTERN)


def _split_patterns(spec: Spec) -> list[str]:
    """The regex of each step that splits text, for a form without an obstacle."""
    *splitters, byte_level = _pre_tokenizer_steps(spec["pre_tokenizer"])
    patterns = [_digits_pattern(step) if step["type"] == "Digits" else step["pattern"]["Regex"] for step in splitters]
    return [*patterns, GPT2_PATTERN] if byte_level["use_regex"] else patterns


def _digits_pattern(step: Spec) -> str:
    return r"\p{N}" if step["individual_digits"] else r"\p{N}+"


def _is_plain_bpe(spec: Spec) -> bool:
    """Whether this is a deterministic BPE that neither alters the text nor looks for added words in it."""
    model = spec["model"]
    return model["type"] == "BPE" and _merges_plainly(model) and spec["normalizer"] is None and not _added_words(spec)


def _merges_plainly(model: Spec) -> bool:
    return not any(model[key] for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"))


def _added_words(spec: Spec) -> list[Spec]:
    """The added tokens that are not special. They are cut out of a text before anything else splits it."""
    return [token for token in spec["added_tokens"] if not token["special"]]


def _normalizer_steps(normalizer: Spec | None) -> list[Spec]:
    return _steps(normalizer, "normalizers")


def _pre_tokenizer_steps(pre_tokenizer: Spec | None) -> list[Spec]:
    return _steps(pre_tokenizer, "pretokenizers")


def _steps(component: Spec | None, key: str) -> list[Spec]:
    """The steps of a normalizer or a pre-tokenizer in order, with sequences flattened."""
    if component is None:
        return []
    if component["type"] == "Sequence":
        return [step for part in component[key] for step in _steps(part, key)]
    return [component]
