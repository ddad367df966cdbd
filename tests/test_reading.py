"""Reading files: every document comes out once and unaltered, or an error names the file and the line."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import tarfile
import tempfile
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raylm.data.read import documents as reader
from raylm.data.read import files, listing, records, units
from raylm.data.read.folder_rules import Search
from raylm.data.read.formats import FORMATS, flat_tokens
from raylm.data.read.inputs import Reading, TokenIds
from raylm.errors import UserError
from raylm.storage import Place
from tests.support import documents, prepared, small_units, write_jsonl

# Texts that a careless reader would change: numbers, dates, quotes, delimiters and unusual line breaks.
TEXTS = ["007", "2024-01-02", 'She said "no"; then, yes\tor so', "two\nlines", "a\u2028b\x0cc\x85d", " 宋词 🙂 ", "NaN"]


def as_jsonl(texts=TEXTS, field="text"):
    """The field "id" changes its type from line to line, which a reader that infers a schema would refuse."""
    ids = itertools.cycle([1, "one", None, [1], {"a": 1.5}])
    rows = ({"id": next(ids), field: text} for text in texts)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(texts=TEXTS, delimiter=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(texts)])
    return out.getvalue()


def as_table(kind, column=TEXTS, name="text"):
    """The bytes of a table in several parts. `kind` is "parquet", or "file" or "stream" for Arrow IPC."""
    table = pa.table({"id": range(len(column)), name: column})
    sink = io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=2)
    else:
        new_writer = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
        with new_writer(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return sink.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(name, content, **settings):
    """Write a file, prepare it with these `data` settings, and return its documents."""
    return documents(prepared(write(name, content), **settings))


def error_message(name, content, **settings):
    with pytest.raises(UserError) as error:
        read(name, content, **settings)
    return str(error.value)


def whole_documents(path, unit_bytes, **settings):
    """Read a path unit by unit without preparing it, and join the pieces of each document."""
    reading = Reading(in_pieces=True, **settings)
    found = files.find_files(path, Search("data.path", cache=Place.of("cache")))
    texts = []
    pieces = []
    for spans, size in units.cut(found.files, reading, unit_bytes):
        unit = units.Unit(name="", source="", split="train", reading=reading, spans=spans, size=size)
        for document in reader.read(unit, Counter()):
            pieces.append(document.content)
            if document.ends:
                texts.append("".join(pieces) if isinstance(pieces[0], str) else np.concatenate(pieces).tolist())
                pieces = []
    assert not pieces
    return texts


def read_in_small_units(name, content, unit_bytes, block_bytes, **settings):
    # Hypothesis runs many examples in one test, so each needs a folder of its own.
    with tempfile.TemporaryDirectory() as folder, small_units(unit_bytes, block_bytes):
        return whole_documents(write(f"{folder}/{name}", content), unit_bytes, **settings)


# Each of these files holds `TEXTS`.
SAMPLES = {
    "a.jsonl": as_jsonl(),
    "a.ndjson": as_jsonl().replace("\n", "\n \n\n").rstrip(),
    "UPPER.JSONL": as_jsonl(field="Text"),
    "lines.json": as_jsonl(),
    "array.json": json.dumps([{"text": text, "n": float("nan")} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "objects.json": "\n".join(json.dumps({"text": text}, indent=1) for text in TEXTS),
    "a.csv": as_csv(),
    "a.tsv": as_csv(delimiter="\t"),
    "semicolons.csv": "sep=;\n" + as_csv(delimiter=";", header=("ID", " TEXT ")),
    "titled.csv": "My corpus, 2024\n\n,\n" + as_csv() + ",\n\n",
    "données 数据/[1] a.csv": as_csv(),
}
ENCODERS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
}
COMPRESSORS = {
    # The first two write two streams one after the other, as parallel compressors do.
    ".gz": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    ".ZST": lambda data: pa.compress(data[:9], "zstd", True) + pa.compress(data[9:], "zstd", True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


@pytest.mark.parametrize("saved_as", ENCODERS)
@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_in_each_encoding(name, saved_as):
    assert read(name, ENCODERS[saved_as](SAMPLES[name])) == TEXTS


def test_no_ending_belongs_to_two_formats():
    endings = [ending for file_format in FORMATS.values() for ending in file_format.endings]
    assert len(endings) == len(set(endings))


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_each_compression_whole_and_cut_off(ending):
    contents = {"a.jsonl": as_jsonl().encode(), "a.csv": as_csv().encode(), "a.pq": as_table("parquet")}
    for name, content in contents.items():
        assert read(name + ending, COMPRESSORS[ending](content)) == TEXTS
    assert "cut off" in error_message("cut.jsonl" + ending, COMPRESSORS[ending](as_jsonl().encode())[:-12])


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
@pytest.mark.parametrize("dtype", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())])
def test_parquet_and_arrow_with_each_string_type(kind, dtype):
    name = "a.parquet" if kind == "parquet" else "a.arrow"
    assert read(name, as_table(kind, pa.array([*TEXTS, None], dtype), "TEXT")) == TEXTS
    assert "not a whole" in error_message("cut-" + name, as_table(kind)[:200])


@pytest.mark.parametrize("saved_as", ENCODERS)
@pytest.mark.parametrize(
    ("separator", "expected"),
    [
        (None, ["one\ntwo\n\n \n three\n<|endoftext|>\nfour\u2028\n"]),
        ("line", ["one", "two", " three", "<|endoftext|>", "four\u2028"]),
        ("blank-line", ["one\ntwo", " three\n<|endoftext|>\nfour\u2028"]),
        ("<|endoftext|>", ["one\ntwo\n\n \n three", "four\u2028"]),
    ],
)
def test_text_and_its_separators(saved_as, separator, expected):
    content = ENCODERS[saved_as]("one\ntwo\n\n \n three\n<|endoftext|>\nfour\u2028\n")
    assert read("a.md", content, separator=separator) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('[{"text": "a", "score": -Infinity}, {"text": "b", "score": 1e400}]', ["a", "b"]),
        ('["a\tb", "c\nd"]', ["a\tb", "c\nd"]),
        ('["a", "b",]', ["a", "b"]),
        ('\ufeff["a"]\n\ufeff["b"]', ["a", "b"]),
    ],
    ids=["not finite", "unescaped control characters", "trailing comma", "joined with cat"],
)
def test_json_that_a_strict_parser_would_refuse(content, expected):
    assert read("a.json", content) == expected


def test_one_column_keeps_its_commas():
    assert read("a.csv", 'text\nyes, and no\n"quoted, too"\n') == ["yes, and no", "quoted, too"]


def test_nested_fields():
    assert read("a.jsonl", '{"meta": {"body": "x"}}', field="meta.body") == ["x"]
    assert read("a.parquet", as_table("parquet", [{"body": "y"}], "meta"), field="meta.body") == ["y"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json"])
def test_a_line_of_50_mb(name):
    texts = ["short", "word " * 10_000_000, "last"]
    if name == "a.csv":
        content = "\n".join(["text", *texts])
    else:
        content = as_jsonl(texts) if name == "a.jsonl" else json.dumps(texts)
    assert whole_documents(write(name, content), units.UNIT_BYTES) == texts


def test_folders_globs_and_lists(capsys):
    for name in ("b/2.txt", "b/deep/1.TXT", "a.md", "_c.txt", "key=value/3.txt", ".git/x.txt", "b/photo.png", "b/x.py"):
        write(f"corpus/{name}", name)
    os.symlink(Path("corpus").absolute(), "corpus/b/circle")
    dataset = prepared("corpus")
    assert documents(dataset) == ["_c.txt", "a.md", "b/2.txt", "b/deep/1.TXT", "key=value/3.txt"]
    assert sorted(map(os.path.basename, dataset.manifest["passed_over"])) == ["photo.png", "x.py", "x.txt"]
    assert "photo.png (unknown ending)" in capsys.readouterr().err
    os.unlink("corpus/b/circle")
    assert documents(prepared("corpus/**/*.py")) == ["b/x.py"]
    assert documents(prepared("corpus/b/*")) == ["b/2.txt", "b/deep/1.TXT"]
    assert documents(prepared(["corpus/b/2.txt", "corpus/a.md", "corpus/b"])) == ["b/2.txt", "a.md", "b/deep/1.TXT"]
    with pytest.raises(UserError, match="matches no file"):
        prepared("corpus/*.csv")


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("bucket/*.txt", "bucket/a.txt", True),
        ("bucket/*.txt", "bucket/deep/a.txt", False),
        ("bucket/**/*.txt", "bucket/a.txt", True),
        ("bucket/**/*.txt", "bucket/deep/er/a.txt", True),
        ("bucket/part-?", "bucket/part-1/deep/a.txt", True),
        ("bucket/a**.txt", "bucket/ab.txt", True),
        ("bucket/a**.txt", "bucket/a/b.txt", False),
        ("bucket/a[!_]*.txt", "bucket/ab.txt", True),
        ("bucket/a[!_]*.txt", "bucket/a/b.txt", False),
    ],
)
def test_a_remote_glob_matches_as_a_local_one_does(pattern, path, expected):
    write(path, "text")
    assert bool(listing.glob_files(pattern)) == expected
    assert bool(listing.glob_regex(pattern).match(path)) == expected


def test_the_current_folder_as_a_corpus_leaves_out_the_cache_and_held_out_files():
    write_jsonl("train.jsonl", ["trained"])
    write_jsonl("held.jsonl", ["held"])
    write("README.md", "about")
    first = prepared(".", validation_path="held.jsonl")
    again = prepared(".", validation_path="held.jsonl")  # By now the folder holds the cache too.
    assert documents(first) == ["trained"]
    assert again.path == first.path


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Le café où nous étions était très agréable, même en été. " * 5),
        ("gb18030", "明月几时有，把酒问青天。不知天上宫阙，今夕是何年。我欲乘风归去，又恐琼楼玉宇。" * 5),
        ("utf-16-le", "Plain words without a mark. " * 5),
    ],
)
def test_another_encoding_is_refused_until_the_setting_names_it(encoding, text):
    message = error_message("a.txt", text.encode(encoding))
    assert "a.txt" in message
    assert "offset" in message
    assert f"data.encoding={encoding}" in message
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]


@pytest.mark.parametrize(
    ("encoding", "damage"),
    [("utf-8", b"\xff"), ("utf-16-le", b"\x00\xdc"), ("utf-32-le", b"\x00\x00\x11\x00"), ("gb18030", b"\xff")],
)
def test_skipping_drops_only_the_lines_with_undecodable_bytes(encoding, damage):
    sound = "a real \ufffd stays"
    content = f"{sound}\nbad".encode(encoding) + damage + f"line\n{sound}\ncut off 宋".encode(encoding)[:-1]
    assert read("a.txt", content, encoding=encoding, separator="line", bad_records="skip") == [sound, sound]


# Each of these files holds "a", one bad record and "c".
BAD_RECORDS = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}', "line 3: this is not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"body": 1, "id": 2}\n{"text": "c"}',
     "line 2: there is no field 'text'; the fields are 'body', 'id'"),
    ("a.jsonl", '{"text": "a"}\n{"text": 7}\n{"text": "c"}', "line 2: the document is 7"),
    ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n{"text": "c"}', "line 2: the text holds broken"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "\xff"}\n{"text": "c"}', "line 2: the bytes at offset 24"),
    ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000 + '\n{"text": "c"}', "line 2: the JSON is nested deeper"),
    ("a.json", '[\n"a",\n{"id": 1},\n"c"]', "line 3: there is no field"),
    ("a.json", '[\n"a",\n"\\ud800",\n"c"]', "line 3: the text holds broken"),
    ("a.csv", "id,text\n1,a\n2,b,oops\n3,c", "line 3: the row has 3 cells and the header 2"),
    ("a.csv", 'id,text\n1,a\n2,"b" oops\n3,c', "line 3: the row is badly quoted"),
    ("a.parquet", as_table("parquet", [b"a", b"\xff", b"c"]), "row 2: the text holds broken"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "content", "expected"), BAD_RECORDS, ids=[case[2] for case in BAD_RECORDS])
@pytest.mark.parametrize("unit_bytes", [1000, 9])
def test_a_bad_record_stops_the_job_or_is_counted(name, content, expected, unit_bytes):
    # The deeply nested line is so long that units of 9 bytes would number over ten thousand.
    with small_units(max(unit_bytes, len(content) // 1000)):
        assert f"{name}, {expected}" in error_message(name, content)
        dataset = prepared(name, bad_records="skip")
    assert documents(dataset) == ["a", "c"]
    (bytes_key, skipped_bytes), (records_key, skipped_records) = dataset.manifest["counts"].items()
    assert (bytes_key, skipped_records) == ("bytes skipped by data.bad_records", 1)
    assert records_key.startswith("records skipped")
    assert 0 < skipped_bytes < len(content)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", '["a",\n"b"', "line 2: the JSON array lacks"),
        ("a.json", '["a",\n{"text": oops}]', "line 2: this is not valid JSON"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: a quote opens here"),
        ("a.csv", "Title\nid;body\n1;a\n", "the fields are 'id', 'body'"),
        ("a.parquet", as_table("parquet", name="body"), "the fields are 'id', 'body'"),
        ("a.zip", "PK", "is cut off, damaged"),
        ("a.pdf", "%PDF", "cannot read .pdf"),
        ("a.txt", "x" * 3000, "longer than the limit of 1,000"),
        ("a.jsonl", "x" * 3000, "longer than the limit of 1,000"),
        ("a.json", '["' + "x" * 9000, "longer than the limit of 1,000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_damage_that_cannot_be_skipped(name, content, expected, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    with small_units(10_000, block=100):
        assert expected in error_message(name, content, bad_records="skip")


def test_token_ids():
    ids = {"tokenizer": "none", "vocab_size": 10}
    assert read("a.parquet", as_table("parquet", [[1, 8], [], [0]]), **ids) == ["1 8", "0"]
    assert read("a.csv", 'text\n"[1, 8]"\n0', **ids) == ["1 8", "0"]
    assert "row 3: the id 10 is not in 0…9" in error_message("b.pq", as_table("parquet", [[1], [2], [3, 10]]), **ids)
    assert "line 1: the id -1" in error_message("a.jsonl", '{"text": [-1]}', **ids)
    assert "whole numbers" in error_message("b.jsonl", '{"text": [1.5]}', **ids)
    assert "data.tokenizer=none" in error_message("c.jsonl", '{"text": [1]}')


unit_sizes = st.integers(1, 60)
block_sizes = st.integers(4, 40)  # The first block must hold the longest byte-order mark.
fragments = st.sampled_from(
    ["a", "é", "宋", "🙂", " ", "\n", "\n", "\r\n", "\r", "\t", "-", "--", "<e>", "<", '"', ",", "\u2028"]
)
raw_texts = st.lists(fragments, max_size=60).map("".join)
document_lists = st.lists(raw_texts.map(lambda text: "x" + text.replace("\r", "")), min_size=1, max_size=6)


def split_in_memory(text, separator):
    """The reference for a text file: the documents that `str.split` finds in the whole text."""
    text = text.replace("\r\n", "\n")
    if separator is None:
        return [text]
    if separator in ("line", "blank-line"):
        text = text.replace("\r", "\n")
    if separator == "blank-line":
        lines = [line if line.strip() else "" for line in text.split("\n")]
        parts = "\n".join(lines).split("\n\n")
    else:
        parts = text.split("\n" if separator == "line" else separator)
    return [part.strip("\r\n") for part in parts if part.strip()]


@pytest.mark.parametrize("separator", [None, "line", "blank-line", "<e>", "--"])
@given(text=raw_texts, unit_bytes=unit_sizes, block_bytes=block_sizes, mark=st.sampled_from(["", "\ufeff"]))
def test_any_unit_boundaries_give_the_same_texts(separator, text, unit_bytes, block_bytes, mark):
    found = read_in_small_units("a.txt", f"{mark}x{text}", unit_bytes, block_bytes, separator=separator)
    assert found == split_in_memory(f"x{text}", separator)


def test_s3_files_folders_and_globs(s3):
    (Place.of(s3("corpus/deep")) / "b.parquet").write(as_table("parquet"))
    (Place.of(s3("corpus")) / "a b.jsonl").write(as_jsonl().encode())
    (Place.of(s3("corpus")) / "c.csv.gz").write(gzip.compress(as_csv().encode()))
    with small_units(100):
        assert documents(prepared(s3("corpus"))) == TEXTS * 3
    assert documents(prepared(s3("corpus/**/*.parquet"))) == documents(prepared(s3("corpus/a b.jsonl"))) == TEXTS
    with pytest.raises(UserError, match="does not exist"):
        prepared(s3("corpus/missing.txt"))


def as_bare_tsv(texts):
    return "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))


def as_zip(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def as_tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def as_text_files(texts):
    return {f"books/{number:02}.txt": text for number, text in enumerate(texts)}


def as_npy(array):
    sink = io.BytesIO()
    np.save(sink, array)
    return sink.getvalue()


# Each form is a file's name, a function from texts to its content, and the settings that it needs.
FORMS = [
    ("a.jsonl", as_jsonl, {}),
    ("a.json", json.dumps, {}),
    ("a.csv", as_csv, {"quoting": True}),
    ("a.tsv", partial(as_csv, delimiter="\t"), {"quoting": True}),
    ("a.parquet", partial(as_table, "parquet"), {}),
    ("a.arrow", partial(as_table, "stream"), {}),
    ("headless.csv", lambda texts: as_csv(texts).partition("\n")[2], {"header": False, "field": "2", "quoting": True}),
    ("nested.json", lambda texts: json.dumps({"a": [{"b": [{"c": text}]} for text in texts]}), {"field": "a.b.c"}),
    ("lists.parquet", lambda texts: as_table("parquet", [[{"c": text} for text in texts]], "a"), {"field": "a.c"}),
    ("a.jsonl.zst", lambda texts: pa.compress(as_jsonl(texts).encode(), "zstd", True), {}),
    ("no-ending.gz", lambda texts: gzip.compress(as_jsonl(texts).encode()), {"format": "jsonl"}),
    ("a.zip", lambda texts: as_zip({"a.jsonl": as_jsonl(texts)}), {}),
    ("a.tgz", lambda texts: gzip.compress(as_tar(as_text_files(texts))), {}),
    ("table.tar", lambda texts: as_tar({"a.parquet": as_table("parquet", texts)}), {}),
]


def prepare_in_small_units(name, content, unit_bytes, block_bytes, **settings):
    with tempfile.TemporaryDirectory() as folder, small_units(unit_bytes, block_bytes):
        return documents(prepared(write(f"{folder}/{name}", content), cache_dir=f"{folder}/cache", **settings))


@pytest.mark.parametrize(("name", "writer", "options"), FORMS, ids=[form[0] for form in FORMS])
@settings(max_examples=12)
@given(texts=document_lists, unit_bytes=st.integers(20, 200), block_bytes=block_sizes)
def test_any_texts_in_any_form_come_back_the_same(name, writer, options, texts, unit_bytes, block_bytes):
    assert prepare_in_small_units(name, writer(texts), unit_bytes, block_bytes, **options) == texts


@pytest.mark.parametrize(("name", "writer", "options"), FORMS[:5], ids=[form[0] for form in FORMS[:5]])
@given(texts=document_lists, unit_bytes=unit_sizes, block_bytes=block_sizes)
def test_any_unit_boundaries_give_the_same_records(name, writer, options, texts, unit_bytes, block_bytes):
    assert read_in_small_units(name, writer(texts), unit_bytes, block_bytes, **options) == texts


cells = st.lists(st.sampled_from(["a", " ", '"', '"', ",", "7"]), min_size=1, max_size=6).map("".join).filter(str.strip)


@settings(max_examples=300)
@given(texts=st.lists(cells, min_size=1, max_size=6))
def test_a_table_without_quoting_is_read_right_or_refused_but_never_merged(texts):
    assert read_in_small_units("a.tsv", as_bare_tsv(texts), 1000, 1000, quoting=False) == texts
    try:
        found = read_in_small_units("a.tsv", as_bare_tsv(texts), 1000, 1000)
    except UserError as error:
        assert "data.quoting=false" in str(error)
    else:
        assert not any("\t" in text or "\n" in text for text in found)


@pytest.mark.parametrize("ending", [".bin", ".npy", ".bin.gz"])
@given(
    rows=st.lists(st.lists(st.integers(1, 8), max_size=12), min_size=1, max_size=6),
    unit_bytes=unit_sizes,
    block_bytes=block_sizes,
    piece_tokens=st.integers(1, 20),
)
def test_any_unit_boundaries_give_the_same_token_ids(ending, rows, unit_bytes, block_bytes, piece_tokens):
    ids = np.array([token for row in rows for token in [*row, 9]][:-1], "<u2")
    content = {".bin": ids.tobytes(), ".npy": as_npy(ids), ".bin.gz": gzip.compress(ids.tobytes())}[ending]
    with patch.object(flat_tokens, "PIECE_TOKENS", piece_tokens):
        found = read_in_small_units(f"a{ending}", content, unit_bytes, block_bytes, token_ids=TokenIds(10, 9))
    assert found == [row for row in rows if row]
