"""Spaces and the ledger without Ray; then whole sweeps on it."""

import csv
import json
import signal
from pathlib import Path

import pytest
import yaml

import raylm
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.cluster.session import train_here
from raylm.drivers.sweep import points
from raylm.drivers.sweep.trial import PointRunner
from raylm.errors import UserError
from raylm.settings import space
from raylm.storage import Place
from tests.clusters import Command, Gates, raylm_command
from tests.support import FAMILIES, wait_until


def space_file(workshop, search, family="gpt", changes=None, **rest):
    Path("space.yaml").write_text(
        yaml.safe_dump({"recipe": workshop.recipe_file(family, changes), "search": search} | rest)
    )
    return "space.yaml"


def trials(folder="out"):
    with open(f"{folder}/trials.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_built_in_space_has_only_possible_points_at_both_sizes(family):
    tiny, full = space.load(family), space.load(family, f"recipe={'gpt-124m' if family == 'gpt' else f'{family}-full'}")
    for loaded in (tiny, full):
        assert all(loaded.config(loaded.point(number)).model.family == family for number in range(loaded.size))
    assert tiny.base.cluster.workers == 0 and full.base.cluster.workers == "auto"
    if family == "srcn":
        assert (tiny.search["model.columns"].grid, full.search["model.columns"].grid) == ([4, 8], [80, 160])


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ({"optim.lrr": [1]}, "Did you mean optim.lr?"),
        ({"optim.lr": {"uniform": [2, 1]}}, "empty range"),
        ({"optim.lr": {"grid": []}}, "lists no value"),
        ({"optim.lr": {"log_uniform": [0, 1]}}, "above 0"),
        ({"optim.lr": {"gird": [1]}}, "Did you mean search.optim.lr.grid?"),
        ({"optim.lr": ["fast"]}, "optim.lr=fast is not valid"),
        ({"model.width": {"uniform": [8, 16]}}, "whole numbers"),
        ({"train.eval_rows": [1, 2]}, "cannot be searched"),
        ({"model.width": [30, 31]}, "No point of this space can be trained"),
        ({"data.validation_fraction": [0.1, 0.3]}, "change the validation split"),
        ({}, "searches nothing"),
    ],
)
def test_a_bad_space_is_refused_before_ray_starts(workshop, cli, search, expected):
    result = cli("sweep", space_file(workshop, search))
    assert result.status == 2 and expected in result.err and "Starting Ray" not in result.err


def test_points_and_overrides(workshop):
    search = {
        "model": {"layers": [1, 2, 3]},
        "optim.lr": {"loguniform": ["1e-4", "1e-1"]},
        "optim.name": ["sgd", "muon"],
    }
    file = space_file(workshop, search | {"train.steps": {"integer": [1, 2]}})
    loaded = space.load(file, "sweep.trials=60")
    points = [loaded.point(number) for number in range(60)]
    assert len({(it["model.layers"], it["optim.name"]) for it in points[:6]}) == 6
    assert 12 < sum(it["optim.lr"] < 1e-3 for it in points) < 28 and {it["train.steps"] for it in points} == {1, 2}
    assert points[7] == space.load(file).point(7) != space.load(file, "sweep.seed=1").point(7)
    changed = space.load(file, "optim.lr=0.5", "train.steps=3", "search.model.layers=[4, 5]")
    assert (changed.size, changed.base.optim.lr, changed.search["model.layers"].grid) == (4, 0.5, [4, 5])


def test_a_search_over_tokenizers_ranks_by_bits_per_byte(workshop):
    def metric(family):
        loaded, datasets = (
            space.load(space_file(workshop, {"data.tokenizer": ["char", "bpe"]}, family)),
            points.Datasets(),
        )
        datasets.prepare_for(loaded, map)
        assert len(datasets.prepared) == 2
        return datasets.fair_space(loaded).metric

    assert metric("gpt") == "val/bits_per_byte"
    with pytest.raises(UserError, match="cannot compare"):
        metric("denoiser")


def test_optuna_learns_from_the_ledger(workshop):
    from raylm.drivers.sweep.optuna_search import suggest

    search = {"optim.momentum": {"uniform": [0, 0.99]}, "optim.betas": {"choice": [[0.9, 0.95], [0.8, 0.9]]}}
    loaded, ledger = space.load(space_file(workshop, search)), SweepFolder(Place.of("out"), {}, "val/accuracy", -1)
    for number in range(30):
        point = suggest(loaded, ledger, number)
        ledger.trials.append(Trial("", number, point, status="completed", score=-abs(point["optim.momentum"] - 0.8)))
    assert sum(abs(trial.score) < 0.15 for trial in ledger.trials[15:]) > 9


def test_points_rank_by_their_mean_and_text_stays_text_in_the_table():
    scores = {0: [1.0, 5.0], 1: [2.0, 3.0], 2: [0.5, None]}
    ledger = SweepFolder(Place.of("out"), {}, "val/loss", 1)
    for point, seeds in scores.items():
        for seed, score in enumerate(seeds):
            trial = Trial(f"{point}-{seed}", point, {"train.sample_prompt": '=1+1,"\n'}, seed, score=score)
            trial.status = "completed" if score else "diverged"
            ledger.trials.append(trial)
            ledger.run(trial).config_file.write(trial.name.encode())
    ledger.save()
    best = trials()[0]
    assert (best["trial"], best["val/loss/mean"], float(best["val/loss/std"])) == (
        "1-0",
        "2.5",
        pytest.approx(0.5**0.5),
    )
    assert best["train.sample_prompt"] == "'=1+1,\"\n" and Path("out/best.yaml").read_text() == "1-0"
    assert SweepFolder.at(Place.of("out")) == ledger


