"""Sweeps: first their parts, then whole sweeps with a stand-in for Ray Tune, and last whole sweeps on Ray."""

import csv
import errno
import itertools
import json
import pickle
import random
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import raylm
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.cluster import tuning
from raylm.cluster.resources import WorkerResources
from raylm.cluster.session import Cluster, train_here
from raylm.drivers.jobs import JobBuilder
from raylm.drivers.sweep.datasets import Datasets
from raylm.drivers.sweep.metric_names import check_metric
from raylm.drivers.sweep.points import PendingPoint
from raylm.drivers.sweep.search import SweepSearch
from raylm.drivers.sweep.trial import PointRunner
from raylm.errors import RaylmError, Stopped, StorageError, UserError
from raylm.settings import space
from raylm.storage import Place
from raylm.storage.lock import LeaseLost
from raylm.training.step import TrainStep
from tests.clusters import Command, Gates, raylm_command
from tests.stored.misread import write_corpus
from tests.support import FAMILIES, ROOT, column, sentences, wait_until, write_jsonl


def space_file(workshop, search, family="gpt", changes=None, **other_sections):
    content = {"recipe": workshop.recipe_file(family, changes), "search": search, **other_sections}
    Path("space.yaml").write_text(yaml.safe_dump(content))
    return "space.yaml"


def read_trials_csv():
    with open("out/trials.csv", newline="") as file:
        return list(csv.DictReader(file))


def sweep_state():
    return SweepFolder.at(Place.of("out")).state()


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
        ({"optim.lr": [0.1], "optim": {"lr": [0.2]}}, "given twice"),
        ({"train.seed": list(range(1001))}, "the limit is 1,000"),
        ({f"optim.{key}": list(range(1, 1001)) for key in ("lr", "clip", "eps", "warmup")}, "the limit is 1,000,000"),
    ],
)
def test_a_bad_space_is_rejected_before_ray_starts(workshop, cli, search, expected):
    result = cli("sweep", space_file(workshop, search))
    assert result.status == 2
    assert expected in result.err
    assert "Starting Ray" not in result.err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["sweep.trials=1e12"], "Lower sweep.trials"),
        (["sweep.seeds=1e9"], "sweep.seeds"),
        (["sweep.trials=2000", "sweep.seeds=1000"], "2,000,000 trials"),
        (["sweep.early_stopping=true", "sweep.reduction=1.000000001"], "rungs"),
        (["metric=val/los"], "Did you mean val/loss?"),
        (["metric=loss"], "Did you mean val/loss?"),
        (["metric=val/web/loss"], "not a metric of these runs"),
        (["metric=moe/balance_loss"], "not a metric of these runs"),
    ],
)
def test_a_bad_setting_of_a_sweep_is_rejected_before_its_folder_is_made(workshop, cli, words, expected):
    result = cli("sweep", space_file(workshop, {"optim.lr": {"uniform": [0.1, 1]}}), "run.dir=out", *words)
    assert result.status == 2
    assert expected in result.err
    assert not Path("out").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_metric_that_a_family_logs_is_accepted(workshop, family):
    run = workshop.trained(family)
    logged = {name for record in run.metrics for name in record} | {f"val/{name}" for name in run.report["val"]}
    loaded = space.load(space_file(workshop, {"optim.lr": [0.1]}, family))
    dataset = workshop.job(family).dataset
    assert {"val/loss", "train/loss"} < logged
    for metric in logged:
        check_metric(replace(loaded, metric=metric), dataset)


@pytest.mark.parametrize(
    ("mode", "metrics"),
    [
        ("min", "val/loss val/paper_scans/loss val/accuracy_set/loss val/bits_per_sample train/accuracy_loss"),
        ("max", "val/accuracy val/mask_0.5/top5_accuracy perf/tokens_per_s perf/wall_utilisation io/bytes_per_s"),
        (None, "val/f1 val/inaccuracy"),
    ],
)
def test_a_metrics_direction_follows_from_the_last_part_of_its_name(mode, metrics):
    assert {space.mode_by_name(metric) for metric in metrics.split()} == {mode}


