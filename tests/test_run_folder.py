"""What a run folder says about its run, and that it keeps what the user has put into it."""

import fcntl
import os
import shutil
import threading
from pathlib import Path

import pytest

import raylm
from raylm.artifacts.attempt import KILLED, NOT_RECORDED
from raylm.artifacts.run import Run
from raylm.artifacts.seen_prompts import SeenPrompts
from raylm.artifacts.sweep_folder import SweepFolder
from raylm.data.dataset import READING
from raylm.drivers.pretraining import train_to_end
from raylm.errors import Diverged, Stopped, UserError
from raylm.storage import Place
from raylm.storage.lock import is_locked, locked
from tests.support import ROOT


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def run_dir(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "run")
    return request.getfixturevalue("s3")(tmp_path.name)


@pytest.mark.parametrize(
    ("error", "status", "reason"),
    [
        (Stopped("Asked."), "stopped", "Asked."),
        (KeyError("width"), "crashed", "KeyError: 'width'"),
        (Diverged("At step 3."), "diverged", "At step 3."),
    ],
)
def test_a_run_knows_its_length_and_data_from_the_start_and_how_it_ended(workshop, run_dir, error, status, reason):
    job = workshop.job(changes={"train.steps": None, "train.tokens": 7 * 24 * 5, "run.dir": run_dir})

    def train(job, listener, stop):
        state = job.run.state()
        assert (state.status, state.steps, state.datasets) == ("running", 5, [job.dataset.path])
        raise error

    with pytest.raises(type(error)), locked(job.run.place) as fence:
        train_to_end(job, fence, train, print, threading.Event())
    assert (job.run.state().status, job.run.state().reason) == (status, reason)
    assert bool(job.run.report) == (status == "diverged")
    assert job.run.record()["reading"] == READING

    job.run.open(job)  # This attempt records no end, like one that is killed.
    assert (job.run.state().status, job.run.state().reason) == ("crashed", KILLED)


def test_looking_at_a_run_of_the_first_release_writes_nothing():
    shutil.copytree(ROOT / "tests/stored/v1/gpt", "run")
    names = os.listdir("run")
    state = Run(Place.of("run")).state()
    assert (state.status, state.reason, state.steps) == ("stopped", NOT_RECORDED, None)
    assert os.listdir("run") == names


def test_those_who_ask_at_the_same_time_do_not_take_each_other_for_a_run():
    with locked(Place.of("run")):
        assert is_locked(Place.of("run"))
    with open("run/.lock") as other_asker:
        fcntl.flock(other_asker, fcntl.LOCK_SH)
        assert not is_locked(Place.of("run"))


def test_a_run_removes_its_own_drafts_and_no_file_of_the_user(workshop):
    theirs = [".draft-chapter1.md", ".draft-" + "a" * 31, ".git/config"]
    for name in theirs:
        (Place.of("run") / name).write(b"mine")
    own_draft = Place.of("run").new_draft()
    own_draft.write(b"half")
    run = workshop.train(changes={"run.dir": "run"}, stop_at=5)
    assert not own_draft.exists()

    theirs += ["best/README.md", "best/plots/loss.svg"]
    for name in theirs[-2:]:
        (run.place / name).write(b"mine")
    Path("run/config.yaml").write_text("mine")
    workshop.train(run=run)

    assert raylm.load(run).provenance["step"] == 12
    assert {(run.place / name).read() for name in theirs} == {b"mine"}
    assert [copy.read_text() for copy in Path("run").glob("config.edited-*.yaml")] == ["mine"]


def test_a_name_that_is_not_utf8_may_lie_in_a_run_folder_and_beside_it(workshop):
    job = workshop.job(changes={"run.dir": "runs/run"})
    job.run.open(job)
    for folder in ("runs", "runs/run"):
        Path(folder, os.fsdecode(b"caf\xe9.txt")).write_text("mine")
    job.run.open(job)
    assert Run(Place.of("runs/new")).nearest_sibling(job.identity) == (job.run, [])


def test_a_parent_that_may_not_be_listed_holds_no_siblings(monkeypatch):
    def refuse(self):
        raise UserError(f"Cannot list {self}.")

    monkeypatch.setattr(Place, "children", refuse)
    assert Run(Place.of("runs/new")).nearest_sibling({}) is None


@pytest.mark.parametrize(
    ("record", "message"),
    [({"method": "bayes"}, "did not write"), ([], "did not write"), ({"format": "raylm sweep"}, "is damaged")],
)
def test_a_sweep_does_not_begin_on_a_record_that_it_cannot_read(record, message):
    Place.of("out/sweep.json").write_json(record)
    with pytest.raises(UserError, match=message):
        SweepFolder.open(Place.of("out"), {}, metric="val/loss", sign=1)
    assert Place.of("out/sweep.json").read_json() == record


def test_removing_a_link_leaves_its_target():
    Place.of("kept/file").write(b"mine")
    Path("link").symlink_to("kept")
    Place.of("link").remove()
    assert os.listdir() == ["kept"]
    assert Path("kept/file").read_text() == "mine"


def test_a_notebook_shows_a_run_as_a_table_with_text_as_text(workshop):
    finished = workshop.trained()
    assert "12 of 12" in finished._repr_html_()
    assert f"{finished.report['val']['loss']:.4f}" in finished._repr_html_()

    unfinished = workshop.train(changes={"run.dir": "<b>run"}, stop_at=5)
    page = unfinished._repr_html_()
    assert "5 of 12" in page
    assert "&lt;b&gt;run" in page
    assert "<b>" not in page
    assert "no run" in Run(Place.of("absent"))._repr_html_()


def test_tuning_on_one_speaker_does_not_forget_that_there_were_too_many_to_list():
    def phase(values, earlier=None):
        seen = SeenPrompts([["speaker", "accent", "text"]], "ab", values)
        return {"seen_prompts": seen.to_dict(), "earlier_phase": earlier}

    provenance = phase({"speaker": ["ann"], "accent": ["irish"]}, earlier=phase({"accent": ["welsh"]}))
    assert SeenPrompts.of_model(provenance).values == {"accent": ["irish", "welsh"]}
