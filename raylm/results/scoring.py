"""Scoring a model folder on its own held-out splits, or on the whole of another corpus."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raylm.artifacts.model_folder import ModelFolder
from raylm.data.build import prepare
from raylm.data.dataset import Dataset
from raylm.data.loader import BatchLoader
from raylm.errors import UserError
from raylm.settings import recipe
from raylm.settings.config import Config
from raylm.settings.section import flatten, nest
from raylm.storage import Place
from raylm.terminal import tracked

_SETTABLE = ("data.", "cluster.", "train.micro_batch_size", "train.precision")
BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Scoring:
    folder: ModelFolder
    config: Config
    is_own_data: bool
    may_reuse_data: bool

    @classmethod
    def of(cls, folder: ModelFolder, changes: dict[str, Any]) -> "Scoring":
        is_own = not any(key.startswith(("data.path", "data.mixture")) for key in changes)
        trained_on = folder.provenance.get("settings", {}).get("data")
        if is_own and not trained_on:
            raise UserError("This model was not trained by raylm, so it has no splits of its own. Add data.path=...")
        blueprint = folder.blueprint
        data = trained_on if is_own else {"validation_fraction": 0}
        if not blueprint.vocabulary.is_text:
            field = (trained_on or {}).get("field", "text")
            data |= {"tokenizer": "none", "vocab_size": blueprint.vocabulary.size, "field": field}
        values = flatten({"model": blueprint.settings.model_dump(), "data": data}) | {
            "data.seq_len": blueprint.seq_len,
            "data.stride": None,
            "data.cache_dir": None,
            "train.micro_batch_size": max(1, BATCH_TOKENS // blueprint.seq_len),
            # Ray takes longer to start than most evaluations take.
            "cluster.workers": os.environ.get("RAYLM_WORKERS") or 0,
        }
        config = recipe.anchored(Config.checked(nest(values | changes)))
        if unfit := [key for key in changes if not key.startswith(_SETTABLE) or key == "data.tokenizer"]:
            raise UserError(f"{unfit[0]} is the model's own, or means nothing to an evaluation. Leave it out.")
        limit = blueprint.build(device="meta").context
        if limit and config.data.seq_len > limit:
            raise UserError(
                f"data.seq_len={config.data.seq_len} is more than the model's context of {limit}. Lower it."
            )
        is_unchanged = not any(key.startswith("data.") and key != "data.seq_len" for key in changes)
        return cls(folder, config, is_own, is_own and is_unchanged)

    def dataset(self, mapper: prepare.Mapper) -> Dataset:
        used, data = self.folder.tokenizer(), self.config.data
        if self.may_reuse_data:
            own = self.folder.provenance["data"]
            if (
                (kept := Dataset.at(Place.of(own["path"])))
                and kept.identity == own["identity"]
                and not kept.first_damage()
            ):
                return kept
        dataset = prepare.prepare(data, mapper, used)
        if dataset.tokenizer.hash != used.hash:
            raise UserError(f"{dataset.path} was prepared with another tokenizer than the model's. Give the corpus.")
        if self.may_reuse_data and dataset.identity != own["identity"]:
            raise UserError("The corpus has changed since training, so its splits are others. Name one in data.path.")
        return dataset

    def splits(self, dataset: Dataset) -> list[str]:
        """A corpus that is named is scored whole, unless it comes with held-out splits."""
        held_out = [split for split in ("validation", "test") if dataset.shards_of(split)]
        if not held_out and self.is_own_data:
            raise UserError("Nothing was held out when this model was trained. Name a corpus in data.path.")
        return held_out or ["train"]

    def share(self, dataset: Dataset, rank: int, size: int) -> dict[str, Any]:
        """One worker's sums, by split and source."""
        from raylm.training import evaluation, hardware
        from raylm.training.distributed import ProcessGroup
        from raylm.training.weights import load_model

        dataset.fetch()
        process_group = ProcessGroup(hardware.local_device(self.config.cluster.device), rank, size)
        model, feed = load_model(self.folder).to(process_group.device), BatchLoader(dataset, self.config)
        wanted = self.config.train.precision
        precision = "fp32" if wanted == "auto" else hardware.precision_on(process_group.device, wanted)
        model = model.double() if precision == "fp64" else model
        shares = {
            split: evaluation.evaluate_on_this_rank(
                model,
                feed,
                split,
                process_group,
                precision,
                track=lambda batches: tracked(batches, "Scoring", len(batches)),
            )
            for split in self.splits(dataset)
        }
        return {
            split: {name: ProcessGroup().all_reduce_sums(sums) for name, sums in it.items()}
            for split, it in shares.items()
        }

    def result(self, dataset: Dataset, shares: Sequence[dict[str, Any]]) -> dict[str, Any]:
        from raylm.training import evaluation
        from raylm.training.distributed import add_sums

        model, scored = self.folder.blueprint.build(device="meta"), {}
        for split in self.splits(dataset):
            totals: dict[str, Any] = {}
            for share in shares:
                for source, sums in share[split].items():
                    add_sums(totals.setdefault(source, {}), sums)
            scored[split] = evaluation.metrics_from_sums(model, dataset, split, totals)
        first, *others = scored
        result = {"split": "all" if first == "train" else first, **scored[first], "counts": dataset.manifest["counts"]}
        return result | {split: scored[split] for split in others}
