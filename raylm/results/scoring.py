"""`raylm evaluate`: scoring a model on its own held-out splits or on another corpus, and on tasks.

Each worker adds up its part of each split with `sums_on_rank`. The driver combines those sums with `result`, so the
workers need no process group. What needs torch is imported inside the methods, to keep it out of the start.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

from raylm.artifacts import trust
from raylm.artifacts.leaks import LEAK_KEY, describe_leak
from raylm.artifacts.model_folder import ModelFolder
from raylm.cluster.session import Cluster
from raylm.data.build import as_begun
from raylm.data.build.early_check import check_examples
from raylm.data.dataset import Dataset
from raylm.data.loader import BatchLoader, with_length_counts
from raylm.data.mapper import Mapper
from raylm.data.tasks import Tasks
from raylm.errors import RaylmError, UserError
from raylm.results.finding import find_model, stored_model
from raylm.settings import recipe
from raylm.settings.config import Config
from raylm.settings.section import flatten, nest
from raylm.storage import Place, outages
from raylm.terminal import say, tracked, warn
from raylm.training.tasks.scorer import Answers, Chunk, Scorer
from raylm.training.tasks.scores import Scores
from raylm.training.tasks.suite import check_reads_text, check_tasks, score_tasks

if TYPE_CHECKING:
    from raylm.models.family import Family
    from raylm.training.causality import Causality
    from raylm.training.tasks.answering import Answerer

MICRO_BATCH_TOKENS = 4096  # The default size of a micro-batch. It bounds memory and does not affect the result.
_SETTABLE_PREFIXES = ("data.", "eval.", "cluster.", "train.micro_batch_size", "train.precision")

SumsBySplit = dict[str, dict[str, Any]]  # The family's sums, by split and then by source.


def evaluate(model: str, changes: dict[str, Any]) -> dict[str, Any]:
    """Score the model of this name. `changes` holds the user's settings, by dotted key."""
    # The tasks and any examples are checked first, since finding the model may download it.
    task_settings = {key: value for key, value in changes.items() if key.startswith("eval.")}
    tasks = check_tasks(recipe.with_absolute_paths(Config.checked(nest(task_settings))).eval)
    stored = stored_model(Place.of(model))
    if stored is None or not stored.blueprint.vocabulary.codec:  # That check reads the corpus as text.
        _check_other_corpus(changes)

    scoring = Scoring.of(find_model(model), changes)
    result: dict[str, Any] = {}
    with Cluster(scoring.config.cluster) as cluster:
        cluster.check()
        leak = scoring.find_leak(cluster)
        if leak:
            warn(describe_leak(leak))
            result[LEAK_KEY] = leak
        if scoring.scores_corpus:
            dataset = with_length_counts(scoring.dataset(cluster.map), scoring.config, cluster.map)
            result |= scoring.result(dataset, cluster.spread(partial(scoring.sums_on_rank, dataset)))
        if tasks:
            result["tasks"] = scoring.score_tasks(tasks, cluster)
    return result


def _check_other_corpus(changes: dict[str, Any]) -> None:
    """Read the examples of a corpus that the user names, unless how to read it depends on the model."""
    if "data.prompt_field" in changes and "data.field" not in changes:
        return
    data_settings = {key: value for key, value in changes.items() if key.startswith("data.")}
    try:
        settings = recipe.with_absolute_paths(Config.checked(nest(data_settings))).data
    except UserError:  # They are checked again, together with the model's own.
        return
    check_examples(settings)


