"""Corpora at hf:// URIs, through the hub's real client and a stand-in for its server."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raylm.errors import StorageError, UserError
from raylm.settings import recipe
from raylm.storage import outages, place
from tests.hub_stand_in import REPOSITORY, TOKEN, Hub
from tests.support import documents, free_port, prepared
from tests.test_stores import FakeClock

CORPUS = f"hf://datasets/{REPOSITORY}"


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def point_client_at(endpoint, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no-token-here")
    monkeypatch.setattr(outages, "_stores_that_answered", set())
    monkeypatch.delenv("HF_TOKEN", raising=False)
    place._remote_store.cache_clear()


@pytest.fixture
def hub(monkeypatch):
    server = Hub()
    table = io.BytesIO()
    pq.write_table(pa.table({"text": ["three", "four"]}), table)
    server.push({"data/a.jsonl": jsonl("one", "two"), "data/b.parquet": table.getvalue(), "README.md": b"About"})
    point_client_at(server.endpoint, monkeypatch)
    yield server
    server.shutdown()
    place._remote_store.cache_clear()


@pytest.mark.parametrize("path", ["", "/data", "/data/*", "@main/data/"])
def test_a_corpus_is_read_at_one_commit_which_the_manifest_records(hub, path):
    first = hub.main
    hub.on_download = lambda: hub.push({"data/a.jsonl": jsonl("ONE", "TWO")})
    dataset = prepared(CORPUS + path)
    assert documents(dataset) == ["one", "two", "three", "four"]
    assert list(dataset.manifest["commits"].values()) == [first] != [hub.main]
    assert {commit for commit, _ in hub.downloads} == {first}


def test_new_content_of_the_same_size_is_prepared_again_but_a_new_readme_is_not(hub):
    first_commit = hub.main
    first = prepared(f"{CORPUS}/data")
    hub.push({"README.md": b"More"})
    assert prepared(f"{CORPUS}/data").path == first.path

    hub.push({"data/a.jsonl": jsonl("ONE", "TWO")})
    assert documents(prepared(f"{CORPUS}/data"))[:2] == ["ONE", "TWO"]
    assert prepared(f"{CORPUS}@{first_commit}/data").identity == first.identity


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, monkeypatch, capsys):
    clock = FakeClock()
    monkeypatch.setattr(outages, "time", clock)
    hub.rate_limited = 2
    assert documents(prepared(f"{CORPUS}/data/a.jsonl")) == ["one", "two"]
    assert 480 <= clock.now < 490 and "rate limit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("access", "token", "path", "message"),
    [
        ("private", None, CORPUS, "has no token. Run `hf auth login`"),
        ("private", "hf_other", CORPUS, "token may not read it"),
        ("gated", None, CORPUS, "is gated.*hf auth login"),
        ("gated", TOKEN, CORPUS, "is gated.*token of an account that has"),
        ("public", None, f"{CORPUS}@nowhere", "has no revision nowhere"),
        ("public", None, f"{CORPUS}/absent.txt", "does not exist"),
        ("public", None, "hf://datasets/wikitext", "Give its owner too"),
    ],
)
def test_each_refusal_has_its_own_message(hub, monkeypatch, access, token, path, message):
    hub.access = access
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message):
        prepared(path)


def test_a_private_corpus_is_read_with_its_token(hub, monkeypatch):
    hub.access = "private"
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert len(documents(prepared(CORPUS))) == 4


def test_no_network_is_said_within_seconds(hub, monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(outages, "time", clock)
    point_client_at(f"http://127.0.0.1:{free_port()}", monkeypatch)
    with pytest.raises(StorageError, match="no connection to the Hugging Face hub"):
        prepared(CORPUS)
    assert clock.now <= 10


def test_a_recipe_is_read_from_the_hub(hub, monkeypatch):
    monkeypatch.setattr(outages, "time", FakeClock())
    hub.push({"mine.yaml": b"train: {steps: 7}\n"})
    assert recipe.read_mapping(f"{CORPUS}/mine.yaml", {}, "recipe") == {"train": {"steps": 7}}