def test_a_grid_keeps_the_order_of_stored_sweeps_and_is_never_built(workshop, monkeypatch):
    grids = {"train.seed": [1, 2, 3], "optim.clip": [1.0, 2.0], "model.layers": [1, 2, 3, 4]}
    content = {"recipe": workshop.recipe_file(), "search": grids, "sweep": {"seed": 5}}
    expected = [dict(zip(grids, values, strict=True)) for values in itertools.product(*grids.values())]
    random.Random(5).shuffle(expected)
    small = space.load(content)
    assert [small.point(number) for number in range(small.size)] == expected

    keys = ["train.seed", "data.seed", "optim.clip", "optim.warmup", "model.layers"]
    large = space.load(content | {"search": {key: list(range(1, 11)) for key in keys}})
    assert len({tuple(large.point(number).values()) for number in range(2000)}) == 2000
    loaded_points = []
    monkeypatch.setattr(space.Space, "config", lambda self, point: loaded_points.append(point) or self.base)
    Datasets().prepare_all(large, map)
    assert len(loaded_points) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("optim.lr: [yes, 0.1]", "should be a number"),
        ("optim.lr: {uniform: [no, yes]}", "should be a number"),
        ("optim.lr: {grid: [yes], times_recipe: true}", "must be numbers"),
        ("optim.lr: [1e38]", "should be at most"),
        ("optim.lr: &loop [*loop]", "space.yaml"),
    ],
)
def test_a_space_file_is_read_as_strictly_as_a_recipe(text, expected):
    Path("space.yaml").write_text(f"search:\n  {text}")
    with pytest.raises(UserError, match=expected):
        space.load("space.yaml")


def test_a_space_file_means_what_was_typed():
    Path("space.yaml").write_text("search:\n  train.steps: [0100, 2k]\nsearch:\n  train.seed: {integer: [010, 1k]}")
    search = space.load("space.yaml").search
    assert (search["train.steps"].grid, search["train.seed"].integer) == ([100, 2000], (10, 1000))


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


@pytest.mark.parametrize(
    ("search", "is_fair"),
    [
        ({"data.seq_len": [64, 24]}, True),
        ({"data.seq_len": [64, 12]}, False),
        ({"data.seq_len": {"integer": [12, 64]}}, False),
        ({"data.tokenizer": ["char", "byte"]}, False),
        ({"optim.lr": [0.1, 0.2]}, True),
    ],
)
def test_a_search_that_would_cut_examples_at_different_places_is_refused(workshop, search, is_fair):
    """Each example has about 14 characters, and 24 bytes."""
    records = [{"q": f"{number}:", "text": "é" * 10} for number in range(100, 160)]
    Path("pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    seq_len = 12 if "optim.lr" in search else 16
    changes = {"data.path": "pairs.jsonl", "data.prompt_field": "q", "data.seq_len": seq_len}
    loaded = space.load(space_file(workshop, search, changes=changes))
    datasets = Datasets()
    datasets.prepare_all(loaded, map)
    if is_fair:
        assert datasets.with_comparable_metric(loaded).metric == "val/loss"
    else:
        with pytest.raises(UserError, match="would not be scored on the same text"):
            datasets.with_comparable_metric(loaded)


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
    scores_by_point = {0: [1.0, 5.0], 1: [3.0, 2.0], 2: [0.5, None]}
    folder = SweepFolder(Place.of("out"), identity={}, metric="val/loss", sign=1)
    for point, scores in scores_by_point.items():
        for seed, score in enumerate(scores):
            trial = Trial(f"{point}-{seed}", point, {"train.sample_prompt": '=1+1,"\n'}, seed, score=score)
            trial.status = "completed" if score else "diverged"
            folder.trials.append(trial)
            folder.run(trial).config_file.write(trial.name.encode())
    folder.save()

    best = read_trials_csv()[0]
    assert best["trial"] == "1-0"  # It has the first seed, and not the luckier one.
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
        is_asked_to_stop=lambda: False,
    )
    for number in points:
        search.next_point(number)
    return search


