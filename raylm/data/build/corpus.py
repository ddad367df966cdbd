"""The user's corpus as work units: which files, for which source and split."""

from dataclasses import dataclass

from raylm.data.build.selection import Selection
from raylm.data.read import files, units
from raylm.data.read.files import File
from raylm.data.read.units import Reading, Unit
from raylm.errors import UserError
from raylm.settings.config import DataSettings, Source
from raylm.storage import Place

SPLITS = ("train", "validation", "test")
_KEYS = {"train": "path", "validation": "validation_path", "test": "test_path"}


@dataclass(frozen=True)
class Corpus:
    settings: DataSettings
    files: dict[str, dict[str, list[File]]]  # By source, then by split.
    passed_over: dict[str, str]

    @classmethod
    def find(cls, settings: DataSettings, cache: Place) -> "Corpus":
        if not settings.sources():
            raise UserError("This recipe names no corpus. Add data.path=YOUR_FILES, or data.path=builtin to try it.")
        corpus = cls(settings, {}, {})
        for name, source in settings.sources().items():
            splits = corpus.files[name] = {}
            for split, paths in _paths(source).items():
                key = f"data.mixture.{name}.{_KEYS[split]}" if name else f"data.{_KEYS[split]}"
                found = files.find_files(paths, key, cache)
                splits[split] = found.files
                corpus.passed_over.update(found.passed_over)
            # Held-out files that lie in the training folder are not trained on, unless there is nothing else.
            if held_out := {files.identity(file) for split in SPLITS[1:] for file in splits.get(split, [])}:
                others = [file for file in splits["train"] if files.identity(file) not in held_out]
                splits["train"] = others or splits["train"]
        return corpus

    @property
    def all_files(self) -> list[File]:
        return [file for splits in self.files.values() for found in splits.values() for file in found]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.all_files)

    def units(self, cuts_at_word_ends: bool) -> list[Unit]:
        settings = self.settings
        size = units.unit_bytes(self.size)
        found: list[Unit] = []
        for name, source in settings.sources().items():
            reading = Reading(
                field=source.field or settings.field,
                encoding=source.encoding,
                separator=source.separator,
                skip_bad=settings.bad_records == "skip",
                id_limit=(settings.vocab_size or 1) - 1 if settings.tokenizer == "none" else None,
                in_pieces=cuts_at_word_ends and not settings.deduplicate,  # Only whole documents can be compared.
            )
            for split, split_files in self.files[name].items():
                for spans, filled in units.cut(split_files, reading, size):
                    found.append(Unit(f"{len(found):06}", name, split, reading, spans, filled))
        return found

    def selection(self, source: str, units: list[Unit]) -> Selection:
        settings, given = self.settings, self.files[source]
        rules = Selection(
            validation=0.0 if "validation" in given else settings.validation_fraction,
            test=0.0 if "test" in given else settings.test_fraction,
            min_length=settings.min_length,
        )
        return rules.settled([unit for unit in units if (unit.source, unit.split) == (source, "train")])


def _paths(source: Source) -> dict[str, str | list[str]]:
    given = {split: paths for split, key in _KEYS.items() if (paths := getattr(source, key))}
    if isinstance(source.path, str) and (listing := Place.of(source.path) / "dataset_dict.json").exists():
        # Hugging Face `datasets` saved these splits; mixing them would train on the test.
        names = listing.read_json()["splits"]
        held_out = {split: str(listing.parent / split) for split in SPLITS[1:] if split in names}
        if others := [str(listing.parent / name) for name in names if name not in held_out]:
            return {"train": others} | held_out | {split: given[split] for split in SPLITS[1:] if split in given}
    return given
