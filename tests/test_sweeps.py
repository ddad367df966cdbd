"""Sweeps: first their parts, then whole sweeps with a stand-in for Ray Tune, and last whole sweeps on Ray."""

import csv
import itertools
import json
import pickle
import signal
from pathlib import Path

import pytest
import yaml

import raylm
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.cluster import tuning
from raylm.cluster.resources import WorkerResources
from raylm.cluster.session import Cluster, train_here
from raylm.drivers.sweep.datasets import Datasets
from raylm.drivers.sweep.points import PendingPoint
from raylm.drivers.sweep.search import SweepSearch
from raylm.drivers.sweep.trial import PointRunner
from raylm.errors import RaylmError, UserError
from raylm.settings import space
from raylm.storage import Place
from tests.clusters import Command, Gates, raylm_command
from tests.support import FAMILIES, column, wait_until


def space_file(workshop, search, family="gpt", changes=None, **other_sections):
    content = {"recipe": workshop.recipe_file(family, changes), "search": search, **other_sections}
    Path("space.yaml").write_text(yaml.safe_dump(content))
    return "space.yaml"


def read_trials_csv():
    with open("out/trials.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_built_in_space_has_only_possible_points_at_both_sizes(family):
    full_recipe = "gpt-124m" if family == "gpt" else f"{family}-full"
    tiny = space.load(family)
    full = space.load(family, f"recipe={full_recipe}")
    for loaded in (tiny, full):
        for number in range(loaded.size):
            assert loaded.config(loaded.point(number)).model.family == family
    assert tiny.base.cluster.workers == 0
    assert full.base.cluster.workers == "auto"
    if family == "srcn":
        assert tiny.search["model.columns"].grid == [4, 8]
        assert full.search["model.columns"].grid == [80, 160]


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
def test_a_bad_space_is_rejected_before_ray_starts(workshop, cli, search, expected):
    result = cli("sweep", space_file(workshop, search))
    assert result.status == 2
    assert expected in result.err
    assert "Starting Ray" not in result.err


def test_points_and_overrides(workshop):
    search = {
        "model": {"layers": [1, 2, 3]},
        "optim.lr": {"loguniform": ["1e-4", "1e-1"]},
        "optim.name": ["sgd", "muon"],
        "train.steps": {"integer": [1, 2]},
    }
    file = space_file(workshop, search)
    loaded = space.load(file, "sweep.trials=60")
    points = [loaded.point(number) for number in range(60)]
    assert len({(point["model.layers"], point["optim.name"]) for point in points[:6]}) == 6
    assert 12 < len([point for point in points if point["optim.lr"] < 1e-3]) < 28
    assert {point["train.steps"] for point in points} == {1, 2}
    assert points[7] == space.load(file).point(7)
    assert points[7] != space.load(file, "sweep.seed=1").point(7)

    changed = space.load(file, "optim.lr=0.5", "train.steps=3", "search.model.layers=[4, 5]")
    assert (changed.size, changed.base.optim.lr, changed.search["model.layers"].grid) == (4, 0.5, [4, 5])


def test_a_search_over_tokenizers_ranks_by_bits_per_byte(workshop):
    def metric(family):
        loaded = space.load(space_file(workshop, {"data.tokenizer": ["char", "bpe"]}, family))
        datasets = Datasets()
        datasets.prepare_all(loaded, map)
        assert len(datasets.prepared) == 2
        return datasets.with_comparable_metric(loaded).metric

    assert metric("gpt") == "val/bits_per_byte"
    with pytest.raises(UserError, match="cannot compare"):
        metric("denoiser")


def test_optuna_learns_from_the_sweep_folder(workshop):
    from raylm.drivers.sweep.optuna_search import suggest

    search = {"optim.momentum": {"uniform": [0, 0.99]}, "optim.betas": {"choice": [[0.9, 0.95], [0.8, 0.9]]}}
    loaded = space.load(space_file(workshop, search))
    folder = SweepFolder(Place.of("out"), identity={}, metric="val/accuracy", sign=-1)
    for number in range(30):
        values = suggest(loaded, folder, number)
        score = -abs(values["optim.momentum"] - 0.8)
        folder.trials.append(Trial("", number, values, status="completed", score=score))
    near_the_optimum = [trial for trial in folder.trials[15:] if abs(trial.score) < 0.15]
    assert len(near_the_optimum) > 9


def test_points_rank_by_their_mean_and_text_stays_text_in_the_table():
    scores_by_point = {0: [1.0, 5.0], 1: [2.0, 3.0], 2: [0.5, None]}
    folder = SweepFolder(Place.of("out"), identity={}, metric="val/loss", sign=1)
    for point, scores in scores_by_point.items():
        for seed, score in enumerate(scores):
            trial = Trial(f"{point}-{seed}", point, {"train.sample_prompt": '=1+1,"\n'}, seed, score=score)
            trial.status = "completed" if score else "diverged"
            folder.trials.append(trial)
            folder.run(trial).config_file.write(trial.name.encode())
    folder.save()

    best = read_trials_csv()[0]
    assert best["trial"] == "1-0"
    assert best["val/loss/mean"] == "2.5"
    assert float(best["val/loss/std"]) == pytest.approx(0.5**0.5)
    assert best["train.sample_prompt"] == "'=1+1,\"\n"
    assert Path("out/best.yaml").read_text() == "1-0"
    assert SweepFolder.at(Place.of("out")) == folder


@pytest.mark.parametrize(("lr", "status"), [(0.01, "completed"), (1e30, "diverged")])
def test_a_trial_whose_end_was_not_recorded_is_not_trained_again(workshop, lr, status):
    job = workshop.job(changes={"optim.lr": lr})

    def final_result(train):
        runner = PointRunner([job], metric="val/loss", train=train, may_stop_early=False)
        runner.thread.join()
        return runner.next_result()

    first = final_result(train_here)
    again = final_result(train=None)
    assert first["status"] == again["status"] == status
    assert again.items() <= first.items()


def search_for(folder):
    """Return a search that has handed out each unfinished point, with the point's number as its id."""
    points = {number: trials for number, trials in folder.points().items() if trials[0].status == "unfinished"}
    search = SweepSearch(
        (PendingPoint(trials, jobs=[]) for trials in points.values()),
        folder,
        space.SweepSettings(early_stopping=True),
        train=train_here,
        on_trial_end=lambda trial: None,
        should_stop=lambda: False,
    )
    for number in points:
        search.next_point(number)
    return search


@pytest.mark.parametrize(("sign", "better", "worse"), [(1, 1.0, 3.0), (-1, 3.0, 1.0)])
def test_asha_remembers_ended_trials_and_forgets_interrupted_ones(sign, better, worse):
    trials = [
        Trial("ended", 0, {}, status="completed", score=2.0, judged=[(0.1, 2.0)]),
        Trial("interrupted", 1, {}, judged=[(0.1, -100.0 * sign)]),  # This score would stop every other trial.
        Trial("worse", 2, {}, seed=0),
        Trial("worse-with-another-seed", 2, {}, seed=1),
        Trial("better", 3, {}),
    ]
    search = search_for(SweepFolder(Place.of("out"), identity={}, metric="metric", sign=sign, trials=trials))
    assert not search.on_result(2, {"trial": "worse", "fraction_done": 0.1, "score": worse})
    assert search.on_result(3, {"trial": "better", "fraction_done": 0.1, "score": better})
    assert [trial.status for trial in trials] == ["completed", "unfinished", "stopped", "stopped", "unfinished"]
    assert trials[1].judged == []


@pytest.mark.parametrize(("is_stopping", "status"), [(False, "failed"), (True, "unfinished")])
def test_a_crash_fails_a_trial_unless_the_sweep_is_stopping(is_stopping, status):
    trial = Trial("trial", 0, {})
    search = search_for(SweepFolder(Place.of("out"), identity={}, metric="val/loss", sign=1, trials=[trial]))
    search.should_stop = lambda: is_stopping
    search.on_crash(0)
    assert trial.status == status


def tune_in_this_process(search, cluster, *, concurrency, scratch):
    """Make the calls that `tuning.tune` makes, for one point at a time."""
    for point_id in itertools.count():
        start_point = search.next_point(point_id)
        if start_point is None:
            return
        point = pickle.loads(pickle.dumps(start_point))()
        while not search.should_stop():
            result = point.next_result()
            if result.get("done") or not search.on_result(point_id, result):
                break
        point.close()


@pytest.fixture
def without_ray(monkeypatch):
    """Lets `raylm.sweep` run its trials in this process."""
    resources = WorkerResources(min_workers=1, max_workers=1, per_worker={}, threads=1, is_private=True, capacity=1)
    monkeypatch.setattr(Cluster, "connect", lambda self, log_to=None: None)
    monkeypatch.setattr(Cluster, "worker_resources", resources)
    monkeypatch.setattr(tuning, "tune", tune_in_this_process)


def grid_in_order(workshop, key, values):
    """Return a search whose grid is tried in the order of `values`. Grids are shuffled, so this undoes the shuffle."""
    shuffled = space.load(space_file(workshop, {key: values}))
    tried = [shuffled.point(number)[key] for number in range(len(values))]
    return {key: [values[tried.index(value)] for value in values]}


def test_asha_stops_a_trial_for_lagging_behind_one_of_an_earlier_start(workshop, without_ray):
    search = grid_in_order(workshop, "optim.lr", [0.003, 1e-6, 0.01])
    file = space_file(workshop, search, sweep={"early_stopping": True})
    assert list(raylm.sweep(file, "run.dir=out", "sweep.trials=1")["status"]) == ["completed"]

    frame = raylm.sweep(file, "run.dir=out")
    assert list(frame["optim.lr"]) == [0.01, 0.003, 1e-6]
    assert list(frame["status"]) == ["completed", "completed", "stopped"]
    assert list(frame["steps"]) == [12, 12, 4]  # The first evaluation is at step 4.


def test_a_time_budget_interrupts_a_trial_and_the_next_start_resumes_it(workshop, without_ray, monkeypatch, capsys):
    gates = Gates(6)

    def tune_and_release_when_time_is_up(search, cluster, **options):
        point = search.next_point(0)()
        wait_until(lambda: list(gates.folder.glob("held-6-*")))
        wait_until(search.should_stop)
        point.stop.set()
        gates.open(6)
        point.close()
        assert search.next_point(1) is None

    file = space_file(workshop, {"optim.lr": [0.01, 0.003]}, changes=gates.settings)
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "tune", tune_and_release_when_time_is_up)
        with pytest.raises(RaylmError, match="Allow more time"):
            raylm.sweep(file, "run.dir=out", "sweep.time=1s")
    assert "The budget of 1s is spent" in capsys.readouterr().err
    assert [row["status"] for row in read_trials_csv()] == ["unfinished"]
    run = raylm.Run(Place.of("out/trial-000"))
    assert run.checkpoints.all()[-1].step == 7

    frame = raylm.sweep(file, "run.dir=out", "sweep.time=1h")
    assert list(frame["status"]) == ["completed"] * 2
    assert "is spent" not in capsys.readouterr().err
    assert column(run, "step") == list(range(1, 13))


