"""Training on a remote data set that is larger than a node's cache."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

from raylm.data import node_cache, shards
from raylm.data.build import survey
from raylm.data.build.corpus import Corpus
from raylm.data.dataset import Dataset
from raylm.data.loader import BatchLoader
from raylm.data.read import units
from raylm.data.read.inputs import File
from raylm.errors import UserError
from raylm.settings.config import DataSettings
from raylm.storage import Place
from raylm.vocabulary import Vocabulary
from tests.support import assert_same_weights, column, prepared, sentences, small_units, write_jsonl

FP64 = {"train.precision": "fp64"}


@pytest.fixture(autouse=True)
def node(monkeypatch, tmp_path):
    monkeypatch.setenv("RAYLM_NODE_CACHE", str(tmp_path / "node"))
    return tmp_path / "node"


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory, s3):
    """A prepared data set of some 40 shards, locally and in the bucket."""
    folder = tmp_path_factory.mktemp("streaming")
    corpus = write_jsonl(folder / "corpus.jsonl", sentences(500))
    with small_units(800):
        dataset = prepared(
            corpus, cache_dir=str(folder / "cache"), validation_path=write_jsonl(folder / "v.jsonl", ["0"])
        )
    for file in Path(dataset.path).rglob("*.*"):
        Place.of(file).copy_to(Place.of(s3("streaming")) / str(file.relative_to(dataset.path)))
    assert len(dataset.shards) > 32
    return dataset


def whole_shards_fetched(proxy):
    return [it.path for it in proxy.requests if it.method == "GET" and "/train/" in it.path and it.response_bytes > 200]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "denoiser"])
def test_an_epoch_through_a_small_cache_equals_one_from_the_disk(
    workshop, many_shards, proxy, node, monkeypatch, family
):
    monkeypatch.setenv("RAYLM_NODE_CACHE_GB", "1e-5")  # Ten kilobytes, or about five shards.
    config = workshop.config(family)
    local = BatchLoader(many_shards, config, shuffle_window=4)
    remote = BatchLoader(Dataset.at(Place.of(proxy.store("streaming"))), config, shuffle_window=4)
    assert remote.sequences_per_epoch == local.sequences_per_epoch
    proxy.requests.clear()

    for step in range(local.sequences_per_epoch // 7):
        assert [ids.tolist() for ids in remote.batch(step)] == [ids.tolist() for ids in local.batch(step)]
        if step == 0:
            assert len(whole_shards_fetched(proxy)) == 4
    assert sum(file.stat().st_size for file in node.rglob("*.arrow")) <= 10_000
    # Each shard came once, and the next epoch's first window is on its way.
    assert len(whole_shards_fetched(proxy)) <= len(many_shards.shards_of("train")) + 4


@pytest.mark.slow
def test_the_order_is_the_same_at_any_worker_count_and_after_a_restart(workshop, many_shards, s3):
    changes = FP64 | {"data.path": s3("streaming"), "data.shuffle_shards": 1, "train.eval_every": 0}
    run = workshop.train(changes=changes, workers=3, stop_at=5)
    workshop.train(changes=changes, run=run)
    unbroken = workshop.train(changes=changes | {"data.path": many_shards.path})
    assert_same_weights(run.final, unbroken.final, 1e-9)


def test_a_run_from_before_there_were_windows_keeps_its_order_and_so_does_its_branch(workshop, many_shards):
    changes = {"data.path": many_shards.path, "train.keep_checkpoints": 9}
    whole_shuffle = column(workshop.train(changes=changes | {"data.shuffle_shards": 1000}))
    assert column(workshop.train(changes=changes)) != whole_shuffle

    job = workshop.job(changes=changes)
    job.run.open(job)
    record = job.run.record()
    del record["shuffle_shards"]
    Path(job.run.path, "run.json").write_text(json.dumps(record))
    assert column(workshop.train(changes=changes, run=job.run)) == whole_shuffle

    branch = workshop.train(changes=changes | {"train.resume_from": job.run.checkpoints.of(4).place.path})
    assert column(branch) == whole_shuffle[4:]


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of the shards that are hashed, from a file or from a download."""
    sizes = []
    is_intact, sha256 = shards.is_intact, hashlib.sha256
    monkeypatch.setattr(
        shards, "is_intact", lambda folder, shard: (sizes.append(shard.tokens), is_intact(folder, shard))[1]
    )

    class Counting:
        @staticmethod
        def sha256(content):
            sizes.append(len(content))
            return sha256(content)

    monkeypatch.setattr(node_cache, "hashlib", Counting)
    return sizes


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_restart_on_the_same_node_hashes_no_data(workshop, many_shards, s3, hashed, where):
    changes = {"data.path": many_shards.path if where == "disk" else s3("streaming"), "train.steps": 2}
    workshop.train(changes=changes)
    assert len(hashed) >= 8
    hashed.clear()
    workshop.train(changes=changes)
    assert hashed == []


