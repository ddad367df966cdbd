"""Tasks in `raylm evaluate`, during training, in sweeps and in the report."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import raylm
from raylm.drivers.sweep.metric_names import check_metric
from raylm.errors import Diverged, UserError
from raylm.results import scoring
from raylm.settings import space
from raylm.settings.section import flatten
from raylm.storage import Place
from raylm.training.tasks import scorer
from tests.support import FAMILIES, assert_same_weights, column, results
from tests.task_support import choice_items, pair_items, word_items, write_items, write_tasks
from tests.test_report import Page
from tests.test_sweeps import space_file, without_ray  # noqa: F401

SHORT = {"train.steps": 3, "train.eval_every": 2, "train.micro_batch_size": 7, "data.validation_fraction": 0.02}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return {"eval.tasks": write_tasks(tmp_path_factory.mktemp("tasks"))}


def log_probability(model, context, text):
    """The plain way: one pass over one text. The tests' tokenizer has a token for each character."""
    ids = model.encode(context + text) if context else [model.tokenizer.vocabulary.end_id, *model.encode(text)]
    log_probabilities = model.logits(ids[:-1]).double().log_softmax(-1)[-len(text) :]
    return float(log_probabilities[range(len(text)), ids[-len(text) :]].sum())


def test_evaluate_gives_the_scores_of_one_pass_for_each_choice(workshop, cli, tasks):
    run = workshop.trained()
    model = raylm.load(run)
    result = json.loads(cli("evaluate", run.path, f"eval.tasks={tasks['eval.tasks']}", "--json").out)
    assert result["loss"] == raylm.evaluate(run)["loss"]

    pairs = [{"context": "", "choices": [item["good"], item["bad"]], "answer": 0} for item in pair_items()]
    for name, items in (("verbs", choice_items()), ("pairs", pairs)):
        right = right_normalised = nats = size = 0
        for item in items:
            values = torch.tensor([log_probability(model, item["context"], f" {text}") for text in item["choices"]])
            lengths = torch.tensor([len(text) for text in item["choices"]])
            right += int(values.argmax()) == item["answer"]
            right_normalised += int((values / lengths).argmax()) == item["answer"]
            nats -= float(values[item["answer"]])
            size += int(lengths[item["answer"]]) + 1
        scores = result["tasks"][name]
        assert (scores["acc"], scores["acc_norm"]) == (right / len(items), right_normalised / len(items))
        assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
        assert scores["is_bound"] is False

    words = [item["text"].rpartition(" ") for item in word_items()]
    mean = sum(log_probability(model, context, f" {word}") for context, _, word in words) / len(words)
    assert result["tasks"]["words"]["perplexity"] == pytest.approx(math.exp(-mean), rel=1e-4)


def test_items_that_the_model_cannot_read_as_written_are_counted(workshop, cli):
    texts = ["the cat sees", "the cat sees a dog. " * 3 + "the cat", "the cat " + "a" * 60, "the Ж sees", "a dog"]
    file = write_items("[bold]odd.jsonl", [{"text": text} for text in texts])
    words = ["evaluate", workshop.trained().path, f"eval.tasks={file}", "eval.limit=4"]
    scores = json.loads(cli(*words, "--json").out)["tasks"]["[bold]odd"]
    assert (scores["truncated_items"], scores["unknown_items"]) == (2, 1)
    output = cli(*words).out
    assert "Task [bold]odd" in output
    assert "first 4 of 5 items; 2 too long for the model's context; 1 with characters" in output


def test_a_model_without_its_data_is_scored_on_the_tasks_alone(workshop, tasks):
    run = workshop.train(changes={"train.steps": 1, "data.cache_dir": "cache"})
    with_data = raylm.evaluate(run, tasks)
    shutil.rmtree("cache")
    assert raylm.evaluate(run, tasks) == {"tasks": with_data["tasks"]}


