"""Published models as raylm model folders: GPT-2 and Llama in transformers' layout, RWKV-7 in the official one."""

import pickle
from typing import Any

from raylm.artifacts.model_folder import CONFIG, VERSION, ModelFolder
from raylm.data import tokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.storage import Place, digest, hub, storage_root

LONGEST_DEFAULT_ROW = 2048
Converted = tuple[Blueprint, dict[str, Any], Tokenizer]


def imported(name: str) -> ModelFolder | None:
    """Converted once, into the cache. None if the name is of no published model."""
    place, revision = Place.of(name), None
    if hub.is_hub_name(name):
        folder, revision = hub.download(name, CONFIG, tokenizer.FILE, "model*.safetensors")
        place = Place.of(folder)
    if (place / "model.pth").exists():
        place /= "model.pth"
    is_rwkv = place.name.endswith(".pth") and place.exists()
    if not is_rwkv and not (place / CONFIG).exists():
        return None
    files = [place.info()] if is_rwkv else place.listing()
    stamps = revision or [(info.path, info.size, info.mtime_ns) for info in files]
    target = storage_root() / f"cache/models/{digest([VERSION, name, stamps])[:16]}"
    if not ModelFolder.at(target):
        from raylm.training.weights import write_model

        try:
            blueprint, weights, used = _from_rwkv(place) if is_rwkv else _from_transformers(place)
        except (UserError, KeyError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise UserError(f"Cannot take up {name}: {reason}. raylm reads GPT-2, Llama and RWKV-7 models.") from None
        provenance = {"published_as": name, "revision": revision, "from_scratch": False, "earlier_phase": None}
        with target.publishing(CONFIG) as draft:
            write_model(draft, blueprint, weights, used, provenance)
    return ModelFolder.at(target)


def _from_transformers(place: Place) -> Converted:
    from raylm.convert import transformers_layout
    from raylm.training.weights import load_weights, read_tensors

    config = (place / CONFIG).read_json()
    settings = transformers_layout.gpt_settings(config)
    files = [file for file in place.children() if file.name.startswith("model") and file.name.endswith(".safetensors")]
    if not files or not (place / tokenizer.FILE).exists():
        raise UserError(f"it needs a model.safetensors and a {tokenizer.FILE}")
    end_id = config.get("eos_token_id")
    used = tokenizer.from_file(place / tokenizer.FILE, end_id[0] if isinstance(end_id, list) else end_id)
    if used.vocabulary.size > config["vocab_size"]:
        raise UserError(f"its tokenizer has {used.vocabulary.size:,} ids and its embedding {config['vocab_size']:,}")
    if used.vocabulary.size < config["vocab_size"]:
        settings = settings.model_copy(update={"vocab_multiple": config["vocab_size"]})
    blueprint = Blueprint(settings, used.vocabulary, min(settings.context or 1024, LONGEST_DEFAULT_ROW))
    theirs = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    model: Any = blueprint.build(device="meta")
    weights = transformers_layout.to_gpt(theirs, model)
    load_weights(model, weights, place, assign=True)
    return blueprint, weights, used


def _from_rwkv(file: Place) -> Converted:
    import torch

    from raylm.convert import rwkv_layout
    from raylm.training.weights import load_weights

    try:
        with file.fetched() as local:
            theirs = torch.load(local, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise UserError("it is no plain checkpoint of tensors") from None
    settings, weights = rwkv_layout.to_rwkv7(theirs)
    size, beside = len(weights["emb.weight"]), file.parent / tokenizer.FILE
    used = tokenizer.from_file(beside) if beside.exists() else tokenizer.of_ids(size)
    blueprint = Blueprint(settings, used.vocabulary, LONGEST_DEFAULT_ROW)
    load_weights(blueprint.build(device="meta"), weights, file, assign=True)
    return blueprint, weights, used