@pytest.mark.parametrize(("rate", "status"), [(0.01, "completed"), (1e30, "diverged")])
def test_a_trial_that_ended_unheard_is_not_trained_again(workshop, rate, status):
    job = workshop.job(changes={"optim.lr": rate})

    def last_news(train):
        runner = PointRunner([job], "val/loss", False, train)
        runner.thread.join()
        return runner.next_news()

    first, again = last_news(train_here), last_news(train=None)
    assert first["status"] == status and again.items() <= first.items() and again["status"] == status


@pytest.mark.ray
def test_early_stopping_with_two_worker_trials_frees_all_cpus(workshop):
    """User report 10, on a cluster of four CPUs that the caller started."""
    changes = {"train.steps": 60, "train.eval_every": 6, "cluster.workers": 2, "train.micro_batch_size": None}
    rates = [0.01, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8]
    file = space_file(workshop, {"optim.lr": rates}, changes=changes, sweep={"early_stopping": True})
    Path("driver.py").write_text(f"""
import time, pytest, ray, raylm
ray.init("local", num_cpus=4, include_dashboard=False, log_to_driver=False)
with pytest.raises(raylm.UserError, match="can never start"):
    raylm.sweep({file!r}, "cluster.workers=5")
frame = raylm.sweep({file!r}, "run.dir=out")
assert frame["optim.lr"][0] == 0.01 and frame.attrs["best"].endswith("out/best.yaml")
deadline = time.monotonic() + 30
while ray.available_resources().get("CPU") != 4:
    assert time.monotonic() < deadline, ray.available_resources()
    time.sleep(0.1)
""")
    assert "2 at a time" in Command("python", "driver.py").ends_with(0)
    statuses = [row["status"] for row in trials()]
    assert len(statuses) == 6 and set(statuses) == {"completed", "stopped"}
    assert json.loads(Path("out", trials()[0]["trial"], "report.json").read_text())["workers"] == 2


@pytest.mark.ray
def test_a_killed_sweep_goes_on_and_failing_trials_are_recorded(workshop, cli):
    """User report 11: nothing is prepared when it starts."""
    gates = Gates(15)
    changes = gates.settings | {"data.cache_dir": "cache", "train.checkpoint_every": 5, "wandb.project": "tests"}
    search = {"train.steps": [4, 20], "optim.lr": [0.01, 1e30], "model.heads": [4, 5]}
    words = ["sweep", space_file(workshop, search, changes=changes), "run.dir=out", "sweep.seed=3"]
    with raylm_command(*words) as command:
        gates.reached(15, 1, command)
        wait_until(lambda: Path("out/best.yaml").exists())
        command.process.kill()
        output = command.ends_with(-signal.SIGKILL)
    assert output.count("Preparing") == 1 and output.index("Preparing") < output.index("Trying")
    finished = {file: file.stat().st_mtime_ns for file in Path("out").glob("*/report.json")}
    gates.open(15)
    output = raylm_command(*words).ends_with(0)
    assert finished == {file: file.stat().st_mtime_ns for file in finished} and "Resuming the sweep" in output

    rows = trials()
    assert sorted(row["status"] for row in rows) == ["completed"] * 2 + ["diverged"] * 2 + ["failed"] * 4
    assert all(("not divisible" in row["reason"]) == (row["model.heads"] == "5") for row in rows)
    assert (rows[0]["train.steps"], rows[0]["optim.lr"]) == ("20", "0.01") and "raylm pretrain" in output
    assert yaml.safe_load(Path("out/best.yaml").read_text())["wandb"]["group"] == "out"
    assert list(Path("out", rows[0]["trial"]).glob("wandb/offline-run-*"))
    assert raylm.pretrain("out/best.yaml", "wandb.project=null").report["val"]["loss"] == float(rows[0]["val/loss"])
    again = cli(*words)
    assert again.status == 0 and "Starting Ray" not in again.err
    assert "holds another sweep: optim.clip was 1.0" in cli(*words, "optim.clip=2").err
    assert "val/loss against optim.lr" in Path(raylm.report("out")).read_text()


@pytest.mark.ray
def test_a_sweep_fails_if_all_its_trials_crash(workshop):
    Path("dying.py").write_text(
        "import os, torch\nclass Net(torch.nn.Embedding):\n"
        "    def __init__(self, vocab_size): super().__init__(vocab_size, vocab_size)\n"
        "    def forward(self, ids): os._exit(1)\n"
    )
    file = space_file(workshop, {"optim.lr": [0.1]}, "dying.py:Net", sweep={"seeds": 2})
    assert "No trial completed" in raylm_command("sweep", file, "run.dir=out", "cluster.max_failures=0").ends_with(1)
    assert [(row["status"], row["train.seed"]) for row in trials()] == [("failed", "0"), ("failed", "1")]
