"""Preparing a data set: its splits, what is dropped, and the cache with its faults."""

import errno
import gzip
import io
import json
import os
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import ClassVar
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raylm.data.build import encoding, packing
from raylm.data.read import documents as reader
from raylm.errors import StorageError, UserError
from raylm.storage import Place
from tests.support import documents, prepared, sentences, small_units, stream, write_jsonl
from tests.test_reading import as_csv, as_jsonl, as_table, as_tar, as_zip, write
from tests.test_tokenizers import write_word_tokenizer

SPLITS = ("train", "validation", "test")
HELD_OUT = {"validation_fraction": 0.2, "test_fraction": 0.1}


def test_the_split_is_stable_and_no_duplicate_straddles_it():
    texts = sentences(500)
    dataset = prepared(write_jsonl("a.jsonl", texts * 2), **HELD_OUT)
    train, validation, test = (documents(dataset, split) for split in SPLITS)
    assert sorted(train + validation + test) == sorted(texts * 2)
    assert len(set(train)) + len(set(validation)) + len(set(test)) == 500
    assert len(validation) == pytest.approx(200, abs=50)
    assert len(test) == pytest.approx(100, abs=40)

    grown_and_reversed = prepared(write_jsonl("b.jsonl", ["new", *reversed(texts)]), **HELD_OUT)
    assert set(documents(grown_and_reversed, "validation")) - {"new"} == set(validation)


@pytest.mark.parametrize("unit_bytes", [300, 10**6])
def test_one_long_document_holds_out_its_tail(unit_bytes):
    text = "宋词 " * 1000  # Most bytes lie inside a character, where no cut may fall.
    Path("a.txt").write_text(text)
    with small_units(unit_bytes):
        dataset = prepared("a.txt", **HELD_OUT)

    parts = [documents(dataset, split)[0] for split in SPLITS]
    assert "".join(parts) == text
    assert [len(part) for part in parts] == pytest.approx([2100, 600, 300], abs=3)
    assert [dataset.totals(split)["bytes"] for split in SPLITS] == [len(part.encode()) for part in parts]


def test_a_tail_begins_with_a_document_if_one_is_near():
    texts = [letter * 100 for letter in "abcdefghij"]
    dataset = prepared(write_jsonl("a.jsonl", texts), validation_fraction=0.17)
    assert documents(dataset, "train") == texts[:8]
    assert documents(dataset, "validation") == texts[8:]


def test_all_pieces_of_a_long_file_go_to_one_split():
    Path("books").mkdir()
    for number in range(40):
        Path(f"books/{number:02}.txt").write_text(" ".join(sentences(6, seed=number)))
    read_whole = prepared("books", **HELD_OUT)
    with small_units(100, block=32):
        read_in_pieces = prepared("books", **HELD_OUT, cache_dir="other")

    for split in SPLITS:
        assert stream(read_in_pieces, split) == stream(read_whole, split)


@pytest.mark.parametrize("kind", ["bpe", "char", "words"])
def test_a_huge_text_over_many_units_gives_the_ids_of_the_whole(kind):
    text = "  \n\n".join(sentences(300))
    Path("a.txt").write_text(text)
    tokenizer = write_word_tokenizer(["?", "cat"]) if kind == "words" else kind
    with small_units(500, block=64):
        dataset = prepared("a.txt", tokenizer=tokenizer)

    assert stream(dataset)[:-1] == dataset.tokenizer.backend.encode(text).ids
    if kind == "words":
        assert len(dataset.shards) == 1  # No cut is known to be safe for this tokenizer, so the text stays whole.
    else:
        assert len(dataset.shards) > 10


def test_what_is_dropped_is_counted():
    corpus = write_jsonl("a.jsonl", ["one", "x", "two", "", "one", "held", "three", "two"])
    held_out = write_jsonl("b.jsonl", ["held"])
    with small_units(30):
        dataset = prepared(corpus, validation_path=held_out, min_length=2, deduplicate=True)

    assert documents(dataset, "train") == ["one", "two", "three"]
    assert documents(dataset, "validation") == ["held"]
    assert dataset.manifest["counts"] == {
        "documents dropped as shorter than data.min_length": 1,
        "duplicates dropped": 3,
        "empty documents dropped": 1,
    }


