"""Turning settings into a `Job`, which is all that a worker needs to train one run.

It takes three calls, so that most mistakes are found before the slow preparation of the data:

    builder = JobBuilder.of(config)
    dataset = builder.prepare(mapper, name)
    job = builder.job(name, dataset)

A job's identity is the set of values that determine its result. The default run folder is named after a hash of it,
which is how the same command finds and resumes its run.
"""

import importlib.util
from dataclasses import dataclass, replace
from typing import Any, Self

from raylm.artifacts import trust
from raylm.artifacts.checkpoints import SHUFFLE_KEY, Checkpoint
from raylm.artifacts.job import Job
from raylm.artifacts.model_folder import ModelFolder
from raylm.artifacts.run import DATA_KEY, Run
from raylm.data import loader
from raylm.data.build import as_begun, prepare
from raylm.data.chunk_counts import chunk_counts
from raylm.data.dataset import Dataset
from raylm.data.mapper import Mapper
from raylm.data.tasks import Tasks, read_tasks
from raylm.data.tokenizer import Tokenizer
from raylm.drivers import continuing, earlier_runs, micro_batching, own_code, prompt_checks
from raylm.drivers.provenance import collect_provenance
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.settings.config import DEFAULT_SHUFFLE_SHARDS, Config
from raylm.storage import Place, digest, storage_root
from raylm.training.tasks.suite import check_reads_text
from raylm.vocabulary import Vocabulary

# Stored runs hold hashes of these lengths in hexadecimal digits. With other lengths, they would not resume.
_IDENTITY_HASH_DIGITS = 12
_FOLDER_HASH_DIGITS = 8

_PLACEHOLDER_VOCABULARY = Vocabulary(size=256, end_id=255)  # For building a model before the real one is known.


