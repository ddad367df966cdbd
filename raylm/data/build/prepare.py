"""Preparing a data set: find it in the cache, or survey, tokenize, pack and cut the corpus."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from raylm.data import tokenizer
from raylm.data.build import packing, survey
from raylm.data.build.corpus import SPLITS, Corpus
from raylm.data.build.packing import Cutter, Order, Receipt
from raylm.data.build.selection import Selection
from raylm.data.dataset import MANIFEST, VERSION, Dataset
from raylm.data.read import files
from raylm.data.read.units import Unit, unit_bytes
from raylm.data.shards import Shard
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.settings.config import DataSettings
from raylm.storage import Place, digest, storage_root
from raylm.storage.lock import locked_in_turn
from raylm.terminal import plural, say, size, tracked, warn

# Below these sizes, work stays in this process: it is over, and mistakes are known, before a cluster could start.
SURVEY_HERE_BYTES = 32 << 20
PACK_HERE_BYTES = 256 << 10
_ROWS_ONLY = {"seq_len": True, "stride": True, "seed": True, "cache_dir": True, "mixture": {"__all__": {"weight"}}}


class Mapper(Protocol):
    """Like `map`, which is one. Results come in order."""

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any], /) -> Iterable[Any]: ...


def prepare(settings: DataSettings, mapper: Mapper = map, given: Tokenizer | None = None) -> Dataset:
    """The data set for these settings. `given` is a model's tokenizer, which overrides `settings.tokenizer`."""
    if ready := _named_dataset(settings):
        return ready
    corpus, known, folder = _locate(settings, given)
    if cached := _whole(folder, quietly=True):
        return cached
    with locked_in_turn(folder):
        return _whole(folder, quietly=False) or _Preparation(corpus, folder, mapper).run(known)


def find_prepared(settings: DataSettings, given: Tokenizer | None = None) -> Dataset | None:
    return _named_dataset(settings) or Dataset.at(_locate(settings, given)[2])


def tokenizer_for(settings: DataSettings) -> Tokenizer | None:
    """The tokenizer, unless it has to be learnt from the corpus."""
    if settings.tokenizer in ("bpe", "char"):
        return None
    if settings.tokenizer == "none":
        return tokenizer.of_ids(settings.vocab_size or 0)
    return tokenizer.of_bytes() if settings.tokenizer == "byte" else tokenizer.named(settings.tokenizer)


def _named_dataset(settings: DataSettings) -> Dataset | None:
    dataset = Dataset.at(Place.of(settings.path)) if isinstance(settings.path, str) else None
    if dataset and (settings.validation_path or settings.test_path):
        raise UserError(f"{dataset.place} is a prepared data set with its own splits. Give only data.path.")
    if dataset and (file := dataset.first_damage()):
        raise dataset.damaged(file)
    return dataset


def _locate(settings: DataSettings, given: Tokenizer | None) -> tuple[Corpus, Tokenizer | None, Place]:
    cache = Place.of(settings.cache_dir) if settings.cache_dir else storage_root() / "cache"
    corpus = Corpus.find(settings, cache)
    known = given or tokenizer_for(settings)
    shaping = settings.model_dump(mode="json", exclude=_ROWS_ONLY)  # type: ignore[arg-type]
    if known:
        shaping |= {"tokenizer": known.hash, "vocab_size": None, "tokenizer_sample": None}
    stamps = [(str(file.place), file.size, file.modified) for file in corpus.all_files]
    return corpus, known, cache / digest([VERSION, shaping, stamps])[:16]


def _whole(folder: Place, quietly: bool) -> Dataset | None:
    try:
        dataset = Dataset.at(folder)
        damage = dataset and dataset.first_damage()
    except UserError:  # The version is part of the folder's name, so this can only be a torn manifest.
        dataset, damage = None, MANIFEST
    if damage and not quietly:
        warn(f"{folder / damage} is damaged. Preparing the data again.")
        (folder / MANIFEST).remove()
    return None if damage else dataset


