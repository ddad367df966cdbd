"""A run's checkpoints. A folder is whole once its manifest exists and every file has the hash listed there."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from raylm.errors import UserError, check_version
from raylm.storage import Place, digest, to_json

VERSION = 1
MANIFEST = "manifest.json"
OPTIMIZER = "optimizer.pt"
ROW_STATE = "rows.safetensors"


@dataclass
class Progress:
    """How far a run is. The place in the data and all randomness follow from `step`."""

    step: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    counters: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    place: Place

    def manifest(self) -> dict[str, Any] | None:
        try:
            manifest = (self.place / MANIFEST).read_json()
        except (FileNotFoundError, UserError):
            return None
        if not isinstance(manifest, dict) or not isinstance(manifest.get("version"), int):
            return None
        check_version("checkpoint", self.place, manifest["version"], VERSION)
        return manifest if manifest.pop("hash", None) == digest(manifest) else None

    def progress(self) -> Progress:
        return Progress(**(self.manifest() or {})["progress"])

    def fault(self) -> str | None:
        if not (manifest := self.manifest()):
            return f"its {MANIFEST} is missing or damaged"
        for name, expected in manifest["files"].items():
            if (found := (self.place / name).digest()) != expected:
                return f"its {name} is {'damaged' if found else 'missing'}"
        return None


class Checkpoints:
    def __init__(self, folder: Place) -> None:
        self.folder = folder

    def of(self, step: int) -> Checkpoint:
        return Checkpoint(step, self.folder / f"step-{step}")

    def all(self) -> list[Checkpoint]:
        """Oldest first, whole or not."""
        matches = (re.fullmatch(r"step-(\d+)", child.name) for child in self.folder.children())
        return sorted(self.of(int(match[1])) for match in matches if match)

    def newest_whole(self, warn: Callable[[str], None]) -> Checkpoint | None:
        for checkpoint in reversed(self.all()):
            if not (fault := checkpoint.fault()):
                return checkpoint
            warn(f"Passing over the checkpoint {checkpoint.place}: {fault}.")
        return None

    def before_decay(self) -> Checkpoint | None:
        return next((it for it in reversed(self.all()) if (it.manifest() or {}).get("before_decay")), None)

    @contextmanager
    def writing(self, progress: Progress, identity: dict[str, Any], before_decay: bool) -> Iterator[Path]:
        with self.of(progress.step).place.publishing(MANIFEST) as draft:
            yield draft
            manifest = {
                "format": "raylm checkpoint",
                "version": VERSION,
                "progress": asdict(progress),
                "before_decay": before_decay,
                "identity": identity,
                "files": {file.name: Place.of(file).digest() for file in sorted(draft.iterdir())},
            }
            (draft / MANIFEST).write_bytes(to_json(manifest | {"hash": digest(manifest)}))

    def prune(self, newest: int, keep: int) -> None:
        """After step `newest` is whole. What a kept checkpoint calls the best is kept with it."""
        manifests = {it.step: it.manifest() for it in self.all() if it.step <= newest}
        sealed = {step: manifest for step, manifest in manifests.items() if manifest}
        kept = set(list(sealed)[-keep:])
        kept |= {sealed[step]["progress"]["best_step"] for step in kept}
        kept |= {step for step, manifest in sealed.items() if manifest["before_decay"]}
        for step in manifests.keys() - kept:
            (self.of(step).place / MANIFEST).remove()  # First, so that half a deletion never looks whole.
            self.of(step).place.remove()
