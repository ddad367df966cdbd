"""The names of the metrics that runs log, so that a sweep refuses a misspelt one before it trains anything.

A user's own family may log any name. A mistake in such a sweep shows when its first trial has ended.
"""

from fnmatch import fnmatchcase

from raylm.data.dataset import Dataset
from raylm.data.tasks import read_tasks
from raylm.errors import UserError
from raylm.settings.families import FAMILIES
from raylm.settings.section import suggestion
from raylm.settings.space import Space, task_of
from raylm.training.tasks.suite import names_of_scores

BITS_PER_BYTE = "val/bits_per_byte"

# These are glob patterns. A test checks them against what each family logs.
_OF_EVERY_FAMILY = (
    "val/loss val/unigram_loss val/accuracy val/targets step tokens "
    "train/loss train/grad_norm train/lr train/epochs train/*/epochs train/skipped_updates "
    "train/loss_max train/loss_max_step train/grad_norm_max train/grad_norm_max_step "
    "layers/*/weight_norm layers/*/grad_norm val/lost_fraction "
    "perf/tokens_per_s perf/utilisation perf/wall_utilisation perf/train_seconds perf/seconds/* "
    "perf/memory_bytes perf/peak_memory_bytes"
)
_OF_ONE_FAMILY = {
    "denoiser": "val/loss_bound val/is_bound val/top5_accuracy val/unigram_accuracy val/mask_*/*",
    "moe": "val/active_expert_loss moe/load/* moe/worst_overload moe/balance_loss moe/active_expert",
    "srcn": "srcn/spike_rate srcn/mean_threshold",
}


def known_names(family: str, dataset: Dataset | None = None) -> list[str]:
    """Return the metrics of a built-in family. Before the dataset is known, those of any dataset are included."""
    names = f"{_OF_EVERY_FAMILY} {_OF_ONE_FAMILY.get(family, '')}".split()
    if family != "denoiser":
        names.append("val/perplexity")
    if dataset is None or dataset.vocabulary.is_text or dataset.vocabulary.codec:
        names.append(BITS_PER_BYTE)
    sources = dataset.sources if dataset else ["*"]
    return names + [f"val/{source}/loss" for source in sources if source]


def names_in_sweep(space: Space, dataset: Dataset | None = None) -> list[str]:
    """Return the family's metrics, the scores of the tasks, and those of the averaged weights if there are any."""
    config = space.base
    names = known_names(config.model.family, dataset)
    for task, scores in names_of_scores(read_tasks(config.eval)).items():
        names += [f"tasks/{task}/{score}" for score in scores]
    if config.optim.average or "optim.average" in space.search:
        names += [f"average/{name}" for name in names if name.startswith(("val/", "tasks/"))]
    return names


def is_known(metric: str, names: list[str]) -> bool:
    return metric in names or any(fnmatchcase(metric, name) for name in names)


def check_metric(space: Space, dataset: Dataset | None = None) -> None:
    """Raise a `UserError` if it is certain that the trials will not log the space's metric."""
    is_of_task = task_of(space.metric) is not None
    if is_of_task and not space.base.eval.tasks:
        raise UserError(f"metric={space.metric} needs its task in eval.tasks. Add it there.")
    names = names_in_sweep(space, dataset)
    may_be_any = space.base.model.family not in FAMILIES and not is_of_task
    if not may_be_any and not is_known(space.metric, names):
        raise UserError(f"metric={space.metric} is not a metric of these runs. {suggestion(space.metric, names)}")
