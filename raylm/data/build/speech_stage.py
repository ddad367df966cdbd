"""The stage that comes first for a corpus of speech: it turns all recordings into files of token ids."""

from collections import Counter
from typing import Any

from raylm import codecs
from raylm.data.build.speech_corpus import SpeechCorpus
from raylm.data.mapper import Mapper
from raylm.data.read import units
from raylm.data.read.inputs import File
from raylm.data.speech import coding
from raylm.data.speech.clips import LINKED_OUTSIDE
from raylm.data.speech.coding import CodingTask, Receipt
from raylm.data.speech.tables import TEXT_FIELDS, Flaw
from raylm.errors import UserError
from raylm.storage import Place
from raylm.terminal import plural, say, tracked
from raylm.vocabulary import Vocabulary

FOLDER = "coded"  # It holds the token ids while the data set is built.
TASK_BYTES = 4 << 20
# With less audio than this, the codec is done in this process before a cluster would have started.
LOCAL_CODEC2_BYTES = 32 << 20
LOCAL_NEURAL_BYTES = 1 << 20
MAX_FLAWS_SHOWN = 5
MAX_CHARACTERS_SHOWN = 30


class SpeechStage:
    def __init__(self, corpus: SpeechCorpus, vocabulary: Vocabulary, folder: Place) -> None:
        self.corpus = corpus
        self.vocabulary = vocabulary
        self.folder = folder / FOLDER
        self.prompt_fields = {source: list(corpus.prompt_fields(source)) for source in corpus.inputs}
        self.skipped = list(corpus.flaws)
        self.counts = Counter(corpus.counts)
        self._unknown_characters: set[str] = set()

    def run(self, mapper: Mapper) -> None:
        """Fill `corpus.coded`."""
        corpus = self.corpus
        codec = self.vocabulary.codec
        assert codec is not None
        skip_bad = corpus.settings.bad_records == "skip"
        if self.skipped and not skip_bad:
            raise coding.refusal(self.skipped)
        self._announce()

        task_bytes = max(TASK_BYTES, corpus.size // units.MAX_UNITS)
        planned = [
            (source, split, CodingTask(part, self.vocabulary, skip_bad, self.folder))
            for source, by_split in corpus.inputs.items()
            for split, inputs in by_split.items()
            for part in coding.divide(inputs, task_bytes)
        ]
        tasks = [task for _, _, task in planned]
        if corpus.size < (LOCAL_NEURAL_BYTES if codecs.is_neural(codec) else LOCAL_CODEC2_BYTES) or not tasks:
            mapper = map

        corpus.coded = {source: {split: [] for split in by_split} for source, by_split in corpus.inputs.items()}
        try:
            receipts = tracked(mapper(coding.coder_for(codec), tasks), "Encoding", len(tasks))
            for (source, split, task), receipt in zip(planned, receipts, strict=True):
                self._add(receipt)
                if receipt.recordings:
                    corpus.coded[source][split].append(File(task.output(".arrow"), receipt.size, 0, "arrow"))
        finally:
            coding.unload_codec()
        self.counts += Counter(f"recordings skipped: {flaw.kind}" for flaw in self.skipped)
        self._refuse_empty_splits()

    def _announce(self) -> None:
        for source, fields in self.prompt_fields.items():
            corpus = f"The corpus {source}" if source else "The corpus"
            note = f"{corpus} is speech with text. Its prompts are made of: {', '.join(fields)}."
            if not fields:
                note = f"{corpus} is read as speech without text, so a model learns only to continue speech."
                if self.corpus.settings.transcripts is None:
                    note += f" A table's text is found as {', '.join(TEXT_FIELDS)}, or by data.prompt_field."
            say(note)
            self.corpus.notes.append(note)

    def _add(self, receipt: Receipt) -> None:
        self.counts += receipt.counts
        self.skipped += receipt.skipped
        self._unknown_characters.update(receipt.unknown_characters)

    def _refuse_empty_splits(self) -> None:
        for source, by_split in self.corpus.coded.items():
            for split in (split for split, split_files in by_split.items() if not split_files):
                reason = f" {_describe(self.skipped)}" if self.skipped else ""
                first_file = self.corpus.files[source][split][0]
                raise UserError(f"{first_file.place} gives no recording for the {split} split.{reason}")

    def warnings(self) -> list[str]:
        found = [_describe(self.skipped)] if self.skipped else []
        if self.counts[LINKED_OUTSIDE]:
            found.append(f"The metadata names {self.counts[LINKED_OUTSIDE]:,} {LINKED_OUTSIDE}. They are read.")
        if self._unknown_characters:
            shown = " ".join(sorted(self._unknown_characters)[:MAX_CHARACTERS_SHOWN])
            found.append(
                f"The model cannot tell {plural(len(self._unknown_characters), 'character')} of the transcripts "
                f"apart, since its table for text lacks them: {shown}. Spell them with the letters a to z."
            )
        return found

    def record(self) -> dict[str, Any]:
        """The manifest's keys about speech."""
        prompt_fields = {source: fields for source, fields in self.prompt_fields.items() if fields}
        return {"prompt_fields": prompt_fields, "skipped": [flaw.message for flaw in self.skipped]}


def _describe(skipped: list[Flaw]) -> str:
    text = f"Skipped {plural(len(skipped), 'recording')}. "
    text += " ".join(f"{flaw.message}." for flaw in skipped[:MAX_FLAWS_SHOWN])
    if len(skipped) > MAX_FLAWS_SHOWN:
        text += " The data set's manifest.json names all."
    return text
