"""A run that release 0.1.0 began on a corpus that it misread goes on with the data that it began with."""

import json
import shutil
from pathlib import Path

import pytest

import raylm
from raylm.data.build.prepare import prepare
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.settings import recipe
from tests.stored.misread import CORPORA, write_corpus
from tests.support import ROOT, column

# What the code of that release made of each corpus. tests/stored/misread.py wrote it.
IDENTITIES = json.loads((ROOT / "tests/stored/misread.json").read_text())
NOTICE = "the data that it began with"


@pytest.mark.parametrize("name", CORPORA)
def test_the_first_releases_data_can_be_rebuilt(name):
    settings = recipe.load("gpt-tiny", write_corpus(name)).data
    assert prepare(settings, as_first_release=True).identity == IDENTITIES[name]
    try:
        today = prepare(settings).identity
    except UserError:
        today = None
    assert (today == IDENTITIES[name]) == (name == "clean")


def begin_as_first_release(workshop, settings):
    """Train two of four steps on the first release's data, in a folder that lacks what later releases record."""
    builder = JobBuilder.of(recipe.load("recipe.yaml", settings))
    job = builder.job("recipe", builder.prepare_as_first_release(map))
    run = workshop.train_job(job, stop_at=2)
    record = run.record()
    del record["reading"]
    Path(run.path, "run.json").write_text(json.dumps(record))
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "folder", "keeps_cache"),
    [("splits", None, True), ("splits", "run", False), ("bare quotes", None, False), ("clean", None, False)],
)
def test_the_command_that_began_the_run_resumes_it(workshop, cli, name, folder, keeps_cache):
    Path("recipe.yaml").write_text(
        "model: {width: 16, layers: 1, heads: 1}\ntrain: {steps: 4, batch_size: 2, log_every: 1}\ncluster: {workers: 0}"
    )
    settings = write_corpus(name) | {"data.seq_len": 4, "data.validation_fraction": 0.3}
    settings |= {"run.dir": folder} if folder else {}
    run = begin_as_first_release(workshop, settings)
    if not keeps_cache:
        shutil.rmtree("cache")

    result = cli("pretrain", "recipe.yaml", *(f"{key}={value}" for key, value in settings.items()))
    assert result.status == 0 and "Resuming at step 2" in result.err, result.err
    assert result.err.count(NOTICE) == (name != "clean")
    assert len(column(run)) == 4

    shutil.rmtree("cache")
    assert raylm.evaluate(run)["loss"] == pytest.approx(run.report["val"]["loss"])
    branch = raylm.pretrain("recipe.yaml", settings | {"train.resume_from": run.path, "train.steps": 5, "run.dir": "b"})
    assert branch.record()["identity"]["data"] == run.record()["identity"]["data"]


def test_a_branch_of_a_run_that_began_with_other_weights(workshop):
    first = workshop.trained("gpt")
    changes = {"train.init_from": first.path, "data.tokenizer": "bpe", "data.vocab_size": None, "train.steps": 2}
    second = workshop.train("gpt", changes)
    settings = {"train.resume_from": second.path, "train.steps": 3, "run.dir": "branch"}
    branch = raylm.pretrain(f"{second.path}/config.yaml", settings)
    assert branch.record()["identity"]["data"] == second.record()["identity"]["data"]


def test_a_subclass_that_was_given_every_key_resumes(workshop, cli):
    Path("mine.py").write_text("from raylm.models.rwkv7 import RWKV7\n\nclass Mine(RWKV7):\n    pass\n")
    Path("recipe.yaml").write_text("train: {steps: 4, batch_size: 2}\ncluster: {workers: 0}")
    keys = recipe.load("rwkv7-tiny", "model.layers=1").model.model_dump(exclude_none=True)
    settings = {f"model.{key}": value for key, value in keys.items()} | {"model.family": "mine.py:Mine"}
    settings |= write_corpus("clean") | {"data.seq_len": 4, "data.validation_fraction": 0.3}
    run = begin_as_first_release(workshop, settings | {"model.rows": "windows"})

    result = cli("pretrain", "recipe.yaml", *(f"{key}={value}" for key, value in settings.items()))
    assert result.status == 0 and "Resuming at step 2" in result.err, result.err
    assert run.is_completed
