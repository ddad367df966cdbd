"""A job: everything that a worker needs to train one run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from raylm.artifacts.model_folder import ModelFolder
from raylm.artifacts.run import Run
from raylm.data.dataset import Dataset
from raylm.models.blueprint import Blueprint
from raylm.settings.config import Config
from raylm.storage import digest


@dataclass(frozen=True)
class Job:
    """All that a worker needs to know. Paths are absolute."""

    config: Config
    run: Run
    dataset: Dataset
    blueprint: Blueprint
    identity: dict[str, Any]  # What decides the result.
    provenance: dict[str, Any]
    origin: ModelFolder | None = None  # What `train.init_from` or `train.resume_from` means.

    def validation_fingerprint(self) -> dict[str, str]:
        """Equal for runs whose validation figures compare."""
        dataset, config = self.dataset, self.config
        shards, layout = dataset.shards_of("validation"), config.model.layout(dataset.vocabulary.is_text)
        rows = [[shard.hash for shard in shards], layout, config.data.seq_len, config.train.eval_rows]
        return {"tokenizer": dataset.manifest["tokenizer"]["hash"], "rows": digest(rows)}