@dataclass(frozen=True)
class JobBuilder:
    """What is known of a job before its data is prepared."""

    config: Config  # With the origin's architecture filled in.
    origin: ModelFolder | None  # What `train.init_from` or `train.resume_from` names.
    sources: dict[str, str]  # The user's code; see `Blueprint.sources`.
    tasks: Tasks

    @classmethod
    def of(cls, config: Config) -> Self:
        if config.optim.name == "adamw8bit" and not importlib.util.find_spec("bitsandbytes"):
            raise UserError("optim.name=adamw8bit needs bitsandbytes. Install it with pip install 'raylm[8bit]'.")
        tasks = read_tasks(config.eval)
        check_reads_text(config.eval, is_text=config.data.is_text)
        origin = continuing.find_origin(config)
        requested = config.model
        if origin:
            config = continuing.adopt_architecture(config, origin)
        return cls(config, origin, own_code.read_sources(config.model, requested, origin), tasks)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer of weights that began elsewhere, and so mean nothing with the one that `data` would give."""
        if self.origin and (self.config.train.init_from or continuing.began_with_other_weights(self.origin)):
            return self.origin.tokenizer()
        return None

    def blueprint(self, vocabulary: Vocabulary) -> Blueprint:
        published_files = self.origin.blueprint.published_files if self.origin else None
        blueprint = Blueprint(self.config.model, vocabulary, self.config.data.seq_len, published_files=published_files)
        return blueprint.with_sources(self.sources)

    def identity(self) -> dict[str, Any]:
        """The job's identity without its data. Each path is replaced by a hash of its content, so files may move."""
        identity = {key: value for key, value in self.config.result_shaping().items() if value not in (None, {})}
        identity |= own_code.identity_of(self.config.model, self.sources)
        if self.origin:
            for key in identity.keys() & continuing.ORIGIN_KEYS:
                weights_hash = self.origin.provenance["weights_hash"]
                identity[key] = f"weights {weights_hash[:_IDENTITY_HASH_DIGITS]}"
        return identity

    def check(self) -> None:
        """Raise for the mistakes that can be found before the data is prepared."""
        if self.sources:
            own_code.check(self.config, self.blueprint(_PLACEHOLDER_VOCABULARY))
        if self.origin:
            continuing.warn_of_unknown_codec(self.config, self.origin)
        if self.config.run.dir:
            run = Run(Place.of(self.config.run.dir))
            # The data is not known yet, so assume for now that it is what the stored run used.
            stored_identity = (run.record() or {}).get("identity", {})
            known_later = {key: stored_identity.get(key) for key in (DATA_KEY, micro_batching.IDENTITY_KEY)}
            if self.config.train.flops:  # They are turned into steps once the vocabulary is known.
                known_later |= {"train.steps": stored_identity.get("train.steps"), "train.flops": None}
            run.check(self._as_begun("", known_later[DATA_KEY]).identity() | known_later)

    def _as_begun(self, name: str, data_identity: str | None) -> Self:
        """Release 0.1.0 ignored a published model's start token. A run that began under it goes on without one."""
        if not self.origin or self.config.model.document_start_id() is None:
            return self
        model = self.config.model.model_copy(update={"start_id": None})
        earlier = replace(self, config=self.config.model_copy(update={"model": model}))
        identity = earlier.identity() | {DATA_KEY: data_identity}
        stored = Run(self._run_folder(name, identity)).record()
        return earlier if stored and stored["identity"] == identity else self

    def prepare(self, mapper: Mapper, name: str | None = None) -> Dataset:
        """Tokenize the corpus into shards, unless the cache has them.

        With `name`, as for `job`, a run that exists gets the data that it began with.
        """
        earlier = earlier_runs.data_identities(self.config, name, self.identity()) if name else set()
        if self.origin and self.config.train.resume_from:
            earlier |= as_begun.identities_of_model(self.origin.provenance)
        dataset = as_begun.prepare_as_begun(self.config.data, mapper, self.tokenizer, earlier)
        if self.origin:
            continuing.warn_of_shorter_sequences(self.config, self.origin, dataset)
        return self._with_chunk_counts(dataset, mapper)

    def prepare_as_first_release(self, mapper: Mapper) -> Dataset:
        dataset = prepare.prepare(self.config.data, mapper, self.tokenizer, as_first_release=True)
        return self._with_chunk_counts(dataset, mapper)

    def _with_chunk_counts(self, dataset: Dataset, mapper: Mapper) -> Dataset:
        chunking = loader.chunking_for(dataset, self.config)
        if chunking and not dataset.place.is_local:
            chunk_counts(dataset, chunking, mapper)  # This stores them, so that the workers need not count.
        return loader.with_length_counts(dataset, self.config, mapper)

    def job(self, name: str, dataset: Dataset) -> Job:
        """The job on this data set. Unless `run.dir` is set, its folder's name starts with `name`."""
        if self.config.train.flops:
            flops_per_token = self.blueprint(dataset.vocabulary).build(device="meta").flops_per_token()
            tokens_per_sequence = loader.BatchLoader(dataset, self.config).tokens_per_sequence
            config = self.config.with_steps_for_flops(flops_per_token * tokens_per_sequence)
            return replace(self, config=config).job(name, dataset)

        earlier = self._as_begun(name, dataset.identity)
        if earlier is not self:
            return earlier.job(name, dataset)

        check_reads_text(self.config.eval, is_text=dataset.vocabulary.is_text)
        trust.note_training(self.config, self.sources)
        loader.check_size(dataset, self.config)
        prompt_checks.check_training_on_prompts(self.config, dataset, self.blueprint(dataset.vocabulary))
        identity = self.identity() | {DATA_KEY: dataset.identity}
        if self.origin:
            continuing.check_tokenizer(self.config, self.origin, dataset)
            if self.config.train.resume_from:
                continuing.check_branch(self.origin, identity)
        run = Run(self._run_folder(name, identity))
        job = Job(
            config=self.config,
            run=run,
            dataset=dataset,
            blueprint=self.blueprint(dataset.vocabulary),
            identity=identity,
            provenance=collect_provenance(self.config, dataset, self.origin),
            origin=self.origin,
            shuffle_shards=self._shuffle_shards(run),
            tasks=self.tasks,
        )
        return micro_batching.settle(job, lambda identity: self._run_folder(name, identity))

    def _shuffle_shards(self, run: Run) -> int | None:
        """A run that exists keeps its order of sequences, and so does a branch of it."""
        stored = run.record()
        if stored is None and self.origin and self.config.train.resume_from:
            stored = Checkpoint(0, self.origin.place).manifest()
        if stored is not None:
            return stored.get(SHUFFLE_KEY)
        return self.config.data.shuffle_shards or DEFAULT_SHUFFLE_SHARDS

    def _run_folder(self, name: str, identity: dict[str, Any]) -> Place:
        if self.config.run.dir:
            return Place.of(self.config.run.dir)
        return storage_root() / f"runs/{name}-{digest(identity)[:_FOLDER_HASH_DIGITS]}"
