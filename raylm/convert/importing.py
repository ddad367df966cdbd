"""Importing published models: GPT-2, Llama and Qwen in transformers' layout, and RWKV-7 in the official one.

A model is converted once, into a model folder in the cache. All that its small files can tell is checked before any
weights are downloaded. Whatever needs torch is imported inside functions, so that a refusal comes at once.
"""

import errno
import glob
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from raylm.artifacts import published as published_files
from raylm.artifacts.model_folder import CONFIG, VERSION, ModelFolder
from raylm.artifacts.published import Published
from raylm.convert.transformers_config import gpt_settings
from raylm.data import special_tokens
from raylm.data import tokenizer as tokenization
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.storage import Place, digest, hub, storage_root

# A published model's `seq_len` is its context, up to this length. A longer default would take too much memory.
MAX_DEFAULT_SEQ_LEN = 2048
FALLBACK_SEQ_LEN = 1024  # For a config that gives no context. It is GPT-2's.
RWKV_END_ID = 0  # In every official vocabulary.

_CONVERSION = 2  # It is part of the cache key. Raise it when a conversion changes, so that models are converted again.
_CACHE_KEY_DIGITS = 16

# Transformers loads the first of these that exists, and no other. An index names the files of sharded weights.
_INDEX_ENDING = ".index.json"
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class _Converted(NamedTuple):
    blueprint: Blueprint
    weights: dict[str, Any]
    tokenizer: Tokenizer
    dtype: str | None = None  # The type that all the original weights had, if they had the same.


@dataclass(frozen=True)
class _Source:
    """A published model's folder. If it is the hub's, it holds the small files, and others are fetched into it."""

    name: str
    folder: Place
    revision: str | None = None

    @classmethod
    def of(cls, name: str) -> "_Source":
        if not hub.is_hub_name(name):
            return cls(name, Place.of(name))
        small_files = [*published_files.NAMES, *published_files.NAMES_FOR_PEOPLE]
        folder, revision = hub.download(name, *small_files, f"{published_files.FURTHER_TEMPLATES}/*.jinja")
        return cls(name, Place.of(folder), revision)

    def fetch(self, *names: str) -> list[Place]:
        """Return these files, which need not exist."""
        for name in names:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise UserError(f"it names weights outside its folder, {name}")
        if self.revision:
            hub.download(hub.at_commit(self.name, self.revision), *map(glob.escape, names))
        return [self.folder / name for name in names]

    def rwkv_file(self) -> Place | None:
        if self.folder.name.endswith(".pth") and self.folder.exists() and not self.folder.is_folder():
            return self.folder
        is_for_transformers = any((self.folder / name).exists() for name in _WEIGHT_FILES)
        file = self.folder / "model.pth"
        return file if file.exists() and not is_for_transformers else None

    def version(self) -> Any:
        """A value that changes with the hub's revision, or else with any file's size or modification time."""
        if self.revision:
            return self.revision
        rwkv_file = self.rwkv_file()
        if rwkv_file:
            beside = [rwkv_file.parent / name for name in (tokenization.FILE, *special_tokens.DECLARING_FILES)]
            files = [file.info() for file in (rwkv_file, *beside)]
        else:
            templates = self.folder / published_files.FURTHER_TEMPLATES
            files = self.folder.listing() + (templates.listing() if templates.is_folder() else [])
        return [(file.path, file.size, file.mtime_ns) for file in files if file.is_file]


def import_model(name: str) -> ModelFolder | None:
    """The model folder for a hub name, a folder or a .pth file. None if there is no published model of that name."""
    source = _Source.of(name)
    rwkv_file = source.rwkv_file()
    if not rwkv_file and not (source.folder / CONFIG).exists():
        return None

    cache_key = digest([VERSION, _CONVERSION, name, source.version()])[:_CACHE_KEY_DIGITS]
    target = storage_root() / f"cache/models/{cache_key}"
    if not ModelFolder.at(target):
        with _explaining_refusal(name):
            converted = _from_rwkv(rwkv_file) if rwkv_file else _from_transformers(source)
        from raylm.training.weights import write_model

        provenance = {
            "published_as": name,
            "revision": source.revision,
            "seq_len": converted.blueprint.seq_len,
            "dtype": converted.dtype,
            "from_scratch": False,
            "earlier_phase": None,
        }
        with target.publishing(CONFIG) as draft:
            write_model(draft, converted.blueprint, converted.weights, converted.tokenizer, provenance)
    return ModelFolder.at(target)


@contextmanager
def _explaining_refusal(name: str) -> Iterator[None]:
    """The converters raise only the reason why a model does not fit. This completes the sentence."""
    try:
        yield
        return
    except KeyError as error:
        reason = f"it lacks {error}"
    except (TypeError, AttributeError, ValueError, IndexError) as error:
        reason = f"its files hold a value of an unexpected kind or shape ({error})"
    except UserError as error:
        reason = str(error).rstrip(".")
    raise UserError(f"Cannot import {name}: {reason}. raylm reads GPT-2, Llama, Qwen 2, Qwen 3 and RWKV-7 models.")