@pytest.mark.parametrize("max_tokens", [2, 95, 100, 101])
def test_max_tokens_keeps_the_start_and_reads_little_more(max_tokens):
    corpus = write_jsonl("a.jsonl", [f"{number:09}" for number in range(500)])  # Ten tokens each, with the end id.
    with small_units(200):
        dataset = prepared(corpus, max_tokens=max_tokens)

    ids = stream(dataset)
    all_ids = stream(prepared(corpus))
    assert max_tokens - 1 <= len(ids) <= max_tokens
    assert ids[: max_tokens - 1] == all_ids[: max_tokens - 1]
    assert documents(dataset)  # This also checks that the last document has its end id.
    assert dataset.manifest["counts"]["bytes of input left out by data.max_tokens"] > 10_000


def test_the_cache_follows_the_tokenizer_and_the_text(monkeypatch):
    corpus = write_jsonl("a.jsonl", ["a b"])
    tokenizer = write_word_tokenizer(["?", "a", "b"])
    first = prepared(corpus, tokenizer=tokenizer)
    assert stream(first) == [1, 2, 3]

    write_word_tokenizer(["?", "b", "a"])
    second = prepared(corpus, tokenizer=tokenizer)
    assert stream(second) == [2, 1, 3]

    write_jsonl("a.jsonl", ["a a"])
    os.utime(corpus, ns=(0, os.stat(corpus).st_mtime_ns + 10**7))  # The file system's clock may not have ticked yet.
    third = prepared(corpus, tokenizer=tokenizer)
    assert stream(third) == [2, 2, 3]
    assert len({first.identity, second.identity, third.identity}) == 3
    assert stream(first) == [1, 2, 3]
    assert stream(second) == [2, 1, 3]

    # Settings that only shape the sequences find the same data set, without reading any document.
    monkeypatch.setattr(reader, "read", None)
    assert prepared(corpus, tokenizer=tokenizer, seq_len=7, seed=1).path == third.path


def test_the_same_corpus_elsewhere_is_the_same_data():
    one = prepared(write_jsonl("a.jsonl", sentences(99)), tokenizer="bpe", **HELD_OUT)
    other = prepared(write_jsonl("b/c.jsonl", sentences(99)), tokenizer="bpe", **HELD_OUT)
    assert one.path != other.path
    assert one.identity == other.identity

    shutil.copytree(one.path, "moved")
    assert prepared("moved").identity == one.identity


def test_an_interrupted_preparation_resumes_and_redoes_only_damaged_units(monkeypatch):
    corpus = write_jsonl("a.jsonl", sentences(200))
    pack_unit = packing.pack_unit
    times_packed = Counter()

    def pack_and_count(task):
        times_packed[task.unit.name] += 1
        return pack_unit(task)

    def interrupt_after_five_units(task):
        if times_packed.total() == 5:
            raise KeyboardInterrupt
        return pack_and_count(task)

    with small_units(1000):
        uninterrupted = prepared(corpus, tokenizer="bpe", cache_dir="other")

        monkeypatch.setattr(packing, "pack_unit", interrupt_after_five_units)
        with pytest.raises(KeyboardInterrupt):
            prepared(corpus, tokenizer="bpe")
        (shard_file,) = Path("cache").glob("*/train/000002-*")
        shard_file.write_bytes(b"")

        monkeypatch.setattr(packing, "pack_unit", pack_and_count)
        resumed = prepared(corpus, tokenizer="bpe")

    assert resumed.identity == uninterrupted.identity
    assert [name for name, count in times_packed.items() if count > 1] == ["000002"]


def test_two_jobs_preparing_the_same_data():
    Path("a.txt").write_text(" ".join(sentences(2000)))
    with small_units(2000), ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: prepared("a.txt", **HELD_OUT), range(2))
    assert one.manifest == other.manifest
    assert one.first_damage() is None


