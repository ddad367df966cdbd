"""lm-eval's tasks and the adapter, against lm-eval's own backend for transformers. All tasks are defined locally."""

import json
import random
from pathlib import Path

import lm_eval
import pytest
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import raylm
from raylm.results.lm_eval import RaylmLM
from raylm.training.tasks import harness
from tests.support import assert_same_weights, column, sentences
from tests.task_support import choice_items, write_items, write_tasks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lm_eval")]  # These tests share lm-eval's own results.

CHOICES = {"output_type": "multiple_choice", "doc_to_text": "{{context}}", "doc_to_choice": "{{choices}}"}
CHOICES |= {"doc_to_target": "answer", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
LAST_WORD = {
    "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
    "doc_to_target": "{{' '+text.split(' ')[-1]}}",
}
# For each task, the file of its items and its definition.
DEFINITIONS = {
    "lm_verbs": ("verbs", CHOICES),
    "lm_shots": ("verbs", CHOICES | {"num_fewshot": 2, "fewshot_split": "test"}),
    "lm_pairs": ("pairs", CHOICES | {"doc_to_text": "", "doc_to_choice": "{{[good, bad]}}", "doc_to_target": 0}),
    "lm_words": ("words", LAST_WORD | {"output_type": "loglikelihood"}),
    "lm_long": ("long", {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"}),
    "lm_write": (
        "words",
        LAST_WORD
        | {
            "output_type": "generate_until",
            "generation_kwargs": {"until": [".", " s"], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    ),
}
BYTES = {"data.tokenizer": "byte", "train.micro_batch_size": 7, "data.validation_fraction": 0.02}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the task files, and a definition for lm-eval of each task."""
    folder = tmp_path_factory.mktemp("lm-eval")
    write_tasks(folder)
    write_items(folder / "long.jsonl", [{"text": text} for text in sentences(4)])
    for name, (items, definition) in DEFINITIONS.items():
        data = {"data_files": {"test": str(folder / f"{items}.jsonl")}, "cache_dir": str(folder / "cache")}
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(source | definition))
    group = {"group": "lm_both", "task": ["lm_verbs", "lm_pairs"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "lm_both.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.fixture
def named(folder, monkeypatch):
    """Makes the local tasks the ones that lm-eval knows by name. Its own need downloads, and seconds to index."""
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    monkeypatch.setattr(harness, "TaskManager", lambda **options: manager)


def run_lm_eval(model, folder):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=list(DEFINITIONS), task_manager=manager, bootstrap_iters=10)


@pytest.fixture(scope="module")
def run(workshop):
    return workshop.trained("gpt", BYTES)


@pytest.fixture(scope="module")
def reference(run, folder):
    raylm.export(run, folder / "exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISABLE_MULTIPROC", "1")
        return run_lm_eval(HFLM(str(folder / "exported"), device="cpu", batch_size=4), folder)


def test_the_adapter_answers_each_request_as_the_transformers_backend_does(run, folder, reference, monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    samples = run_lm_eval(RaylmLM(raylm.load(run)), folder)["samples"]
    for name in DEFINITIONS:
        for sample, expected in zip(samples[name], reference["samples"][name], strict=True):
            for answer, expected_answer in zip(sample["filtered_resps"], expected["filtered_resps"], strict=True):
                assert answer == pytest.approx(expected_answer, abs=1e-3), name


def test_task_files_and_named_tasks_get_that_backends_scores(run, folder, reference, named, cli):
    files = [str(folder / f"{name}.jsonl") for name in ("verbs", "pairs", "words")]
    result = cli("evaluate", run.path, f"eval.tasks={[*files, *DEFINITIONS]}", "--json")
    assert "%|" not in result.err  # It has none of lm-eval's progress bars.
    scores = json.loads(result.out)["tasks"]

    for name in DEFINITIONS:
        expected = {key.removesuffix(",none"): value for key, value in reference["results"][name].items()}
        for score in harness.score_names(tuple(DEFINITIONS))[name]:
            assert scores[name][score] == pytest.approx(expected.get(score, scores[name][score]), rel=1e-4)
        assert scores[name].get("stderr") == pytest.approx(expected.get("acc_stderr"))
    for name in ("verbs", "pairs", "words"):
        shared = scores[name].keys() & scores[f"lm_{name}"].keys() - {"perplexity_stderr"}
        assert shared >= {"acc", "stderr", "chance", "bits_per_byte", "items"}
        for key in shared:
            assert scores[name][key] == pytest.approx(scores[f"lm_{name}"][key])


def test_a_group_has_its_aggregate_beside_its_tasks(run, named):
    scores = raylm.evaluate(run, "eval.tasks=lm_both", "eval.limit=4")["tasks"]
    assert scores["lm_both"]["acc"] == pytest.approx((scores["lm_verbs"]["acc"] + scores["lm_pairs"]["acc"]) / 2)
    assert (scores["lm_both"]["items"], scores["lm_both"]["total_items"]) == (8, len(choice_items()) + 4)


def test_definitions_are_scored_in_training_with_the_same_examples_each_time(workshop, run, folder):
    tasks = {"eval.tasks": [str(folder / "lm_shots.yaml"), str(folder / "lm_write.yaml")], "eval.limit": 4}
    with_tasks = workshop.train("gpt", BYTES | tasks)
    assert_same_weights(with_tasks.final, run.final)
    assert len(column(with_tasks, "tasks/lm_write/exact_match")) == 3
    state = random.getstate()
    assert with_tasks.report["tasks"] == raylm.evaluate(with_tasks.final, tasks)["tasks"]
    assert random.getstate() == state


def test_a_sharded_model_scores_and_generates(workshop, folder):
    changes = BYTES | {"eval.tasks": str(folder / "lm_write.yaml"), "train.steps": 1, "train.precision": "fp64"}
    sharded = workshop.train("gpt", changes | {"train.parallel": "fsdp"}, workers=2).report["tasks"]
    assert sharded["lm_write"] == pytest.approx(workshop.train("gpt", changes).report["tasks"]["lm_write"])


def test_a_task_that_judges_its_choices_itself_gets_no_chance_level(run, folder):
    Path("judge.py").write_text("def judge(item, answers):\n    return {'acc': 0.25}\n")
    definition = yaml.safe_load((folder / "lm_verbs.yaml").read_text()) | {"metric_list": [{"metric": "acc"}]}
    Path("mine.yaml").write_text(yaml.safe_dump(definition) + "process_results: !function judge.judge\n")
    scores = raylm.evaluate(run, "eval.tasks=mine.yaml")["tasks"]["lm_verbs"]
    assert scores["acc"] == 0.25
    assert not scores.keys() & {"chance", "bits_per_byte"}


def test_an_unknown_name_gets_a_suggestion(cli, named):
    result = cli("evaluate", "./no-such-model", "eval.tasks=lm_verb")
    assert result.status == 2
    assert "Did you mean lm_verbs?" in result.err


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"dataset_kwargs": {"data_files": "/absent.jsonl"}}, "lm-eval cannot load"),
        ({"unsafe_code": True}, "runs code that the model writes"),
        ({"task": "verbs"}, "both called verbs"),
    ],
)
def test_a_definition_that_cannot_be_run_is_refused_before_the_model_is_looked_for(cli, folder, changes, expected):
    Path("mine.yaml").write_text(yaml.safe_dump(yaml.safe_load((folder / "lm_verbs.yaml").read_text()) | changes))
    result = cli("evaluate", "./no-such-model", f"eval.tasks=[mine.yaml,{folder}/verbs.jsonl]")
    assert result.status == 2
    assert expected in result.err
