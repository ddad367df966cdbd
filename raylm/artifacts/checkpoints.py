"""A run's checkpoints. Each is a model folder named `step-N`, with the files below added.

The manifest lists the hash of every other file, and a hash of itself. A checkpoint is whole if all of these match.
Only a whole checkpoint is restored, so a crash during a save loses only the steps since the one before.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from raylm.errors import UserError, check_version
from raylm.storage import Place, digest, to_json

FORMAT = "raylm checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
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


@dataclass(frozen=True, order=True)
class Checkpoint:
    """One checkpoint's folder, which may be absent or damaged."""

    step: int
    place: Place

    def manifest(self) -> dict[str, Any] | None:
        """The manifest, or None if it is missing or damaged. The other files are not read."""
        try:
            manifest = (self.place / MANIFEST).read_json()
        except (FileNotFoundError, UserError):
            return None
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
            return f"its {MANIFEST} is missing or damaged"
        for name, expected_hash in manifest["files"].items():
            actual_hash = (self.place / name).digest()
            if actual_hash != expected_hash:
                return f"its {name} is {'damaged' if actual_hash else 'missing'}"
        return None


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
        """Yield a temporary folder to fill. Then add the manifest and publish the folder as a checkpoint."""
        with self.of(progress.step).place.publishing(MANIFEST) as folder:
            yield folder
            manifest = {
                "format": FORMAT,
                "version": VERSION,
                "progress": asdict(progress),
                "before_decay": before_decay,
                "identity": identity,
                "files": {file.name: Place.of(file).digest() for file in sorted(folder.iterdir())},
            }
            (folder / MANIFEST).write_bytes(to_json(manifest | {"hash": digest(manifest)}))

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
            place = self.of(step).place
            (place / MANIFEST).remove()  # The manifest goes first, so that a half-deleted checkpoint never looks whole.
            place.remove()