@dataclass(frozen=True)
class Scoring:
    """One evaluation of a model folder."""

    folder: ModelFolder
    config: Config
    is_own_data: bool  # The corpus is the one that the model was trained on.
    may_reuse_data: bool  # No setting that shapes the shards has changed either.
    scores_corpus: bool  # It is False if only tasks are scored.

    @classmethod
    def of(cls, folder: ModelFolder, changes: dict[str, Any]) -> Self:
        """`changes` holds the user's settings, by dotted key."""
        trust.confirm_code(folder)
        longest = folder.longest_seq_len
        context = folder.blueprint.build(device="meta").context

        is_own_data = not any(key.startswith(("data.path", "data.mixture")) for key in changes)
        # Its own splits are scored as in training. Another corpus gets the longest context that the weights have seen.
        seq_len = folder.blueprint.seq_len if is_own_data else min(longest, context or longest)
        names_data = any(key.startswith("data.") for key in changes)
        has_tasks = changes.get("eval.tasks") not in (None, [], "[]")
        scores_corpus = names_data or not has_tasks or _has_held_out_data_at_hand(folder)
        if scores_corpus and is_own_data and not _training_data(folder):
            raise UserError(
                "This model was not trained by raylm, so it has no splits of its own. Add data.path=... or "
                "eval.tasks=..."
            )
        values = _default_settings(folder, is_own_data, seq_len) | changes
        config = recipe.with_absolute_paths(Config.checked(nest(values)))

        for key in changes:
            if not key.startswith(_SETTABLE_PREFIXES) or key == "data.tokenizer":
                raise UserError(f"{key} is the model's own, or means nothing to an evaluation. Leave it out.")
        if context and config.data.seq_len > context:
            raise UserError(
                f"data.seq_len={config.data.seq_len} is more than the model's context of {context}. Lower it."
            )
        check_reads_text(config.eval, is_text=folder.blueprint.vocabulary.is_text)

        changes_shards = any(key.startswith("data.") and key != "data.seq_len" for key in changes)
        may_reuse_data = is_own_data and not changes_shards
        return cls(folder, config, is_own_data, may_reuse_data, scores_corpus)

    def dataset(self, mapper: Mapper) -> Dataset:
        """The data set to score, prepared with the model's tokenizer if need be."""
        tokenizer = self.folder.tokenizer()
        if self.may_reuse_data:
            dataset = Dataset.at(Place.of(self.folder.provenance["data"]["path"]))
            if dataset and self._was_trained_on(dataset) and not dataset.first_damage():
                return dataset

        if self.is_own_data:
            trust.confirm_corpus(self.folder, self.config.data)
        earlier = as_begun.identities_of_model(self.folder.provenance) if self.may_reuse_data else set()
        dataset = as_begun.prepare_as_begun(self.config.data, mapper, tokenizer, earlier)
        if dataset.tokenizer.hash != tokenizer.hash:
            raise UserError(f"{dataset.path} was prepared with another tokenizer than the model's. Give the corpus.")
        if self.may_reuse_data and not self._was_trained_on(dataset):
            raise UserError(
                "The corpus has changed since training, so its splits are no longer the same. "
                "Name a corpus in data.path."
            )
        return dataset

    def _was_trained_on(self, dataset: Dataset) -> bool:
        return dataset.identity == self.folder.provenance["data"]["identity"]

    def splits(self, dataset: Dataset) -> list[str]:
        """The held-out splits. Another corpus that has none is scored whole, as its "train" split."""
        held_out = [split for split in ("validation", "test") if dataset.shards_of(split)]
        if not held_out and self.is_own_data:
            raise UserError("Nothing was held out when this model was trained. Name a corpus in data.path.")
        return held_out or ["train"]

    def _load_model(self) -> tuple["Family", str]:
        """The model on this worker's device, and the precision in which to run it."""
        from raylm.training import hardware
        from raylm.training.weights import load_model

        device = hardware.local_device(self.config.cluster.device)
        model = load_model(self.folder).to(device)
        requested_precision = self.config.train.precision
        precision = "fp32" if requested_precision == "auto" else hardware.precision_on(device, requested_precision)
        return (model.double() if precision == "fp64" else model), precision

    def find_leak(self, cluster: Cluster) -> str | None:
        """A user's code is tested again, since its folder may be from the first release or from an unfinished run."""
        if self.folder.leak or not self.folder.blueprint.sources:
            return self.folder.leak
        verdict = cluster.spread(self._check_causality)[0]
        if verdict.untested:
            warn(f"The model could not be tested for leaks, because {verdict.untested}.")
        return verdict.leak

    def _check_causality(self, rank: int, world_size: int) -> "Causality":
        from raylm.training.causality import Causality, check_model

        if rank > 0:
            return Causality()
        model, precision = self._load_model()
        return check_model(model, is_trained=True, precision=precision)

    def score_tasks(self, tasks: Tasks, cluster: Cluster) -> dict[str, Scores]:
        """The scores of each task. This process forms the requests, and the workers answer them."""
        # A Ray task keeps nothing, so there each call loads the model again. Here it is loaded once.
        answerer = self._answerer if cluster.uses_ray else cache(self._answerer)

        def ask(chunks: list[Chunk]) -> list[Answers]:
            return cluster.spread(lambda rank, world_size: answerer(rank, world_size).answer(chunks))

        blueprint = self.folder.blueprint
        scorer = Scorer(blueprint.build(device="meta"), self.folder.tokenizer(), blueprint, ask)
        return score_tasks(tasks, scorer)

    def _answerer(self, rank: int, world_size: int) -> "Answerer":
        from raylm.training.distributed import ProcessGroup
        from raylm.training.tasks.answering import Answerer

        model, precision = self._load_model()
        process_group = ProcessGroup(model.device, rank, world_size)
        return Answerer(model, self.folder.tokenizer(), precision, process_group, track=_show_progress)

    def sums_on_rank(self, dataset: Dataset, rank: int, world_size: int) -> SumsBySplit:
        """Score this rank's part of each split. The sums are returned on the CPU."""
        from raylm.training import evaluation
        from raylm.training.distributed import ProcessGroup

        dataset.fetch()
        model, precision = self._load_model()
        process_group = ProcessGroup(model.device, rank, world_size)
        loader = BatchLoader(dataset, self.config)

        sums_by_split = {}
        for split in self.splits(dataset):
            by_source = evaluation.evaluate_on_this_rank(
                model, loader, split, process_group, precision, track=_show_progress
            )
            # In a group of one rank, the all-reduce only copies the sums to the CPU in float64.
            sums_by_split[split] = {source: ProcessGroup().all_reduce_sums(sums) for source, sums in by_source.items()}
        return sums_by_split

    def result(self, dataset: Dataset, sums_by_rank: Sequence[SumsBySplit]) -> dict[str, Any]:
        """The first split's metrics at the top level, and those of a further split under its name."""
        from raylm.training import evaluation
        from raylm.training.distributed import add_sums

        model = self.folder.blueprint.build(device="meta")
        metrics = {}
        for split in self.splits(dataset):
            totals: dict[str, Any] = {}
            for rank_sums in sums_by_rank:
                for source, sums in rank_sums[split].items():
                    add_sums(totals.setdefault(source, {}), sums)
            metrics[split] = evaluation.metrics_from_sums(model, dataset, split, totals)

        first_split, *other_splits = metrics
        return {
            "split": "all" if first_split == "train" else first_split,
            "seq_len": self.config.data.seq_len,
            **metrics[first_split],
            "counts": dataset.manifest["counts"],
            **{split: metrics[split] for split in other_splits},
        }


