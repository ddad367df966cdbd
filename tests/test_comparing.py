"""Whole comparisons, with a stand-in for Ray Tune. tests/test_joined_cluster.py has one on Ray."""

import csv
import errno
import html
import json
import math
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import yaml

import raylm
from raylm.artifacts.comparison_folder import ComparisonFolder
from raylm.drivers.compare import driver
from raylm.errors import RaylmError, Stopped, StorageError, UserError
from raylm.storage import Place
from raylm.training.step import TrainStep
from tests.support import FAMILIES, MODELS, ROOT, assert_same_weights, documents, sentences, write_jsonl
from tests.test_chat import TEMPLATES, chat, save_tokenizer, write_chats
from tests.test_prompts import write_pairs
from tests.without_tune import in_process_tune

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 16)
        self.head = nn.Linear(16, vocab_size)

    def forward(self, ids):
        return self.head(self.embedding(ids))

class Peeks(Net):
    def forward(self, ids):
        return super().forward(ids.roll(-1, 1))

class PeeksOnceTrained(Net):
    steps = 0

    def forward(self, ids):
        self.steps += self.training and len(ids) == 5  # Only training has batches of five.
        return super().forward(ids.roll(-1, 1) if self.steps > 3 else ids)

class Crashes(Net):
    def forward(self, ids):
        assert len(ids) != 5, "a bug in training"
        return super().forward(ids)

class Unbuilt(Net):
    def __init__(self, vocab_size):
        raise KeyError("a bug in the constructor")
