"""Admits the candidates of a study: prepares their data, measures their models, and tests them for leaks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from raylm.artifacts.attempt import describe_error
from raylm.artifacts.run import DATA_KEY
from raylm.artifacts.sweep_folder import MAX_HARMLESS_LOSS
from raylm.data.dataset import HELD_OUT_SPLITS, Dataset
from raylm.data.loader import BatchLoader, check_size, overlong_examples
from raylm.data.mapper import Mapper
from raylm.drivers import micro_batching
from raylm.drivers.compare.imports import hashes_of_imports
from raylm.drivers.compare.same_text import prepare_same_text
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.results.comparison.records import Failure
from raylm.settings import recipe
from raylm.settings.config import Config
from raylm.settings.study import Study, Variant
from raylm.storage import digest
from raylm.storage.place import as_storage_error
from raylm.terminal import warn


@dataclass(frozen=True)
class Entrant:
    """One candidate at one size, ready to train."""

    variant: Variant
    builder: JobBuilder
    dataset: Dataset
    parameters: int
    flops_per_token: float
    fingerprint: str  # A hash of its code, settings and data. With a rate, a seed and a length, it decides a result.

    @property
    def config(self) -> Config:
        return self.builder.config

    @cached_property
    def loader(self) -> BatchLoader:
        return BatchLoader(self.dataset, self.config)

    @property
    def flops_per_step(self) -> float:
        return self.flops_per_token * self.loader.tokens_per_sequence * self.config.train.batch_size

    @cached_property
    def overlong_test_examples(self) -> int:
        """How many examples of the test split `data.seq_len` cuts or leaves out."""
        return overlong_examples(self.dataset, self.config, "test")


@dataclass
class Lineup:
    """All who take part, and all who cannot."""

    dataset: Dataset  # With the shared tokenizer.
    entrants: list[Entrant] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def datasets(self) -> list[Dataset]:
        by_path = {dataset.path: dataset for dataset in [self.dataset, *(entrant.dataset for entrant in self.entrants)]}
        return list(by_path.values())


def check_variants(study: Study) -> tuple[list[tuple[Variant, JobBuilder]], list[Failure]]:
    """Find the mistakes that can be found before the data is prepared. A bug in a model fails only that model."""
    passed = []
    failures = []
    for variant in study.variants:
        try:
            # `run.dir` is left out because it names a comparison, not a run.
            builder = JobBuilder.of(recipe.load(variant.config, {"run.dir": None}))
            builder.check()
            passed.append((variant, builder))
        except Exception as error:
            failures.append(_failure(variant, error))
    return passed, failures


def admit(
    study: Study, checked: Sequence[tuple[Variant, JobBuilder]], failures: list[Failure], mapper: Mapper
) -> Lineup:
    shared = JobBuilder.of(study.shared)
    lineup = Lineup(shared.prepare(mapper), failures=list(failures))
    _check_splits(lineup.dataset)

    for variant, builder in checked:
        dataset = lineup.dataset
        if _tokenizer_of(builder) != _tokenizer_of(shared):
            builder, dataset = prepare_same_text(str(variant), builder, lineup.dataset, mapper)
        try:
            leak = _find_leak(variant, builder, dataset)
            if leak:
                lineup.failures.append(Failure(candidate=variant.candidate, kind="refused", reason=refusal(leak)))
            else:
                lineup.entrants.append(_measure(variant, builder, dataset))
        except Exception as error:
            lineup.failures.append(_failure(variant, error))

    refused = {failure.candidate: failure for failure in lineup.failures if failure.kind == "refused"}
    lineup.entrants = [entrant for entrant in lineup.entrants if entrant.variant.candidate not in refused]
    lineup.failures = [*refused.values(), *(failure for failure in lineup.failures if failure.kind != "refused")]
    _check_enough_are_left(study, lineup)
    _check_lost_text(lineup)
    return lineup


def refusal(leak: str) -> str:
    return f"It sees what it must not: {leak}. Its loss would be too low, and would mean nothing."


def _failure(variant: Variant, error: Exception) -> Failure:
    """Describe a bug in a user's model. A mistake in the input, or a fault of the storage, is raised instead."""
    if as_storage_error(error):
        raise error
    if isinstance(error, UserError):
        raise UserError(f"{variant}: {error}") from None
    return Failure(candidate=variant.candidate, size=variant.size, kind="failed", reason=describe_error(error))


