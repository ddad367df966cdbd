"""A run whose model leaks says so wherever one of its figures is shown."""

import json
import shutil
from pathlib import Path

import pytest

import raylm
from raylm.artifacts.leaks import LEAK_MARK, LEAK_NOTE
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.convert.model_card import model_card
from raylm.drivers.monitor import result_facts
from raylm.drivers.sweep.trial import TRIAL_FIELDS, PointRunner
from raylm.storage import Place
from raylm.training.events import Notice
from tests.support import assert_same_weights, results, run_cli

SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn


class Honest(nn.Module):
    left = 2

    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3)
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.gate * self.conv(F.pad(x.mT, (self.left, 2 - self.left))).mT


class OnePlaceOff(Honest):
    left = 1


class Late(Honest):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        self.passes += self.training
        self.left = 1 if self.passes > 2 else 2
        return super().forward(x)
"""
SHORT = {"train.steps": 4, "train.eval_every": 2, "train.eval_rows": 4, "train.micro_batch_size": 7, "data.seq_len": 8}


@pytest.fixture(scope="module")
def mixer(tmp_path_factory):
    file = tmp_path_factory.mktemp("code") / "mixers.py"
    file.write_text(SOURCE)
    return lambda name: SHORT | {"model.mixer": f"{file}:{name}"}


@pytest.fixture(scope="module")
def leaky(workshop, mixer):
    return workshop.trained("gpt", mixer("OnePlaceOff"))


def warnings_of(workshop):
    return [event.text for event in workshop.events if isinstance(event, Notice) and "LEAKS" in event.text]


def test_an_honest_run_is_unmarked_and_the_test_changes_nothing(workshop, mixer, monkeypatch):
    tested = workshop.trained("gpt", mixer("Honest"))
    assert tested.report["leak"] is None and tested.leak is None and "leak" not in raylm.evaluate(tested.final)

    monkeypatch.setattr("raylm.training.leak_watch.LeakWatch._check", lambda *_, **__: None)
    untested = workshop.train("gpt", mixer("Honest"))
    assert results(tested) == results(untested)
    assert_same_weights(tested.final, untested.final)


def test_a_leak_is_known_before_training_and_after_a_resume(workshop, mixer):
    run = workshop.train("gpt", mixer("OnePlaceOff"), stop_at=1)
    assert len(warnings_of(workshop)) == 1
    assert "sees later tokens" in raylm.status(run.path)[0]["leak"]
    assert raylm.load(run.checkpoints.of(1).place.path).provenance["leak"] == run.leak

    workshop.train("gpt", mixer("OnePlaceOff"), run=run)
    assert len(warnings_of(workshop)) == 2 and run.report["leak"] == run.leak


def test_a_leak_that_opens_in_training_marks_the_models_that_were_saved_before(workshop, mixer):
    run = workshop.train("gpt", mixer("Late"), stop_at=2)
    assert run.leak is None
    workshop.train("gpt", mixer("Late"), run=run)
    assert "sees later tokens" in run.report["leak"]
    assert raylm.load(run.best).provenance["leak"] == raylm.load(run.final).provenance["leak"] == run.leak


def test_every_figure_is_marked(leaky, workshop, mixer, capsys):
    lines = result_facts(leaky, workshop.job().dataset)
    assert LEAK_NOTE in lines["Validation"] and LEAK_NOTE in leaky._repr_html_()
    assert f"{leaky.report['val']['loss']:.3f}{LEAK_MARK}" in run_cli(capsys, "status", leaky.path).out

    evaluated = run_cli(capsys, "evaluate", leaky.path)
    assert "LEAKS" in evaluated.err
    assert LEAK_NOTE in next(line for line in evaluated.out.splitlines() if line.startswith("bits_per_byte"))

    honest = workshop.trained("gpt", mixer("Honest"))
    page = Path(raylm.report(leaky.path, honest.path)).read_text()
    assert page.index(f"{honest.place.name}</th>") < page.index(f"{leaky.place.name} {LEAK_MARK}</th>")
    assert f"{LEAK_MARK}</td>" in page and "LEAKS" in page

    model = raylm.load(leaky.final)
    assert "The model leaks" in model_card(model.module, model.provenance, None, "transformers")


def test_evaluate_finds_a_leak_that_the_folder_does_not_record(leaky):
    provenance = Path(shutil.copytree(leaky.final, "older"), "provenance.json")
    provenance.write_text(json.dumps(json.loads(provenance.read_text()) | {"leak": None}))
    assert "sees later tokens" in raylm.evaluate("older")["leak"]


def test_a_leaking_trial_does_not_win_a_sweep(leaky, workshop, mixer):
    job = workshop.job("gpt", mixer("OnePlaceOff") | {"run.dir": leaky.path})
    runner = PointRunner([job], metric="val/loss", train=None, may_stop_early=False)
    outcome = runner.results.get(timeout=60)
    runner.close()

    trials = [
        Trial("trial-000", 0, {}, **{key: outcome[key] for key in TRIAL_FIELDS if key in outcome}),
        Trial("trial-001", 1, {}, status="completed", score=outcome["score"] + 1),
    ]
    sweep = SweepFolder(Place.of("sweep"), {}, "val/loss", 1, trials)
    assert [(row["trial"], row["leak"]) for row in sweep.rows()] == [("trial-001", None), ("trial-000", leaky.leak)]


@pytest.mark.slow
def test_a_sharded_model_is_tested_too_and_muon_trains_its_convolutions(workshop, mixer):
    changes = mixer("OnePlaceOff") | {"optim.name": "muon", "train.precision": "fp64"}
    sharded = workshop.train("gpt", changes | {"train.parallel": "fsdp"}, workers=2)
    assert "sees later tokens" in sharded.report["leak"]
    assert_same_weights(sharded.final, workshop.train("gpt", changes).final, tolerance=1e-9)
