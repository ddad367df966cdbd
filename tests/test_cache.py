"""`raylm cache`."""

import json
import os
import shutil
from pathlib import Path

import pytest

import raylm
from raylm.artifacts.cache_users import note_user
from raylm.results import cache as pruning
from raylm.storage import Place
from raylm.storage.lock import locked
from tests.support import ROOT, prepared, sentences, write_jsonl

STORED = ROOT / "tests/stored/v1"


@pytest.fixture(autouse=True)
def storage_root(monkeypatch):
    monkeypatch.setenv("RAYLM_STORAGE", str(Path("root").absolute()))
    monkeypatch.setenv("RAYLM_NODE_CACHE", str(Path("node").absolute()))


def new_dataset(seed):
    return prepared(write_jsonl(f"corpus-{seed}.jsonl", sentences(20, seed)))


def train(workshop, seed, run_dir=None, changes=None):
    """Train one step on the data of `new_dataset(seed)`."""
    dataset = new_dataset(seed)
    data = {"path": f"corpus-{seed}.jsonl", "tokenizer": "byte", "validation_fraction": 0, "cache_dir": None}
    settings = {"data": data, "train.steps": 1, "run.dir": run_dir} | (changes or {})
    return raylm.pretrain(workshop.config(changes=settings)), dataset


def removed():
    return [row["path"] for row in raylm.cache(prune=True) if row["removed"]]


def test_only_what_no_run_uses_is_removed_and_only_when_asked(workshop, cli):
    inside, used = train(workshop, 0)
    outside, used_from_afar = train(workshop, 1, "elsewhere/run")
    unused = new_dataset(2)

    rows = {row["path"]: row for row in json.loads(cli("cache", "--json").out)}
    assert {path: row["users"] for path, row in rows.items()} == {
        used.path: [inside.path],
        used_from_afar.path: [outside.path],
        unused.path: [],
    }
    files = [file for file in Path(unused.path).rglob("*") if file.is_file()]
    assert rows[unused.path]["bytes"] == sum(file.stat().st_size for file in files) > 0
    assert "which --prune removes" in cli("cache").out

    assert unused.path in cli("cache", "--prune").err
    assert sorted(map(str, Path("root/cache").absolute().iterdir())) == sorted([used.path, used_from_afar.path])
    assert used.first_damage() is None

    Path("elsewhere/run").rename("elsewhere/renamed")
    assert removed() == []
    Path("elsewhere").rename("moved")
    assert not any(row["removed"] for row in raylm.cache(prune=True, runs="moved"))
    assert removed() == [used_from_afar.path]


def test_a_run_that_left_no_note_is_found_by_its_data(workshop):
    run, dataset = train(workshop, 0, "root/mine")
    shutil.rmtree(Path(dataset.path, ".users"))
    Path(run.path, "attempt.json").unlink()
    assert removed() == []

    Path(run.path, "run.json").write_text("{")
    assert removed() == []
    shutil.rmtree(run.path)
    assert removed() == [dataset.path]


def test_sweeps_starting_runs_and_other_machines_keep_their_data():
    of_sweep, of_starting_run, of_other_machine = (new_dataset(seed) for seed in range(3))
    note_user(Place.of(shutil.copytree(STORED / "sweep", "sweep")), [of_sweep.place])
    note_user(Place.of("starting"), [of_starting_run.place])
    note_user(Place.of("on-another-disk"), [of_other_machine.place])
    (note,) = Path(of_other_machine.path, ".users").iterdir()
    note.write_text(json.dumps(json.loads(note.read_text()) | {"host": "another-machine"}))

    with locked(Place.of("starting")):
        assert removed() == []
    assert removed() == [of_starting_run.path]


def test_a_run_that_starts_during_the_pruning_keeps_its_data(monkeypatch):
    dataset = new_dataset(0)
    monkeypatch.setattr(pruning, "alert", lambda message: note_user(Place.of("run"), [dataset.place]))
    assert removed() == []
    assert dataset.first_damage() is None