@pytest.mark.parametrize("world_size", [2, 30])
def test_the_scores_are_exactly_the_same_on_any_number_of_workers(workshop, tasks, monkeypatch, world_size):
    monkeypatch.setattr(scorer, "REQUESTS_PER_CHUNK", 7)
    alone = raylm.evaluate(workshop.trained(), tasks)["tasks"]

    def spread(self, function):
        return [function(rank, world_size) for rank in range(world_size)]

    monkeypatch.setattr(scoring.Cluster, "spread", spread)
    assert raylm.evaluate(workshop.trained(), tasks)["tasks"] == alone


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_tasks_in_training_change_nothing_else_and_agree_with_evaluate(workshop, tasks, family):
    tasks = {"eval.tasks": tasks["eval.tasks"][0], "eval.limit": 2}
    run = workshop.trained(family, SHORT | tasks)
    plain = workshop.trained(family, SHORT)
    assert_same_weights(run.final, plain.final)
    others = [{key: value for key, value in record.items() if not key.startswith("tasks/")} for record in results(run)]
    assert others == results(plain)

    assert [record["step"] for record in run.metrics if "tasks/verbs/acc" in record] == [2, 3]
    assert run.report["tasks"]["verbs"]["bits_per_byte"] == run.metrics[-1]["tasks/verbs/bits_per_byte"]
    assert flatten(run.report["tasks"]) == pytest.approx(flatten(raylm.evaluate(run.final, tasks)["tasks"]), rel=1e-4)
    assert run.report["tasks"]["verbs"]["is_bound"] == (family == "denoiser")


@pytest.mark.slow
@pytest.mark.xdist_group("fsdp")
@pytest.mark.parametrize(("family", "parallel"), [("gpt", "ddp"), ("moe", "fsdp"), ("denoiser", "fsdp")])
def test_workers_share_the_tasks_in_training(workshop, tasks, family, parallel):
    # The long file has more than one chunk of requests. On the other, one worker has nothing to do.
    many = write_items("many.jsonl", [{"text": f"{number} a"} for number in range(scorer.REQUESTS_PER_CHUNK + 9)])
    files = [tasks["eval.tasks"][2]] + ([] if family == "denoiser" else [many])
    changes = SHORT | {"eval.tasks": files, "train.steps": 2, "train.precision": "fp64", "optim.average": 0.5}
    changes |= {"data.validation_fraction": 0}
    alone = workshop.train(family, changes).report
    shared = workshop.train(family, changes | {"train.parallel": parallel}, workers=2).report
    assert flatten(shared["tasks"]) == pytest.approx(flatten(alone["tasks"]), rel=1e-6)
    assert flatten(shared["average"]["tasks"]) == pytest.approx(flatten(alone["average"]["tasks"]), rel=1e-6)


def test_a_resumed_run_may_take_up_tasks_and_a_finished_one_says_how_to_score_them(workshop, cli, tasks):
    run = workshop.train(changes=SHORT, stop_at=2)
    workshop.train(changes=SHORT | tasks, run=run)
    assert [record["step"] for record in run.metrics if "tasks/verbs/acc" in record] == [3]
    assert_same_weights(run.final, workshop.trained("gpt", SHORT).final)

    recipe = workshop.recipe_file(changes=SHORT | tasks | {"run.dir": run.path})
    again = cli("pretrain", recipe)
    assert "Task verbs" in again.out
    assert "not scored" not in again.err
    changed = cli("pretrain", recipe, "eval.limit=2", "train.profile=3")
    assert "eval.tasks are not scored in a finished run. Score them with: raylm evaluate" in changed.err
    assert "train.profile has no step to trace in a finished run" in changed.err


def test_the_averaged_weights_are_evaluated_beside_the_others(workshop, cli, tasks):
    changes = SHORT | tasks | {"optim.average": 0.9, "train.eval_at_start": True}
    result = cli("pretrain", workshop.recipe_file(changes=changes), "run.dir=out")
    assert "step 2  averaged weights: verbs  acc " in result.err
    assert "Averaged, task verbs" in result.out

    run = raylm.Run(Place.of("out"))
    assert_same_weights(run.final, workshop.trained("gpt", SHORT).final)
    assert len(column(run, "tasks/verbs/acc")) == 1 + len(column(run, "average/tasks/verbs/acc")) == 3
    averaged = run.report["average"]
    assert averaged["val"]["loss"] != run.report["val"]["loss"]
    loaded = raylm.evaluate(run.average, tasks)
    assert loaded["loss"] == pytest.approx(averaged["val"]["loss"], rel=1e-5)
    assert flatten(loaded["tasks"]) == pytest.approx(flatten(averaged["tasks"]), rel=1e-4)
    assert "out, averaged weights" in Page(cli("report", "out").out.strip()).text


