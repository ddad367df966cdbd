"""What a resume does about `best/`: it is repaired if it is stale or damaged, and never replaced by a worse model."""

from collections.abc import Callable
from typing import Any

from raylm.artifacts.checkpoints import Progress
from raylm.artifacts.job import Job
from raylm.artifacts.model_folder import CONFIG, WEIGHTS, ModelFolder
from raylm.artifacts.run import Run
from raylm.data.dataset import Dataset
from raylm.errors import UserError
from raylm.storage import Place


def refuse_to_start_over(run: Run) -> None:
    """Raise if a run that has no whole checkpoint has a model, which training from the start would overwrite."""
    for model in (run.best, run.final, run.average):
        if any((Place.of(model) / name).exists() for name in (CONFIG, WEIGHTS)):
            raise UserError(
                f"{run.path} has no whole checkpoint to resume from, and starting over would overwrite {model} and the "
                "log. Restore checkpoints/ from a copy; or train on from those weights with "
                f"train.init_from={model} and another run.dir; or start over, in another run.dir or after deleting "
                "this folder."
            )


def restore_best(job: Job, progress: Progress, publish: Callable[[int], None], warn: Callable[[str], None]) -> None:
    """Make `best/` and the restored `progress` agree. `publish` writes a step's checkpoint as `best/`."""
    stored = _provenance_if_intact(Place.of(job.run.best), job.dataset)
    if stored and stored["step"] == progress.best_step:
        return
    if stored and stored["step"] > progress.step and stored["val_loss"] is not None:
        # The checkpoint that it came from is lost. The steps up to it are trained again, and have to beat it.
        progress.best_step = stored["step"]
        progress.best_loss = stored["val_loss"]
        return
    if progress.best_step is None:
        return

    best = job.run.checkpoints.of(progress.best_step)
    was_just_verified = progress.best_step == progress.step
    damage = None if was_just_verified else best.fault()
    if not damage:
        publish(best.step)
    elif stored:
        warn(f"The best checkpoint, {best.place}, is not intact: {damage}. best/ stays as it is.")
    else:
        warn(
            f"The best weights are lost: best/ is missing or damaged, and of {best.place}, {damage}. "
            "The next evaluation becomes the best."
        )
        progress.best_step = None
        progress.best_loss = None


def _provenance_if_intact(place: Place, dataset: Dataset) -> dict[str, Any] | None:
    """A remote model's weights are not checked, since that would download them."""
    try:
        folder = ModelFolder.at(place)
        if folder is None or folder.tokenizer().hash != dataset.tokenizer.hash:
            return None
    except UserError:
        return None
    if place.is_local and (place / WEIGHTS).digest() != folder.provenance.get("weights_hash"):
        return None
    return folder.provenance


def reweigh_best_loss(job: Job, progress: Progress) -> None:
    """Make a mixture's best loss from release 0.1.0 comparable with those to come.

    That release gave each source as much weight as it had scored sequences, and not as much as it has in the split.
    """
    dataset = job.dataset
    record = next((record for record in job.run.metrics if record["step"] == progress.best_step), {})
    sources = [source for source in dataset.sources if f"val/{source}/loss" in record]
    if len(sources) > 1:
        tokens = {source: dataset.totals("validation", source)["tokens"] for source in sources}
        total = sum(count * record[f"val/{source}/loss"] for source, count in tokens.items())
        progress.best_loss = total / sum(tokens.values())
