"""The user's corpus: which files belong to which source and split, and the work units that cover them."""

from __future__ import annotations

from dataclasses import dataclass

from raylm.data.build.pins import Pins
from raylm.data.build.selection import Selection
from raylm.data.dataset import HELD_OUT_SPLITS
from raylm.data.read import files, units
from raylm.data.read.files import File
from raylm.data.read.units import Reading, Unit
from raylm.errors import UserError
from raylm.settings.config import DataSettings, Source
from raylm.storage import Place

_PATH_SETTINGS = {"train": "path", "validation": "validation_path", "test": "test_path"}  # By split.
MAX_BYTES_PER_TOKEN = 8  # Text on a disk seldom takes more.


@dataclass(frozen=True)
class Corpus:
    """The files that the settings name."""

    settings: DataSettings
    files: dict[str, dict[str, list[File]]]  # By source, then by split.
    passed_over: dict[str, str]  # The files that are not read, each with the reason.
    commits: dict[str, str]  # For each repository on the hub, the commit that its files are read from.

    @classmethod
    def find(cls, settings: DataSettings, cache: Place) -> Corpus:
        sources = settings.sources()
        if not sources:
            raise UserError("This recipe names no corpus. Add data.path=YOUR_FILES, or data.path=builtin to try it.")

        by_source = {}
        passed_over: dict[str, str] = {}
        pins = Pins()
        for name, source in sources.items():
            source = pins.apply(source)
            section = f"data.mixture.{name}" if name else "data"
            by_split = {}
            for split, paths in _paths_by_split(source).items():
                found = files.find_files(paths, f"{section}.{_PATH_SETTINGS[split]}", cache)
                by_split[split] = found.files
                passed_over.update(found.passed_over)
            by_source[name] = _without_held_out_files(by_split)
        return cls(settings, by_source, passed_over, pins.commits)

    @property
    def all_files(self) -> list[File]:
        return [file for by_split in self.files.values() for split_files in by_split.values() for file in split_files]

    @property
    def size(self) -> int:
        """The corpus's bytes on disk."""
        return sum(file.size for file in self.all_files)

    @property
    def _unit_bytes(self) -> int:
        """The size of a work unit. It follows the part of the corpus that `data.max_tokens` lets through."""
        max_tokens = self.settings.max_tokens
        return units.unit_bytes(min(self.size, max_tokens * MAX_BYTES_PER_TOKEN) if max_tokens else self.size)

    @property
    def has_grown_units(self) -> bool:
        return self._unit_bytes > units.UNIT_BYTES

    def units(self, cuts_at_word_ends: bool) -> list[Unit]:
        """Divide the corpus into work units, numbered in the order of the input.

        `cuts_at_word_ends` says whether the tokenizer allows a long text to be read in pieces.
        """
        work_units: list[Unit] = []
        for name, source in self.settings.sources().items():
            reading = self._reading(source, cuts_at_word_ends)
            for split, split_files in self.files[name].items():
                for spans, size in units.cut(split_files, reading, self._unit_bytes):
                    unit_name = f"{len(work_units):06}"
                    work_units.append(Unit(unit_name, name, split, reading, spans, size))
        return work_units

    def _reading(self, source: Source, cuts_at_word_ends: bool) -> Reading:
        settings = self.settings
        id_limit = None
        if settings.tokenizer == "none":
            id_limit = (settings.vocab_size or 1) - 1  # The last id is the end id, which no document may hold.
        return Reading(
            field=source.field or settings.field,
            encoding=source.encoding,
            separator=source.separator,
            skip_bad=settings.bad_records == "skip",
            id_limit=id_limit,
            in_pieces=cuts_at_word_ends and not settings.deduplicate,  # Only whole documents can be compared.
        )

    def selection(self, source: str, units: list[Unit]) -> Selection:
        """A source's rules for keeping and splitting documents. A split with files of its own takes no fraction."""
        settings = self.settings
        given_splits = self.files[source]
        selection = Selection(
            validation_fraction=0.0 if "validation" in given_splits else settings.validation_fraction,
            test_fraction=0.0 if "test" in given_splits else settings.test_fraction,
            min_length=settings.min_length,
        )
        train_units = [unit for unit in units if unit.source == source and unit.split == "train"]
        return selection.with_split_method(train_units)


def _paths_by_split(source: Source) -> dict[str, str | list[str]]:
    """The paths of each split that has any. Their order numbers the work units, and so names the shards."""
    given = {}
    for split, setting in _PATH_SETTINGS.items():
        paths = getattr(source, setting)
        if paths:
            given[split] = paths

    saved = _saved_dataset_splits(source.path) if isinstance(source.path, str) else None
    if saved is None:
        return given
    given_held_out = {split: given[split] for split in HELD_OUT_SPLITS if split in given}
    return saved | given_held_out


def _saved_dataset_splits(path: str) -> dict[str, str | list[str]] | None:
    """The splits of a `DatasetDict` that Hugging Face `datasets` saved, or None if `path` is not one to train on.

    Reading such a folder as one corpus would train on its test split.
    """
    listing = Place.of(path) / "dataset_dict.json"
    if not listing.exists():
        return None
    names = listing.read_json()["splits"]
    train_paths = [str(listing.parent / name) for name in names if name not in HELD_OUT_SPLITS]
    if not train_paths:
        return None

    paths: dict[str, str | list[str]] = {"train": train_paths}
    for split in HELD_OUT_SPLITS:
        if split in names:
            paths[split] = str(listing.parent / split)
    return paths


def _without_held_out_files(by_split: dict[str, list[File]]) -> dict[str, list[File]]:
    """Take held-out files that lie in the training folder out of the training split, unless that would empty it."""
    held_out = {files.identity(file) for split in HELD_OUT_SPLITS for file in by_split.get(split, [])}
    if not held_out:
        return by_split
    remaining = [file for file in by_split["train"] if files.identity(file) not in held_out]
    return by_split | {"train": remaining or by_split["train"]}
