"""The user's corpus: which files belong to which source and split, and the work units that cover them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from raylm.data.build import example_sources, first_release
from raylm.data.build.pins import Pins
from raylm.data.build.selection import Selection
from raylm.data.dataset import HELD_OUT_SPLITS, SPLITS
from raylm.data.read import files, splits, units
from raylm.data.read.archives import Members, is_archive
from raylm.data.read.files import FoundFiles
from raylm.data.read.folder_rules import Search
from raylm.data.read.inputs import File, Reading, TokenIds
from raylm.data.read.units import Unit
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.settings.config import PATH_SETTINGS, DataSettings, Source
from raylm.storage import Place
from raylm.terminal import plural

MAX_BYTES_PER_TOKEN = 8  # Text on a disk seldom takes more.

BySplit = dict[str, list[File]]


@dataclass
class Corpus:
    """The files that the settings name. Make one with `Corpus.find`."""

    settings: DataSettings
    cache: Place
    as_first_release: bool = False  # See `first_release`.
    members: Mapping[Place, Members] = field(default_factory=dict)  # Those of the archives that have been unpacked.

    files: dict[str, BySplit] = field(default_factory=dict)  # By source.
    passed_over: dict[str, str] = field(default_factory=dict)  # The files that are not read, each with the reason.
    notes: list[str] = field(default_factory=list)  # Sentences that say which splits were found in folders.
    sources_with_subsets: set[str] = field(default_factory=set)
    pins: Pins = field(default_factory=Pins)

    @classmethod
    def find(cls, settings: DataSettings, cache: Place, as_first_release: bool = False) -> Corpus:
        """List the files. An archive counts as one file until `with_members` replaces it."""
        if not settings.sources():
            to_try_it = ", or data.path=builtin to try it" if settings.is_text else ""
            raise UserError(f"This recipe names no corpus. Add data.path=YOUR_FILES{to_try_it}.")
        return cls(settings, cache, as_first_release)._with_files()

    def with_members(self, members: Mapping[Place, Members]) -> Corpus:
        return type(self)(self.settings, self.cache, members=members, pins=self.pins)._with_files()

    def _with_files(self) -> Corpus:
        for name, source in self.settings.sources().items():
            find_splits = self._splits_as_first_release if self.as_first_release else self._splits
            self.files[name] = find_splits(name, self.pins.apply(source))
        for file in self.all_files:  # One path may pass over a file that another names.
            self.passed_over.pop(str(file.place), None)
        return self

    def _splits(self, name: str, source: Source) -> BySplit:
        """The files that the settings give for a held-out split replace those that a folder has for it."""
        given = {split: self._given_held_out(name, source, split) for split in HELD_OUT_SPLITS}
        held_out = {files.identity(file) for split_files in given.values() for file in split_files}

        by_split: BySplit = {split: [] for split in SPLITS}
        for path in _as_list(source.path):
            found = self._find(path, name, source, "train")
            # Held-out files may lie in the training folder. If that holds nothing else, the user means both.
            remaining = [file for file in found.files if files.identity(file) not in held_out]
            divided = self._divide(replace(found, files=remaining or found.files), name, source)
            for split, split_files in divided.files.items():
                by_split[split] += split_files
            if divided.rule and (len(divided.files) > 1 or divided.passed_over):
                sizes = ", ".join(f"{plural(len(part), 'file')} for {split}" for split, part in divided.files.items())
                self.notes.append(f"By {divided.rule}, {found.root} has {sizes}.")

        for split, split_files in given.items():
            if split_files:
                reason = f"replaced by {_key(name, split)}"
                self.passed_over |= {str(file.place): reason for file in by_split[split]}
                by_split[split] = split_files
        return _without_held_out_files({split: _distinct(part) for split, part in by_split.items() if part})

    def _given_held_out(self, name: str, source: Source, split: str) -> list[File]:
        """The files of `validation_path` or `test_path`. Of a folder with all its splits, only that split is meant."""
        split_files: list[File] = []
        for path in _as_list(getattr(source, PATH_SETTINGS[split])):
            found = self._find(path, name, source, split)
            try:
                divided = splits.find(found, source.subset, by_names=source.find_splits is not False).files
            except splits.AmbiguousSplits:
                divided = {}
            split_files += divided.get(split, found.files)
        return split_files

    def _divide(self, found: FoundFiles, name: str, source: Source) -> splits.Splits:
        divided = splits.find(found, source.subset, by_names=source.find_splits is not False)
        self.passed_over |= divided.passed_over
        if divided.subset:
            self.sources_with_subsets.add(name)
        return divided

    def _splits_as_first_release(self, name: str, source: Source) -> BySplit:
        by_split = {}
        for split, paths in first_release.paths_by_split(source).items():
            found = [self._find(path, name, source, split) for path in _as_list(paths)]
            by_split[split] = _distinct([file for each in found for file in each.files])
        return _without_held_out_files(by_split)

    def _find(self, path: str, name: str, source: Source, split: str) -> FoundFiles:
        search = Search(
            key=_key(name, split),
            cache=self.cache,
            format=source.format,
            takes_only_ids=self.settings.tokenizer == "none",
            takes_audio=bool(self.settings.codec),
            members=self.members,
            as_first_release=self.as_first_release,
        )
        found = files.find_files(path, search)
        self.passed_over |= found.passed_over
        return found

    @property
    def all_files(self) -> list[File]:
        return [file for source in self.files for file in self.files_of(source)]

    def files_of(self, source: str) -> list[File]:
        return [file for split_files in self.files[source].values() for file in split_files]

    @property
    def archives(self) -> list[File]:
        """The archives that have yet to be unpacked."""
        return [] if self.as_first_release else _distinct([file for file in self.all_files if is_archive(file)])

    @property
    def size(self) -> int:
        """The corpus's bytes on disk."""
        return sum(file.size for file in self.all_files)

    @property
    def unit_bytes(self) -> int:
        """The size of a work unit. It follows the part of the corpus that `data.max_tokens` lets through."""
        max_tokens = self.settings.max_tokens
        return units.unit_bytes(min(self.size, max_tokens * MAX_BYTES_PER_TOKEN) if max_tokens else self.size)

    @property
    def has_grown_units(self) -> bool:
        return self.unit_bytes > units.UNIT_BYTES

    def units(self, fixed_tokenizer: Tokenizer | None) -> list[Unit]:
        """Divide the corpus into work units, numbered in the order of the input."""
        work_units: list[Unit] = []
        for name, source in self.settings.sources().items():
            reading = self._reading(source, fixed_tokenizer)
            reading = example_sources.with_examples(reading, self.files_of(name), self.settings, fixed_tokenizer)
            for split, split_files in self.files[name].items():
                for spans, size in units.cut(split_files, reading, self.unit_bytes):
                    unit_name = f"{len(work_units):06}"
                    work_units.append(Unit(unit_name, name, split, reading, spans, size))
        return work_units

    def _reading(self, source: Source, fixed_tokenizer: Tokenizer | None) -> Reading:
        settings = self.settings
        # Both kinds of learned tokenizer allow a text to be cut at word ends.
        cuts_at_word_ends = fixed_tokenizer is None or fixed_tokenizer.cuts_at_word_ends
        reading = Reading(
            **source.model_dump(include={"format", "field", "encoding", "separator", "delimiter", "quoting", "header"}),
            prompt_fields=tuple(_as_list(source.prompt_field)),
            skip_bad=settings.bad_records == "skip",
            in_pieces=cuts_at_word_ends and not settings.deduplicate,  # Only whole documents can be compared.
            as_first_release=self.as_first_release,
        )
        if fixed_tokenizer is None:
            return reading
        vocabulary = fixed_tokenizer.vocabulary
        if vocabulary.is_text and (settings.tokenizer == "byte" or self.as_first_release):
            return reading
        return replace(reading, takes_text=vocabulary.is_text, token_ids=TokenIds(vocabulary.size, vocabulary.end_id))

    def selection(self, source: str, units: list[Unit]) -> Selection:
        """A source's rules for keeping and splitting documents."""
        train_units = [unit for unit in units if unit.source == source and unit.split == "train"]
        return self._new_selection(source).with_split_method(train_units)

    def _new_selection(self, source: str) -> Selection:
        """A split with files of its own takes no fraction."""
        settings = self.settings
        given_splits = self.files[source]
        return Selection(
            validation_fraction=0.0 if "validation" in given_splits else settings.validation_fraction,
            test_fraction=0.0 if "test" in given_splits else settings.test_fraction,
            min_length=settings.min_length,
        )


def _key(source: str, split: str) -> str:
    section = f"data.mixture.{source}" if source else "data"
    return f"{section}.{PATH_SETTINGS[split]}"


def _as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def _distinct(found: list[File]) -> list[File]:
    """Each file once, where it first occurs."""
    by_identity: dict[str, File] = {}
    for file in found:
        by_identity.setdefault(files.identity(file), file)
    return list(by_identity.values())


def _without_held_out_files(by_split: BySplit) -> BySplit:
    """Take held-out files out of the training split, unless that would empty it."""
    held_out = {files.identity(file) for split in HELD_OUT_SPLITS for file in by_split.get(split, [])}
    if not held_out:
        return by_split
    remaining = [file for file in by_split["train"] if files.identity(file) not in held_out]
    return by_split | {"train": remaining or by_split["train"]}
