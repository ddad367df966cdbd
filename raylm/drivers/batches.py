"""`raylm prepare --step`: the sequences that one step of a run trains on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from raylm.artifacts.run import RECORD, Run
from raylm.drivers import earlier_runs
from raylm.settings import recipe as recipes
from raylm.settings.config import Config
from raylm.settings.recipe import Override, Recipe
from raylm.storage import Place

if TYPE_CHECKING:
    from raylm.data.dataset import Dataset
    from raylm.data.loader import TrainedSequence


def prepare_step(
    recipe: Recipe | Run, overrides: Sequence[Override], step: int
) -> tuple[Dataset, list[TrainedSequence]]:
    """Prepare the data, and return it with a step's sequences. A run that exists keeps its own order of them."""
    config, name = _load(recipe, overrides)
    # These are imported late, so that a mistake in the settings is reported at once.
    from raylm.cluster.session import Cluster
    from raylm.data.loader import sequences_of_step
    from raylm.drivers.jobs import JobBuilder

    builder = JobBuilder.of(config)
    with Cluster(config.cluster) as cluster:
        job = builder.job(name, builder.prepare(cluster.map, name))
    if job.run.record():
        job.run.check(job.identity)  # With other data or settings, these would not be the sequences that it saw.
    return job.dataset, sequences_of_step(job.dataset, job.config, job.shuffle_shards, step)


def _load(recipe: Recipe | Run, overrides: Sequence[Override]) -> tuple[Config, str]:
    """Return the settings and the recipe's name. If they are those of a stored run, `run.dir` leads to it."""
    if isinstance(recipe, Run):
        recipe = recipe.path
    if not isinstance(recipe, Config):
        place = Place.of(recipe)
        # With changes, a run's config.yaml is the recipe of another run.
        run = Run(place.parent if place == Run(place.parent).config_file and not overrides else place)
        if (run.place / RECORD).exists():
            return recipes.load(str(run.config_file), *overrides, {"run.dir": run.path}), run.place.name
    config = recipes.load(recipe, *overrides)
    return earlier_runs.settings_as_begun(recipe, overrides, config), recipes.name_of(recipe)
