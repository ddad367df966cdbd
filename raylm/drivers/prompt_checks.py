"""Refusing to train a model on examples with prompts if it would get them wrong."""

import numpy as np

from raylm.data import loader
from raylm.data.dataset import Dataset
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.rows import PromptedRow
from raylm.settings.config import Config
from raylm.terminal import warn

PROBE_SEQUENCES = 2


def check_training_on_prompts(config: Config, dataset: Dataset, blueprint: Blueprint) -> None:
    if not dataset.example_kinds:
        return
    loader.check_scoring_prompts(dataset, config)
    _check_updates(blueprint)

    if dataset.has_only_examples:
        # A recipe or the weights of `train.init_from` may hold these for another corpus, so they are no error.
        idle = {
            "data.stride": config.data.stride,
            "model.mask_documents": getattr(config.model, "mask_documents", None),
        }
        for key in (key for key, value in idle.items() if value):
            warn(f"{key} has no effect on this corpus, since each of its examples is a sequence of its own.")


def _check_updates(blueprint: Blueprint) -> None:
    """Give the family examples in which only the last token is scored, and look at the targets that it makes."""
    from raylm.ops.cross_entropy import IGNORED  # It imports torch.

    generator = np.random.default_rng(0)
    length = blueprint.seq_len + 1
    is_scored = np.arange(length) == length - 1
    rows: list[np.ndarray] = [
        PromptedRow.of(generator.integers(blueprint.vocabulary.size, size=length), is_scored)
        for _ in range(PROBE_SEQUENCES)
    ]
    batches = blueprint.build(device="meta").updates(rows, generator)
    targets = [int((batch.targets != IGNORED).sum()) for batch in batches]

    family = f"model.family={blueprint.settings.family}"
    if max(targets) > PROBE_SEQUENCES:
        raise UserError(
            f"{family} would train on the prompts too. Have its `updates` make the targets with "
            "`Batch.of_next_tokens` from the rows as they are given, or with `raylm.models.rows.target_mask`."
        )
    if 0 in targets[:-1]:
        raise UserError(
            f"{family} cannot train on prompts: it makes one update for each part of a sequence, and a part that "
            "holds only the prompt would not be read. Choose another family, such as gpt or rwkv7."
        )
