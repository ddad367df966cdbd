"""A run's checkpoints. Each is a folder named `step-N`, with the small files of a model folder and its tensors.

In format 2, the tensors are a `torch.distributed.checkpoint`: each worker writes one part, `__RANK_0.distcp`, and
`.metadata` says which part holds what. In format 1, they are in model.safetensors and the two files named below.

The manifest is written last and seals the folder. It lists the hash of every other file, and a hash of itself. A
checkpoint is whole if all of these match. Only a whole checkpoint is restored, so a crash during a save loses only the
steps since the one before.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from raylm.errors import check_version
from raylm.storage import Place, digest

FORMAT = "raylm checkpoint"
VERSION = 2
MANIFEST = "manifest.json"
UNSEALED = f"its {MANIFEST} is missing or damaged"
SHUFFLE_KEY = "shuffle_shards"  # The key of `Job.shuffle_shards`, here and in run.json.
MICRO_BATCHES_KEY = "depends_on_micro_batches"  # The key of that field of `Job`, in run.json.
# In a manifest, this says that a mixture's best loss weighs each source by its size in the validation split.
WEIGHTED_KEY = "weighs_sources_by_size"
RAY_INDEX = "checkpoint_manager_snapshot.json"  # In the run folder. `ray.train.Result.from_path` reads it.

# The files of format 1.
OPTIMIZER = "optimizer.pt"
ROW_STATE = "rows.safetensors"  # The state that a recurrent family carries over steps, for each sequence of the batch.


@dataclass
class Progress:
    """How far a run has come. The position in the data and all randomness are computed from `step`."""

    step: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    best_step: int | None = None  # The step with the lowest validation loss so far.
    best_loss: float | None = None
    counters: dict[str, Any] = field(default_factory=dict)  # The skipped updates and the fp16 loss scale.
    other_seconds: dict[str, float] = field(default_factory=dict)  # See `raylm.training.wall_time`.
    peaks: dict[str, float] = field(default_factory=dict)  # The largest loss and gradient norm since the last record.


@dataclass(frozen=True, order=True)
class Checkpoint:
    """One checkpoint's folder, which may be absent or damaged."""

    step: int
    place: Place

    def manifest(self) -> dict[str, Any] | None:
        """The manifest, or None if it is missing or damaged. The other files are not read."""
        try:
            manifest = json.loads((self.place / MANIFEST).read())
        except (FileNotFoundError, ValueError):
            return None  # A read that is refused must raise instead, or pruning would delete a whole checkpoint.
        if not isinstance(manifest, dict) or not isinstance(manifest.get("version"), int):
            return None
        check_version("checkpoint", self.place, manifest["version"], VERSION)
        stored_hash = manifest.pop("hash", None)
        return manifest if stored_hash == digest(manifest) else None

    def progress(self) -> Progress:
        manifest = self.manifest() or {}
        return Progress(**manifest["progress"])

    def fault(self) -> str | None:
        """What is wrong with the checkpoint, or None if it is whole. This reads and hashes every file."""
        manifest = self.manifest()
        if not manifest:
            return UNSEALED
        faults = (describe_fault(name, (self.place / name).digest(), hash) for name, hash in manifest["files"].items())
        return next(filter(None, faults), None)

    def seal(self, progress: Progress, file_hashes: dict[str, str], **record: Any) -> None:
        """Write the manifest, after all other files. `record` adds keys to it."""
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "progress": asdict(progress),
            **record,
            "files": dict(sorted(file_hashes.items())),
        }
        (self.place / MANIFEST).write_json(manifest | {"hash": digest(manifest)})

    def remove(self) -> None:
        (self.place / MANIFEST).remove()  # The manifest goes first, so that a half-deleted one never looks whole.
        self.place.remove()


def describe_fault(name: str, actual_hash: str | None, expected_hash: str) -> str | None:
    if actual_hash == expected_hash:
        return None
    return f"its {name} is {'damaged' if actual_hash else 'missing'}"


class Checkpoints:
    """A run's `checkpoints/` folder."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder

    def of(self, step: int) -> Checkpoint:
        return Checkpoint(step, self.folder / f"step-{step}")

    def all(self) -> list[Checkpoint]:
        """Every checkpoint, whole or not, with the oldest first."""
        matches = (re.fullmatch(r"step-(\d+)", child.name) for child in self.folder.children())
        return sorted(self.of(int(match[1])) for match in matches if match)

    def newest_whole(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The checkpoint to resume from. Each damaged one that is newer causes a warning."""
        for checkpoint in reversed(self.all()):
            fault = checkpoint.fault()
            if not fault:
                return checkpoint
            warn(f"Skipping the checkpoint {checkpoint.place}: {fault}.")
        return None

    def before_decay(self) -> Checkpoint | None:
        """The checkpoint just before the `wsd` schedule's learning rate decays, where a longer run can branch off."""
        for checkpoint in reversed(self.all()):
            manifest = checkpoint.manifest()
            if manifest and manifest.get("before_decay"):
                return checkpoint
        return None

    @contextmanager
    def writing(self, progress: Progress, identity: dict[str, Any], before_decay: bool) -> Iterator[Path]:
        """Yield a temporary folder to fill, then publish it as a checkpoint of format 1.

        raylm itself does not call this. It is kept for programs that were written against release 0.1.0.
        """
        checkpoint = self.of(progress.step)
        with checkpoint.place.publishing(MANIFEST) as folder:
            yield folder
            hashes = {file.name: str(Place.of(file).digest()) for file in folder.iterdir()}
            draft = Checkpoint(progress.step, Place.of(folder))
            draft.seal(progress, hashes, version=1, before_decay=before_decay, identity=identity)

    def prune(self, newest: int, keep: int) -> None:
        """Delete all but the last `keep` checkpoints up to step `newest`, which must be whole.

        The checkpoint before the decay also stays. So does the best step of each of those `keep`, because a run that
        resumes from one of them restores `best/` from it.
        """
        manifests = {checkpoint.step: checkpoint.manifest() for checkpoint in self.all() if checkpoint.step <= newest}
        valid_manifests = {step: manifest for step, manifest in manifests.items() if manifest}

        recent_steps = set(list(valid_manifests)[-keep:])
        best_steps = {valid_manifests[step]["progress"]["best_step"] for step in recent_steps}
        branch_steps = {step for step, manifest in valid_manifests.items() if manifest["before_decay"]}

        for step in manifests.keys() - recent_steps - best_steps - branch_steps:
            self.of(step).remove()

    def write_ray_index(self) -> None:
        """List the sealed checkpoints and their metrics in the format of Ray Train's own list.

        Ray Train would go on listing those that were pruned, and then refuse to open the run. raylm never reads this.
        """
        entries = []
        for checkpoint in self.all():
            manifest = checkpoint.manifest()
            if manifest:
                name = f"{self.folder.name}/{checkpoint.place.name}"
                metrics = manifest.get("metrics", {"step": checkpoint.step})
                entries.append({"checkpoint_dir_name": name, "metrics": metrics})
        index = {
            "checkpoint_results": entries,
            "checkpoint_report_indices": list(range(1, len(entries) + 1)),
            "current_report_index": len(entries),
            "latest_checkpoint_result": entries[-1] if entries else None,
            "pending_training_results": [],
            "pending_validation_specs": [],
            "validated_checkpoint_dir_names": [],
            "timed_out_validation_checkpoint_dir_names": [],
            "failed_validation_checkpoint_dir_names": [],
        }
        (self.folder.parent / RAY_INDEX).write_json(index)