@pytest.mark.parametrize(("sign", "better", "worse"), [(1, 1.0, 3.0), (-1, 3.0, 1.0)])
def test_asha_keeps_the_late_scores_of_a_resumed_trial_out_of_early_rungs(sign, better, worse):
    trials = [
        Trial("ended", 0, {}, status="completed", score=2.0, judged=[(0.1, 2.0)]),
        Trial("interrupted", 1, {}, judged=[(0.4, 2.0)]),
        Trial("worse", 2, {}, seed=0),
        Trial("worse-with-another-seed", 2, {}, seed=1),
        Trial("better", 3, {}),
    ]
    search = search_for(SweepFolder(Place.of("out"), identity={}, metric="metric", sign=sign, trials=trials))
    for fraction_done in (0.4, 0.5, 0.6, 0.7):  # At the first rung, this score would stop every other trial.
        assert search.on_result(1, {"trial": "interrupted", "fraction_done": fraction_done, "score": -100.0 * sign})
    assert not search.on_result(2, {"trial": "worse", "fraction_done": 0.1, "score": worse})
    assert search.on_result(3, {"trial": "better", "fraction_done": 0.1, "score": better})
    assert [trial.status for trial in trials] == ["completed", "unfinished", "stopped", "stopped", "unfinished"]


def test_a_lossy_trial_stops_no_other_trial():
    trials = [Trial("lossy", 0, {}, status="completed", judged=[(0.1, 0.5)], lost_fraction=0.5), Trial("whole", 1, {})]
    search = search_for(SweepFolder(Place.of("out"), identity={}, metric="metric", sign=1, trials=trials))
    assert search.on_result(1, {"trial": "whole", "fraction_done": 0.1, "score": 5.0})


def test_a_resumed_trial_reports_each_evaluation_at_its_own_stage(workshop):
    job = workshop.job(changes={"train.eval_every": 2})
    workshop.train_job(job, stop_at=7)
    runner = PointRunner([job], metric="val/loss", train=train_here, may_stop_early=True)
    results = list(itertools.takewhile(lambda result: "done" not in result, iter(runner.next_result, None)))

    reported = [(result["fraction_done"], result["score"]) for result in results if "fraction_done" in result]
    assert reported == [(record["step"] / 12, record["val/loss"]) for record in job.run.metrics[1:-1:2]]


@pytest.mark.parametrize(("is_stopping", "status"), [(False, "failed"), (True, "unfinished")])
def test_a_crash_fails_a_trial_unless_the_sweep_is_stopping(is_stopping, status):
    trial = Trial("trial", 0, {})
    search = search_for(SweepFolder(Place.of("out"), identity={}, metric="val/loss", sign=1, trials=[trial]))
    search.is_asked_to_stop = lambda: is_stopping
    search.on_crash(0)
    assert trial.status == status
    assert Path("out/trial/error.txt").exists() == (status == "failed")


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


@pytest.mark.slow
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
    assert sweep_state().status == "stopped"
    run = raylm.Run(Place.of("out/trial-000"))
    assert run.checkpoints.all()[-1].step == 7

    frame = raylm.sweep(file, "run.dir=out", "sweep.time=1h")
    assert list(frame["status"]) == ["completed"] * 2
    assert "is spent" not in capsys.readouterr().err
    assert column(run, "step") == list(range(1, 13))


@pytest.mark.slow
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


SHORT = {"train.steps": 2}


@pytest.mark.parametrize("way", ["Ctrl-C twice", "raylm stop"])
def test_a_sweep_that_is_stopped_while_ray_starts_says_so_and_resumes(workshop, without_ray, monkeypatch, way):
    def connect(self, log_to):
        state = sweep_state()
        assert (state.status, state.trials, state.datasets) == ("running", 2, [workshop.job().dataset.path])
        if way == "Ctrl-C twice":
            raise KeyboardInterrupt
        assert raylm.stop("out")

    file = space_file(workshop, {"optim.lr": [0.01, 0.003]}, changes=SHORT)
    with monkeypatch.context() as patch, pytest.raises((Stopped, KeyboardInterrupt)):
        patch.setattr(Cluster, "connect", connect)
        patch.setattr(tuning, "tune", lambda search, *_, **__: wait_until(search.should_stop))
        raylm.sweep(file, "run.dir=out")
    assert sweep_state().status == "stopped"

    assert list(raylm.sweep(file, "run.dir=out")["status"]) == ["completed"] * 2
    assert sweep_state().status == "completed"
    assert json.loads(Path("out/sweep.json").read_text())["reading"] == 2


