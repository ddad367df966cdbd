"""Tables, lists, archives and token files as people really have them, and settings that miss."""

import gzip
import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd
from pyarrow import feather

from raylm.errors import UserError
from raylm.settings import recipe
from tests.support import documents, prepared, shared, small_units, stream, write_jsonl
from tests.test_reading import TEXTS, as_csv, as_jsonl, as_npy, as_tar, as_zip, error_message, read, write
from tests.test_tokenizers import write_word_tokenizer

IDS = {"tokenizer": "none", "vocab_size": 100}
SKIPPED_BYTES = "bytes skipped by data.bad_records"


@pytest.mark.parametrize("delimiter", ["\t", "|", ","])
@pytest.mark.parametrize("bad_records", ["stop", "skip"])
def test_rows_between_bare_quotes_are_never_merged(delimiter, bad_records):
    texts = ['"Wait here.', "A plain row.", 'It ends."', '"All of it"']
    content = f"n{delimiter}text\n" + "".join(f"{number}{delimiter}{text}\n" for number, text in enumerate(texts))
    assert "line 2" in (message := error_message("a.csv", content, bad_records=bad_records))
    assert "data.quoting=false" in message
    assert read("a.csv", content, quoting=False) == texts
    assert len(read("a.csv", content, quoting=True)) == 2


def test_quotes_that_may_be_text_are_counted():
    dataset = prepared(write("a.tsv", 'n\ttext\n1\t"All of it"\n2\t"a\tb"\n'))
    assert documents(dataset) == ["All of it", "a\tb"]
    assert dataset.manifest["counts"] == {"cells that lost needless quotes (data.quoting=false keeps them)": 1}


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_prose_and_code_over_several_lines_raise_no_doubt(delimiter):
    texts = ["Dear Ann\nwell, then", "def f():\n\treturn 1"]
    assert read("a.csv", as_csv(texts, delimiter)) == texts


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ("id,type,message\n1,text,Hello\n2,image,Bye\n", "text"),
        ("id,type,message\na,text,Hello\nb,image,Bye\n", "text"),
        ("id,type,message\r\r\na,text,Hello\r\r\nb,image,Bye\r\r\n", "text"),
        ("kind\ntext\nimage\n", "text"),
        ("1,text,Hello\n2,image,Bye\n", "text"),
        ('"3","A title","Words."\n"1","Another","More."\n', "3"),
        ("a,2,Words\nb,1,More\n", "2"),
    ],
)
def test_a_data_row_is_never_taken_for_the_header(content, field):
    assert "data.header=false" in error_message("a.csv", content, field=field)


@pytest.mark.parametrize("title", ["Review", "Review,,", "REVIEW\n"])
def test_a_title_that_spells_the_field_is_not_taken_for_the_header(title):
    content = f"{title}\nid,review,stars\n1,Good,5\n"
    assert "line 1: this line may be a title" in error_message("a.csv", content, field="review")
    assert len(read("a.csv", content, field="review", header=True)) == 2


@pytest.mark.parametrize("header", ["id,text", '"id","text"'])
def test_tables_that_were_joined_with_their_byte_order_marks(header):
    dataset = prepared(write("a.csv", f"\ufeff{header}\r\n1,a\r\n\ufeff{header}\r\n2,b\r\n"))
    assert documents(dataset) == ["a", "b"]
    assert dataset.manifest["counts"]["repeated headers passed over"] == 1


def test_two_columns_of_one_name_are_refused():
    assert "2 columns are named 'text'" in error_message("a.csv", "text,id,text\na,1,b\n")
    assert "2 columns are named 'q'" in error_message("b.csv", "q,q,text\na,b,c\n", prompt_field="q")
    assert read("c.csv", "id,id,text\n1,2,a\n") == ["a"]
    for name, write_table in (("a.parquet", pq.write_table), ("a.arrow", feather.write_feather)):
        write_table(pa.table([["a"], ["b"]], names=["text", "text"]), name)
        with pytest.raises(UserError, match="2 columns are named 'text'"):
            prepared(name)


