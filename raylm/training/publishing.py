"""Writing a checkpoint's model as a plain model folder, such as `best/`, with few tensors in memory at a time."""

import json
from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from safetensors import deserialize
from safetensors.torch import save
from torch import Tensor

from raylm.artifacts.model_folder import CONFIG, PROVENANCE, PUBLISHED, WEIGHTS, source_file
from raylm.data.tokenizer import FILE as TOKENIZER_FILE
from raylm.settings.families import CODE_KEYS
from raylm.storage import Place, to_json
from raylm.training.parts import Parts
from raylm.training.weights import MODEL_PREFIX, parts_in

GROUP_BYTES = 32 << 20  # Small tensors are read together, up to about this size.
HEADER_ALIGNMENT = 8


def publish_model(checkpoint: Place, target: Place, prefix: str = MODEL_PREFIX, **provenance_changes: Any) -> None:
    """Write the checkpoint's tensors that have this prefix as the weights of a model folder."""
    parts = parts_in(checkpoint)
    with target.publishing(CONFIG) as draft:
        weights = Place.of(draft / WEIGHTS)
        if parts:
            with parts.fetched(prefix) as local_parts:
                weights_hash = _join_parts(local_parts, prefix, weights)
        else:
            weights_hash = (checkpoint / WEIGHTS).copy_to(weights)
        provenance = (checkpoint / PROVENANCE).read_json() | provenance_changes | {"weights_hash": weights_hash}
        (draft / PROVENANCE).write_bytes(to_json(provenance))
        for name in (CONFIG, TOKENIZER_FILE):
            (draft / name).write_bytes((checkpoint / name).read())
        for name in (*map(source_file, CODE_KEYS), PUBLISHED):
            with suppress(FileNotFoundError):  # Only a model with a user's code, or a published model, has such a file.
                (draft / name).write_bytes((checkpoint / name).read())


def _join_parts(parts: Parts, prefix: str, file: Place) -> str:
    """Write the weights as a safetensors file and return its hash. That library would need them all in memory.

    The format is the length of a JSON header, that header, and then the bytes of each tensor.
    """
    # With the widest types first, every tensor starts at a multiple of its element size.
    stored = sorted(parts.placeholders(prefix).items(), key=lambda item: -item[1].element_size())
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    groups: dict[int, dict[str, Tensor]] = defaultdict(dict)
    offset = 0
    for name, like in stored:
        offsets = [offset, offset + like.nbytes]
        header[name] = {"dtype": _safetensors_type(like.dtype), "shape": list(like.shape), "data_offsets": offsets}
        groups[offset // GROUP_BYTES][name] = like
        offset += like.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % HEADER_ALIGNMENT)

    with file.writing() as writer:
        writer.write(len(encoded).to_bytes(8, "little") + encoded)
        for group in groups.values():
            for tensor in parts.read(group, prefix).values():
                writer.write(tensor.reshape(-1).view(torch.uint8).numpy())
    return writer.hexdigest()


@cache
def _safetensors_type(dtype: torch.dtype) -> str:
    """Ask the library what it calls a type, such as "F32"."""
    ((_, description),) = deserialize(save({"probe": torch.zeros(1, dtype=dtype)}))
    return description["dtype"]