class _Preparation:
    def __init__(self, corpus: Corpus, folder: Place, mapper: Mapper) -> None:
        self.corpus, self.settings, self.folder, self.mapper = corpus, corpus.settings, folder, mapper
        self.counts = Counter[str]()

    def run(self, known: Tokenizer | None) -> Dataset:
        corpus, folder = self.corpus, self.folder
        say(f"Preparing {plural(len(corpus.all_files), 'file')} ({size(corpus.size)}) in {folder}")
        if corpus.passed_over:
            warn(f"Passed over {plural(len(corpus.passed_over), 'file')}: {files.describe(corpus.passed_over)}.")
        units = corpus.units(known.cuts_at_word_ends if known else True)
        selections = {source: corpus.selection(source, units) for source in corpus.files}
        used, repeated = self._survey(units, selections, known)
        (folder / tokenizer.FILE).write(used.definition.encode())
        done = packing.earlier_receipts(folder)
        if done:
            say(f"Going on: {len(done)} of {plural(len(units), 'work unit')} were done before.")
        most = min(unit_bytes(corpus.size), 1 << 30)  # As many tokens as a unit has bytes, within Arrow's offsets.
        orders = [
            Order(unit, selections[unit.source], folder, used.vocabulary, used.hash, most, repeated.get(unit.name))
            for unit in units
        ]
        written = self._pack(orders, done)
        cutter = Cutter(folder, used, self.counts)
        kept = [shard for source, rules in selections.items() for shard in self._cut(source, rules, written, cutter)]
        self._remove_all_but(kept)
        dataset = Dataset.write(
            folder,
            kept,
            used,
            settings=self.settings.model_dump(mode="json", exclude=_ROWS_ONLY),  # type: ignore[arg-type]
            sources=[{"path": str(file.place), "bytes": file.size} for file in corpus.all_files],
            counts=dict(sorted((+self.counts).items())),
            passed_over=corpus.passed_over,
        )
        (folder / packing.RECEIPTS).remove()
        return dataset

    def _survey(
        self, units: list[Unit], selections: dict[str, Selection], known: Tokenizer | None
    ) -> tuple[Tokenizer, dict[str, np.ndarray]]:
        """The tokenizer, and each unit's duplicates."""
        settings = self.settings
        learns = None if known else settings.tokenizer
        budgets = survey.sample_budgets(units, settings.tokenizer_sample) if learns == "bpe" else {}
        asked = [
            survey.Questions(unit, selections[unit.source], budgets.get(unit.name, 0), learns == "char", wanted)
            for unit in units
            if (wanted := settings.deduplicate) or learns == "char" or unit.name in budgets
        ]
        sample, alphabet, fingerprints = survey.Sample(settings.tokenizer_sample), set[str](), {}
        answered = self._map("Reading", survey.survey, asked, SURVEY_HERE_BYTES)
        for questions, answers in zip(asked, answered, strict=True):
            alphabet |= answers.alphabet
            fingerprints[questions.unit.name] = answers.fingerprints
            for passage in answers.passages:
                sample.add(passage)
        if learns == "bpe":
            known = tokenizer.train_bpe(survey.training_texts(sample.passages, units, selections), settings.bpe_size)
        repeated = survey.repeats(units, fingerprints) if settings.deduplicate else {}
        return known or tokenizer.of_characters(alphabet), repeated

    def _map(self, label: str, function: Callable[[Any], Any], tasks: list[Any], here_below: int) -> Iterable[Any]:
        if not tasks:
            return []
        mapper = map if sum(task.unit.size for task in tasks) < here_below else self.mapper
        return tracked(mapper(function, tasks), label, len(tasks))

    def _pack(self, orders: list[Order], done: dict[str, Receipt]) -> list[Shard]:
        """Without a cap, all at once. With one, in growing waves, so that little is read in vain."""
        cap = self.settings.max_tokens
        written: list[Shard] = []
        tokens = Counter[str]()

        def is_needed(order: Order) -> bool:
            return not cap or order.unit.split != "train" or tokens[order.unit.source] < cap

        wave = 1 if cap else len(orders)
        while orders:
            todo = [order for order in orders[:wave] if order.unit.name not in done and is_needed(order)]
            receipts = self._map("Tokenizing", packing.pack, todo, PACK_HERE_BYTES)
            done |= {order.unit.name: receipt for order, receipt in zip(todo, receipts, strict=True)}
            for order in orders[:wave]:
                if not is_needed(order):
                    self.counts["bytes of input left out by data.max_tokens"] += order.unit.size
                    continue
                receipt = done[order.unit.name]
                written += receipt.shards
                self.counts += receipt.counts
                tokens[order.unit.source] += sum(shard.tokens for shard in receipt.shards if shard.split == "train")
            orders, wave = orders[wave:], wave * 2
        return written

    def _cut(self, source: str, rules: Selection, written: list[Shard], cutter: Cutter) -> list[Shard]:
        """A source's shards after its cap and its tails."""
        own = {split: [it for it in written if (it.source, it.split) == (source, split)] for split in SPLITS}
        for split in self.corpus.files[source]:
            if not own[split]:
                raise self._empty(source, split)
        train = own.pop("train")
        total = sum(shard.tokens for shard in train)
        cap = self.settings.max_tokens
        end = max(1, cap - 1) if cap and total > cap else total  # One place is for the cut document's end id.
        self.counts["tokens dropped by data.max_tokens"] += total - end
        kept = [shard for held_out in own.values() for shard in held_out]
        whole = end
        for split, share in (("test", rules.test), ("validation", rules.validation)):
            if rules.by_tail and share and end > (wanted := max(2, round(whole * share))):
                start = cutter.good_place(train, end - wanted, wanted // 2)
                kept += cutter.take(train, start, end, split)
                end = start
        return kept + (train if end == total else cutter.take(train, 0, end, "train"))

    def _empty(self, source: str, split: str) -> UserError:
        found = self.corpus.files[source][split]
        where = f"{found[0].place}{f' and {len(found) - 1:,} more' * (len(found) > 1)}"
        reasons = "".join(f"; {count:,} {what}" for what, count in (+self.counts).items())
        return UserError(f"There is no document for the {split} split in {where}{reasons}. Check the files.")

    def _remove_all_but(self, kept: list[Shard]) -> None:
        wanted = {self.folder / shard.path for shard in kept}
        for split in SPLITS:
            for file in (self.folder / split).children():
                if file not in wanted:
                    file.remove()