def test_an_optuna_sweep_tries_the_same_points_with_and_without_a_resume(workshop, without_ray):
    search = {"optim.lr": {"log_uniform": [1e-5, 1e-2]}, "model.layers": {"choice": [1, 2]}}
    file = space_file(workshop, search, changes={"train.steps": 3}, sweep={"method": "optuna", "trials": 7})
    unbroken = raylm.sweep(file, "run.dir=unbroken")
    assert list(unbroken["status"]) == ["completed"] * 7  # The last two points come from Optuna's model.
    assert unbroken["val/loss"].is_monotonic_increasing
    assert unbroken["optim.lr"].nunique() == 7
    assert unbroken["optim.lr"].between(1e-5, 1e-2).all()
    assert yaml.safe_load(Path("unbroken/best.yaml").read_text())["optim"]["lr"] == unbroken["optim.lr"][0]

    raylm.sweep(file, "run.dir=out", "sweep.trials=6")
    assert raylm.sweep(file, "run.dir=out").equals(unbroken)


@pytest.mark.ray
def test_early_stopping_with_two_worker_trials_frees_all_cpus(workshop):
    """The caller has started a cluster of four CPUs, so the third trial needs the CPUs of an earlier one.

    Each trial is worse than the one before, so at least one is stopped, whichever of the first two starts first.
    """
    changes = {"train.steps": 30, "train.eval_every": 3, "cluster.workers": 2, "train.micro_batch_size": None}
    search = grid_in_order(workshop, "optim.lr", [0.01, 1e-4, 1e-6])
    file = space_file(workshop, search, changes=changes, sweep={"early_stopping": True})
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
    with Command("python", "driver.py") as command:
        assert "2 at a time" in command.ends_with(0)

    rows = read_trials_csv()
    assert len(rows) == 3
    assert {row["status"] for row in rows} == {"completed", "stopped"}
    assert json.loads(Path("out", rows[0]["trial"], "report.json").read_text())["workers"] == 2