def test_a_damaged_copy_is_fetched_again_and_a_damaged_original_is_named(s3, node):
    dataset = prepared(write_jsonl("a.jsonl", ["one", "two"]), cache_dir=s3("damaged"))
    (shard,) = dataset.shards
    expected = dataset.load(shard).tokens.tolist()
    (copy,) = node.rglob("*.arrow")
    with copy.open("r+b") as file:
        file.write(b"damage")
    assert dataset.load(shard).tokens.tolist() == expected

    copy.unlink()
    (dataset.place / shard.path).write(b"damage")
    with pytest.raises(UserError, match=f"{shard.path}.* is damaged"):
        dataset.load(shard)


def test_a_node_without_room_keeps_its_shards_in_memory(many_shards, s3, node):
    node.write_text("This file makes every write below it fail.")
    remote = Dataset.at(Place.of(s3("streaming")))
    shard = remote.shards[0]
    assert remote.load(shard).tokens.tolist() == many_shards.load(shard).tokens.tolist()


@pytest.mark.parametrize("vocab_size", [300, 100_000])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 33, 1000])
def test_the_start_of_a_shard_is_found_without_arrow(vocab_size, tokens):
    vocabulary = Vocabulary(vocab_size, vocab_size - 1)
    data = shards.ShardData(vocab_size - 1 - np.arange(tokens) % 200, np.array([0, tokens]))
    folder = Place.of("set")
    shard = shards.write(folder, data, name="0", split="train", source="", text_bytes=0, vocabulary=vocabulary)
    assert shards.read_start(folder, shard, 7, vocabulary).tolist() == data.tokens[:7].tolist()


def test_shards_and_the_sample_stay_small_however_large_the_corpus(monkeypatch):
    monkeypatch.setattr(units, "MAX_UNITS", 2)
    monkeypatch.setattr(survey, "MAX_SAMPLED_CHARACTERS", 300)
    sampled = []
    survey_unit = survey.survey_unit
    monkeypatch.setattr(survey, "survey_unit", lambda task: sampled.append(survey_unit(task)) or sampled[-1])
    with small_units(500):
        dataset = prepared(write_jsonl("a.jsonl", sentences(400)), tokenizer="bpe", vocab_size=260)
    assert len(dataset.shards) > 30 and max(shard.tokens for shard in dataset.shards) < 500 + 150
    assert all(sum(len(passage.text) for passage in result.passages) < 300 + 150 for result in sampled)


def test_a_cap_on_tokens_keeps_the_units_of_a_huge_corpus_small():
    files = [File(Place(f"{os.sep}{number}.gz"), 10**7, 0, "jsonl") for number in range(10**5)]  # A terabyte.
    files[0] = File(Place.of(write_jsonl("first.jsonl", ["Only this file is opened."])), 10**7, 0, "jsonl")
    capped = Corpus(DataSettings(path="any", max_tokens=10**8), cache=Place.of("cache"), files={"": {"train": files}})
    assert max(unit.size for unit in capped.units(fixed_tokenizer=None)) <= units.UNIT_BYTES