def test_headers_that_only_look_like_data():
    assert read("a.csv", ",0,1\n0,a,b\n", field="1") == ["b"]  # pandas numbers the columns like this.
    assert read("b.csv", "2024,text\n5,a\n", header=True) == ["a"]


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        ('"3","A, title","Words."\n"1","Another","More."\n', {"field": 3}, ["Words.", "More."]),
        ('c-1|"So, then, we go|x\nc-2|Yes, now|y\nc-3|No|z\n', {"field": "2", "quoting": False},
         ['"So, then, we go', "Yes, now", "No"]),
        ("one\ntwo, three\n", {}, ["one", "two, three"]),
        ("1,5;a\n2,5;b\n", {"field": "2", "delimiter": ";"}, ["a", "b"]),
    ],
)  # fmt: skip
def test_tables_without_a_header(content, settings, expected):
    assert read("a.csv", content, header=False, **settings) == expected


def test_what_a_table_without_a_header_leaves_open_is_refused():
    assert "data.delimiter" in error_message("a.csv", "1,5;a\n2,5;b\n", header=False, field="2")
    assert "from 1 to 2" in error_message("b.csv", "1,a\n", header=False)
    assert "from 1 to 2" in error_message("b.csv", "1,a\n", header=False, field="3")


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.txt", "a\rb\r", {"separator": "line"}),
        ("a.txt", "a\r\rb\r", {"separator": "blank-line"}),
        ("a.txt", "a\r%\rb\r", {"separator": "%"}),
        ("a.csv", "id,text\r1,a\r2,b", {}),
        ("a.jsonl", '{"text": "a"}\r{"text": "b"}\r', {}),
    ],
)
def test_cr_is_a_line_end(name, content, settings):
    assert read(name, content, **settings) == ["a", "b"]


def test_a_cr_inside_a_quoted_cell_stays():
    assert read("a.csv", 'id,text\n1,"a\rb"\n') == ["a\rb"]


@pytest.mark.parametrize(
    "separator",
    ["lines", "Line", "lien", "newline", "blank_line", "blank lines", "paragraphs", r"\n", r"\n\n", r"\n---\n"],
)
def test_a_near_miss_of_a_separator_is_refused(separator):
    assert f"data.separator={separator} " in error_message("a.txt", "Airlines sell outlines.", separator=separator)


@pytest.mark.parametrize("marker", [r"\newpage", "CHAPTER", "<line>", "THE END"])
def test_a_marker_of_letters_is_no_near_miss(marker):
    assert read("a.txt", f"a\n{marker}\nb", separator=marker) == ["a", "b"]


def test_a_separator_that_never_matched_is_reported_each_time(capsys):
    write("a.txt", "a\nb\n")
    for _ in range(2):
        dataset = prepared("a.txt", separator="<end>")
        assert "Warning: data.separator matched nothing" in capsys.readouterr().err
    assert dataset.manifest["counts"] == {"files that data.separator left in one piece": 1}


@pytest.mark.parametrize(("name", "field"), [("dump.gz", "body"), ("dump.gz", "text"), ("dump.txt.gz", "body")])
def test_json_lines_under_another_name_are_not_stored_as_text(name, field):
    content = gzip.compress(as_jsonl(field=field).encode())
    assert "data.format" in error_message(name, content, field=field)
    assert read(name, content, field=field, format="jsonl") == TEXTS
    assert len(read(name, content, format="text")) == 1


def test_a_missing_field_gets_the_advice_that_fits_the_records():
    assert "data.prompt_field=prompt" in error_message("a.jsonl", '{"prompt": "a", "response": "b"}')
    assert "rwkv7-speech" in error_message("b.jsonl", '{"prompt": "a", "audio": "b.wav"}')