@pytest.mark.ray
def test_a_killed_sweep_goes_on_and_failing_trials_are_recorded(workshop, cli):
    """The sweep begins with an empty cache, so it has to prepare its data first."""
    gates = Gates(15)
    changes = gates.settings | {"data.cache_dir": "cache", "train.checkpoint_every": 5, "wandb.project": "tests"}
    search = {"train.steps": [4, 20], "optim.lr": [0.01, 1e30], "model.heads": [4, 5]}
    words = ["sweep", space_file(workshop, search, changes=changes), "run.dir=out", "sweep.seed=3"]
    with raylm_command(*words) as command:
        gates.reached(15, 1, command)
        wait_until(lambda: Path("out/best.yaml").exists())
        command.process.kill()
        output = command.ends_with(-signal.SIGKILL)
    assert output.count("Preparing") == 1
    assert output.index("Preparing") < output.index("Trying")

    report_times = {file: file.stat().st_mtime_ns for file in Path("out").glob("*/report.json")}
    gates.open(15)
    output = raylm_command(*words).ends_with(0)
    assert "Resuming the sweep" in output
    assert "INFO" not in output
    assert "raylm pretrain" in output
    assert report_times == {file: file.stat().st_mtime_ns for file in report_times}

    rows = read_trials_csv()
    assert sorted(row["status"] for row in rows) == ["completed"] * 2 + ["diverged"] * 2 + ["failed"] * 4
    for row in rows:
        assert ("not divisible" in row["reason"]) == (row["model.heads"] == "5")
    best = rows[0]
    assert (best["train.steps"], best["optim.lr"]) == ("20", "0.01")
    assert yaml.safe_load(Path("out/best.yaml").read_text())["wandb"]["group"] == "out"
    assert list(Path("out", best["trial"]).glob("wandb/offline-run-*"))
    assert raylm.pretrain("out/best.yaml", "wandb.project=null").report["val"]["loss"] == float(best["val/loss"])

    again = cli(*words)
    assert again.status == 0
    assert "Starting Ray" not in again.err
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
    assert [(row["status"], row["train.seed"]) for row in read_trials_csv()] == [("failed", "0"), ("failed", "1")]
