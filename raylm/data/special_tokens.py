"""Finding a tokenizer's end token, and keeping text from turning into special tokens."""

import json
from collections.abc import Collection
from typing import Any

import tokenizers

from raylm.errors import UserError
from raylm.storage import Place

END = "<|endoftext|>"

# The end tokens of well-known tokenizers, in order of preference.
COMMON_END_TOKENS = (END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>", "<｜end▁of▁sentence｜>", "[SEP]")
# The files beside a tokenizer.json that can declare its end token, in order of preference. The first two are those of
# `transformers`, and the others are those of raylm's model folders and data sets.
DECLARING_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "manifest.json")


def declared_end_token(folder: Place, backend: tokenizers.Tokenizer) -> str | None:
    """The end token that the files in a tokenizer's folder declare, if they declare one."""
    for name in DECLARING_FILES:
        match read_config(folder / name):
            case {"eos_token": str(token) | {"content": str(token)}} if token:
                return token
            case {"format": "raylm model" | "raylm data set", "vocabulary": {"end_id": int(end_id)}}:
                return backend.id_to_token(end_id)
    return None


def read_config(file: Place) -> Any:
    """The content of a JSON file beside a tokenizer, or None if there is no such file."""
    if not file.exists():
        return None
    try:
        return json.loads(file.read())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Mend it, or remove it.") from None


def usual_end_token(backend: tokenizers.Tokenizer) -> str:
    """The end token of a tokenizer that declares none. Special tokens come first: Gemma's "</s>" is an HTML tag."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    present = [token for token in COMMON_END_TOKENS if backend.token_to_id(token) is not None]
    return next((token for token in present if token in special), present[0] if present else END)


def hide_from_model(backend: tokenizers.Tokenizer, tokens: Collection[str]) -> None:
    """Keep the tokenizer's model from forming these tokens out of text. Every other token keeps its id."""
    model = json.loads(backend.to_str())["model"]

    # Each gets a spelling that no text has. U+FFFF is not a character, and Unicode reserves it for such uses.
    def respell(token: str) -> str:
        return f"\uffffhidden {token}\uffff" if token in tokens else token

    if model["type"] == "Unigram":
        model["vocab"] = [[respell(token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {respell(token): token_id for token, token_id in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = respell(model["unk_token"])
    if model["type"] == "BPE":
        prefix = model["continuing_subword_prefix"] or ""
        model["merges"] = [
            [left, right]
            for left, right in model["merges"]
            if not any(token in tokens for token in (left, right, left + right.removeprefix(prefix)))
        ]
    backend.model = tokenizers.Tokenizer.from_str(json.dumps({"model": model})).model