def test_portuguese_text_is_told_from_a_file_of_torch():
    assert read("europarl.pt", "Olá") == ["Olá"]
    for content in (as_zip({"data.pkl": ""}), b"\x80\x02\x8a\nl"):
        assert "cannot read .pt files" in error_message("ids.pt", content)


def test_indented_json_under_the_ending_of_json_lines():
    content = json.dumps(TEXTS, indent=1)
    assert "data.format=json" in error_message("a.jsonl", content)
    assert read("a.jsonl", content, format="json") == TEXTS


def test_a_setting_that_applies_to_no_file_is_named(capsys):
    write_jsonl("a.jsonl", ["a"])
    for option in ({"quoting": False}, {"header": False}, {"delimiter": ";"}, {"subset": "en"}):
        with pytest.raises(UserError, match=f"data.{next(iter(option))} applies to no"):
            prepared("a.jsonl", **option)
    prepared("a.jsonl", separator="line")
    assert "Warning: data.separator applies to no file" in capsys.readouterr().err

    # A mixture's option need only apply to one of the sources that take it.
    mixture = {"records": {"path": write_jsonl("b.jsonl", ["b"], "body")}, "book": {"path": write("c.txt", "c")}}
    prepared(None, mixture=mixture, field="body")
    assert "Warning" not in capsys.readouterr().err


def test_the_advice_for_one_odd_file_spares_the_others():
    write("corpus/a.txt", "café")
    with pytest.raises(UserError, match=r"iconv -f cp1252 -t utf-8 b.txt.*covers every file"):
        prepared(str(Path(write("corpus/b.txt", "café au lait".encode("cp1252"))).parent))


def test_a_field_enters_lists():
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"content": None}, {"content": ["Yes", "No"]}]}
    assert read("a.jsonl", json.dumps(chat), field="messages.content") == ["Hi", "Yes", "No"]
    assert read("b.jsonl", '{"a": [{"ids": [1, 2]}, {"ids": [[3], [4]]}]}', field="a.ids", **IDS) == ["1 2", "3", "4"]
    assert "the fields are 'role'" in error_message("c.jsonl", '{"m": [{"role": "a"}]}', field="m.content")
    assert "no field 'm.content'" in error_message("d.jsonl", '{"m": ["a"]}', field="m.content")
    assert "a dot in data.field" in error_message("e.jsonl", '{"turns": [{"content": "Hi"}]}', field="turns")


def test_zstd_with_a_long_window():
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    content = compressor.compress(as_jsonl().encode()) + compressor.flush()
    with pytest.raises(zstd.ZstdError):  # The default limit is 27.
        zstd.decompress(content)
    assert read("a.jsonl.zst", content) == TEXTS


def test_each_document_of_ids_gets_one_end_id():
    corpus = write_jsonl("a.jsonl", [[4, 7, 99], [5], [99, 1, 99, 2, 99, 99]])
    assert stream(prepared(corpus, **IDS)) == [4, 7, 99, 5, 99, 1, 99, 2, 99]


def llm_c_file(ids):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(ids)
    return header.tobytes() + np.array(ids, "<u2").tobytes()


FLAT_IDS = [5, 6, 99, 7, 8, 9, 99, 1, 2, 3, 4, 99]
TOKEN_FILES = [
    ("a.bin", np.array(FLAT_IDS, "<u2").tobytes(), {}),
    ("a.bin", np.array(FLAT_IDS, "<u4").tobytes(), {"format": "uint32"}),
    ("a.bin", llm_c_file([99, *FLAT_IDS[:-1]]), {}),
    ("a.npy", as_npy(np.array(FLAT_IDS, ">i8")), {}),
    ("a.npy", as_npy(np.array([[5, 6, 99, 99], [7, 8, 9, 99], [1, 2, 3, 4]])), {}),
    ("a.npy", np.array(FLAT_IDS, "<u2").tobytes(), {"format": "uint16"}),
]