def test_a_misspelt_metric_of_an_own_family_costs_one_trial_which_is_kept(workshop, without_ray, cli):
    file = space_file(workshop, {"optim.lr": [0.01, 0.003]}, changes=SHORT | Gates().settings)
    result = cli("sweep", file, "run.dir=out", "metric=val/acuracy")
    assert result.status == 2
    assert "Did you mean val/accuracy?" in result.err
    (report,) = Path("out").glob("*/report.json")
    written_at = report.stat().st_mtime_ns

    frame = raylm.sweep(file, "run.dir=out", "metric=val/accuracy")
    assert list(frame["status"]) == ["completed"] * 2
    assert frame["val/accuracy"].is_monotonic_decreasing
    assert report.stat().st_mtime_ns == written_at
    assert "metric was val/accuracy" in cli("sweep", file, "run.dir=out").err


@pytest.mark.parametrize(("optimizers", "is_idle"), [({}, True), ({"optim.name": ["adamw", "sgd"]}, False)])
def test_a_searched_key_without_effect_gets_a_warning(workshop, without_ray, cli, optimizers, is_idle):
    file = space_file(workshop, {"optim.momentum": [0.8, 0.9]} | optimizers, changes=SHORT)
    result = cli("sweep", file, "run.dir=out", "sweep.trials=1")
    assert result.status == 0
    assert result.err.count("optim.momentum has no effect with optim.name=adamw") == is_idle


@pytest.mark.slow
def test_a_sweep_that_lost_its_lease_leaves_the_record_to_its_successor(workshop, without_ray, monkeypatch, s3):
    place = Place.of(s3("taken-over"))

    def tune_after_a_takeover(search, cluster, **options):
        search.next_point(0)
        (place / "sweep.json").write(b"theirs")
        (place / ".lock").write_json((place / ".lock").read_json() | {"token": "theirs"})
        search.on_crash(0)

    monkeypatch.setattr(tuning, "tune", tune_after_a_takeover)
    with pytest.raises(LeaseLost):
        raylm.sweep(space_file(workshop, {"optim.lr": [0.01]}), f"run.dir={s3('taken-over')}")
    assert (place / "sweep.json").read() == b"theirs"


def failing_with(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), StorageError("No space left")])
def test_a_full_disk_ends_the_sweep_and_fails_no_trial(workshop, without_ray, monkeypatch, error):
    file = space_file(workshop, {"optim.lr": [0.01, 0.003]}, changes=SHORT)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(TrainStep, "step", failing_with(error))
        raylm.sweep(file, "run.dir=out")
    assert [row["status"] for row in read_trials_csv()] == ["unfinished"]
    assert sweep_state().status == "crashed"
    assert list(raylm.sweep(file, "run.dir=out")["status"]) == ["completed"] * 2


@pytest.mark.parametrize("error", [KeyError("the cause"), RaylmError("Worker 0 failed.\nTraceback\nthe cause")])
def test_a_failed_trial_has_its_whole_error_in_a_file(workshop, without_ray, monkeypatch, error):
    monkeypatch.setattr(TrainStep, "step", failing_with(error))
    with pytest.raises(RaylmError, match="the cause"):
        raylm.sweep(space_file(workshop, {"optim.lr": [0.01]}), "run.dir=out")
    assert str(error) in Path("out/trial-000/error.txt").read_text()


def test_a_tokenizer_that_loses_text_is_marked_and_does_not_win(workshop, without_ray, cli):
    import tokenizers

    # This tokenizer has no unknown token, so it drops every character outside its alphabet.
    alphabet = sorted(set("".join(sentences(40))))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save("lossy.json")
    texts = [text + "Привет" * 20 for text in sentences(40)]
    data = {"data.path": write_jsonl("a.jsonl", texts[:30]), "data.validation_path": write_jsonl("b.jsonl", texts[30:])}
    file = space_file(workshop, {"data.tokenizer": ["byte", "lossy.json"]}, changes=SHORT | data)

    result = cli("sweep", file, "run.dir=out")
    whole, lossy = read_trials_csv()
    assert float(lossy["val/bits_per_byte"]) < float(whole["val/bits_per_byte"])
    assert (whole["data.tokenizer"], float(whole["text_lost"])) == ("byte", 0)
    assert float(lossy["text_lost"]) > 0.5
    assert yaml.safe_load(Path("out/best.yaml").read_text())["data"]["tokenizer"] == "byte"
    assert "text_lost" in result.out
    assert "rank behind the others" in result.err

    alone = cli("sweep", file, "run.dir=alone", "search.data.tokenizer=[lossy.json]")
    assert "its tokenizer lost text" in alone.out
    assert Path("alone/best.yaml").read_text().startswith("# Warning: The tokenizer of trial-000 lost")
    assert raylm.sweep(file, "run.dir=alone", "search.data.tokenizer=[lossy.json]")["text_lost"][0] > 0.5


