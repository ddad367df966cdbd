"""Writing and reading tensors as a `torch.distributed.checkpoint`, in which each rank has a part of its own.

Torch does the work. This module lets it write to any `Place`, hashes each file on its way, and restricts what the
pickle in `.metadata` may load.
"""

import os
import pickle
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from raylm.errors import UserError
from raylm.storage import Place

METADATA = ".metadata"
FETCH_THREADS = 16
FETCH_BYTES = 16 << 20

_METADATA_MODULE = "torch.distributed.checkpoint.metadata"
_OTHER_ALLOWED_NAMES = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


class _PlaceFiles(dcp.filesystem.FileSystem):
    """Torch's interface to a file system, on one folder. Paths are the names of files in it."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.hashes: dict[str, str] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        if mode == "rb":
            with (self.folder / path).open() as file:
                yield file
            return
        name = path.removesuffix(".tmp")  # Writing is atomic already, so nothing needs to be renamed.
        with (self.folder / name).writing() as writer:
            try:
                yield writer
            except RuntimeError as error:
                # On a full disk, torch.save raises a RuntimeError while it closes. The OSError is the real cause.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        self.hashes[name] = writer.hexdigest()

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def exists(self, path: Any) -> bool:
        return False

    def mkdir(self, path: Any) -> None:
        pass

    def rename(self, path: Any, new_path: Any) -> None:
        pass


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Torch wraps the errors of all ranks in one that is not even an `Exception`. Raise the first of them instead."""
    # The filter is not undone, because `warnings.catch_warnings` is not safe in a thread.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    try:
        yield
    except dcp.CheckpointException as wrapped:
        error, _ = next(iter(wrapped.failures.values()))
        raise error from None


def write_parts(tensors: dict[str, Tensor], folder: Place, group: dist.ProcessGroup | None) -> dict[str, str]:
    """Write this rank's tensors, together with the other ranks of `group`. Return the hash of every rank's files."""
    files = _PlaceFiles(folder)
    writer = dcp.FileSystemWriter("", sync_files=False, per_thread_copy_ahead=0)
    writer.fs = files
    writer.path = ""  # The metadata records this, and a checkpoint may move.
    with _plain_errors():
        dcp.save(dict(tensors), storage_writer=writer, process_group=group, no_dist=group is None)
    if group is None:
        return files.hashes

    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, files.hashes, group=group)
    return {name: hash for hashes in by_rank for name, hash in hashes.items()}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
        if is_dtype or (module, name) in _OTHER_ALLOWED_NAMES:
            return super().find_class(module, name)
        if module == _METADATA_MODULE and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint's {METADATA}")


class Parts(dcp.FileSystemReader):
    """The tensors in a folder. Each rank reads by itself, and only what it asks for."""

    def __init__(self, folder: Place) -> None:
        super().__init__("")
        self.folder = folder
        self.fs = _PlaceFiles(folder)

    @cached_property
    def _metadata(self) -> dcp.Metadata:
        with self._explaining_damage(), (self.folder / METADATA).open() as file:
            return _MetadataUnpickler(file).load()

    def read_metadata(self, *arguments: Any, **options: Any) -> dcp.Metadata:
        return self._metadata

    def placeholders(self, prefix: str) -> dict[str, Tensor]:
        """Return a tensor on the meta device for each stored one with this prefix, by the rest of its name."""
        stored: dict[str, Any] = self._metadata.state_dict_metadata
        return {
            name.removeprefix(prefix): torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for name, entry in sorted(stored.items())
            if name.startswith(prefix)
        }

    def read_into(self, targets: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Fill the targets in place, and return them. A sharded one gets only its own part."""
        if targets:
            with self._explaining_damage(), _plain_errors():
                dcp.load({prefix + name: target for name, target in targets.items()}, storage_reader=self, no_dist=True)
        return targets

    def read(self, placeholders: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        targets = {name: torch.empty_like(like, device="cpu") for name, like in placeholders.items()}
        return self.read_into(targets, prefix)

    @contextmanager
    def fetched(self, prefix: str) -> Iterator["Parts"]:
        """Yield a local copy that holds only the tensors with this prefix. Torch would fetch them one by one."""
        if self.folder.is_local:
            yield self
            return
        chunks = [chunk for index, chunk in self._metadata.storage_data.items() if index.fqn.startswith(prefix)]
        with tempfile.TemporaryDirectory(prefix="raylm-") as folder, self._explaining_damage():
            (self.folder / METADATA).copy_to(Place.of(folder) / METADATA)

            def fetch(name: str, offset: int, length: int) -> None:
                content = (self.folder / name).read_range(offset, length)
                # The rest of the file stays a hole, which takes no room.
                with open(os.open(Path(folder, Path(name).name), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.seek(offset)
                    file.write(content)

            with ThreadPoolExecutor(FETCH_THREADS) as pool:
                for future in [pool.submit(fetch, *span) for span in _spans_of(chunks)]:
                    future.result()
            yield Parts(Place.of(folder))

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, EOFError, pickle.UnpicklingError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
                raise
            reason = " ".join(str(error).split())[:200]
            raise UserError(f"{self.folder} is damaged ({reason}). Use another checkpoint, or best/.") from None


def _spans_of(chunks: list[Any]) -> Iterator[tuple[str, int, int]]:
    """Yield a file name, an offset and a length for each request. Neighbouring chunks share one."""
    runs: list[list[Any]] = []
    for chunk in sorted(chunks, key=lambda chunk: (chunk.relative_path, chunk.offset)):
        if runs and runs[-1][0] == chunk.relative_path and runs[-1][2] == chunk.offset:
            runs[-1][2] += chunk.length
        else:
            runs.append([chunk.relative_path, chunk.offset, chunk.offset + chunk.length])
    for name, start, stop in runs:
        for offset in range(start, stop, FETCH_BYTES):
            yield name, offset, min(FETCH_BYTES, stop - offset)
