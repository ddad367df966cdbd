"""Keeping a run's result independent of its workers when it depends on how a batch is cut into micro-batches.

The built-in families treat each sequence alone, so a batch may be cut in any way. A user's own family may not. Its
micro-batches then have one size at any number of workers, and that size is part of the run's identity.

A run that began under release 0.1.0 goes on as it began, with dropout and the balance loss by micro-batch.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raylm.artifacts.checkpoints import MICRO_BATCHES_KEY
from raylm.artifacts.job import Job
from raylm.artifacts.run import Run
from raylm.models.blueprint import Blueprint
from raylm.settings.config import Config
from raylm.storage import Place

IDENTITY_KEY = "train.micro_batch_size"
DEFAULT_MICRO_BATCHES = 8  # This many divide evenly among 1, 2, 4 or 8 workers.


def settle(job: Job, folder_of: Callable[[dict[str, Any]], Place]) -> Job:
    """Fix the job's micro-batches if its result depends on them. `folder_of` names the run folder of an identity."""
    record = job.run.record()
    if record is None:
        if not must_be_fixed(job.blueprint):
            return job
    elif IDENTITY_KEY not in record["identity"]:
        depends = record.get(MICRO_BATCHES_KEY, job.config.model.depends_on_micro_batches())
        return replace(job, depends_on_micro_batches=depends)

    config = with_fixed_size(job.config)
    identity = job.identity | {IDENTITY_KEY: config.train.micro_batch_size}
    return replace(job, config=config, identity=identity, run=Run(folder_of(identity)), depends_on_micro_batches=True)


def must_be_fixed(blueprint: Blueprint) -> bool:
    """Whether a new run of this model depends on its micro-batches."""
    if not blueprint.sources:
        return False
    from raylm.training import batch_probe  # It imports torch.

    return batch_probe.depends_on_micro_batches(blueprint)


def with_fixed_size(config: Config) -> Config:
    """The settings with a `train.micro_batch_size` that does not follow the number of workers."""
    batch_size = config.train.batch_size
    size = config.train.micro_batch_size or math.ceil(batch_size / DEFAULT_MICRO_BATCHES)
    train = config.train.model_copy(update={"micro_batch_size": min(size, batch_size)})
    return config.model_copy(update={"train": train})
