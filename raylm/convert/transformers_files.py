"""The files of an export for transformers other than the weights and the card: its configs and its tokenizer."""

from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from raylm.artifacts.published import (
    CARD,
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Published,
    is_kept,
)
from raylm.convert.model_card import ORIGINAL_CARD
from raylm.data.chat_template import ChatTemplate
from raylm.data.example_encoding import end_of_turn_id
from raylm.data.tokenizer import Tokenizer
from raylm.models.family import Family
from raylm.storage import to_json

_STALE_CONFIG_KEYS = ("_name_or_path", "transformers_weights")  # They say where the original's files were.


def of_published(published: Published, is_float32: bool) -> dict[str, bytes]:
    """A published model's own files. `is_float32` says that the weights are that, whatever they were at first."""
    files = {name: text.encode() for name, text in published.files.items() if is_kept(name)}
    if CARD in files:
        files[ORIGINAL_CARD] = files.pop(CARD)

    config = {key: value for key, value in published.mapping(CONFIG).items() if key not in _STALE_CONFIG_KEYS}
    if is_float32:
        config["dtype"] = "float32"
        if "torch_dtype" in config:  # This is its name in transformers 4.
            config["torch_dtype"] = "float32"
    return files | {CONFIG: to_json(config)}


def of_trained(config: dict[str, Any], model: Family, tokenizer: Tokenizer, padded_vocab_size: int) -> dict[str, bytes]:
    """The files of a model that raylm trained from the start. `config` describes its architecture."""
    end_id = tokenizer.vocabulary.end_id
    start_id = model.settings.document_start_id()
    special_ids = {"bos_token_id": end_id if start_id is None else start_id, "eos_token_id": end_id}
    generation_config = special_ids | {
        "do_sample": True,
        "top_k": 0,
        "pad_token_id": end_id,
        "suppress_tokens": model.never_sampled(padded_vocab_size) or None,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokenizer.decode([end_id]),
        "model_max_length": model.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,  # As in training, text that spells a special token stays text.
        "clean_up_tokenization_spaces": False,
    }
    definition = tokenizer.definition if start_id is None else _adding_start_token(tokenizer.definition, start_id)
    return {
        CONFIG: to_json(config | special_ids | {"pad_token_id": None, "dtype": "float32"}),
        GENERATION_CONFIG: to_json(generation_config),
        TOKENIZER_CONFIG: to_json(tokenizer_config),
        TOKENIZER: definition.encode(),
    }


def with_chat_template(files: dict[str, bytes], template: ChatTemplate, tokenizer: Tokenizer) -> dict[str, bytes]:
    """The files, changed so that transformers lays a chat out as training did, and stops at the end of a turn."""
    stored = Published({name: content.decode() for name, content in files.items()})
    tokenizer_config = stored.mapping(TOKENIZER_CONFIG) | template.tokens
    tokenizer_config.pop("chat_template", None)
    tokenizer_config["split_special_tokens"] = False  # The template's markers would otherwise be encoded as text.
    changed = {CHAT_TEMPLATE: template.source.encode(), TOKENIZER_CONFIG: to_json(tokenizer_config)}

    stop_ids = list(dict.fromkeys([*stored.stop_ids, tokenizer.vocabulary.end_id, end_of_turn_id(tokenizer)]))
    if stop_ids != stored.stop_ids:
        changed[GENERATION_CONFIG] = to_json(stored.mapping(GENERATION_CONFIG) | {"eos_token_id": stop_ids})
    return files | changed


def _adding_start_token(definition: str, start_id: int) -> str:
    backend = Backend.from_str(definition)
    start = {"id": "start", "ids": [start_id], "tokens": [backend.id_to_token(start_id)]}
    backend.post_processor = TemplateProcessing(single="start $A", pair="start $A start $B", special_tokens=[start])
    return backend.to_str()
