"""A job: everything that a worker needs to train one run."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from raylm.artifacts.model_folder import ModelFolder
from raylm.artifacts.run import Run
from raylm.data.dataset import HELD_OUT_SPLITS, Dataset
from raylm.data.tasks import Tasks
from raylm.models.blueprint import Blueprint
from raylm.settings.config import Config
from raylm.storage import digest
from raylm.storage.lock import Fence


@dataclass(frozen=True)
class Job:
    """Its paths are absolute, since a worker may have another working directory."""

    config: Config
    run: Run
    dataset: Dataset
    blueprint: Blueprint
    identity: dict[str, Any]  # The values that determine the result. A resume must have the same.
    provenance: dict[str, Any]
    origin: ModelFolder | None = None  # The weights that `train.init_from` or `train.resume_from` names.
    # How many shards are shuffled together. It is None, which means all, for a run that began before there was a limit.
    shuffle_shards: int | None = None
    # Whether other micro-batches would change more than rounding; see `raylm.drivers.micro_batching`.
    depends_on_micro_batches: bool = False
    tasks: Tasks = field(default_factory=Tasks)
    # The held-out splits that are scored whole when the run ends. A comparison's runs need only one, or neither.
    final_splits: tuple[str, ...] = HELD_OUT_SPLITS
    # Whether the driver has tested the new model for leaks, as a comparison does once for all of a candidate's runs.
    is_tested_for_leaks: bool = False
    fence: Fence | None = None  # Proof that the driver still holds the run folder.
    started_at: float = field(default_factory=time.time)  # When the command began to train this job.

    @property
    def adds_token_ids(self) -> bool:
        """Whether the model has ids that its origin lacks, as a first stage on bare token ids lacks those of text."""
        return self.origin is not None and self.origin.blueprint.vocabulary.size < self.blueprint.vocabulary.size

    def validation_fingerprint(self) -> dict[str, str]:
        """Hashes that are equal for two runs if their validation metrics can be compared."""
        dataset = self.dataset
        config = self.config
        shard_hashes = [shard.hash for shard in dataset.shards_of("validation")]
        layout = config.model.layout(dataset.vocabulary.is_text)
        sequences_hash = digest([shard_hashes, layout, config.data.seq_len, config.train.eval_rows])
        return {"tokenizer": dataset.manifest["tokenizer"]["hash"], "rows": sequences_hash}
