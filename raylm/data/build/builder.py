"""Building a data set that the cache does not hold: survey the corpus, pack it into shards, and cut those to size."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from raylm import terminal
from raylm.data import tokenizer
from raylm.data.build import doubts, example_sources, packing, speech_stage, survey
from raylm.data.build.corpus import Corpus
from raylm.data.build.packing import PackTask, Receipt
from raylm.data.build.selection import Selection
from raylm.data.build.slicing import ShardSlicer
from raylm.data.build.speech_corpus import SpeechCorpus
from raylm.data.build.speech_stage import SpeechStage
from raylm.data.build.survey import PassageSample, SurveyTask
from raylm.data.dataset import READING, SPLITS, Dataset
from raylm.data.mapper import Mapper
from raylm.data.read import archives, files
from raylm.data.read.archives import UnpackTask
from raylm.data.read.formats.text import LEFT_WHOLE
from raylm.data.read.units import Unit, shard_tokens
from raylm.data.shards import Shard
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.settings.config import SERVING_SETTINGS, DataSettings
from raylm.storage.lock import Fence
from raylm.terminal import plural, say, tracked, warn

# Below these sizes of input, a pass stays in this process. It finishes, or shows the user's mistake, in less time than
# a cluster needs to start.
LOCAL_SURVEY_BYTES = 32 << 20
LOCAL_PACK_BYTES = 256 << 10
MIN_PARALLEL_UNITS = 64  # With this many units of one size, each gets one core.
UNPACKED_FOLDER = "unpacked"  # It holds the members of archives while the data set is built.
EXAMPLE_SETTINGS = ("prompt_field", "chat_template")
SPEECH_SETTINGS = ("codec", "transcripts")


def shard_settings(settings: DataSettings) -> dict[str, Any]:
    """The settings that determine the shards, as JSON values."""
    values = settings.model_dump(mode="json", exclude=SERVING_SETTINGS | {"cache_dir": True})
    # These are left out if they are unset, so that they play no part in the cache key of a plain corpus.
    for section in (values, *values["mixture"].values()):
        for key in EXAMPLE_SETTINGS + SPEECH_SETTINGS:
            if section.get(key) is None:
                section.pop(key, None)
    return values


class DatasetBuilder:
    """Builds one data set in the folder whose lock the caller holds."""

    def __init__(self, corpus: Corpus, fence: Fence, mapper: Mapper) -> None:
        self.corpus = corpus
        self.settings = corpus.settings
        self.fence = fence
        self.folder = fence.folder
        self.mapper = mapper
        self.counts = Counter[str]()  # What was dropped or changed. The manifest stores these by their description.
        self.warnings: list[str] = []  # The manifest stores these too, so that each later command repeats them.

    def build(self, fixed_tokenizer: Tokenizer | None) -> Dataset:
        """Run all stages. Without `fixed_tokenizer`, a tokenizer is learned from the corpus."""
        file_count = plural(len(self.corpus.all_files), "file")
        say(f"Preparing {file_count} ({terminal.size(self.corpus.size)}) in {self.folder}")
        if self.corpus.archives:
            self._unpack_archives()
        corpus = self.corpus
        self._announce(fixed_tokenizer)
        speech_record = self._encode_speech(fixed_tokenizer)

        units = corpus.units(fixed_tokenizer)
        selections = {source: corpus.selection(source, units) for source in corpus.files}
        examples_record = self._describe_examples(units, fixed_tokenizer)

        used_tokenizer, duplicates = self._survey(units, selections, fixed_tokenizer)
        (self.folder / tokenizer.FILE).write(used_tokenizer.definition.encode())

        tasks = [
            PackTask(
                unit=unit,
                selection=selections[unit.source],
                folder=self.folder,
                vocabulary=used_tokenizer.vocabulary,
                tokenizer_hash=used_tokenizer.hash,
                shard_tokens=shard_tokens(),
                is_duplicate=duplicates.get(unit.name),
            )
            for unit in units
        ]
        packed = self._pack(tasks)

        final_shards = []
        for source, selection in selections.items():
            final_shards += self._finish_source(source, selection, packed, used_tokenizer)
        self._warn_of_counts(packed)
        self._warn_of_example_splits(selections, final_shards)
        return self._publish(final_shards, used_tokenizer, examples_record | speech_record)

    def _unpack_archives(self) -> None:
        packed = self.corpus.archives
        tasks = [UnpackTask(file, self.folder / UNPACKED_FOLDER / f"{number:06}") for number, file in enumerate(packed)]
        mapper = map if sum(file.size for file in packed) < LOCAL_SURVEY_BYTES else self.mapper
        members = tracked(mapper(archives.unpack, tasks), "Unpacking", len(tasks))
        self.corpus = self.corpus.with_members(dict(zip((file.place for file in packed), members, strict=True)))

    def _announce(self, fixed_tokenizer: Tokenizer | None) -> None:
        """Say what will be read, and how, before the slow part starts."""
        corpus = self.corpus
        for note in corpus.notes:
            say(note)
        if corpus.passed_over:
            warn(f"Passed over {plural(len(corpus.passed_over), 'file')}: {files.describe(corpus.passed_over)}.")
        for warning in [] if corpus.as_first_release else doubts.warnings(corpus):
            self._warn(warning)
        if fixed_tokenizer and fixed_tokenizer.slow_path_reason:
            say(
                f"This tokenizer takes the slow path, through `tokenizers`, because {fixed_tokenizer.slow_path_reason}."
            )

    def _encode_speech(self, fixed_tokenizer: Tokenizer | None) -> dict[str, Any]:
        """Run the codec, and return the manifest's keys about speech. A corpus of text has none."""
        if not isinstance(self.corpus, SpeechCorpus):
            return {}
        assert fixed_tokenizer is not None
        stage = SpeechStage(self.corpus, fixed_tokenizer.vocabulary, self.folder)
        stage.run(self.mapper)
        self.counts += stage.counts
        for warning in stage.warnings():
            self._warn(warning)
        return stage.record()

    def _describe_examples(self, units: list[Unit], fixed_tokenizer: Tokenizer | None) -> dict[str, Any]:
        """The manifest's keys about examples. A plain corpus has none."""
        readings = {unit.source: unit.reading for unit in units if unit.reading.reads_examples}
        kinds = {source: "chats" if reading.chat else "pairs" for source, reading in readings.items()}
        layout = next((reading.chat for reading in readings.values() if reading.chat), None)
        if layout is None:
            if self.settings.chat_template:
                raise UserError(
                    "data.chat_template applies to nothing, since the corpus has no chats and no data.prompt_field. "
                    "Leave it out, or name the field that holds the messages in data.field."
                )
            return {"examples": kinds} if kinds else {}

        note = example_sources.describe_template(self.settings, fixed_tokenizer)
        say(note)
        self.corpus.notes.append(note)
        return {"examples": kinds, "chat_template": asdict(layout.template)}

    def _warn_of_example_splits(self, selections: dict[str, Selection], final_shards: list[Shard]) -> None:
        for source, selection in selections.items():
            corpus = f"The corpus {source}" if source else "The corpus"
            if not selection.by_prompt and not selection.keeps_whole:
                self._warn(
                    f"{corpus} has only a few different prompts, so all of them are trained on. Its held-out examples "
                    "have those prompts too, with other responses."
                )
            example_shards = [shard for shard in final_shards if shard.source == source and shard.scored_tokens]
            fractions = {"validation": self.settings.validation_fraction, "test": self.settings.test_fraction}
            for split, fraction in fractions.items():
                if example_shards and fraction and all(shard.split != split for shard in example_shards):
                    self._warn(f"{corpus} has too few different examples to hold any out for the {split} split.")

    def _warn_of_counts(self, packed: list[Shard]) -> None:
        lost_bytes = self.counts[packing.LOST_BYTES]
        if lost_bytes:
            fraction = lost_bytes / sum(shard.bytes for shard in packed)
            self._warn(
                f"The tokenizer dropped or altered {plural(lost_bytes, 'byte')} of the text ({100 * fraction:.2g}%). "
                "The model never sees those, and its bits per byte read too low."
            )
        if self.counts[LEFT_WHOLE] >= max(1, sum(file.format == "text" for file in self.corpus.all_files)):
            self._warn("data.separator matched nothing between two documents, so each text file is one document.")

    def _warn(self, warning: str) -> None:
        warn(warning)
        self.warnings.append(warning)

    def _survey(
        self, units: list[Unit], selections: dict[str, Selection], fixed_tokenizer: Tokenizer | None
    ) -> tuple[Tokenizer, dict[str, np.ndarray]]:
        """Make the first pass over the units that need one. Return the tokenizer and each unit's mask of duplicates."""
        settings = self.settings
        learns_bpe = fixed_tokenizer is None and settings.tokenizer == "bpe"
        learns_alphabet = fixed_tokenizer is None and settings.tokenizer == "char"
        budgets = survey.sample_budgets(units, settings.tokenizer_sample) if learns_bpe else {}
        # Held-out speech may well repeat the words of the training split.
        with_prompts = set() if settings.codec else survey.units_that_may_share_prompts(units)
        tasks = [
            SurveyTask(
                unit=unit,
                selection=selections[unit.source],
                sample_budget=budgets.get(unit.name, 0),
                collect_alphabet=learns_alphabet,
                collect_fingerprints=settings.deduplicate,
                collect_prompts=unit.name in with_prompts,
                max_characters=survey.MAX_SAMPLED_CHARACTERS if self.corpus.has_grown_units else None,
            )
            for unit in units
            if settings.deduplicate or learns_alphabet or unit.name in budgets or unit.name in with_prompts
        ]

        sample = PassageSample(settings.tokenizer_sample)
        alphabet: set[str] = set()
        fingerprints = {}
        prompts: dict[str, array] = {}
        results = self._map(survey.survey_unit, tasks, label="Reading", local_below_bytes=LOCAL_SURVEY_BYTES)
        for task, result in zip(tasks, results, strict=True):
            alphabet |= result.alphabet
            fingerprints[task.unit.name] = result.fingerprints
            for passage in result.passages:
                sample.add(passage)
            for split, hashes in result.prompts.items():
                prompts.setdefault(split, array("Q")).extend(hashes)

        for split, leaked in survey.count_leaked_prompts(prompts).items():
            if leaked:
                self._warn(
                    f"The training split has the prompts of {leaked:,} of the {len(prompts[split]):,} examples in the "
                    f"{split} split, so its loss says less about unseen prompts."
                )

        if fixed_tokenizer is not None:
            used_tokenizer = fixed_tokenizer
        elif learns_bpe:
            texts = survey.training_texts(sample.passages, units, selections)
            used_tokenizer = tokenizer.train_bpe(texts, settings.bpe_size)
        else:
            used_tokenizer = tokenizer.of_characters(alphabet)
        duplicates = survey.find_duplicates(units, fingerprints) if settings.deduplicate else {}
        return used_tokenizer, duplicates

    def _pack(self, tasks: list[PackTask]) -> list[Shard]:
        """Tokenize the units that have no receipt yet, and return the shards of all units in order.

        With `data.max_tokens`, the units run in waves that double in size, so that little is read beyond the limit.
        """
        receipts = packing.read_receipts(self.folder, tasks)
        if receipts:
            say(f"Resuming: {len(receipts)} of {plural(len(tasks), 'work unit')} are already done.")

        max_tokens = self.settings.max_tokens
        packed: list[Shard] = []
        train_tokens = Counter[str]()  # By source.

        def is_needed(unit: Unit) -> bool:
            return not max_tokens or unit.split != "train" or train_tokens[unit.source] < max_tokens

        remaining = tasks
        wave_size = 1 if max_tokens else len(tasks)
        while remaining:
            wave = remaining[:wave_size]
            remaining = remaining[wave_size:]
            wave_size *= 2

            unfinished = [task for task in wave if task.unit.name not in receipts and is_needed(task.unit)]
            receipts |= self._pack_wave(unfinished)

            # An earlier unit of the same wave may reach the limit, so each unit is checked again, in order.
            for task in wave:
                unit = task.unit
                if not is_needed(unit):
                    self.counts["bytes of input left out by data.max_tokens"] += unit.size
                    continue
                receipt = receipts[unit.name]
                packed += receipt.shards
                self.counts += receipt.counts
                train_tokens[unit.source] += sum(shard.tokens for shard in receipt.shards if shard.split == "train")
        return packed

    def _pack_wave(self, tasks: list[PackTask]) -> dict[str, Receipt]:
        # A file that cannot be split, such as a compressed one, would otherwise keep one core busy and the rest idle.
        fair_share = max(2 * self.corpus.unit_bytes, sum(task.unit.size for task in tasks) // MIN_PARALLEL_UNITS)
        tasks = [replace(task, uses_all_cores=len(tasks) == 1 or task.unit.size > fair_share) for task in tasks]
        receipts = self._map(packing.pack_unit, tasks, label="Tokenizing", local_below_bytes=LOCAL_PACK_BYTES)
        return {task.unit.name: receipt for task, receipt in zip(tasks, receipts, strict=True)}

    def _map(
        self,
        function: Callable[[Any], Any],
        tasks: Sequence[SurveyTask | PackTask],
        *,
        label: str,
        local_below_bytes: int,
    ) -> Iterable[Any]:
        """Run the tasks and show their progress. Little input is handled in this process, and more by the mapper."""
        if not tasks:
            return []
        input_bytes = sum(task.unit.size for task in tasks)
        mapper = map if input_bytes < local_below_bytes else self.mapper
        return tracked(mapper(function, tasks), label, len(tasks))

    def _finish_source(
        self, source: str, selection: Selection, packed: list[Shard], used_tokenizer: Tokenizer
    ) -> list[Shard]:
        """A source's final shards, after `data.max_tokens` is applied and any tails are held out."""
        source_shards = [shard for shard in packed if shard.source == source]
        for split in self.corpus.files[source]:
            if not any(shard.split == split for shard in source_shards):
                raise self._empty_split_error(source, split)

        train_shards = [shard for shard in source_shards if shard.split == "train"]
        held_out_shards = [shard for shard in source_shards if shard.split != "train"]
        slicer = ShardSlicer(self.folder, train_shards, used_tokenizer, self.counts)
        return held_out_shards + slicer.apply_limit_and_tails(selection, self.settings.max_tokens)

    def _empty_split_error(self, source: str, split: str) -> UserError:
        first_file, *other_files = self.corpus.files[source][split]
        where = str(first_file.place)
        if other_files:
            where += f" and {len(other_files):,} more"
        reasons = "".join(f"; {count:,} {description}" for description, count in self._nonzero_counts().items())
        return UserError(f"There is no document for the {split} split in {where}{reasons}. Check the files.")

    def _nonzero_counts(self) -> dict[str, int]:
        return {description: count for description, count in self.counts.items() if count > 0}

    def _publish(
        self, final_shards: list[Shard], used_tokenizer: Tokenizer, examples_record: dict[str, Any]
    ) -> Dataset:
        """Remove the shards that were cut or are not needed, and write the manifest."""
        self.fence.check()
        final_files = {self.folder / shard.path for shard in final_shards}
        for split in SPLITS:
            for file in (self.folder / split).children():
                if file not in final_files:
                    file.remove()

        commits = self.corpus.pins.commits
        dataset = Dataset.write(
            self.folder,
            final_shards,
            used_tokenizer,
            settings=shard_settings(self.settings),
            sources=[{"path": str(file.place), "bytes": file.size} for file in self.corpus.all_files],
            counts=dict(sorted(self._nonzero_counts().items())),
            passed_over=self.corpus.passed_over,
            notes=self.corpus.notes,
            warnings=self.warnings,
            reading=1 if self.corpus.as_first_release else READING,
            **({"commits": commits} if commits else {}),
            **examples_record,
        )
        for folder in (packing.RECEIPTS_FOLDER, UNPACKED_FOLDER, speech_stage.FOLDER):
            (self.folder / folder).remove()
        return dataset