@pytest.mark.parametrize("folder", [["run.dir=out"], []])
def test_a_sweep_of_the_first_release_goes_on_with_the_data_that_it_misread(
    workshop, without_ray, monkeypatch, cli, folder
):
    data = write_corpus("splits") | {"data.seq_len": 4, "data.validation_fraction": 0.3}
    file = space_file(workshop, {"optim.lr": [0.01, 0.003]}, changes=SHORT | data)
    with monkeypatch.context() as patch:
        patch.setattr(JobBuilder, "prepare", JobBuilder.prepare_as_first_release)
        path = Path(raylm.sweep(file, *folder, "sweep.trials=1").attrs["path"])
    record = json.loads((path / "sweep.json").read_text())
    del record["reading"]
    (path / "sweep.json").write_text(json.dumps(record))

    result = cli("sweep", file, *folder)
    assert result.status == 0, result.err
    assert result.err.count("the data that it began with") == 1
    assert raylm.Run(Place.of(path / "trial-001")).record()["identity"]["data"] == record["identity"]["data"]


def test_a_sweep_keeps_what_the_user_put_into_its_folder(workshop, without_ray, cli):
    file = space_file(workshop, {"optim.lr": [0.01]}, changes=SHORT)
    for name in ("theirs/stop", "out/.tune/notes", "out/.draft-chapter1.md"):
        Place.of(name).write(b"mine")
    assert cli("sweep", file, "run.dir=theirs").status == 2
    assert [path.name for path in Path("theirs").iterdir()] == ["stop"]

    raylm.sweep(file, "run.dir=out")
    recipe = Path("out/best.yaml").read_text()
    Path("out/best.yaml").write_text(f"{recipe}# mine")
    assert "The edited version is now best.edited-" in cli("sweep", file, "run.dir=out").err
    assert [copy.read_text() for copy in Path("out").glob("*.edited-*")] == [f"{recipe}# mine"]
    assert Path("out/best.yaml").read_text() == recipe
    assert Path("out/.tune/notes").read_text() == Path("out/.draft-chapter1.md").read_text() == "mine"


def test_a_sweep_of_the_first_release_is_completed_and_stays_marked_as_old():
    shutil.copytree(ROOT / "tests/stored/v1/sweep", "out")
    assert sweep_state().status == "completed"
    SweepFolder.at(Place.of("out")).save()
    assert "reading" not in json.loads(Path("out/sweep.json").read_text())
    assert not list(Path("out").glob("*.edited-*"))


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
    from mlflow import MlflowClient

    gates = Gates(15)
    changes = gates.settings | {"data.cache_dir": "cache", "train.checkpoint_every": 5, "wandb.project": "tests"}
    search = {"train.steps": [4, 20], "optim.lr": [0.01, 1e30], "model.heads": [4, 5]}
    words = [
        "sweep",
        space_file(workshop, search, changes=changes),
        "run.dir=out",
        "sweep.seed=3",
        "run.trackers=[tensorboard,mlflow]",
    ]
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
    assert list(Path("out", best["trial"]).glob("tensorboard/events.out.tfevents.*"))
    tracked = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db").search_runs(["1"], "tags.`raylm.sweep` = 'out'")
    assert sorted(run.info.run_name for run in tracked) == sorted(
        f"out/{row['trial']}" for row in rows if row["status"] != "failed"
    )
    assert (
        "not divisible"
        in Path("out", next(row["trial"] for row in rows if row["status"] == "failed"), "error.txt").read_text()
    )
    assert not list(Path("out").glob(".draft-*"))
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
        "    def forward(self, ids): return os._exit(1) if torch.is_grad_enabled() else super().forward(ids)\n"
    )
    file = space_file(workshop, {"optim.lr": [0.1]}, "dying.py:Net", sweep={"seeds": 2})
    assert "No trial completed" in raylm_command("sweep", file, "run.dir=out", "cluster.max_failures=0").ends_with(1)
    assert [(row["status"], row["train.seed"]) for row in read_trials_csv()] == [("failed", "0"), ("failed", "1")]
    assert "Its process died" in Path("out/trial-000-seed-0/error.txt").read_text()
