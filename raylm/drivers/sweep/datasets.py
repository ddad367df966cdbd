"""Prepares the datasets of a sweep, and makes sure that trials on different datasets can be compared.

A sweep may search data settings, the tokenizer among them. Its scores mean something only if every trial is
validated on the same text, and in the same unit.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from raylm.data.dataset import Dataset
from raylm.data.loader import overlong_examples
from raylm.data.mapper import Mapper
from raylm.drivers.continuing import ORIGIN_KEYS
from raylm.drivers.jobs import JobBuilder
from raylm.drivers.sweep.metric_names import BITS_PER_BYTE
from raylm.errors import UserError
from raylm.settings import recipe
from raylm.settings.section import parse_number
from raylm.settings.space import Point, Space
from raylm.storage import Place
from raylm.terminal import plural, say

_LOADING_SETTINGS = {"seq_len", "stride", "seed"}  # These change how a dataset is read, but not what is prepared.
_MAX_INVALID_POINTS = 1000  # After this many with the same data settings, those are taken to be invalid themselves.
_TOKENIZER_SETTINGS = ("data.tokenizer", "data.vocab_size")
# A validation split that is the tail of a corpus is cut at a token count, so its text differs a little between
# tokenizers. Two splits count as the same if their sizes in bytes differ by at most this fraction.
_VALIDATION_BYTES_TOLERANCE = 1 / 20


class Datasets:
    """The prepared datasets of one sweep. Points with the same data settings share one."""

    def __init__(self, as_first_release: bool = False) -> None:
        self.as_first_release = as_first_release  # Whether to read the corpus as release 0.1.0 did.
        self.prepared: dict[str, Dataset] = {}
        self.builders: list[JobBuilder] = []  # The one that prepared each dataset.

    @property
    def first(self) -> Dataset:
        return next(iter(self.prepared.values()))

    @property
    def paths(self) -> list[str]:
        return sorted({dataset.path for dataset in self.prepared.values()})

    @property
    def places(self) -> set[Place]:
        """The datasets and the initial weights that the sweep uses."""
        origins = {builder.origin.place for builder in self.builders if builder.origin}
        return origins | {dataset.place for dataset in self.prepared.values()}

    def get_or_prepare(self, builder: JobBuilder, mapper: Mapper = map) -> Dataset:
        data_settings = builder.config.data.model_dump_json(exclude=_LOADING_SETTINGS)
        key = f"{data_settings} {builder.config.train.init_from}"  # Initial weights bring their own tokenizer.
        if key not in self.prepared:
            dataset = builder.prepare_as_first_release(mapper) if self.as_first_release else builder.prepare(mapper)
            if self.prepared and not _have_same_validation_split(dataset, self.first):
                raise UserError(
                    "The searched data settings change the validation split, so the trials could not be compared. "
                    "Fix the split with data.validation_path, and search nothing that filters it."
                )
            self.prepared[key] = dataset
            self.builders.append(builder)
        return self.prepared[key]

    def prepare_all(self, space: Space, mapper: Mapper) -> None:
        """Prepare every point's dataset before any trial starts, so Ray Data never waits for CPUs that trials hold."""
        data_keys = [key for key in space.search if _shapes_dataset(key)]
        listed = [space.search[key].listed for key in data_keys]
        combinations = math.prod(len(values) if values else math.inf for values in listed)

        first_error = None
        settled: set[str] = set()  # The values of `data_keys` that need no further look.
        invalid_points: Counter[str] = Counter()
        for point in _points_to_prepare(space):
            data_values = repr([point.get(key) for key in data_keys])
            if data_values in settled:
                continue
            try:
                builder = JobBuilder.of(space.config(point))
            except UserError as error:  # The values do not go together. The point's trial will record that.
                first_error = first_error or error
                invalid_points[data_values] += 1
                if invalid_points[data_values] < _MAX_INVALID_POINTS:
                    continue
            else:
                self.get_or_prepare(builder, mapper)
            settled.add(data_values)
            if len(settled) == combinations:
                break

        if not self.prepared:
            raise UserError(f"No point of this space can be trained. The first: {first_error}")

    def with_comparable_metric(self, space: Space) -> Space:
        """Return the space with a metric that can rank all its trials, or raise a `UserError` if there is none.

        A loss per token does not compare across tokenizers, so such a sweep is ranked by bits per byte.
        """
        metric = space.metric.removeprefix("average/")
        if metric.startswith("val/") and not self.first.shards_of("validation"):
            raise UserError(f"There is no validation split for {space.metric}. Raise data.validation_fraction.")

        tokenizers = {_tokenizer_hash(dataset) for dataset in self.prepared.values()}
        tokenizers_differ = len(tokenizers) > 1 or any(key in space.search for key in _TOKENIZER_SETTINGS)
        if metric.startswith("val/") and (tokenizers_differ or "data.seq_len" in space.search):
            self._check_examples_fit(space)

        ignores_tokenizer = metric == BITS_PER_BYTE or metric.startswith(("perf/", "tasks/"))
        if not tokenizers_differ or ignores_tokenizer:
            return space

        # A denoiser's loss is no likelihood, so the bound on its bits per byte may rank its trials differently.
        loss_is_likelihood = space.base.model.layout(self.first.vocabulary.is_text) == "windows"
        if space.metric != "val/loss" or not loss_is_likelihood:
            raise UserError(
                f"The trials' tokenizers differ, so {space.metric} cannot compare them. Only {BITS_PER_BYTE} can, "
                "which models of text have, or a task's score. Name one of those as the metric."
            )
        say(f"The trials' tokenizers differ, so they are ranked by {BITS_PER_BYTE}.")
        return replace(space, metric=BITS_PER_BYTE)

    def _check_examples_fit(self, space: Space) -> None:
        """An example that is too long is cut, and each tokenizer and each length would cut it at another place."""
        lengths = space.search.get("data.seq_len")
        changes: dict[str, int | None] = {"data.stride": None}  # Examples ignore it, and it may exceed the length.
        if lengths:
            searched = lengths.listed or lengths.bounds or ()
            changes["data.seq_len"] = min(int(parse_number(length)) for length in searched)

        for builder, dataset in zip(self.builders, self.prepared.values(), strict=True):
            if not dataset.example_kinds:
                continue
            config = recipe.load(builder.config, changes)
            overlong = overlong_examples(dataset, config, "validation")
            if overlong:
                raise UserError(
                    f"data.seq_len={config.data.seq_len} is too short for {plural(overlong, 'validation example')}, "
                    "so the trials would not be scored on the same text. Raise it, or rank them by a task's score."
                )


