"""A corpus of speech: which recordings belong to which source and split, and what is said in them.

Tables decide. If a folder has any that list recordings, only what they list is read. Otherwise, its audio files are
recordings without text.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

from raylm.data.build.corpus import BySplit, Corpus
from raylm.data.build.selection import Selection
from raylm.data.dataset import SPLITS
from raylm.data.read import files, splits, units
from raylm.data.read.archives import is_archive
from raylm.data.read.files import FoundFiles
from raylm.data.read.formats import COLUMNAR_FORMATS, FORMATS_WITH_FIELDS, schema_of
from raylm.data.read.inputs import AUDIO_FORMAT, DEFAULT_FIELD, File, Reading, Span, TokenIds
from raylm.data.read.units import Unit
from raylm.data.speech import coding, tables
from raylm.data.speech.clips import Clip, ClipFinder
from raylm.data.speech.tables import Flaw, Table
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.settings.config import Source
from raylm.storage import Place
from raylm.terminal import plural

UNLISTED = "not listed in the metadata"

Inputs = list[Clip | Table]  # A table in here holds the speech itself.


@dataclass
class SpeechCorpus(Corpus):
    """`files` has the tables and the clips, so that a change to either prepares the data again."""

    inputs: dict[str, dict[str, Inputs]] = field(default_factory=dict)  # By source and split.
    flaws: list[Flaw] = field(default_factory=list)  # Those that show without opening a clip.
    counts: Counter[str] = field(default_factory=Counter)
    coded: dict[str, BySplit] = field(default_factory=dict)  # The files of token ids, once the codec has run.

    # These three are by the source and the table's place, since each source may read a table in its own way.
    _tables: dict[tuple[str, Place], Table] = field(default_factory=dict)
    _listed: dict[tuple[str, Place], list[Clip | Flaw]] = field(default_factory=dict)
    _names_clips: dict[tuple[str, str], bool] = field(default_factory=dict)

    def _find(self, path: str, name: str, source: Source, split: str) -> FoundFiles:
        """The tables of recordings under this path, or else its audio files."""
        found = super()._find(path, name, source, split)
        if any(map(is_archive, found.files)):
            return found  # It is looked at again once it is unpacked.

        audio_files = [replace(file, format=AUDIO_FORMAT) for file in found.files if file.is_audio]
        found_tables = self._tables_among(found.files, source, has_audio=bool(audio_files))
        kept = [table.file for table in found_tables] or audio_files
        if not kept:
            raise UserError(
                f"{path} has no recordings, but data.codec={self.settings.codec} makes this a run on speech. Give "
                "audio files, or a table of them or of their token ids. For text, use a recipe such as rwkv7-tiny."
            )
        kept_places = {file.place for file in kept}
        for file in found.files:
            if file.place not in kept_places:
                self.passed_over[str(file.place)] = UNLISTED if file.is_audio else "not audio, nor a table of clips"

        finder = None
        for table in found_tables:
            key = (name, table.file.place)
            if key not in self._tables and self._is_list_of_clips(name, table):
                finder = finder or ClipFinder(found.root or table.file.place.parent, found.listed, self.members)
                self._listed[key] = list(finder.clips_of(table, self.counts))
            self._tables[key] = table
        return replace(found, files=kept)

    def _tables_among(self, candidates: list[File], source: Source, has_audio: bool) -> list[Table]:
        """Beside a metadata.csv, other tables such as metadata_train.csv usually list the same clips again."""
        candidates = [file for file in candidates if file.format in FORMATS_WITH_FIELDS and not file.is_audio]
        metadata = [file for file in candidates if file.is_metadata]
        reading = replace(self._reading(source, None), reads_examples=True)
        found_tables = []
        for file in metadata or candidates:
            table = tables.inspect(file, reading, with_text=self.settings.transcripts is not False)
            if table:
                found_tables.append(table)
            elif file.is_metadata or not has_audio:
                _refuse_table(file, reading)
        return found_tables

    def _is_list_of_clips(self, source: str, table: Table) -> bool:
        if table.file.format not in COLUMNAR_FORMATS or table.file.is_metadata:
            return table.names_clips()
        # Looking at a row means reading a whole group of them, so one file answers for all with its schema.
        key = (source, str(schema_of(table.file)))
        if key not in self._names_clips:
            self._names_clips[key] = table.names_clips()
        return self._names_clips[key]

    def _splits(self, name: str, source: Source) -> BySplit:
        """Divide the tables as any corpus is divided, and then put the clips that they list in their place."""
        by_split = super()._splits(name, source)
        inputs = {split: self._inputs_of(name, split_files) for split, split_files in by_split.items()}
        if source.find_splits is not False:
            self._hold_out_by_folder(name, by_split["train"], inputs)

        held_out = {files.identity(item.file) for split in inputs.keys() - {"train"} for item in inputs[split]}
        remaining = [item for item in inputs["train"] if not held_out or files.identity(item.file) not in held_out]
        if remaining:
            self.counts["clips left out of training, since they are held out"] += len(inputs["train"]) - len(remaining)
            inputs["train"] = remaining

        self.inputs[name] = {split: inputs[split] for split in SPLITS if split in inputs}
        return {
            split: list(dict.fromkeys([*by_split.get(split, []), *(item.file for item in split_inputs)]))
            for split, split_inputs in self.inputs[name].items()
        }

    def _inputs_of(self, source: str, split_files: list[File]) -> Inputs:
        inputs: Inputs = []
        for file in split_files:
            key = (source, file.place)
            if key in self._listed:
                inputs += [clip for clip in self._listed[key] if isinstance(clip, Clip)]
                self.flaws += [flaw for flaw in self._listed[key] if isinstance(flaw, Flaw)]
            elif key in self._tables:
                inputs.append(self._tables[key])
            elif file.is_audio:
                inputs.append(Clip(file))
        return inputs

    def _hold_out_by_folder(self, source: str, train_files: list[File], inputs: dict[str, Inputs]) -> None:
        """One table may list the clips of the folders train/ and test/ beside it."""
        if len(train_files) > 1 or (source, train_files[0].place) not in self._listed or not inputs["train"]:
            return
        root = train_files[0].place.parent
        listed = inputs.pop("train")
        divided = splits.find(FoundFiles([clip.file for clip in listed], root=root), subset=None)
        self.passed_over |= divided.passed_over
        for split, split_files in divided.files.items():
            places = {file.place for file in split_files}
            if split in inputs:
                self.passed_over |= {str(place): f"replaced by the given {split} split" for place in places}
            else:
                inputs[split] = [clip for clip in listed if clip.file.place in places]
        if len(divided.files) > 1:
            sizes = ", ".join(f"{plural(len(part), 'clip')} for {split}" for split, part in divided.files.items())
            self.notes.append(f"By {divided.rule}, {root} has {sizes}.")

    def prompt_fields(self, source: str) -> tuple[str, ...]:
        """The fields that a source's prompts are made of. It has none if its recordings have no text."""
        names_by_file = {
            file.place: self._tables[source, file.place].prompt_names
            for file in self.files_of(source)
            if (source, file.place) in self._tables
        }
        for split_inputs in self.inputs[source].values():
            names_by_file |= {
                item.file.place: () for item in split_inputs if isinstance(item, Clip) and not item.origin
            }

        with_text = [place for place, names in names_by_file.items() if names]
        without_text = [place for place, names in names_by_file.items() if not names]
        is_text_wanted = self.settings.transcripts or self.settings.sources()[source].prompt_field
        if without_text and (with_text or is_text_wanted):
            reason = f"{with_text[0]} has them" if with_text else "the settings ask for them"
            raise UserError(
                f"{without_text[0]} comes without transcripts, but {reason}. List the clips in a metadata.csv with "
                "file_name and text, name the field in data.prompt_field, or set data.transcripts=false."
            )
        return names_by_file[with_text[0]] if with_text else ()

    def units(self, fixed_tokenizer: Tokenizer | None) -> list[Unit]:
        """The work units over the files of token ids."""
        assert fixed_tokenizer is not None
        vocabulary = fixed_tokenizer.vocabulary
        work_units: list[Unit] = []
        for name, by_split in self.coded.items():
            has_text = bool(self.prompt_fields(name))
            reading = Reading(
                field=coding.SPEECH_COLUMN,
                prompt_fields=(coding.PROMPT_COLUMN,) if has_text else (),
                reads_examples=has_text,
                takes_text=False,
                token_ids=TokenIds(vocabulary.size, vocabulary.end_id),
            )
            for split, split_files in by_split.items():
                for spans, size in units.cut(split_files, reading, units.UNIT_BYTES):
                    work_units.append(Unit(f"{len(work_units):06}", name, split, reading, spans, size))
        return work_units

    def _new_selection(self, source: str) -> Selection:
        """Many recordings may say the same words, all of which must be trained on."""
        return replace(super()._new_selection(source), by_prompt=False, keeps_whole=True)


def _refuse_table(file: File, reading: Reading) -> None:
    """Raise with the message of the file's reader, which lists the fields that there are. An empty table is let be."""
    field = "file_name" if reading.field == DEFAULT_FIELD else reading.field
    for row in Table(file, replace(reading, field=field, prompt_fields=())).rows(Span(file), Counter()):
        if isinstance(row, Flaw):
            raise UserError(f"{row.message}.")
    if file.is_metadata:
        raise UserError(f"{file.place} lists no clips. Fill it in, or remove it to train on the speech alone.")