@pytest.mark.parametrize("name", ["train/000000-00000.arrow", "tokenizer.json", "manifest.json"])
def test_damage_is_noticed_and_repaired(name, capsys):
    dataset = prepared(write_jsonl("a.jsonl", sentences(9)))
    file = Path(dataset.path, name)
    content = file.read_bytes()
    file.write_bytes(content[:-300] + bytes(300))

    # Given only the data set's path, raylm can do no more than refuse it.
    with pytest.raises(UserError, match="damaged"):
        prepared(dataset.path)

    # Given the corpus, it prepares the data again.
    assert prepared("a.jsonl").identity == dataset.identity
    assert file.read_bytes() == content
    assert f"{name} is damaged" in capsys.readouterr().err


def test_a_newer_format_is_refused_by_name():
    dataset = prepared(write_jsonl("a.jsonl", ["a"]))
    Path(dataset.path, "manifest.json").write_text(json.dumps(dataset.manifest | {"version": 99}))
    with pytest.raises(UserError, match="data set of format version 99"):
        prepared(dataset.path)


class FailingFile(io.FileIO):
    """A file whose reads fail once the shared `countdown` has run out."""

    countdown: ClassVar[list[int]] = []
    error: ClassVar[BaseException]

    def readinto(self, target):
        if self.countdown:
            self.countdown[0] -= 1
            if self.countdown[0] < 0:
                self.countdown.clear()
                raise self.error
        return super().readinto(target)


@pytest.mark.slow
@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
@settings(max_examples=25)
@given(failures=st.lists(st.integers(0, 90), min_size=1, max_size=3))
def test_failures_at_any_read_give_the_same_shards_or_an_error(error, failures):
    texts = sentences(30)
    if not Path("corpus").exists():
        write("corpus/a.parquet", as_table("parquet", texts[:8]))
        write("corpus/b.jsonl", as_jsonl(texts[8:16]))
        write("corpus/c.csv.gz", gzip.compress(as_csv(texts[16:22]).encode()))
        write("corpus/d.zip", as_zip({"e.txt": texts[22]}))
        write("corpus/f.tar", as_tar({"g.jsonl": as_jsonl(texts[23:])}))
    open_file = Place.open

    def open_failing(place):
        return io.BufferedReader(FailingFile(place.path), 512) if "/corpus/" in place.path else open_file(place)

    FailingFile.error = error
    with small_units(600), tempfile.TemporaryDirectory() as cache, patch.object(Place, "open", open_failing):
        FailingFile.countdown.clear()
        expected = prepared("corpus")
        assert documents(expected) == texts
        for reads in failures:
            FailingFile.countdown[:] = [reads]
            with suppress(StorageError, KeyboardInterrupt):
                assert prepared("corpus", cache_dir=cache).identity == expected.identity
        FailingFile.countdown.clear()
        assert prepared("corpus", cache_dir=cache).identity == expected.identity


def test_receipts_of_other_work_units_are_not_taken(monkeypatch):
    texts = sentences(60)
    corpus = write_jsonl("a.jsonl", texts)
    with small_units(500), monkeypatch.context() as patched:
        patched.setattr("raylm.data.dataset.Dataset.write", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            prepared(corpus)
    with small_units(900):  # The same numbers now name other ranges of the file.
        assert documents(prepared(corpus)) == texts


def test_a_file_that_grows_while_it_is_read_is_refused(monkeypatch):
    corpus = write_jsonl("a.jsonl", sentences(9))
    pack_unit = packing.pack_unit
    monkeypatch.setattr(packing, "pack_unit", lambda task: write_jsonl(corpus, sentences(10)) and pack_unit(task))
    with pytest.raises(UserError, match="changed while it was read"):
        prepared(corpus)


def test_threads_give_the_shards_of_one(monkeypatch):
    corpus = write("a.jsonl.gz", gzip.compress(as_jsonl(sentences(300)).encode()))
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 200)
    identities = set()
    for cores in (1, 4):
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        with small_units(2000):
            identities.add(prepared(corpus, tokenizer="bpe", cache_dir=f"cache-{cores}", **HELD_OUT).identity)
    assert len(identities) == 1