def _training_data(folder: ModelFolder) -> dict[str, Any]:
    """The `data` settings of the run that trained the model. A published model has none."""
    return folder.provenance.get("settings", {}).get("data") or {}


def _has_held_out_data_at_hand(folder: ModelFolder) -> bool:
    """Whether the model's own splits can be scored beside its tasks, without preparing anything."""
    if not _training_data(folder):
        return False
    data = folder.provenance["data"]
    with outages.without_waiting(), suppress(RaylmError):
        dataset = Dataset.at(Place.of(data["path"]))
        if dataset and dataset.identity == data["identity"]:
            return bool(dataset.shards_of("validation") or dataset.shards_of("test"))
    say("The model's prepared data is not at hand, so only the tasks are scored.")
    return False


def _default_settings(folder: ModelFolder, is_own_data: bool, seq_len: int) -> dict[str, Any]:
    """An evaluation's settings before the user's changes, by dotted key."""
    blueprint = folder.blueprint
    training_data = _training_data(folder)
    data = dict(training_data) if is_own_data else {"validation_fraction": 0}
    if blueprint.vocabulary.codec:
        # Another corpus is laid out as the model's own was, with the same fields in its prompts.
        data |= {key: training_data.get(key) for key in ("codec", "vocab_size", "prompt_field", "transcripts")}
    elif not blueprint.vocabulary.is_text:
        field = training_data.get("field", "text")
        data |= {"tokenizer": "none", "vocab_size": blueprint.vocabulary.size, "field": field}
    return flatten({"model": blueprint.settings.model_dump(), "data": data}) | {
        "data.seq_len": seq_len,
        "data.stride": None,
        "data.cache_dir": None,
        "train.micro_batch_size": max(1, MICRO_BATCH_TOKENS // seq_len),
        # The default is this process, because Ray takes longer to start than most evaluations take.
        "cluster.workers": os.environ.get("RAYLM_WORKERS") or 0,
    }


def _show_progress(batches: Sequence[Any]) -> Iterable[Any]:
    return tracked(batches, "Scoring", len(batches))