def test_a_preparation_is_kept_while_it_runs():
    dataset = new_dataset(0)
    Path(dataset.path, "manifest.json").unlink()
    Path(dataset.path, "receipts").mkdir()
    Path(dataset.path, "receipts/000000.json").write_text("{}")
    with locked(dataset.place):
        assert removed() == []
    assert removed() == [dataset.path]


def test_nothing_that_raylm_did_not_write_is_removed():
    annotated, copied, linked, newer = (Path(new_dataset(seed).path) for seed in range(4))
    (annotated / "train/notes.txt").write_text("mine")
    copied.rename("root/cache/my-copy")
    linked.symlink_to(linked.rename(Path("kept-elsewhere").absolute()))
    manifest = json.loads((newer / "manifest.json").read_text())
    (newer / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    shutil.copytree(STORED / "gpt/best", "root/cache/models/0123456789abcdef")
    Path("root/cache/0123456789abcdef/train").mkdir(parents=True)
    Path("root/cache/0123456789abcdef/train/000000.arrow").write_text("mine")
    Path("root/cache/.draft-chapter1.md").write_text("mine")
    before = sorted(Path().rglob("*"))

    rows = raylm.cache(prune=True)

    assert sorted(Path().rglob("*")) == before
    assert len(rows) == 7
    assert all(row["kept_because"] for row in rows)
    assert "it holds train/notes.txt" in rows._repr_html_()


def test_an_imported_model_stays_while_a_run_starts_from_it(workshop):
    import torch

    from raylm.convert import rwkv_layout
    from tests.support import random_model

    torch.save(rwkv_layout.from_rwkv7(random_model("rwkv7")), "published.pth")
    ids = write_jsonl("ids.jsonl", [[1, 2, 3] * 20] * 9)
    data = {"path": ids, "tokenizer": "none", "vocab_size": 50, "seq_len": 8, "validation_fraction": 0}
    settings = {"data": data, "train.init_from": "published.pth", "train.steps": 1, "cluster.workers": 0}
    run = raylm.pretrain("rwkv7-tiny", settings, "run.dir=elsewhere", "train.batch_size=2", "train.sample_every=0")
    draft = Path("root/cache/models/.draft-" + "0" * 32).absolute()
    draft.mkdir()
    (draft / "model.safetensors").write_text("half")

    (model,) = [row for row in raylm.cache() if row["kind"] == "model"]
    assert model["users"] == [run.path]
    assert removed() == []

    os.utime(draft, (0, 0))
    shutil.rmtree("elsewhere")
    assert len(removed()) == 3
    assert list(Path("root/cache/models").iterdir()) == []


def test_a_remote_cache_and_the_nodes_copies_of_it(workshop, s3, monkeypatch):
    monkeypatch.setenv("RAYLM_STORAGE", s3("pruned"))
    _, used = train(workshop, 0, "local-run")
    unused = new_dataset(1)
    unused.mapped("train", "")
    Path("node/shards/of-another-root.arrow").write_text("shard")

    assert removed() == [unused.path]

    assert not unused.place.exists()
    assert [row["kind"] for row in raylm.cache()] == ["data set", "node cache"]
    kept_copies = {file.stem for file in Path("node/shards").iterdir()}
    assert kept_copies == {"of-another-root", *(shard.hash for shard in used.shards)}


def test_another_cache_and_mistakes(cli):
    assert "The cache is empty" in cli("cache", "--prune").err
    assert not Path("root").exists()
    dataset = prepared(write_jsonl("a.jsonl", ["text"]), cache_dir="other")
    assert cli("cache", "--prune", "data.cache_dir=nowhere").status == 2
    assert cli("cache", "--prune", "data.cache_dir=other", "train.steps=3").status == 2
    assert cli("cache", "--prune", "data.cache_dir=other", "--runs", "nowhere").status == 2
    assert dataset.place.exists()
    assert cli("cache", "--prune", "--data.cache_dir", "other").status == 0
    assert not dataset.place.exists()