@pytest.mark.parametrize(("name", "content", "settings"), TOKEN_FILES, ids=range(len(TOKEN_FILES)))
@pytest.mark.parametrize("path", ["ids/{}", "ids", "ids/*.???"])
def test_flat_token_files(name, content, settings, path):
    write(f"ids/{name}", content)
    with small_units(max(7, len(content) // 8)):
        assert stream(prepared(path.format(name), **IDS, **settings)) == FLAT_IDS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.bin", np.array(FLAT_IDS, "<u4").tobytes(), "data.format=uint32"),
        ("a.bin", b"\1\0\2", "a whole number of token ids"),
        ("a.bin", llm_c_file(FLAT_IDS)[:-2], "the 12 token ids"),
        ("a.bin", np.array([1, 99, 2, 100], "<u2").tobytes(), "token 3: the id 100"),
        ("a.npy", as_npy(np.array(FLAT_IDS))[:-8], "the 12 token ids"),
        ("a.npy", as_npy(np.array([1.5])), "float64"),
        ("a.npy", b"\1\0" * 9, "data.format=uint16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_token_files_that_cannot_be_right(name, content, expected):
    assert expected in error_message(name, content, **IDS)


def test_token_files_take_the_tokenizer_that_made_them():
    content = np.array([1, 2, 3, 2], "<u2").tobytes()
    assert "data.tokenizer=none" in error_message("a.bin", content, tokenizer="bpe")
    dataset = prepared("a.bin", tokenizer=write_word_tokenizer(["?", "aa", "b"]))
    assert documents(dataset) == ["aa b", "b"]
    assert dataset.vocabulary.is_text and dataset.totals("train")["bytes"] > 0


MEMBERS = {"set/b.txt": "two", "./set/a.txt": "one", "set/._a.txt": "junk", "set/c.png": "", "set/d.zip": ""}
ARCHIVES = {"a.zip": as_zip(MEMBERS), "a.tar": as_tar(MEMBERS), "a.tar.gz": gzip.compress(as_tar(MEMBERS))}


@pytest.mark.parametrize("name", ARCHIVES)
@pytest.mark.parametrize("path", ["corpus/{}", "corpus", "corpus/*", "corpus/?{}"])
def test_an_archive_is_read_as_a_folder(name, path):
    write(f"corpus/{name}", ARCHIVES[name])
    path = path.format(name[1:] if "?" in path else name)
    for dataset in (prepared(path), prepared(path)):
        assert documents(dataset) == ["one", "two"]
        assert sorted(map(os.path.basename, dataset.manifest["passed_over"])) == ["._a.txt", "c.png", "d.zip"]
    assert sorted(file.name for file in Path(dataset.path).glob("[!.]*")) == [
        "manifest.json",
        "tokenizer.json",
        "train",
    ]


def test_an_archive_beside_its_own_content_adds_only_what_is_missing():
    write("corpus/a.zip", ARCHIVES["a.zip"])
    write("corpus/set/a.txt", "one")
    assert sorted(documents(prepared("corpus"))) == ["one", "two"]


def test_no_member_of_an_archive_is_written_under_its_name():
    with tarfile.open(write("corpus/a.tar", as_tar({"../../out.txt": "text"})), "a") as archive:
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, str(Path(write("private.txt", "private")).absolute())
        archive.addfile(link)
    dataset = prepared("corpus/a.tar")
    assert documents(dataset) == ["text"]
    assert list(dataset.manifest["passed_over"].values()) == ["a link inside an archive"]
    assert not list(Path("..").rglob("out.txt"))


TAR = as_tar({"a.txt": "one", "b.txt": "two", "c.txt": "three"})  # Each header and each content takes 512 bytes.


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tar", TAR[:1024]),
        ("a.tar", TAR[:1537]),
        ("a.tar", TAR[:1024] + b"x" * 512 + TAR[1536:]),
        ("a.tgz", gzip.compress(TAR)[:-6]),
        ("a.zip", ARCHIVES["a.zip"][:-30]),
        ("a.zip", ARCHIVES["a.zip"][:40] + b"xx" + ARCHIVES["a.zip"][42:]),
    ],
    ids=["between members", "in a member", "bad header", "no checksum", "no directory", "bad member"],
)
def test_a_damaged_archive_is_refused(name, content):
    assert "cut off, damaged" in error_message(name, content, bad_records="skip")


@pytest.mark.parametrize("unit_bytes", [500, 10**6])
@pytest.mark.parametrize("settings", [{}, {"separator": "%"}, {"deduplicate": True}], ids=str)
def test_a_bad_byte_in_a_long_text_costs_one_byte(unit_bytes, settings):
    half = "word " * 400
    with small_units(unit_bytes, block=100):
        dataset = prepared(write("a.txt", half.encode() + b"\xff" + half.encode()), bad_records="skip", **settings)
    assert documents(dataset) == [2 * half]
    assert dataset.manifest["counts"][SKIPPED_BYTES] == 1


def test_skipped_records_are_counted_in_bytes():
    broken = '{"text": "宋'
    dataset = prepared(write("a.jsonl", f'{{"text": "a"}}\n{broken}\n'), bad_records="skip")
    assert dataset.manifest["counts"] == {SKIPPED_BYTES: len(broken.encode()), "records skipped: not valid JSON": 1}


def test_what_a_tokenizer_loses_is_counted_and_shown(cli):
    tokenizer = write_word_tokenizer(["?", "a"])
    settings = [f"data.path={write_jsonl('a.jsonl', ['a', 'Привет'])}", f"data.tokenizer={tokenizer}"]
    result = cli("prepare", *settings, "data.validation_fraction=0", "--json")
    assert "dropped or altered 12 bytes" in result.err
    assert json.loads(result.out)["counts"]["bytes of text that the tokenizer dropped or altered"] == 12
    assert prepared("a.jsonl", tokenizer=tokenizer).lost_fraction("train") == 12 / 13
    assert "slow path" in result.err


@pytest.mark.parametrize("path", ["[2024] notes/*.txt", "[2024] notes/**/*", "[2024] notes"])
def test_brackets_in_a_folders_name(path):
    write("[2024] notes/a.txt", "a")
    assert documents(prepared(recipe.load("gpt-tiny", f"data.path={path}").data.path)) == ["a"]


def test_a_folder_that_cannot_be_listed_is_not_passed_over(monkeypatch):
    write("corpus/open/a.txt", "a")
    write("corpus/closed/b.txt", "b")
    scandir = os.scandir

    def refusing(path):  # Permissions would not stop root.
        if "closed" in str(path):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    for path in ("corpus", "corpus/*/*.txt", "corpus/**/*.txt"):
        with pytest.raises(UserError, match=r"Cannot list .*closed"):
            prepared(path)


@pytest.mark.parametrize(
    ("case", "settings", "count"),
    [
        ("tsv-bare-quotes/merged.tsv", {"quoting": False}, 7),
        ("tsv-bare-quotes/refused.tsv", {"quoting": False}, 3),
        ("headerless-csv/news.csv", {"header": False, "field": "3"}, 4),
        ("field-ignored/comments_2020-01.zst", {"format": "jsonl", "field": "body"}, 100),
        ("lists-in-json/qa.json", {"field": "data.paragraphs.context"}, 2),
        ("lists-in-json/chat.jsonl", {"field": "messages.content"}, 2),
        ("zstd-long-window/long.jsonl.zst", {"field": "body"}, 100),
        ("ids-with-end/ids.jsonl", IDS | {"field": "input_ids"}, 2),
        ("archive-by-glob/*.gz", {}, 1),
        ("archive-by-glob/*.bin", IDS, 1),
        ("split-files/corpus", {}, 200),
    ],
)
def test_the_collected_cases(case, settings, count):
    folder, _, rest = case.partition("/")
    assert len(documents(prepared(f"{shared(f'cases/{folder}')}/{rest}", **settings))) == count
