"""Gives a candidate with its own tokenizer the same held-out text as the others.

Whole documents are held out by a hash of their text, whatever the tokenizer. A corpus of few documents has its tail
held out instead, which is cut at a count of tokens, and so at another place for each tokenizer. The shared data set's
splits are then written out as text, and the candidate's data is prepared from those files.
"""

import json
from dataclasses import replace

import numpy as np

from raylm.artifacts.sweep_folder import MAX_HARMLESS_LOSS
from raylm.data.dataset import HELD_OUT_SPLITS, SPLITS, Dataset
from raylm.data.mapper import Mapper
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.settings.config import PATH_SETTINGS, DataSettings

TEXT_FOLDER = "as-text"  # In the shared data set's folder, so that it leaves the cache with that.
MAX_TEXT_BYTES = 256 << 20  # A split is decoded in memory.
_KEPT_SETTINGS = {
    "tokenizer",
    "vocab_size",
    "tokenizer_sample",
    "seq_len",
    "stride",
    "seed",
    "shuffle_shards",
    "cache_dir",
}


def prepare_same_text(name: str, builder: JobBuilder, shared: Dataset, mapper: Mapper) -> tuple[JobBuilder, Dataset]:
    """Return the candidate's data set, and the builder whose settings lead to it."""
    data = builder.config.data
    if shared.path == data.path:
        raise UserError(f"{name} has its own tokenizer, but data.path is already tokenized. Give the corpus itself.")
    dataset = builder.prepare(mapper)

    if not _holds_out_the_same(dataset, shared) and _can_be_decoded(shared, data):
        paths = {PATH_SETTINGS[split]: _write_text(shared, split) for split in SPLITS}
        data = DataSettings.checked(data.model_dump(include=_KEPT_SETTINGS) | paths)
        builder = replace(builder, config=builder.config.model_copy(update={"data": data}))
        dataset = builder.prepare(mapper)

    if not _holds_out_the_same(dataset, shared):
        if dataset.chat_template != shared.chat_template:
            raise UserError(
                f"{name} has its own tokenizer, whose chat template would make the held-out splits another text. "
                "Give all candidates one template, as with data.chat_template=builtin."
            )
        raise UserError(
            f"{name} has its own tokenizer, with which the held-out splits would be another text, since they are cut "
            "off the corpus by tokens. Divide the corpus into documents, as with data.separator=blank-line, or give "
            "the splits their own files."
        )
    return builder, dataset


def _holds_out_the_same(dataset: Dataset, shared: Dataset) -> bool:
    return all(
        dataset.totals(split)[unit] == shared.totals(split)[unit]
        for split in HELD_OUT_SPLITS
        for unit in ("documents", "bytes")
    )


def _can_be_decoded(shared: Dataset, data: DataSettings) -> bool:
    is_plain_text = not data.mixture and not shared.example_kinds
    is_whole = all(shared.lost_fraction(split) <= MAX_HARMLESS_LOSS for split in SPLITS)
    return is_plain_text and is_whole and shared.totals("train")["bytes"] <= MAX_TEXT_BYTES


def _write_text(shared: Dataset, split: str) -> str:
    """Write a split's documents as JSON Lines. A file that exists is kept, since its time is part of a cache key."""
    file = shared.place / TEXT_FOLDER / f"{split}.jsonl"
    if not file.exists():
        tokens = np.concatenate([shard.tokens for shard in shared.mapped(split, "")])
        ends = np.flatnonzero(tokens == shared.vocabulary.end_id)
        texts = [shared.tokenizer.decode(document[:-1]) for document in np.split(tokens, ends + 1)[:-1]]
        file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    return str(file)