"""
SMALL = {
    "model": {"family": "gpt", "width": 16, "layers": 1, "heads": 2},
    "data": {"tokenizer": "char", "seq_len": 16, "validation_fraction": 0.05},
    "train": {"batch_size": 5},
    "optim": {"lr": 0.02, "schedule": "wsd", "warmup": 2, "decay": 0.5},
}
# With this, a cell is one run for the search and one fresh seed.
LEAST = {"compare.lr_trials": 1, "compare.lr_extensions": 0, "compare.seeds": 1, "compare.flops": 1e7}
LEAST["train.eval_rows"] = 5


def write_files(workshop):
    paths = {"data.path": workshop.corpus, "data.cache_dir": str(workshop.folder / "cache")}
    Path("small.yaml").write_text(yaml.safe_dump(SMALL | paths))
    Path("mine.py").write_text(NET)


@pytest.fixture
def tune(workshop):
    """The stand-in. Drawing the result files takes longer than training, so only `finished` has them."""
    write_files(workshop)
    with in_process_tune() as tune, patch.object(driver, "write_files"):
        yield tune


MAIN = ["small.yaml", "mine.py:Net", "compare.flops=[1e7,2e7]", "compare.seeds=2", "compare.lr_extensions=1"]
MAIN.append("train.eval_rows=5")


@pytest.fixture(scope="module")
def finished(workshop, tmp_path_factory):
    """A comparison without run.dir that tests share, and so must not change."""
    home = tmp_path_factory.mktemp("comparison")
    with pytest.MonkeyPatch.context() as monkeypatch, in_process_tune() as tune:
        monkeypatch.chdir(home)
        write_files(workshop)
        result = raylm.compare(*MAIN)
    return SimpleNamespace(home=home, result=result, jobs=tune.started, folder=folder_of(result))


@pytest.fixture
def copy_of_finished(finished, tune):
    shutil.copytree(finished.home / "runs", "runs")
    return Path("runs", finished.folder.place.name)


def folder_of(result):
    return ComparisonFolder.at(Place.of(result.path))


def scores(result):
    return {(run.candidate, run.size, run.budget, run.seed): run.bits_per_byte for run in result.evidence.runs}


def test_the_results_are_those_of_fresh_paired_seeds_on_the_test_split(finished):
    with open(finished.folder.place.path + "/results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["candidate"], float(row["flops"]), row["seeds"]) for row in rows} == {
        (candidate, budget, "2") for candidate in ("small", "mine.py:Net") for budget in (1e7, 2e7)
    }
    assert {"report.html", "figure.pdf", "table.tex"} < {file.name for file in finished.folder.place.children()}

    jobs = {job.run.path: job for job in finished.jobs}
    for run in finished.result.evidence.runs:
        job = jobs.pop(run.path)
        assert (job.config.train.seed, job.config.data.seed) == (run.seed, 1337 + run.seed)
        assert abs(run.flops - run.budget) <= run.flops / job.config.train.steps / 2
    for job in jobs.values():  # The rest belong to the searches.
        assert (job.config.train.seed, job.config.data.seed) == (0, 1337)
        assert job.run.report["test"] is None

    run = finished.result.evidence.runs[-1]
    assert run.bits_per_byte == pytest.approx(raylm.evaluate(f"{run.path}/final")["test"]["bits_per_byte"], rel=1e-5)


def test_each_cell_trains_its_seeds_at_the_best_rate_of_its_own_search(finished):
    evidence = finished.result.evidence
    assert len(evidence.searches) == 4
    for search in evidence.searches:
        first_rates = {rate: search.scores[rate] for rate in (0.01, 0.02, 0.04)}
        assert len(search.scores) == (3 if min(first_rates, key=first_rates.get) == 0.02 else 4)
        assert search.lr == min(search.scores, key=search.scores.get)
        cell = [run for run in evidence.runs if (run.candidate, run.budget) == (search.candidate, search.budget)]
        assert [run.lr for run in cell] == [search.lr] * 2


def test_a_branch_equals_the_run_trained_alone(finished):
    folder = finished.folder
    branches = [trial for trial in folder.trials if trial.origin]
    assert len(branches) >= 6  # Each first rate of each candidate, and any seeds that share their rate.
    for trial in (branches[0], branches[-1]):
        branch = folder.run(trial)
        assert branch.metrics[0]["step"] > 1
        assert 0 < trial.own_seconds < trial.seconds
        alone = raylm.pretrain(str(branch.config_file), "train.resume_from=null", f"run.dir={trial.name}")
        assert_same_weights(branch.final, alone.final)
        assert trial.flops == alone.report["flops"]


def test_the_same_command_trains_nothing_and_prints_the_same_as_json(finished, copy_of_finished, tune, cli):
    result = cli("compare", *MAIN, "--json")
    assert result.status == 0, result.err
    assert tune.started == []
    assert "nothing to train" in result.err
    assert json.loads(result.out)["results"] == finished.result.to_dict()["results"]


@pytest.mark.slow
def test_only_what_is_added_or_edited_is_trained(finished, copy_of_finished, tune):
    def train(*arguments):
        tune.started.clear()
        result = raylm.compare(*arguments)
        assert Path(result.path) == copy_of_finished.absolute()
        return result, [job.run.place.name for job in tune.started]

    result, names = train(*MAIN, {"compare.seeds": 3})
    assert len(names) == 4 and all("-seed-3-" in name for name in names)
    assert scores(finished.result).items() < scores(result).items()

    train("small.yaml", LEAST)
    _, names = train("small.yaml", LEAST, {"compare.flops": [1e7, 3e7]})
    assert len(names) == 2 and all("-3e07-" in name for name in names)

    renamed = {"candidates": {"a": "small.yaml", "b": "mine.py:Net", "c": {"recipe": "small.yaml", "model.heads": 1}}}
    before, names = train(renamed, LEAST)
    assert sum(name.startswith("c-") for name in names) == 2 and not any(name.startswith("a-") for name in names)

    Path("mine.py").write_text(NET.replace("16", "8"))
    after, names = train(renamed, LEAST)
    assert len(names) == 2 and all(name.startswith("b-") for name in names)
    assert [key[0] for key, score in scores(after).items() if score != scores(before)[key]] == ["b"]


def test_a_dry_run_states_the_cost_that_the_comparison_then_has(tune, cli):
    words = ["small.yaml", "compare.flops=[1e7,4e7]", "compare.seeds=1", "compare.lr_trials=2", "train.eval_rows=5"]
    result = cli("compare", *words, "--dry-run")
    assert result.status == 0, result.err
    assert tune.started == [] and not Path("runs").exists()
    assert "6 runs and at most 1.39e8 FLOPs" in result.out  # Two branches each spare about half of 1e7.
    assert "up to 10 runs and 2.5e8 FLOPs" in result.out

    folder = folder_of(raylm.compare(*words, "compare.lr_extensions=0"))
    assert len(tune.started) == folder.expected == 6


def test_a_cell_trains_its_seeds_while_another_still_searches(workshop):
    write_files(workshop)
    in_progress = []

    def note_roles(search, job):
        in_progress.append({work.trial.role for work in search.running.values()})

    with in_process_tune(capacity=4) as tune, patch.object(driver, "write_files"):
        tune.before_training = note_roles
        raylm.compare("small.yaml", "mine.py:Net", LEAST)
    assert in_progress == [{"search"}, {"search", "seed"}, {"seed"}, {"seed"}]


@pytest.mark.slow
def test_all_five_families_enter_and_the_denoiser_by_its_bound(tune, capsys):
    for family in FAMILIES:
        content = SMALL | {"model": {"family": family, **MODELS[family]}, "data": {"tokenizer": "byte", "seq_len": 9}}
        Path(f"{family}.yaml").write_text(yaml.safe_dump(content))
    result = raylm.compare("small.yaml", *(f"{family}.yaml" for family in FAMILIES), LEAST, {"compare.flops": 2e7})
    assert dict(zip(result.table["candidate"], result.table["is_bound"], strict=True)) == {
        family: family == "denoiser" for family in ["small", *FAMILIES]
    }
    assert len({(job.dataset.identity, job.config.data.seq_len) for job in tune.started}) == 1
    assert "16, in place of 9 for gpt, 9 for moe" in capsys.readouterr().err


def test_a_ladder_with_a_mixer_and_a_class_gives_each_size_its_own_cell(tune):
    Path("mixer.py").write_text(
        "from torch import nn\n"
        "class Mixer(nn.Linear):\n"
        "    def __init__(self, width):\n"
        "        super().__init__(width, width)\n"
    )
    study = {
        "candidates": {"<b>/../x": {"recipe": "small.yaml", "model.mixer": "mixer.py:Mixer"}},
        "ladder": {"s": {"model.width": 8}, "m": {"model.width": 16}},
    }
    result = raylm.compare(study, LEAST, "run.dir=out")
    assert list(result.ladder["size"]) == ["s", "m"]
    assert result.ladder["parameters"].is_monotonic_increasing and len(result.table) == 1
    assert {job.run.place.parent.name for job in tune.started} == {"out"}

    Path("mixer.py").write_text(Path("mixer.py").read_text().replace("width, width", "width, width, bias=False"))
    assert raylm.compare(study, LEAST, "run.dir=out", dry_run=True).evidence.runs == []


class Bigram(torch.nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = torch.nn.Embedding(vocab_size, 16)
        self.head = torch.nn.Linear(16, vocab_size)

    def forward(self, ids):
        return self.head(self.embedding(ids))


def test_a_class_is_a_candidate_and_so_is_a_copy_on_other_seeds(tune):
    candidates = {"a": "small.yaml", "b": "small.yaml", "c": {"recipe": "small.yaml", "train.seed": 9}, "d": Bigram}
    result = raylm.compare({"candidates": candidates}, LEAST)
    a, b, c, _ = scores(result).values()
    assert a == b != c
    assert len(tune.started) == 6  # The first two share their runs.
    assert result.evidence.runs[-1].parameters == 33 * tune.started[0].dataset.vocabulary.size


def test_a_candidate_with_its_own_tokenizer_is_scored_on_the_same_text_or_refused(tune):
    own = {"recipe": "small.yaml", "data.tokenizer": "bpe", "data.vocab_size": 270}
    study = {"candidates": {"bytes": "small.yaml", "bpe": own}, "settings": {"data.tokenizer": "byte"}}
    Path("one.txt").write_text("\n".join(f"é {text} " for text in sentences(120)), encoding="utf-8")
    result = raylm.compare(study, LEAST, "data.path=one.txt")
    assert "bpe has its own, of 270 ids" in result.evidence.levelled["data.tokenizer"]
    one, other = {job.dataset.identity: job.dataset for job in tune.started}.values()
    for split in ("train", "validation", "test"):
        assert documents(one, split) == documents(other, split)
    assert scores(raylm.compare(study, LEAST, "data.path=one.txt", dry_run=True)) == scores(result)

    raylm.compare(study, LEAST, dry_run=True)  # This corpus holds out whole documents.
    with pytest.raises(UserError, match="would be another text"):
        raylm.compare(study, LEAST, "data.mixture.a.path=one.txt")


def test_chats_are_never_turned_into_plain_text_for_another_tokenizer(tune):
    save_tokenizer(TEMPLATES["turns"])
    write_chats("chats.jsonl", [chat(text, "a dog.") for text in sentences(120)])
    own = {"recipe": "small.yaml", "data.tokenizer": "tokenizer"}
    study = {"candidates": {"bytes": "small.yaml", "own": own}, "settings": {"data.tokenizer": "byte"}}
    settings = LEAST | {"data.path": "chats.jsonl", "data.seq_len": 256, "compare.flops": 1e8}
    with pytest.raises(UserError, match="one template"):
        raylm.compare(study, settings, dry_run=True)
    raylm.compare(study, settings, "data.chat_template=builtin", dry_run=True)


def test_examples_that_only_one_tokenizer_cuts_are_said_to_be_another_text(tune):
    write_pairs("pairs.jsonl", [(str(number), "the cat sees a dog. " * 3) for number in range(120)])
    own = {"recipe": "small.yaml", "data.tokenizer": "bpe", "data.vocab_size": 270, "data.seq_len": 80}
    study = {"candidates": {"bytes": "small.yaml", "bpe": own}, "settings": {"data.tokenizer": "byte"}}
    data = {"data.path": "pairs.jsonl", "data.prompt_field": "q", "data.field": "a"}
    (note,) = [note for note in raylm.compare(study, LEAST, data, dry_run=True).notes if "same text" in note]
    assert "in the tokens of bytes" in note


def test_seconds_become_steps_once(tune):
    budget = LEAST | {"compare.flops": None, "compare.seconds": 0.1}
    folder = folder_of(raylm.compare("small.yaml", budget))
    timing, search, seed = folder.trials
    assert search.steps == seed.steps == round(0.1 / timing.seconds_per_step)
    steps = [record["perf/train_seconds"] for record in folder.run(timing).metrics]
    assert 0 < timing.seconds_per_step < steps[-1] / 15  # A median of the last 30 cannot be more.

    timing.seconds_per_step = 0.01
    folder.save()
    result = raylm.compare("small.yaml", budget, {"compare.seconds": [0.001, 0.02]})
    assert [trial.steps for trial in folder_of(result).trials] == [timing.steps, 2, 2]
    assert "too small for one step, which takes 0.01 s" in " ".join(result.notes)


def test_a_budget_that_suits_a_candidate_badly_is_said_so_before_training(tune, cli):
    write_jsonl("few.jsonl", sentences(40))
    budgets = "compare.flops=[1e3,1e7,1e8,1e10]"
    result = cli("compare", "small.yaml", budgets, "data.path=few.jsonl", "optim.warmup=100", "--dry-run")
    assert "small at 1e3 FLOPs is left out. The budget is too small for one step" in result.err
    assert re.search(r"small at 1e7 FLOPs trains only \d steps", result.err)
    assert re.search(r"small at 1e8 FLOPs trains \d+ steps, and never reaches its peak rate", result.err)
    assert "small at 1e10 FLOPs repeats the data" in result.err

    result = cli("compare", "small.yaml", "compare.flops=1e3")
    assert result.status == 2 and "No budget is large enough" in result.err


def test_tasks_are_scored_by_the_seeds_alone_and_adding_them_trains_nothing_again(tune):
    before = raylm.compare("small.yaml", LEAST)
    item = {"context": "the cat", "choices": ["sees a dog.", "zzz"], "answer": 0}
    Path("quiz.jsonl").write_text(json.dumps(item))
    tune.started.clear()
    with patch.object(TrainStep, "step", side_effect=AssertionError):
        result = raylm.compare("small.yaml", LEAST, "eval.tasks=quiz.jsonl")
    (job,) = tune.started
    expected = raylm.evaluate(job.run.final, "eval.tasks=quiz.jsonl")["tasks"]["quiz"]["bits_per_byte"]
    assert result.table["tasks.quiz.bits_per_byte"][0] == pytest.approx(expected, rel=1e-5)
    assert scores(result) == scores(before)

    raylm.compare("small.yaml", LEAST, "eval.tasks=quiz.jsonl")
    assert len(tune.started) == 1
    assert "tasks.quiz.bits_per_byte" not in raylm.compare("small.yaml", LEAST).table


def test_the_caveats_of_a_task_reach_the_notes(tune):
    item = {"context": "the cat sees a dog and my bird", "choices": ["a dog", "宋"], "answer": 0}
    Path("quiz.jsonl").write_text(f"{json.dumps(item)}\n" * 3)
    result = raylm.compare("small.yaml", LEAST, "eval.tasks=quiz.jsonl", "eval.limit=2")
    (note,) = [note for note in result.notes if "quiz" in note]
    assert all(part in note for part in ("first 2 of 3 items", "2 too long", "2 with characters", "for small."))


def test_a_candidate_that_averages_its_weights_is_scored_by_the_average(tune):
    result = raylm.compare("small.yaml", LEAST, "optim.average=0.5")
    assert "The scores are those of the averaged weights for small." in result.notes
    (run,) = result.evidence.runs
    assert run.bits_per_byte == pytest.approx(raylm.evaluate(f"{run.path}/average")["test"]["bits_per_byte"], rel=1e-5)


def test_candidates_that_leak_or_fail_get_no_score_and_do_not_end_the_others(tune, capsys):
    names = ["Peeks", "PeeksOnceTrained", "Crashes", "Unbuilt"]
    arguments = ["small.yaml", *(f"mine.py:{name}" for name in names), LEAST]
    result = raylm.compare(*arguments)
    assert set(result.table["candidate"]) == {"small"}
    failures = {failure.candidate.removeprefix("mine.py:"): failure for failure in result.evidence.failures}
    kinds = {name: failure.kind for name, failure in failures.items()}
    assert kinds == {"Peeks": "refused", "PeeksOnceTrained": "refused", "Crashes": "failed", "Unbuilt": "failed"}
    assert "a bug in training" in failures["Crashes"].reason
    assert "a bug in the constructor" in failures["Unbuilt"].reason
    assert "mine.py:PeeksOnceTrained is refused" in capsys.readouterr().err
    assert not any(job.config.model.family.endswith(":Peeks") for job in tune.started)

    tune.started.clear()
    assert raylm.compare(*arguments).evidence.failures == result.evidence.failures
    assert [job.config.model.family.rpartition(":")[2] for job in tune.started] == ["Crashes"]


def test_a_comparison_that_is_left_without_a_point_fails(tune, cli):
    result = cli("compare", "small.yaml", "mine.py:Peeks", "compare.flops=1e7")
    assert result.status == 2 and "mine.py:Peeks is refused" in result.err
    assert tune.started == []

    with pytest.raises(RaylmError, match="No candidate has a score"):
        raylm.compare("small.yaml", LEAST, "optim.lr=1e30", "optim.name=sgd", "optim.clip=0", "run.dir=out")
    assert raylm.status("out")[0]["status"] == "crashed"


@pytest.mark.slow
def test_a_stop_a_crash_a_full_disk_and_a_deleted_origin_change_no_score(tune):
    arguments = ["small.yaml", LEAST, {"compare.flops": [2e7, 6e7]}]
    unbroken = raylm.compare(*arguments, "run.dir=unbroken")
    arguments.append("run.dir=out")
    real_step = TrainStep.step

    def stop_in_a_branch(self, updates, step, *others, **options):
        if self.config.train.resume_from:
            raylm.stop(self.config.run.dir if len(tune.started) == 1 else "out")
            time.sleep(0.15)  # So that the request is seen before the short run ends.
        return real_step(self, updates, step, *others, **options)

    with patch.object(TrainStep, "step", stop_in_a_branch), pytest.raises(Stopped):
        raylm.compare(*arguments)
    folder = ComparisonFolder.at(Place.of("out"))
    (branch,) = [trial for trial in folder.trials if trial.origin and folder.run(trial).checkpoints.all()]
    assert branch.status == "unfinished" and folder.state().status == "stopped"

    full_disk = OSError(errno.ENOSPC, "No space left on device")
    with patch.object(TrainStep, "step", side_effect=full_disk), pytest.raises(StorageError):
        raylm.compare(*arguments)
    assert "failed" not in {trial.status for trial in ComparisonFolder.at(Place.of("out")).trials}

    shutil.rmtree(f"out/{branch.origin}")
    tune.before_training = lambda search, job: "crash" if "-seed-" in job.run.path else None
    with pytest.raises(RaylmError, match="Its process died"):
        raylm.compare(*arguments)

    tune.before_training = lambda search, job: None
    assert scores(raylm.compare(*arguments)) == scores(unbroken)


def test_a_trial_that_is_stopped_singly_waits_for_the_next_start(tune, capsys):
    real_step = TrainStep.step

    def stop_the_seed(self, *arguments, **options):
        if "-seed-1-" in self.config.run.dir:
            raylm.stop(self.config.run.dir)
            time.sleep(0.15)
        return real_step(self, *arguments, **options)

    arguments = ["small.yaml", LEAST, {"compare.seeds": 2}, "run.dir=out"]
    with patch.object(TrainStep, "step", stop_the_seed):
        result = raylm.compare(*arguments)
    assert [(failure.kind, failure.seed) for failure in result.evidence.failures] == [("stopped", 1)]
    assert raylm.status("out")[0]["status"] == "stopped"
    assert list(raylm.compare(*arguments).table["seeds"]) == [2]


def test_status_report_and_cache_understand_the_folder(finished, workshop, cli):
    path = str(finished.folder.place)
    first, *trials = raylm.status(finished.home)
    assert (first["path"], first["kind"], first["status"]) == (path, "comparison", "completed")
    assert first["trials_done"] == first["trials"] == len(trials) == len(finished.jobs)
    assert f"{len(trials)}/{len(trials)} trials" in cli("status", path).out

    page = Path(raylm.report(path)).read_text(encoding="utf-8")
    assert html.escape(finished.result.verdicts[0].sentence, quote=False) in page
    assert "-seed-1-" in page and "-lr-" not in page

    entries = raylm.cache(f"data.cache_dir={workshop.folder / 'cache'}")
    (entry,) = [entry for entry in entries if entry["path"] == finished.jobs[0].dataset.path]
    assert path in entry["users"]


def test_the_folder_is_never_taken_for_another_kind_or_for_other_data(copy_of_finished, workshop, cli):
    record = copy_of_finished / "comparison.json"
    before = record.read_bytes()
    here = f"run.dir={copy_of_finished}"
    attempts = {
        ("pretrain", "small.yaml", here): "is no run",
        ("sweep", "gpt", here): "is no sweep",
        ("compare", *MAIN, f"run.dir={workshop.trained().path}"): "is no comparison",
        ("compare", *MAIN, here, "data.seq_len=8"): "data.seq_len was 16 and is now 8",
        ("compare", *MAIN, here, "data.test_fraction=0.2"): "the data differs",
        ("compare", *MAIN, "data.test_fraction=0"): "The data has no test split",
    }
    for words, expected in attempts.items():
        result = cli(*words)
        assert result.status == 2 and expected in result.err, result.err
    assert record.read_bytes() == before

    content = json.loads(before)
    for changed, expected in (({"version": 99}, "Upgrade raylm"), ({"trials": 3}, "damaged")):
        record.write_text(json.dumps(content | changed))
        assert expected in cli("compare", *MAIN).err
        assert expected in raylm.status(copy_of_finished)[0]["reason"]


def test_a_stored_comparison_of_version_1_opens_and_goes_on(tune):
    shutil.copytree(ROOT / "tests/stored/comparison-v1", ".", dirs_exist_ok=True)
    stored = json.loads(Path("comparison/results.json").read_text())["runs"]
    assert raylm.status("comparison")[0]["status"] == "completed"

    result = raylm.compare("study.yaml", "run.dir=comparison", "compare.seeds=2")
    assert [job.config.train.seed for job in tune.started] == [2]
    assert result.evidence.runs[0].bits_per_byte == stored[0]["bits_per_byte"]


def test_train_flops_gives_the_fewest_steps_that_spend_it(workshop):
    file = workshop.recipe_file()
    words = [file, "train.flops=1e8", "train.eval_every=0", "run.dir=run"]
    run = raylm.pretrain(*words)
    planned = raylm.plan(*words)
    flops_per_step = planned.flops_per_token * planned.tokens_per_step
    assert run.report["steps"] == planned.steps == math.ceil(1e8 / flops_per_step) > 1
    assert run.report["flops"] == pytest.approx(planned.steps * flops_per_step)
    assert raylm.pretrain(*words) == raylm.pretrain("run/config.yaml", "run.dir=run") == run
    with pytest.raises(UserError, match="steps was"):
        raylm.pretrain(*words, {"train.flops": 2e8})


@pytest.mark.slow
def test_a_candidate_that_is_hardly_better_than_the_unigram_baseline_gets_a_note(tune):
    """The search tries one rate, which for one of the two is too low to learn much more than the frequencies."""
    shutil.copy("small.yaml", "slow.yaml")
    result = raylm.compare("small.yaml", "slow.yaml", LEAST, "compare.flops=1e8", "candidates.slow.optim.lr=0.0022")
    gains = {}
    for run in result.evidence.runs:
        scores = json.loads(Path(run.path, "report.json").read_text())["test"]
        gains[run.candidate] = 1 - scores["loss"] / scores["unigram_loss"]
    assert 0 < gains["slow"] < 0.1 < gains["small"]
    (note,) = [note for note in result.notes if "learned little" in note]
    assert note.startswith("slow at") and f"{gains['slow']:.1%} below" in note
