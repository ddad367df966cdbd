"""Folders that other tools wrote. Where the tool is at hand, what it reads back is the oracle."""

import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import yaml

from raylm.errors import UserError
from raylm.storage import Place
from tests.support import documents, prepared, write_jsonl
from tests.test_reading import as_csv, as_jsonl, as_table, as_tar, as_zip, write

SPLITS = ("train", "validation", "test")
CONTENT = {".jsonl": as_jsonl, ".csv": as_csv, ".txt": lambda texts: texts[0]}


def write_folder(*paths):
    """Write files whose one document is their own path."""
    for path in paths:
        content = CONTENT.get(Path(path).suffix, lambda texts: as_table("parquet", texts))([path])
        write(f"corpus/{path}", content)
    return "corpus"


def write_card(*configs):
    write("corpus/README.md", f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# A corpus\n")


def by_split(dataset):
    return {split: sorted(documents(dataset, split)) for split in SPLITS if dataset.shards_of(split)}


def by_datasets(folder, subset=None):
    loaded = datasets.load_dataset(str(Path(folder).absolute()), subset, streaming=True, cache_dir="hf")
    return {split: sorted(row["text"] for row in rows) for split, rows in loaded.items() if split in SPLITS}


LAYOUTS = {
    "shards": ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet",
               "data/validation-00000-of-00001.parquet", "data/test-00000-of-00001-9a.parquet",
               "data/unsupervised-00000-of-00001.parquet", "extra.parquet"],
    "files": ["train.csv", "test.csv", "sample_submission.csv"],
    "other words": ["c4-training.0.jsonl", "c4-training.1.jsonl", "c4-dev.jsonl", "my_eval_2.jsonl"],
    "folders": ["train/a.jsonl", "train/test-run.jsonl", "val/a.jsonl", "en/test_set/b.jsonl"],
    "text": ["wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"],
    "text in folders": ["train/pos/1.txt", "train/neg/2.txt", "test/pos/3.txt"],
    "no keywords": ["contest.jsonl", "devices.jsonl", "__pycache__/a.jsonl"],
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_are_those_of_datasets(layout, capsys):
    folder = write_folder(*LAYOUTS[layout])
    expected = by_datasets(folder)
    for path in (folder, folder, f"{folder}/*"):  # The second comes from the cache.
        assert by_split(prepared(path)) == expected
        assert ("for test" in capsys.readouterr().err) == ("test" in expected)

    members = {f"top/{path}": Path(folder, path).read_bytes() for path in LAYOUTS[layout]}
    assert by_split(prepared(write("a.zip", as_zip(members)))) == expected


def test_a_zip_from_powershell_keeps_its_splits():
    members = {"set\\train\\": "", "set\\train\\a.jsonl": as_jsonl(["a"]), "set\\test\\b.jsonl": as_jsonl(["b"])}
    dataset = prepared(write("a.zip", as_zip(members)))
    assert by_split(dataset) == {"train": ["a"], "test": ["b"]} and not dataset.manifest["passed_over"]


def test_a_tar_from_macos_keeps_its_card():
    card = "---\nconfigs:\n- {config_name: default, data_files: all/*}\n---\n"
    members = {"._set": "", "set/README.md": card, "set/all/a.jsonl": as_jsonl(["a"]), "set/sample.jsonl": '"a"'}
    assert by_split(prepared(write("a.tar", as_tar(members)))) == {"train": ["a"]}


def test_splits_in_an_object_store(s3):
    write_folder("train.csv", "test.csv")
    for name in ("train.csv", "test.csv"):
        Place.of(f"corpus/{name}").copy_to(Place.of(s3("splits")) / name)
    assert by_split(prepared(s3("splits"))) == {"train": ["train.csv"], "test": ["test.csv"]}


@pytest.mark.parametrize(
    "paths",
    [
        ["the-acid-test.txt", "emma.txt"],
        ["the-acid-test.txt", "night-train.txt"],
        ["train_test_split/a.jsonl", "b.jsonl"],
        ["test/a.jsonl", "test/b.jsonl"],
    ],
    ids=lambda paths: paths[1],
)
def test_names_that_mean_no_split(paths):
    assert by_split(prepared(write_folder(*paths))) == {"train": sorted(paths)}


@pytest.mark.parametrize("names", [["README.md", "a.txt"], ["_a.txt", "b.txt"]])
def test_what_raylm_and_editors_write_into_a_corpus_does_not_change_it(names):
    for name in names:
        write(name, name)
    first = prepared(".")  # This leaves JSON and Arrow files in cache/.
    for path in (".vscode/settings.json", "runs/a/comparison.json", "runs/a/attempt.json", "runs/a/results.csv"):
        write(path, "{}")
    again = prepared(".")
    assert documents(again) == names and again.path == first.path


def test_source_code_has_no_splits():
    for name in ("train.py", "test.py", "model.py"):
        write(f"src/{name}", name)
    assert documents(prepared("src/*.py")) == ["model.py", "test.py", "train.py"]


def test_an_ambiguous_folder_is_refused_with_the_choices():
    folder = write_folder("news.jsonl", "test.jsonl")
    with pytest.raises(UserError, match=r"test.jsonl is held out.*data.test_path.*data.find_splits=false"):
        prepared(folder)
    assert by_split(prepared(folder, test_path="corpus/test.jsonl")) == {
        "train": ["news.jsonl"],
        "test": ["test.jsonl"],
    }
    assert by_split(prepared(folder, find_splits=False)) == {"train": ["news.jsonl", "test.jsonl"]}


def test_several_training_splits_are_refused():
    folder = write_folder(*(f"data/{name}-00000-of-00001.parquet" for name in ("train_sft", "train_gen", "test_sft")))
    with pytest.raises(UserError, match=r"train_gen.*train_sft"):
        prepared(folder)
    assert list(by_split(prepared("corpus/data/*_sft-*"))) == ["train", "test"]


def test_given_held_out_files_replace_the_folders_own():
    folder = write_folder("train.csv", "dev.csv", "test.csv")
    dataset = prepared(folder, validation_path=write_jsonl("mine.jsonl", ["mine"]), test_path=folder)
    assert by_split(dataset) == {"train": ["train.csv"], "validation": ["mine"], "test": ["test.csv"]}
    assert list(dataset.manifest["passed_over"].values()) == ["replaced by data.validation_path"]


def test_a_folders_validation_split_replaces_the_fraction():
    dataset = prepared(write_folder("train.csv", "dev.csv"), validation_fraction=0.5)
    assert by_split(dataset) == {"train": ["train.csv"], "validation": ["dev.csv"]}


@pytest.mark.parametrize("subset", [None, "sample", "german"])
def test_a_cards_subsets_are_those_of_datasets(subset):
    folder = write_folder("data/a/0.parquet", "data/b/0.parquet", "sample/0.parquet", "held/0.parquet")
    write_folder("de/train.parquet", "de/test.parquet")
    write_card(
        {"config_name": "sample", "data_files": "sample/*"},
        {"config_name": "german", "data_dir": "de"},
        {
            "config_name": "default",
            "data_files": [{"split": "train", "path": "data/*/*"}, {"split": "test", "path": ["held/*.parquet"]}],
        },
    )
    assert by_split(prepared(folder, subset=subset)) == by_datasets(folder, subset)


def test_a_card_without_a_default_prints_its_subsets():
    folder = write_folder("en/0.jsonl", "de/0.jsonl")
    write_card({"config_name": "en", "data_files": "en/*"}, {"config_name": "de", "data_files": "de/*"})
    with pytest.raises(UserError, match=r"data.subset: en, de"):
        prepared(folder)
    with pytest.raises(UserError, match="Did you mean en"):
        prepared(folder, subset="eng")


@pytest.mark.parametrize("held_out", ["validation", "dev", "val"])
def test_a_saved_dataset_dict(held_out):
    def save(shards, **texts):
        splits = {name: datasets.Dataset.from_dict({"text": part}) for name, part in texts.items()}
        datasets.DatasetDict(splits).save_to_disk("saved", num_shards=dict.fromkeys(texts, shards))

    save(2, train=["old", "older"], gone=["x", "y"])  # A later save leaves these files behind.
    save(1, train=["a", "b"], test=["c"], **{held_out: ["d"]})
    write("saved/train/cache-0123.arrow", as_table("stream"))

    loaded = datasets.load_from_disk("saved")
    names = {"train": "train", "validation": held_out, "test": "test"}
    assert by_split(prepared("saved")) == {split: list(loaded[name]["text"]) for split, name in names.items()}
    assert by_split(prepared("saved/train")) == {"train": ["a", "b"]}

    Path("saved/train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(UserError, match="lacks data-00000"):
        prepared("saved")


def test_a_folder_of_pyarrow_with_what_spark_leaves_in_it():
    pq.write_to_dataset(pa.table({"text": ["a", "b", "c"], "env": ["dev", "test", "test"]}), "corpus", ["env"])
    shutil.copytree("corpus/env=dev", "corpus/_temporary/0/task_1")
    write("corpus/_SUCCESS", "")
    write("corpus/_spark_metadata/0.json", "v1")
    expected = pyarrow.dataset.dataset("corpus", partitioning="hive").to_table()["text"].to_pylist()
    assert by_split(prepared("corpus")) == {"train": sorted(expected)}

    write("corpus/_delta_log/0.json", "{}")
    with pytest.raises(UserError, match="Delta table"):
        prepared("corpus")


def test_partitions_by_split():
    pq.write_to_dataset(pa.table({"text": ["a", "b"], "split": ["train", "test"]}), "corpus", ["split"])
    assert by_split(prepared("corpus")) == {"train": ["a"], "test": ["b"]}


def test_held_out_files_that_are_trained_on_get_a_warning(capsys):
    corpus = write_jsonl("a.jsonl", ["a"])
    other = write_jsonl("b.jsonl", ["b"])
    mixture = {"one": {"path": corpus}, "two": {"path": other, "validation_path": corpus}}
    for settings in ({"path": corpus, "validation_path": corpus}, {"path": None, "mixture": mixture}) * 2:
        prepared(**settings)
        assert "Warning: The validation split is also trained on" in capsys.readouterr().err


def test_one_table_in_two_formats_gets_a_warning(capsys):
    prepared(write_folder("a.csv", "a.parquet"))
    assert "If one is a copy" in capsys.readouterr().err


def test_a_file_that_is_added_later_and_passed_over_is_mentioned(cli):
    folder = write_folder("a.jsonl")
    settings = [f"data.path={folder}", "data.tokenizer=byte", "data.validation_fraction=0"]
    assert "Not read" not in cli("prepare", *settings).out
    write("corpus/late.docx", "")
    result = cli("prepare", *settings)
    assert "late.docx" in result.out and "Preparing" not in result.err


@pytest.mark.parametrize("content", ["{}", "[]", '{"splits": 3}'])
def test_a_dataset_dict_without_splits_is_named(content):
    write_jsonl("saved/train/a.jsonl", ["one", "two"])
    Path("saved/dataset_dict.json").write_text(content)
    with pytest.raises(UserError, match=r"dataset_dict\.json does not list the splits"):
        prepared("saved")
