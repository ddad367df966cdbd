"""Which trials a sweep still has to run, on which data, and what became of each."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raylm.artifacts.job import Job
from raylm.artifacts.run import DATA_KEY
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.data.build.prepare import Mapper
from raylm.data.dataset import Dataset
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.settings.config import Config
from raylm.settings.space import Point, Space
from raylm.terminal import say

BITS_PER_BYTE = "val/bits_per_byte"


class Datasets:
    """Each distinct data setting is prepared once, and all must be fit for comparison."""

    def __init__(self) -> None:
        self.prepared: dict[str, Dataset] = {}

    def of(self, draft: JobBuilder, mapper: Mapper = map) -> Dataset:
        data = draft.config.data.model_dump_json(exclude={"seq_len", "stride", "seed"})
        if (key := f"{data} {draft.config.train.init_from}") not in self.prepared:
            dataset = draft.prepare(mapper)
            _check_yardstick(dataset, next(iter(self.prepared.values()), dataset))
            self.prepared[key] = dataset
        return self.prepared[key]

    def prepare_for(self, space: Space, mapper: Mapper) -> None:
        """Before any trial, so that Ray Data never has to wait for resources that trials hold."""
        points = [space.point(number) for number in range(space.size)]
        if space.sweep.method == "optuna":  # Its points are not known yet, but the values that it may pick are.
            data = {key: it.listed or [points[0][key]] for key, it in space.search.items() if key.startswith("data.")}
            points = [dict(zip(data, values, strict=True)) for values in itertools.product(*data.values())]
        problems = []
        for point in points:
            try:
                draft = JobBuilder.of(space.config(point))
            except UserError as error:  # An impossible combination, which its trial will record.
                problems.append(error)
                continue
            self.of(draft, mapper)
        if not self.prepared:
            raise UserError(f"No point of this space can be trained. The first: {problems[0]}")

    @property
    def first(self) -> Dataset:
        return next(iter(self.prepared.values()))

    def fair_space(self, space: Space) -> Space:
        """Losses per token mean nothing across tokenizers."""
        tokenizers = {dataset.manifest["tokenizer"]["hash"] for dataset in self.prepared.values()}
        searches_tokenizers = len(tokenizers) > 1 or {"data.tokenizer", "data.vocab_size"} & space.search.keys()
        if space.metric.startswith("val/") and not self.first.shards_of("validation"):
            raise UserError(f"There is no validation split for {space.metric}. Raise data.validation_fraction.")
        if not searches_tokenizers or space.metric == BITS_PER_BYTE or space.metric.startswith("perf/"):
            return space
        if space.metric != "val/loss" or space.base.model.layout(self.first.vocabulary.is_text) != "windows":
            raise UserError(
                f"The trials' tokenizers differ, so {space.metric} cannot compare them. Only {BITS_PER_BYTE} can, "
                "which causal models of text have."
            )
        say(f"The trials' tokenizers differ, so they are ranked by {BITS_PER_BYTE}.")
        return replace(space, metric=BITS_PER_BYTE)


def _check_yardstick(dataset: Dataset, first: Dataset) -> None:
    if dataset.manifest["tokenizer"]["hash"] == first.manifest["tokenizer"]["hash"]:
        same = [it.hash for it in dataset.shards_of("validation")] == [it.hash for it in first.shards_of("validation")]
    else:  # A tail is cut by tokens, so its text differs a little between tokenizers.
        ours, theirs = dataset.totals("validation"), first.totals("validation")
        same = ours["documents"] == theirs["documents"] and abs(ours["bytes"] - theirs["bytes"]) <= theirs["bytes"] / 20
    if not same:
        raise UserError(
            "The searched data settings change the validation split, so the trials could not be compared. "
            "Fix the split with data.validation_path, and search nothing that filters it."
        )


def identity(space: Space, datasets: Datasets) -> dict[str, Any]:
    fixed = {key: value for key, value in JobBuilder.of(space.base).identity().items() if key not in space.search}
    return fixed | space.definition() | {DATA_KEY: datasets.first.identity}


def pending(
    space: Space, ledger: SweepFolder, datasets: Datasets, changed: Callable[[Trial], None]
) -> Iterator[list[tuple[Trial, Job]]]:
    """Each point's unfinished trials: first those that an earlier start left, then new ones."""
    for number in range(max(space.size, len(ledger.points()))):
        if number not in ledger.points():
            ledger.trials += _new_trials(space, ledger, number)
            ledger.save()
        trials = [trial for trial in ledger.points()[number] if trial.status == "unfinished"]
        try:
            jobs = [(trial, _job(space, ledger, datasets, trial)) for trial in trials]
        except UserError as error:
            for trial in trials:
                trial.status, trial.reason = "invalid", str(error)
                changed(trial)
            continue
        if jobs:
            yield jobs


def _new_trials(space: Space, ledger: SweepFolder, number: int) -> list[Trial]:
    point: Point
    if space.sweep.method == "optuna":
        from raylm.drivers.sweep.optuna_search import suggest

        point = suggest(space, ledger, number)
    else:
        point = space.point(number)
    if space.sweep.seeds == 1:
        return [Trial(f"trial-{number:03}", number, point)]
    first = space.base.train.seed
    with suppress(UserError):
        first = space.config(point).train.seed
    seeds = range(first, first + space.sweep.seeds)
    return [Trial(f"trial-{number:03}-seed-{seed}", number, point, seed) for seed in seeds]


def trial_settings(config: Config) -> dict[str, Any]:
    """Small trials do most side by side with one thread each. `best.yaml` keeps it, so it gives the same loss."""
    return {"cluster.threads": config.cluster.threads or 1}


def _job(space: Space, ledger: SweepFolder, datasets: Datasets, trial: Trial) -> Job:
    base = space.base
    own = trial_settings(base) | {"run.dir": ledger.run(trial).path}
    own |= {} if trial.seed is None else {"train.seed": trial.seed}
    if base.wandb.project:
        own |= {"wandb.group": base.wandb.group or ledger.place.name, "wandb.name": trial.name}
    draft = JobBuilder.of(space.config(trial.values | own))
    return draft.job(trial.name, datasets.of(draft))
