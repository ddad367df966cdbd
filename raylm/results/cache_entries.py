"""What lies in a cache folder, and whether raylm wrote it. `cache.py` decides what may be removed.

Only a folder with the right kind of name, in which raylm would have written every file, is taken for raylm's own.
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from raylm.artifacts import model_folder
from raylm.artifacts.cache_users import ENTRY_NAME, USERS_FOLDER, User, noted_users
from raylm.data import chunk_counts, dataset, tokenizer
from raylm.data.build.builder import UNPACKED_FOLDER
from raylm.data.build.packing import RECEIPTS_FOLDER
from raylm.data.dataset import Dataset
from raylm.results.run_folders import DAMAGE, common_parent, map_quickly
from raylm.storage import Place
from raylm.storage.lock import LOCK, is_locked
from raylm.storage.place import DRAFT_PREFIX
from raylm.terminal import plural, short

MODELS_FOLDER = "models"
ABANDONED_AFTER_SECONDS = 24 * 3600  # An import holds no lock, so only its age shows that it will never finish.
NOT_OURS = "raylm did not write it"
BEING_PREPARED = "it is being prepared"

_DRAFT = re.compile(rf"{re.escape(DRAFT_PREFIX)}[0-9a-f]{{32}}(\.old)?")
_BOOKKEEPING = re.compile(
    rf"{re.escape(LOCK)}|{re.escape(USERS_FOLDER)}/[0-9a-f]+\.json|([^/]+/)?{_DRAFT.pattern}"
    rf"|({RECEIPTS_FOLDER}|{chunk_counts.FOLDER})/[\d-]+\.json"
)
_UNFINISHED_WORK = re.compile(rf"({'|'.join(dataset.SPLITS)})/\d{{6}}[\w-]*\.arrow|{UNPACKED_FOLDER}/\d{{6}}.*")
_DATASET_FILES = {dataset.MANIFEST, tokenizer.FILE}
_MODEL_FILES = {
    model_folder.CONFIG,
    model_folder.WEIGHTS,
    model_folder.PROVENANCE,
    tokenizer.FILE,
    model_folder.PUBLISHED,
}


@dataclass(frozen=True)
class Entry:
    place: Place
    kind: str  # "data set", "model", "unfinished", "node cache" or "other".
    bytes: int | None = None
    content: str = ""  # What it was made from.
    kept_because: str = ""  # Why it must stay even if no run uses it.
    identity: str | None = None  # The value that stands for it in a run's identity.
    seal: str | None = None  # The file without which it counts as absent.
    shard_hashes: set[str] = field(default_factory=set)
    notes: list[User] = field(default_factory=list)  # The folders that have noted themselves in it.


def read_entries(cache: Place) -> list[Entry]:
    models = cache / MODELS_FOLDER
    places = [place for place in cache.children() if place != models or not place.is_folder()]
    if models.is_folder():
        places += models.children()
    return map_quickly(lambda place: _read_entry(place, is_model=place.parent == models), places, cache.is_local)


def _read_entry(place: Place, is_model: bool) -> Entry:
    has_our_name = ENTRY_NAME.fullmatch(place.name) or (is_model and _DRAFT.fullmatch(place.name))
    if not has_our_name or not place.is_folder() or (place.is_local and os.path.islink(place.path)):
        return Entry(place, "other", kept_because=NOT_OURS)
    try:
        sizes = file_sizes(place)
        entry = _read_model(place, sizes) if is_model else _read_dataset(place, sizes)
        return replace(entry, notes=noted_users(place))
    except DAMAGE:
        return Entry(place, "other", kept_because="it is damaged, or a newer raylm wrote it")


def file_sizes(folder: Place) -> dict[str, int]:
    """Return the bytes of each file below a folder, by its path from there. A link counts as a file."""
    if folder.is_local:
        sizes = {}
        for parent, folders, files in os.walk(folder.path):
            links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
            for name in [*files, *links]:
                path = Path(parent, name)
                with suppress(FileNotFoundError):  # A draft is renamed as soon as it is complete.
                    sizes[path.relative_to(folder.path).as_posix()] = path.lstat().st_size
        return sizes
    infos = [info for info in folder.listing(recursive=True) if info.is_file]
    return {info.path.removeprefix(f"{folder.path}/"): info.size for info in infos}


def _read_dataset(place: Place, sizes: dict[str, int]) -> Entry:
    size = sum(sizes.values())
    if is_locked(place, wait=False):
        return Entry(place, "unfinished", size, kept_because=BEING_PREPARED)

    found = Dataset.at(place)
    if found is None:
        was_being_prepared = LOCK in sizes or any(name.startswith(f"{RECEIPTS_FOLDER}/") for name in sizes)
        if not was_being_prepared:
            return Entry(place, "other", kept_because=NOT_OURS)
        own_files = {tokenizer.FILE, *filter(_UNFINISHED_WORK.fullmatch, sizes)}
        return Entry(place, "unfinished", size, "an interrupted preparation", _foreign_file(sizes, own_files))

    own_files = _DATASET_FILES | {shard.path for shard in found.shards}
    return Entry(
        place=place,
        kind="data set",
        bytes=size,
        content=_describe_dataset(found),
        kept_because=_foreign_file(sizes, own_files),
        identity=found.identity,
        seal=dataset.MANIFEST,
        shard_hashes={shard.hash for shard in found.shards},
    )


def _describe_dataset(found: Dataset) -> str:
    files = [Place.of(source["path"]) for source in found.manifest.get("sources", [])]
    corpus = files[0] if len(files) == 1 else common_parent(files)
    tokens = sum(shard.tokens for shard in found.shards)
    name = corpus.name if corpus else plural(len(files), "file")
    return f"{short(tokens)} tokens of {name}, {found.vocabulary.size:,} ids"


def _read_model(place: Place, sizes: dict[str, int]) -> Entry:
    size = sum(sizes.values())
    foreign_file = _foreign_file(sizes, _MODEL_FILES)
    if _DRAFT.fullmatch(place.name):
        is_recent = time.time() - os.path.getmtime(place.path) < ABANDONED_AFTER_SECONDS
        kept_because = "it may still be being imported" if is_recent else foreign_file
        return Entry(place, "unfinished", size, "an interrupted import", kept_because)

    folder = model_folder.ModelFolder.at(place)
    if folder is None or "published_as" not in folder.provenance:
        return Entry(place, "other", size, kept_because=NOT_OURS)
    return Entry(
        place=place,
        kind="model",
        bytes=size,
        content=str(folder.provenance["published_as"]),
        kept_because=foreign_file,
        identity=f"weights {folder.provenance['weights_hash']}",
        seal=model_folder.CONFIG,
    )


def _foreign_file(sizes: dict[str, int], own_files: set[str]) -> str:
    """Return a reason that names a file which raylm did not write, or nothing if there is none."""
    foreign = [name for name in sorted(sizes) if name not in own_files and not _BOOKKEEPING.fullmatch(name)]
    return f"it holds {foreign[0]}, which raylm did not write" if foreign else ""