def _from_transformers(source: _Source) -> _Converted:
    published = Published.read(source.folder)
    config = published.mapping(CONFIG)
    settings = gpt_settings(config)
    if tokenization.FILE not in published.files:
        raise UserError(f"it needs a {tokenization.FILE}, which transformers' `tokenizer.save_pretrained` writes")

    end_ids = config.get("eos_token_id")
    end_id = next(iter(end_ids), None) if isinstance(end_ids, list) else end_ids
    tokenizer = tokenization.from_file(source.folder / tokenization.FILE, end_id)
    # Rounding the vocabulary up to a multiple of a padded embedding's size gives that very size.
    vocab_multiple = _padded_size(tokenizer, config["vocab_size"]) or 1
    changes = {"vocab_multiple": vocab_multiple, "start_id": published.start_id}
    settings = settings.checked(settings.model_dump() | changes, "model")
    weight_files = _fetch_weights(source, config)

    from raylm.convert import transformers_layout
    from raylm.training.weights import load_weights

    their_weights = {name: tensor for file in weight_files for name, tensor in _read_tensors(file).items()}
    their_weights, settings = transformers_layout.resolve_tying(their_weights, settings)
    seq_len = min(settings.context or FALLBACK_SEQ_LEN, MAX_DEFAULT_SEQ_LEN)
    blueprint = Blueprint(settings, tokenizer.vocabulary, seq_len, published_files=published.files)
    model: Any = blueprint.build(device="meta")
    weights = transformers_layout.to_gpt(their_weights, model)

    dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in weights.values()}
    weights = {name: tensor.float() for name, tensor in weights.items()}
    load_weights(model, weights, source.folder, assign=True)  # This only checks the names and shapes.
    return _Converted(blueprint, weights, tokenizer, dtype=dtypes.pop() if len(dtypes) == 1 else None)


def _padded_size(tokenizer: Tokenizer, embedding_rows: int) -> int | None:
    """The embedding's size if it has more rows than the tokenizer has ids, and None if it has as many."""
    vocab_size = tokenizer.vocabulary.size
    if vocab_size > embedding_rows:
        raise UserError(f"its tokenizer has {vocab_size:,} ids and its embedding {embedding_rows:,}")
    return embedding_rows if vocab_size < embedding_rows else None


def _fetch_weights(source: _Source, config: dict[str, Any]) -> list[Place]:
    """The files from which transformers would load the weights."""
    names = [config["transformers_weights"]] if config.get("transformers_weights") else _WEIGHT_FILES
    for name in names:
        (file,) = source.fetch(name)
        if not file.exists():
            continue
        if name.endswith(_INDEX_ENDING):
            return source.fetch(*sorted(set(file.read_json()["weight_map"].values())))
        return [file]
    raise UserError(f"it needs a {names[0]}")


def _read_tensors(file: Place) -> dict[str, Any]:
    import torch

    from raylm.training.weights import read_tensors

    if not file.exists():
        raise UserError(f"its {file.name} is missing")
    if file.name.endswith(".safetensors"):
        return read_tensors(file)
    with file.fetched() as local_file:
        try:
            return torch.load(local_file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.EINVAL:  # torch seeks outside a short, cut-off file.
                raise
            raise UserError(f"{file.name} is cut off, or is no plain checkpoint of tensors") from None


def _from_rwkv(file: Place) -> _Converted:
    from raylm.convert import rwkv_layout
    from raylm.training.weights import load_weights

    settings, weights = rwkv_layout.to_rwkv7(_read_tensors(file))
    embedding_rows = len(weights["emb.weight"])
    tokenizer = _rwkv_tokenizer(file.parent / tokenization.FILE, embedding_rows)
    settings = settings.model_copy(update={"embedding_rows": _padded_size(tokenizer, embedding_rows)})

    blueprint = Blueprint(settings, tokenizer.vocabulary, MAX_DEFAULT_SEQ_LEN)
    load_weights(blueprint.build(device="meta"), weights, file, assign=True)  # This only checks the names and shapes.
    return _Converted(blueprint, weights, tokenizer)


def _rwkv_tokenizer(file: Place, embedding_rows: int) -> Tokenizer:
    if not file.exists():
        return tokenization.of_ids(embedding_rows)  # The model then reads and writes token ids.
    tokenizer = tokenization.from_file(file)
    # A tokenizer without a known end token has gained one. Only a model that has just that one row more knows it.
    has_gained_a_token = tokenization.read_backend(file).id_to_token(tokenizer.vocabulary.end_id) is None
    if has_gained_a_token and tokenizer.vocabulary.size != embedding_rows:
        return tokenization.from_file(file, RWKV_END_ID)
    return tokenizer
