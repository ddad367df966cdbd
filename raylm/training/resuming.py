"""Finding the checkpoint to resume from, and bringing it, or any other remote model, to each node once."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from raylm.artifacts.checkpoints import MANIFEST, UNSEALED, Checkpoint, describe_fault
from raylm.artifacts.job import Job
from raylm.errors import UserError
from raylm.storage import Place, digest, not_visible
from raylm.training.distributed import ProcessGroup
from raylm.training.keeping_best import refuse_to_start_over
from raylm.training.logger import RunLogger


class Verified(NamedTuple):
    """A whole checkpoint in a folder on this node."""

    folder: Place
    manifest: dict[str, Any]
    is_branch: bool  # Whether it is `train.resume_from`'s, and not this run's own.


@contextmanager
def checkpoint_to_resume(job: Job, process_group: ProcessGroup, logger: RunLogger) -> Iterator[Verified | None]:
    """Yield the run's newest whole checkpoint, or else the one that it branches off. All ranks must enter this.

    Each node downloads a remote checkpoint once, and deletes its copy when all ranks have left the block.
    """
    if job.origin and not job.origin.place.exists():
        raise not_visible(job.origin.place)

    with _scratch_folder(job, process_group) as scratch:
        yield _find(job, scratch, process_group, logger)


@contextmanager
def on_this_node(model: Place, job: Job, process_group: ProcessGroup) -> Iterator[Place]:
    """Yield a local folder with the files of a model folder. All ranks must enter this."""
    if model.is_local:
        yield model
        return
    with _scratch_folder(job, process_group) as scratch:
        for info in model.listing():
            if info.is_file:
                _download(model / info.base_name, scratch / info.base_name, expected_hash=None)
        yield Place.of(scratch)


@contextmanager
def _scratch_folder(job: Job, process_group: ProcessGroup) -> Iterator[Path]:
    """Yield a temporary folder that the ranks of a node share, and remove it when all ranks have left the block."""
    of_run = Path(tempfile.gettempdir(), f"raylm-download-{digest([os.getuid(), job.run.path])}")
    shutil.rmtree(of_run, ignore_errors=True)  # An attempt that failed or was killed has left its files.
    process_group.barrier()
    yield of_run
    process_group.barrier()
    shutil.rmtree(of_run, ignore_errors=True)


def _find(job: Job, scratch: Path, process_group: ProcessGroup, logger: RunLogger) -> Verified | None:
    own = process_group.broadcast_object(job.run.checkpoints.all() if process_group.is_rank_zero else [])
    for checkpoint in reversed(own):
        found = _verify(checkpoint, scratch / checkpoint.place.name, process_group, is_branch=False)
        if isinstance(found, Verified):
            return found
        logger.warn(f"Skipping the checkpoint {checkpoint.place}: {found}.")

    refuse_to_start_over(job.run)
    if not (job.origin and job.config.train.resume_from):
        return None
    found = _verify(Checkpoint(0, job.origin.place), scratch / "origin", process_group, is_branch=True)
    if isinstance(found, Verified):
        return found
    raise UserError(f"train.resume_from: {job.origin.place} is no whole checkpoint ({found}).")


def _verify(checkpoint: Checkpoint, copy: Path, process_group: ProcessGroup, *, is_branch: bool) -> Verified | str:
    """Return the checkpoint on this node, or what any rank found wrong with it."""
    manifest = process_group.broadcast_object(checkpoint.manifest() if process_group.is_rank_zero else None)
    if manifest is None:
        return UNSEALED

    place = checkpoint.place
    files = list(manifest["files"].items())
    rank = process_group.rank
    if place.is_local:
        own_files = files[rank :: process_group.world_size]
        faults = [describe_fault(name, (place / name).digest(), hash) for name, hash in own_files]
    else:
        # The ranks of a node start at different files, so that they download them side by side.
        in_own_order = files[rank % len(files) :] + files[: rank % len(files)]
        faults = [_download(place / name, copy / name, hash) for name, hash in in_own_order]
        Place.of(copy / MANIFEST).write_json(manifest | {"hash": digest(manifest)})

    all_faults = sorted(fault for found in process_group.all_gather_object(faults) for fault in found if fault)
    if all_faults:
        shutil.rmtree(copy, ignore_errors=True)
        return all_faults[0]
    return Verified(place if place.is_local else Place.of(copy), manifest, is_branch)


def _download(file: Place, copy: Path, expected_hash: str | None) -> str | None:
    """Fetch a file unless another rank of this node has. That rank reports a fault, so this one need not."""
    Place.of(copy.parent).make_folder()
    with filelock.FileLock(f"{copy}.lock"):
        if copy.exists():
            return None
        try:
            actual_hash = file.copy_to(Place.of(copy))
        except FileNotFoundError:
            actual_hash = None
        return describe_fault(file.name, actual_hash, expected_hash) if expected_hash else None