def test_a_model_that_has_diverged_gets_no_scores(workshop, tasks, monkeypatch):
    from raylm.models.gpt import GPT

    run = workshop.trained()
    features = GPT.features
    monkeypatch.setattr(GPT, "features", lambda *arguments: features(*arguments) * math.nan)
    with pytest.raises(Diverged, match="not finite"):
        raylm.evaluate(run, tasks)


def test_a_denoisers_scores_are_marked_as_bounds(workshop, cli, tasks):
    run = workshop.trained("denoiser", SHORT | {"eval.tasks": tasks["eval.tasks"][0], "eval.limit": 2})
    line = cli("evaluate", run.path, f"eval.tasks={tasks['eval.tasks'][2]}", "eval.limit=2").out.splitlines()[-1]
    assert line.count("(from a bound)") == 2
    assert "perplexity ≤ " in line
    assert "bits/byte ≤ " in line

    page = Page(cli("report", run.path).out.strip())
    assert "≤ marks a bound" in page.text
    assert page.charts(r"verbs: accuracy \(dashed: from a bound")
    assert page.figures()[run.place.name]["bits per byte"].startswith("≤ ")


def test_the_report_shows_each_score_with_its_error_and_chance(workshop, cli):
    name = "<b>$a$.x"
    run = workshop.train(changes=SHORT | {"eval.tasks": write_items(f"{name}.jsonl", choice_items())})
    page = Page(cli("report", run.path, workshop.trained("gpt", SHORT).path).out.strip())
    scores = run.report["tasks"][name]
    assert f"{scores['acc']:.1%} ± {scores['stderr']:.1%}" in page.text
    assert f"{scores['chance']:.1%}" in page.text
    assert f"{name}: accuracy (grey: chance)" in page.text
    assert f"{name}: bits per byte of the right answer" in page.text
    assert "<b>$a$" not in page.source
    assert "marks a bound" not in page.text


def test_a_tasks_score_ranks_a_sweep_that_has_no_validation_split(workshop, without_ray):  # noqa: F811
    task = write_items("verbs.jsonl", choice_items())
    changes = SHORT | {"eval.tasks": task, "data.validation_fraction": 0}
    file = space_file(workshop, {"optim.lr": [1e-6, 0.01]}, changes=changes, metric="tasks/verbs/bits_per_byte")
    frame = raylm.sweep(file, "run.dir=out")
    assert list(frame["optim.lr"]) == [0.01, 1e-6]
    reports = [json.loads(path.read_text()) for path in Path("out").glob("*/report.json")]
    expected = sorted(report["tasks"]["verbs"]["bits_per_byte"] for report in reports)
    assert list(frame["tasks/verbs/bits_per_byte"]) == pytest.approx(expected)

    with pytest.raises(UserError, match="the items of the metric's task"):
        raylm.sweep(file, "run.dir=out", "eval.limit=3")


def test_a_sweep_checks_a_tasks_metric_and_knows_its_direction(workshop, tasks):
    def load(metric, changes=tasks):
        loaded = space.load(space_file(workshop, {"optim.lr": [0.01]}, changes=changes, metric=metric))
        check_metric(loaded)
        return space.mode_by_name(loaded.metric)

    assert load("tasks/verbs/acc") == load("tasks/verbs/acc_norm") == "max"
    assert load("tasks/words/perplexity") == "min"
    assert load("average/tasks/verbs/acc", tasks | {"optim.average": 0.9}) == "max"
    with pytest.raises(UserError, match="Did you mean tasks/verbs/acc"):
        load("tasks/verb/acc")
    with pytest.raises(UserError, match="not a metric"):
        load("average/val/loss")
    with pytest.raises(UserError, match=r"needs its task in eval\.tasks"):
        load("tasks/verbs/acc", changes={})


@pytest.mark.slow
def test_task_files_in_an_object_store(workshop, s3):
    local = write_items("verbs.jsonl", choice_items())
    Place.of(s3("tasks/verbs.jsonl")).write(Path(local).read_bytes())
    scores = raylm.evaluate(workshop.trained(), f"eval.tasks={s3('tasks/verbs.jsonl')}")
    assert scores == raylm.evaluate(workshop.trained(), f"eval.tasks={local}")
