"""Files as people keep them give every document once and unaltered, or a message with the place."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raylm.data.read import documents as reader
from raylm.data.read import files, records, units
from raylm.errors import UserError
from raylm.storage import Place
from tests.support import documents, prepared, small_units, write_jsonl

TEXTS = ["007", "2024-01-02", 'She said "no"; then, yes\tor so', "two\nlines", "a\u2028b\x0cc\x85d", " 宋词 🙂 ", "NaN"]


def as_jsonl(texts=TEXTS, field="text"):
    others = [1, "one", None, [1], {"a": 1.5}]
    rows = ({"id": others[n % 5], field: text} for n, text in enumerate(texts))
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(texts=TEXTS, delimiter=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(texts)])
    return out.getvalue()


def as_table(kind, column=TEXTS, name="text"):
    table, sink = pa.table({"id": range(len(column)), name: column}), io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=2)
    else:
        with (pa.ipc.new_file if kind == "file" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return sink.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(name, content, **settings):
    return documents(prepared(write(name, content), **settings))


def refusal(name, content, **settings):
    with pytest.raises(UserError) as error:
        read(name, content, **settings)
    return str(error.value)


FORMS = {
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
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
}
PACKED = {
    ".gz": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    ".ZST": lambda data: pa.compress(data[:9], "zstd", True) + pa.compress(data[9:], "zstd", True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FORMS)
def test_each_form_however_it_was_saved(name, saved):
    assert read(name, SAVED[saved](FORMS[name])) == TEXTS


@pytest.mark.parametrize("ending", PACKED)
def test_each_compression_whole_and_cut_off(ending):
    for name, content in (
        ("a.jsonl", as_jsonl().encode()),
        ("a.csv", as_csv().encode()),
        ("a.pq", as_table("parquet")),
    ):
        assert read(name + ending, PACKED[ending](content)) == TEXTS
    assert "cut off" in refusal("cut.jsonl" + ending, PACKED[ending](as_jsonl().encode())[:-12])


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
@pytest.mark.parametrize("type", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())])
def test_tables(kind, type):
    name = "a.parquet" if kind == "parquet" else "a.arrow"
    assert read(name, as_table(kind, pa.array([*TEXTS, None], type), "TEXT")) == TEXTS
    assert "not a whole" in refusal("cut-" + name, as_table(kind)[:200])


def test_folders_saved_by_hugging_face_datasets():
    from datasets import Dataset, DatasetDict

    splits = DatasetDict(train=Dataset.from_dict({"text": TEXTS}), test=Dataset.from_dict({"text": ["held"]}))
    splits.save_to_disk("saved", num_shards={"train": 2, "test": 1})
    write("saved/train/cache-0123.arrow", as_table("stream"))
    assert documents(prepared("saved/train")) == documents(prepared("saved")) == TEXTS
    assert documents(prepared("saved"), "test") == ["held"]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("separator", "expected"),
    [
        (None, ["one\ntwo\n\n \n three\n<|endoftext|>\nfour\u2028\n"]),
        ("line", ["one", "two", " three", "<|endoftext|>", "four\u2028"]),
        ("blank-line", ["one\ntwo", " three\n<|endoftext|>\nfour\u2028"]),
        ("<|endoftext|>", ["one\ntwo\n\n \n three", "four\u2028"]),
    ],
)
def test_text_and_its_separators(saved, separator, expected):
    assert (
        read("a.md", SAVED[saved]("one\ntwo\n\n \n three\n<|endoftext|>\nfour\u2028\n"), separator=separator)
        == expected
    )


def test_one_column_keeps_its_commas():
    assert read("a.csv", 'text\nyes, and no\n"quoted, too"\n') == ["yes, and no", "quoted, too"]


def test_nested_fields():
    assert read("a.jsonl", '{"meta": {"body": "x"}}', field="meta.body") == ["x"]
    assert read("a.parquet", as_table("parquet", [{"body": "y"}], "meta"), field="meta.body") == ["y"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json"])
def test_a_line_of_50_mb(name):
    texts = ["short", "word " * 10_000_000, "last"]
    content = {"a.jsonl": as_jsonl, "a.csv": lambda _: "text\n" + "\n".join(texts), "a.json": json.dumps}[name](texts)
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


def test_the_current_folder_as_a_corpus_leaves_out_what_is_not_one():
    write_jsonl("train.jsonl", ["trained"])
    write_jsonl("held.jsonl", ["held"])
    write("README.md", "about")
    first, again = (prepared(".", validation_path="held.jsonl") for _ in range(2))
    assert documents(first) == ["trained"] and again.path == first.path


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Le café où nous étions était très agréable, même en été. " * 5),
        ("gb18030", "明月几时有，把酒问青天。不知天上宫阙，今夕是何年。我欲乘风归去，又恐琼楼玉宇。" * 5),
        ("utf-16-le", "Plain words without a mark. " * 5),
    ],
)
def test_another_encoding_is_named_and_then_works(encoding, text):
    message = refusal("a.txt", text.encode(encoding))
    assert "a.txt" in message and "offset" in message and f"data.encoding={encoding}" in message
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]


BAD = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}', "line 3: this is not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"body": 1, "id": 2}\n{"text": "c"}',
     "line 2: there is no field 'text'; the fields are 'body', 'id'"),
    ("a.jsonl", '{"text": "a"}\n{"text": 7}\n{"text": "c"}', "line 2: the document is 7"),
    ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n{"text": "c"}', "line 2: the text holds broken"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "\xff"}\n{"text": "c"}', "line 2: the bytes at offset 24"),
    ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000 + '\n{"text": "c"}', "line 2: the JSON is nested deeper"),
    ("a.json", '[\n"a",\n{"id": 1},\n"c"]', "line 3: there is no field"),
    ("a.csv", "id,text\n1,a\n2,b,oops\n3,c", "line 3: the row has 3 cells and the header 2"),
    ("a.csv", 'id,text\n1,a\n2,"b" oops\n3,c', "line 3: the row is badly quoted"),
    ("a.parquet", as_table("parquet", [b"a", b"\xff", b"c"]), "row 2: the text holds broken"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "content", "expected"), BAD, ids=[case[2] for case in BAD])
@pytest.mark.parametrize("unit_bytes", [1000, 9])
def test_a_bad_record_stops_the_job_or_is_counted(name, content, expected, unit_bytes):
    with small_units(unit_bytes):
        assert f"{name}, {expected}" in refusal(name, content)
        dataset = prepared(name, bad_records="skip")
    assert documents(dataset) == ["a", "c"] and list(dataset.manifest["counts"].values()) == [1]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", '["a",\n"b"', "line 2: the JSON array lacks"),
        ("a.json", '["a",\n{"text": oops}]', "line 2: this is not valid JSON"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: a quote opens here"),
        ("a.csv", "Title\nid;body\n1;a\n", "the fields are 'id', 'body'"),
        ("a.parquet", as_table("parquet", name="body"), "the fields are 'id', 'body'"),
        ("a.zip", "PK", "cannot read .zip"),
        ("a.txt", "x" * 3000, "longer than the limit of 1,000"),
        ("a.jsonl", "x" * 3000, "longer than the limit of 1,000"),
        ("a.json", '["' + "x" * 9000, "longer than the limit of 1,000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_skipped(name, content, expected, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    with small_units(10_000, block=100):
        assert expected in refusal(name, content, bad_records="skip")


def test_ready_ids():
    ids = {"tokenizer": "none", "vocab_size": 10}
    assert read("a.parquet", as_table("parquet", [[1, 8], [], [0]]), **ids) == ["1 8", "0"]
    assert read("a.csv", 'text\n"[1, 8]"\n0', **ids) == ["1 8", "0"]
    assert "row 3: the id 9 is not in 0…8" in refusal("b.parquet", as_table("parquet", [[1], [2], [3, 9]]), **ids)
    assert "line 1: the id -1" in refusal("a.jsonl", '{"text": [-1]}', **ids)
    assert "whole numbers" in refusal("b.jsonl", '{"text": [1.5]}', **ids)
    assert "data.tokenizer=none" in refusal("c.jsonl", '{"text": [1]}')


def whole_documents(path, size, **reading):
    reading, found, pieces = units.Reading(in_pieces=True, **reading), [], []
    for spans, _ in units.cut(files.find_files(path, "data.path", Place.of("cache")).files, reading, size):
        for document in reader.read(units.Unit("", "", "train", reading, spans, 0), Counter()):
            pieces.append(document.content)
            if document.ends:
                found, pieces = [*found, "".join(pieces)], []
    assert not pieces
    return found


def in_any_units(name, content, size, block, **reading):
    with tempfile.TemporaryDirectory() as folder, small_units(size, block):
        return whole_documents(write(f"{folder}/{name}", content), size, **reading)


sizes, blocks = st.integers(1, 60), st.integers(4, 40)
fragments = st.sampled_from(
    ["a", "é", "宋", "🙂", " ", "\n", "\n", "\r\n", "\r", "\t", "-", "--", "<e>", "<", '"', ",", "\u2028"]
)
raw_texts = st.lists(fragments, max_size=60).map("".join)
some_documents = st.lists(raw_texts.map(lambda text: "x" + text.replace("\r", "")), min_size=1, max_size=6)


@pytest.mark.parametrize("separator", [None, "line", "blank-line", "<e>", "--"])
@given(text=raw_texts, size=sizes, block=blocks, mark=st.sampled_from(["", "\ufeff"]))
def test_any_unit_boundaries_give_the_same_texts(separator, text, size, block, mark):
    clean = "x" + text.replace("\r\n", "\n")
    if separator == "blank-line":
        parts = "\n".join(line if line.strip() else "" for line in clean.split("\n")).split("\n\n")
    else:
        parts = clean.split("\n" if separator == "line" else separator or "\0")
    expected = [part.strip("\n") for part in parts if part.strip()] if separator else [clean]
    assert in_any_units("a.txt", f"{mark}x{text}", size, block, separator=separator) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
@given(texts=some_documents, size=sizes, block=blocks)
def test_any_unit_boundaries_give_the_same_records(name, texts, size, block):
    writers = {"a.jsonl": as_jsonl, "a.json": json.dumps, "a.csv": as_csv}
    content = writers[name](texts) if name in writers else as_table("parquet", texts)
    assert in_any_units(name, content, size, block) == texts


def test_s3_files_folders_and_globs(s3):
    (Place.of(s3("corpus/deep")) / "b.parquet").write(as_table("parquet"))
    (Place.of(s3("corpus")) / "a b.jsonl").write(as_jsonl().encode())
    (Place.of(s3("corpus")) / "c.csv.gz").write(gzip.compress(as_csv().encode()))
    with small_units(100):
        assert documents(prepared(s3("corpus"))) == TEXTS * 3
    assert documents(prepared(s3("corpus/**/*.parquet"))) == documents(prepared(s3("corpus/a b.jsonl"))) == TEXTS
    with pytest.raises(UserError, match="does not exist"):
        prepared(s3("corpus/missing.txt"))