def _tokenizer_of(builder: JobBuilder) -> tuple[object, ...]:
    data = builder.config.data
    return data.tokenizer, data.vocab_size, data.tokenizer_sample, builder.tokenizer and builder.tokenizer.hash


def _check_splits(dataset: Dataset) -> None:
    if not (dataset.vocabulary.is_text or dataset.vocabulary.codec):
        raise UserError(
            "A comparison is scored in bits per byte, which token ids lack. Give it a corpus of text, or set "
            "data.codec for one of speech."
        )
    for split in HELD_OUT_SPLITS:
        if not dataset.totals(split)["tokens" if dataset.vocabulary.codec else "bytes"]:
            raise UserError(
                f"The data has no {split} split. A comparison chooses learning rates on the validation split, and "
                f"scores on the test split. Set data.{split}_fraction or data.{split}_path when the data is prepared."
            )


def _check_lost_text(lineup: Lineup) -> None:
    """Text that a tokenizer drops is not scored. That is fair only if it is dropped for all."""
    if len({entrant.dataset.tokenizer.hash for entrant in lineup.entrants}) == 1:
        return
    for entrant in lineup.entrants:
        lost = entrant.dataset.lost_fraction("test")
        if lost > MAX_HARMLESS_LOSS:
            raise UserError(
                f"The tokenizer of {entrant.variant} loses {100 * lost:.3g}% of the test text, so its bits per byte "
                "would read too low beside the others'. Give it one that keeps all text, such as bpe or byte."
            )


def _find_leak(variant: Variant, builder: JobBuilder, dataset: Dataset) -> str | None:
    """Test a user's own code now, to spare its runs. Each run tests its model again after training."""
    blueprint = builder.blueprint(dataset.vocabulary)
    if not blueprint.sources:
        return None
    from raylm.training.causality import check_blueprint  # It imports torch.

    causality = check_blueprint(blueprint)
    if causality.untested:
        warn(f"{variant} could not be tested for leaks before training: {causality.untested}")
    return causality.leak


def _measure(variant: Variant, builder: JobBuilder, dataset: Dataset) -> Entrant:
    check_size(dataset, builder.config)
    blueprint = builder.blueprint(dataset.vocabulary)
    model = blueprint.build(device="meta")
    flops_per_token = model.flops_per_token()
    if not flops_per_token > 0:
        raise ValueError("It spends no FLOPs in matrix products, so a budget gives it no length.")

    # The rate is left out, because the search sets it. Its centre can then move without repeating any trial.
    identity = {key: value for key, value in builder.identity().items() if key != "optim.lr"}
    identity[DATA_KEY] = dataset.identity
    identity["imports"] = hashes_of_imports(builder.config.model)
    if micro_batching.must_be_fixed(blueprint):
        identity[micro_batching.IDENTITY_KEY] = micro_batching.with_fixed_size(builder.config).train.micro_batch_size
    return Entrant(variant, builder, dataset, model.parameter_count(), flops_per_token, digest(identity))


def _check_enough_are_left(study: Study, lineup: Lineup) -> None:
    """Go on without a candidate that has a bug, but spend no budget on a comparison that has lost its point."""
    left = {entrant.variant.candidate for entrant in lineup.entrants}
    refused = [failure for failure in lineup.failures if failure.kind == "refused"]
    if refused and len(left) < min(2, len(study.candidates)):
        raise UserError(f"{refused[0].candidate} is refused. {refused[0].reason} That leaves nothing to compare.")
    if not left:
        first = lineup.failures[0]
        raise UserError(f"No candidate can be built. {first.candidate}: {first.reason}")