def _shapes_dataset(key: str) -> bool:
    section, _, name = key.partition(".")
    return key in ORIGIN_KEYS or (section == "data" and name not in _LOADING_SETTINGS)


def _points_to_prepare(space: Space) -> Iterator[Point]:
    if space.sweep.method != "optuna":
        return map(space.point, range(space.size))

    # Optuna's points are not known yet, but the listed values that it may pick are. A range contributes one draw.
    drawn = space.point(0)
    candidates = {
        key: dimension.listed or [drawn[key]] for key, dimension in space.search.items() if key.startswith("data.")
    }
    combinations = itertools.product(*candidates.values())
    return (dict(zip(candidates, values, strict=True)) for values in combinations)


def _have_same_validation_split(dataset: Dataset, reference: Dataset) -> bool:
    if _tokenizer_hash(dataset) == _tokenizer_hash(reference):
        return _validation_hashes(dataset) == _validation_hashes(reference)

    totals = dataset.totals("validation")
    reference_totals = reference.totals("validation")
    if totals["documents"] != reference_totals["documents"]:
        return False
    difference = abs(totals["bytes"] - reference_totals["bytes"])
    return difference <= _VALIDATION_BYTES_TOLERANCE * reference_totals["bytes"]


def _tokenizer_hash(dataset: Dataset) -> str:
    return dataset.manifest["tokenizer"]["hash"]


def _validation_hashes(dataset: Dataset) -> list[str]:
    return [shard.hash for shard in dataset.shards_of("validation")]
