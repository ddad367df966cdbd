"""Splits, the cache and its faults, and the rows that are served from it."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raylm.data.build import packing
from raylm.data.order import RowOrder, permute
from raylm.data.read import documents as reader
from raylm.data.rows import rows_of
from raylm.data.shards import Packed
from raylm.errors import UserError
from raylm.storage import Place
from tests.support import documents, prepared, sentences, small_units, stream, write_jsonl
from tests.test_tokenizers import words

SPLITS = ("train", "validation", "test")
HELD_OUT = {"validation_fraction": 0.2, "test_fraction": 0.1}


def test_the_split_is_stable_and_no_duplicate_straddles_it():
    texts = sentences(500)
    dataset = prepared(write_jsonl("a.jsonl", texts * 2), **HELD_OUT)
    train, validation, test = (documents(dataset, split) for split in SPLITS)
    assert sorted(train + validation + test) == sorted(texts * 2)
    assert len(set(train)) + len(set(validation)) + len(set(test)) == 500
    assert (len(validation), len(test)) == (pytest.approx(200, abs=50), pytest.approx(100, abs=40))
    grown = prepared(write_jsonl("b.jsonl", ["new", *texts[::-1]]), **HELD_OUT)
    assert set(documents(grown, "validation")) - {"new"} == set(validation)


@pytest.mark.parametrize("unit_bytes", [300, 10**6])
def test_one_long_document_holds_out_its_tail(unit_bytes):
    text = "宋词 " * 1000
    Path("a.txt").write_text(text)
    with small_units(unit_bytes):
        dataset = prepared("a.txt", **HELD_OUT)
    parts = [documents(dataset, split)[0] for split in SPLITS]
    assert "".join(parts) == text and [len(part) for part in parts] == pytest.approx([2100, 600, 300], abs=3)
    assert [dataset.totals(split)["bytes"] for split in SPLITS] == [len(part.encode()) for part in parts]


def test_a_tail_begins_with_a_document_if_one_is_near():
    texts = [letter * 100 for letter in "abcdefghij"]
    dataset = prepared(write_jsonl("a.jsonl", texts), validation_fraction=0.17)
    assert (documents(dataset), documents(dataset, "validation")) == (texts[:8], texts[8:])


def test_all_pieces_of_a_long_file_go_to_one_split():
    Path("books").mkdir()
    for number in range(40):
        Path(f"books/{number:02}.txt").write_text(" ".join(sentences(6, seed=number)))
    whole = prepared("books", **HELD_OUT)
    with small_units(100, block=32):
        cut = prepared("books", **HELD_OUT, cache_dir="other")
    assert [stream(cut, split) for split in SPLITS] == [stream(whole, split) for split in SPLITS]


@pytest.mark.parametrize("kind", ["bpe", "char", "words"])
def test_a_huge_text_over_many_units_gives_the_ids_of_the_whole(kind):
    text = "  \n\n".join(sentences(300))
    Path("a.txt").write_text(text)
    with small_units(500, block=64):
        dataset = prepared("a.txt", tokenizer=words(["?", "cat"]) if kind == "words" else kind)
    assert stream(dataset)[:-1] == dataset.tokenizer.backend.encode(text).ids
    assert (len(dataset.shards) > 10) == (kind != "words")  # Nothing is known of where that one cuts.


def test_what_is_dropped_is_counted():
    corpus = write_jsonl("a.jsonl", ["one", "x", "two", "", "one", "held", "three", "two"])
    with small_units(30):
        dataset = prepared(corpus, validation_path=write_jsonl("b.jsonl", ["held"]), min_length=2, deduplicate=True)
    assert (documents(dataset), documents(dataset, "validation")) == (["one", "two", "three"], ["held"])
    assert dataset.manifest["counts"] == {
        "documents dropped as shorter than data.min_length": 1,
        "duplicates dropped": 3,
        "empty documents dropped": 1,
    }


@pytest.mark.parametrize("cap", [2, 95, 100, 101])
def test_a_cap_on_tokens_keeps_the_start_and_reads_little_more(cap):
    corpus = write_jsonl("a.jsonl", [f"{number:09}" for number in range(500)])
    with small_units(200):
        dataset = prepared(corpus, max_tokens=cap)
    assert cap - 1 <= len(stream(dataset)) <= cap and documents(dataset)
    assert stream(dataset)[: cap - 1] == stream(prepared(corpus))[: cap - 1]
    assert dataset.manifest["counts"]["bytes of input left out by data.max_tokens"] > 10_000


def test_the_cache_follows_the_tokenizer_and_the_text(monkeypatch):
    """User report 15."""
    corpus, tokenizer = write_jsonl("a.jsonl", ["a b"]), words(["?", "a", "b"])
    first = prepared(corpus, tokenizer=tokenizer)
    words(["?", "b", "a"])
    second = prepared(corpus, tokenizer=tokenizer)
    write_jsonl("a.jsonl", ["a a"])
    os.utime(corpus, ns=(0, os.stat(corpus).st_mtime_ns + 10**7))  # A test is quicker than the disk's clock.
    third = prepared(corpus, tokenizer=tokenizer)
    assert [stream(it) for it in (first, second, third)] == [[1, 2, 3], [2, 1, 3], [2, 2, 3]]
    assert len({it.identity for it in (first, second, third)}) == 3
    monkeypatch.setattr(reader, "read", None)
    assert prepared(corpus, tokenizer=tokenizer, seq_len=7, seed=1).path == third.path


def test_the_same_corpus_elsewhere_is_the_same_data():
    one, other = (
        prepared(write_jsonl(name, sentences(99)), tokenizer="bpe", **HELD_OUT) for name in ("a.jsonl", "b/c.jsonl")
    )
    assert one.path != other.path and one.identity == other.identity
    assert prepared(str(shutil.copytree(one.path, "moved"))).identity == one.identity


def test_a_cut_off_preparation_goes_on(monkeypatch):
    corpus, pack, packed = write_jsonl("a.jsonl", sentences(200)), packing.pack, []

    def counting(order):
        if len(packed) == 5:
            packed.append(None)
            raise KeyboardInterrupt
        packed.append(order.unit.name)
        return pack(order)

    with small_units(1000):
        unbroken = prepared(corpus, tokenizer="bpe", cache_dir="other")
        monkeypatch.setattr(packing, "pack", counting)
        with pytest.raises(KeyboardInterrupt):
            prepared(corpus, tokenizer="bpe")
        (torn,) = Path("cache").glob("*/train/000002-*")
        torn.write_bytes(b"")
        assert prepared(corpus, tokenizer="bpe").identity == unbroken.identity
    assert [name for name, count in Counter(packed).items() if count > 1] == ["000002"]


def test_two_jobs_preparing_the_same_data():
    Path("a.txt").write_text(" ".join(sentences(2000)))
    with small_units(2000), ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: prepared("a.txt", **HELD_OUT), range(2))
    assert one.manifest == other.manifest and one.first_damage() is None


@pytest.mark.parametrize("name", ["train/000000-00000.arrow", "tokenizer.json", "manifest.json"])
def test_damage_is_noticed_and_mended(name, capsys):
    dataset = prepared(write_jsonl("a.jsonl", sentences(9)))
    file = Path(dataset.path, name)
    content = file.read_bytes()
    file.write_bytes(content[:-300] + bytes(300))
    with pytest.raises(UserError, match="damaged"):
        prepared(dataset.path)
    assert prepared("a.jsonl").identity == dataset.identity and file.read_bytes() == content
    assert f"{name} is damaged" in capsys.readouterr().err


def test_a_newer_format_is_refused_by_name():
    dataset = prepared(write_jsonl("a.jsonl", ["a"]))
    Path(dataset.path, "manifest.json").write_text(json.dumps(dataset.manifest | {"version": 99}))
    with pytest.raises(UserError, match="data set of format version 99"):
        prepared(dataset.path)


def test_shards_on_s3_are_copied_to_a_node_once_and_checked(s3, monkeypatch):
    monkeypatch.setenv("RAYLM_NODE_CACHE", "node")
    dataset = prepared(write_jsonl("a.jsonl", ["one", "two"]), cache_dir=s3("prepared"))
    dataset.fetch()
    assert bytes(dataset.mapped("train", "")[0].tokens[:3].tolist()) == b"one"
    (dataset.place / dataset.shards[0].path).write(b"damaged")
    dataset.fetch()
    Place.of("node").remove()
    with pytest.raises(UserError, match="damaged"):
        dataset.fetch()


@given(size=st.integers(1, 3000), seed=st.integers(0, 99))
def test_a_permutation_visits_each_row_once(size, seed):
    assert sorted(permute(np.arange(size), size, [seed])) == list(range(size))


def test_epochs_differ_and_any_step_is_reached_at_once():
    order = RowOrder([1000], [1], seed=1)
    first, second = np.array(order.rows(0, 2000))[:, 1].reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(1000))
    assert max(abs(np.corrcoef(first, other)[0, 1]) for other in (second, range(1000), np.roll(first, 1))) < 0.1
    assert order.rows(4090, 12) == order.rows(0, 5000)[4090:4102] != RowOrder([1000], [1], seed=2).rows(4090, 12)
    assert len(set(RowOrder([10**12], [1], 0).rows(10**13 + 5, 100))) == 100


def test_a_mixture_keeps_its_weights_closely_and_each_source_its_epochs():
    order = RowOrder([30, 500, 7], [6, 3, 1], seed=0)
    drawn = order.rows(0, 12_000)
    for start in (0, 777, 9_950):
        counts = Counter(source for source, _ in drawn[start : start + 100])
        assert [counts[source] for source in range(3)] == pytest.approx([60, 30, 10], abs=1)
    assert sorted([row for source, row in drawn if source == 1][3000:3500]) == list(range(500))
    assert order.epochs(12_000) == pytest.approx([240, 7.2, 1200 / 7])


shard_lengths = st.lists(st.lists(st.integers(2, 15), min_size=1, max_size=4), min_size=1, max_size=4)


def shards_of(lengths):
    starts = np.cumsum([0, *map(sum, lengths)])
    return [Packed(np.arange(*span), np.cumsum([0, *own])) for span, own in zip(pairwise(starts), lengths, strict=True)]


def listed(rows):
    return [rows[index].tolist() for index in range(len(rows))]


@given(lengths=shard_lengths, seq_len=st.integers(4, 20), stride=st.integers(1, 4))
def test_windows_run_on_across_shards(lengths, seq_len, stride):
    total = sum(map(sum, lengths))
    expected = [list(range(start, start + seq_len + 1)) for start in range(0, total - seq_len, stride)]
    assert listed(rows_of(shards_of(lengths), "windows", seq_len, stride, held_out=False)) == expected
    held_out = listed(rows_of(shards_of(lengths), "windows", seq_len, stride, held_out=True))
    assert [target for row in held_out for target in row[1:]] == list(range(1, total))


@given(lengths=shard_lengths, seq_len=st.integers(4, 20))
def test_pieces_and_documents_lose_no_token_and_mix_no_documents(lengths, seq_len):
    starts = np.cumsum([0, *(length for own in lengths for length in own)]).tolist()
    pieces, whole = (
        listed(rows_of(shards_of(lengths), kind, seq_len, None, False)) for kind in ("pieces", "documents")
    )
    assert [token for row in pieces for token in row] == list(range(starts[-1]))
    assert [target for row in whole for target in row[1:]] == sorted(set(range(starts[-1])) - set(starts))
    assert not any(set(row[1:]) & set(starts) for row in pieces + whole)
    assert all(len(row) - (row[-1] + 1 in starts) <= seq_len - 2 for row in pieces)
    assert all(len(row) == seq_len + 1 or row[-1] + 1 in starts for row in whole)
