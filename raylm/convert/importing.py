"""Importing published models: GPT-2 and Llama in transformers' layout, and RWKV-7 in the official one.

A model is converted once, into a model folder in the cache. Whatever needs torch is imported inside functions, so that
a wrong name is reported at once.
"""

import pickle
from typing import Any, NamedTuple

from raylm.artifacts.model_folder import CONFIG, VERSION, ModelFolder
from raylm.data import tokenizer as tokenization
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.storage import Place, digest, hub, storage_root

# A published model's `seq_len` is its context, up to this length. A longer default would take too much memory.
MAX_DEFAULT_SEQ_LEN = 2048
FALLBACK_SEQ_LEN = 1024  # For a config that gives no context. It is GPT-2's.
_CACHE_KEY_DIGITS = 16


class _Converted(NamedTuple):
    blueprint: Blueprint
    weights: dict[str, Any]
    tokenizer: Tokenizer


def import_model(name: str) -> ModelFolder | None:
    """The model folder for a hub name, a folder or a .pth file. None if there is no published model of that name."""
    place = Place.of(name)
    revision = None
    if hub.is_hub_name(name):
        folder, revision = hub.download(name, CONFIG, tokenization.FILE, "model*.safetensors")
        place = Place.of(folder)
    if (place / "model.pth").exists():
        place /= "model.pth"
    is_rwkv = place.name.endswith(".pth") and place.exists()
    if not is_rwkv and not (place / CONFIG).exists():
        return None

    # The cache key changes with the hub's revision, or else with any file's size or modification time.
    files = [place.info()] if is_rwkv else place.listing()
    source_version = revision or [(file.path, file.size, file.mtime_ns) for file in files]
    cache_key = digest([VERSION, name, source_version])[:_CACHE_KEY_DIGITS]
    target = storage_root() / f"cache/models/{cache_key}"
    if not ModelFolder.at(target):
        from raylm.training.weights import write_model

        converted = _convert(name, place, is_rwkv)
        provenance = {"published_as": name, "revision": revision, "from_scratch": False, "earlier_phase": None}
        with target.publishing(CONFIG) as draft:
            write_model(draft, converted.blueprint, converted.weights, converted.tokenizer, provenance)
    return ModelFolder.at(target)


def _convert(name: str, place: Place, is_rwkv: bool) -> _Converted:
    """The converters raise only the reason why a model does not fit. This completes the sentence."""
    try:
        return _from_rwkv(place) if is_rwkv else _from_transformers(place)
    except KeyError as error:
        reason = f"it lacks {error}"
    except UserError as error:
        reason = str(error).rstrip(".")
    raise UserError(f"Cannot import {name}: {reason}. raylm reads GPT-2, Llama and RWKV-7 models.")


def _from_transformers(place: Place) -> _Converted:
    from raylm.convert import transformers_layout
    from raylm.training.weights import load_weights, read_tensors

    config = (place / CONFIG).read_json()
    settings = transformers_layout.gpt_settings(config)
    files = [file for file in place.children() if file.name.startswith("model") and file.name.endswith(".safetensors")]
    if not files or not (place / tokenization.FILE).exists():
        raise UserError(f"it needs a model.safetensors and a {tokenization.FILE}")

    end_id = config.get("eos_token_id")
    if isinstance(end_id, list):
        end_id = end_id[0]
    tokenizer = tokenization.from_file(place / tokenization.FILE, end_id)
    vocab_size = tokenizer.vocabulary.size
    embedding_size = config["vocab_size"]
    if vocab_size > embedding_size:
        raise UserError(f"its tokenizer has {vocab_size:,} ids and its embedding {embedding_size:,}")
    if vocab_size < embedding_size:
        # The embedding is padded. Rounding the vocabulary up to a multiple of its size gives that very size.
        settings = settings.model_copy(update={"vocab_multiple": embedding_size})

    seq_len = min(settings.context or FALLBACK_SEQ_LEN, MAX_DEFAULT_SEQ_LEN)
    blueprint = Blueprint(settings, tokenizer.vocabulary, seq_len)
    their_weights = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    model: Any = blueprint.build(device="meta")
    weights = transformers_layout.to_gpt(their_weights, model)
    load_weights(model, weights, place, assign=True)  # This only checks the names and shapes.
    return _Converted(blueprint, weights, tokenizer)


def _from_rwkv(file: Place) -> _Converted:
    import torch

    from raylm.convert import rwkv_layout
    from raylm.training.weights import load_weights

    try:
        with file.fetched() as local_file:
            their_weights = torch.load(local_file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise UserError("it is no plain checkpoint of tensors") from None
    settings, weights = rwkv_layout.to_rwkv7(their_weights)

    # Without a tokenizer beside it, the model reads and writes token ids.
    vocab_size = len(weights["emb.weight"])
    tokenizer_file = file.parent / tokenization.FILE
    tokenizer = tokenization.from_file(tokenizer_file) if tokenizer_file.exists() else tokenization.of_ids(vocab_size)

    blueprint = Blueprint(settings, tokenizer.vocabulary, MAX_DEFAULT_SEQ_LEN)
    load_weights(blueprint.build(device="meta"), weights, file, assign=True)  # This only checks the names and shapes.
    return _Converted(blueprint, weights, tokenizer)
