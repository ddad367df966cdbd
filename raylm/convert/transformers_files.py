"""The files of an export for transformers other than the weights and the card: its configs and its tokenizer."""

from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from raylm.artifacts.published import CARD, CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, Published, is_kept
from raylm.convert.model_card import ORIGINAL_CARD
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


def _adding_start_token(definition: str, start_id: int) -> str:
    backend = Backend.from_str(definition)
    start = {"id": "start", "ids": [start_id], "tokens": [backend.id_to_token(start_id)]}
    backend.post_processor = TemplateProcessing(single="start $A", pair="start $A start $B", special_tokens=[start])
    return backend.to_str()
