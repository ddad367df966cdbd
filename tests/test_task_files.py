"""Reading task files, and the scores that follow from given log-likelihoods."""

import gzip
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from raylm.data import tasks as task_files
from raylm.data.tasks import Item, TaskFile, read_tasks
from raylm.errors import UserError
from raylm.settings.config import EvalSettings
from raylm.training.tasks.scorer import Likelihood
from raylm.training.tasks.scores import bits_per_byte, score_file
from tests.support import shared

CHOICE = {"context": "the cat", "choices": ["sees", "naïve\u2028fox"], "answer": 1}
LINE = json.dumps(CHOICE, ensure_ascii=False)


def read(*paths, limit=None):
    return read_tasks(EvalSettings(tasks=[str(path) for path in paths], limit=limit))


def test_each_kind_of_item_becomes_a_context_with_choices():
    Path("choice.jsonl").write_text(json.dumps(CHOICE | {"id": 7}))
    Path("pair.v2.jsonl").write_text('{"good": "He runs.", "bad": "He run."}')
    Path("word.json").write_text('{"text": "one two\\nthree four"}\n{"text": "a b"}')
    assert read("choice.jsonl", "pair.v2.jsonl", "word.json", limit=1).files == (
        TaskFile("choice", "multiple choice", (Item("the cat", ("sees", "naïve\u2028fox"), 1),), total_items=1),
        TaskFile("pair.v2", "minimal pair", (Item("", ("He runs.", "He run."), 0),), total_items=1),
        TaskFile("word", "last word", (Item("one two\nthree", ("four",), 0),), total_items=2),
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f"\ufeff{LINE}\r\n\r\n  \r\n{LINE}".encode()),
        ("a.jsonl", f"\ufeff{LINE}\n\ufeff{LINE}\n".encode()),
        ("a.jsonl", f"{LINE}\r{LINE}\r".encode()),
        ("a.jsonl", f"{LINE}\r\n{LINE}\r\n".encode("utf-16")),
        ("a.JSONL.GZ", gzip.compress(f"{LINE}\n".encode()) * 2),
    ],
    ids=["Windows", "joined", "old Mac", "UTF-16", "gzip"],
)
def test_a_file_as_people_save_it_gives_the_clean_files_items(name, content):
    Path("clean").mkdir()
    Path("clean/a.jsonl").write_text(f"{LINE}\n{LINE}\n", encoding="utf-8")
    Path(name).write_bytes(content)
    assert read(Path(name).absolute()) == read("clean/a.jsonl")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (CHOICE | {"answer": 2}, "from 0 to 1, and is 2"),
        (CHOICE | {"answer": -1}, "and is -1"),
        (CHOICE | {"answer": "B"}, 'and is "B"'),
        (CHOICE | {"answer": True}, "and is true"),
        (CHOICE | {"choices": "ab"}, "a list of two or more"),
        (CHOICE | {"choices": ["a"], "answer": 0}, "a list of two or more"),
        (CHOICE | {"choices": ["a", 1]}, "should be a text, not 1"),
        (CHOICE | {"choices": ["a", ""]}, "must not be empty"),
        (CHOICE | {"context": None}, "`context` should be a text"),
        (CHOICE | {"context": "\ud800"}, "surrogate"),
        ({"choices": ["a", "b"], "answer": 0}, "lacks `context`"),
        ({"question": "a"}, 'This one has ["question"]'),
        ({"good": "a", "bad": "b"}, "a minimal pair item among multiple choice items"),
        ([CHOICE], "not a JSON object"),
        (b'{"context": "cut', "not valid JSON"),
        (b'{"context": "caf\xe9"}', "not UTF-8"),
        (LINE.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_malformed_item_is_named_by_its_file_and_line_before_the_model_is_looked_for(cli, line, expected):
    bad_line = line if isinstance(line, bytes) else json.dumps(line).encode()
    Path("task.jsonl").write_bytes(f"{LINE}\n\n".encode() + bad_line + b"\n")
    result = cli("evaluate", "./no-such-model", "eval.tasks=task.jsonl", "eval.limit=1")
    assert result.status == 2
    assert "task.jsonl, line 3: " in result.err
    assert expected in result.err


@pytest.mark.parametrize(
    ("line", "expected"),
    [({"good": "a"}, "lacks `bad`"), ({"text": "word"}, "a space and the word"), ({"text": "a b "}, "and the word")],
)
def test_a_malformed_pair_or_last_word(line, expected):
    Path("task.jsonl").write_text(json.dumps(line))
    with pytest.raises(UserError, match=f"line 1: .*{expected}"):
        read("task.jsonl")


def test_a_malformed_item_ends_pretrain_and_sweep_before_torch_is_imported():
    Path("task.jsonl").write_text("{}")
    script = """
import sys, raylm
for command, recipe in [(raylm.pretrain, "gpt-tiny"), (raylm.sweep, "gpt"), (raylm.evaluate, "a/b")]:
    try:
        command(recipe, "eval.tasks=task.jsonl")
    except raylm.UserError as error:
        print("line 1" in str(error), "torch" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["True False"] * 3
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["eval.tasks=absent.jsonl"], "absent.jsonl does not exist"),
        (["eval.tasks=./more"], "is a folder"),
        (["eval.tasks=empty.jsonl"], "has no items"),
        (["eval.tasks=cut.jsonl.gz"], "cut.jsonl.gz"),
        (["eval.tasks=[a.jsonl,more/a.jsonl]"], "would both be reported as a"),
        (["eval.limit=5"], "no effect without eval.tasks"),
        (["eval.tasks=a.jsonl", "data.tokenizer=none", "data.vocab_size=9"], "reads only token ids"),
    ],
)
def test_a_mistake_in_the_list_of_tasks(cli, settings, expected):
    Path("more").mkdir()
    Path("a.jsonl").write_text(LINE)
    Path("more/a.jsonl").write_text(LINE)
    Path("empty.jsonl").write_text("\n")
    Path("cut.jsonl.gz").write_bytes(gzip.compress(f"{LINE}\n".encode() * 9)[:-12])
    result = cli("pretrain", "gpt-tiny", "cluster.workers=0", *settings)
    assert result.status == 2
    assert expected in result.err


def test_without_lm_eval_a_name_is_answered_with_the_extra_to_install(monkeypatch):
    monkeypatch.setattr(task_files.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"raylm\[tasks\]"):
        read("hellaswag")


def test_a_file_that_was_edited_is_read_again():
    Path("a.jsonl").write_text('{"text": "a b"}')
    assert read("a.jsonl").files[0].items[0].choices == ("b",)
    Path("a.jsonl").write_text('{"text": "a c"}')
    assert read("a.jsonl").files[0].items[0].choices == ("c",)


def test_the_real_tasks_are_read_whole():
    files = read(*sorted(shared("data/tasks").glob("*.gz"))).files
    sizes = {file.name: len(file.items) for file in files}
    assert sizes == {"arc_easy": 2376, "blimp_small": 2010, "lambada_openai": 5153, "piqa": 1838}


def likelihood(value, is_greedy=False):
    return Likelihood(value, is_greedy, is_truncated=False, has_unknown=False)


class Table:
    """Stands in for a model, with a given log-likelihood for each continuation."""

    def __init__(self, **values):
        self.values = values

    def loglikelihood(self, pairs):
        return [likelihood(self.values[text.strip()], is_greedy=text == " a") for _, text in pairs]


def test_the_scores_of_choices():
    items = (
        Item("?", ("a", "bbbb"), 0),  # It is right, but not for each character.
        Item("?", ("a", "bbbb", "é"), 1),  # It is right only for each character.
        Item("?", ("é", "a"), 1),
        Item("?", ("a", "tie"), 0),  # A tie with another text is wrong.
        Item("?", ("é", "é"), 0),  # Of equal texts, the first is picked.
    )
    scores = score_file(TaskFile("t", "multiple choice", items, 9), Table(a=-1.0, bbbb=-2.0, é=-3.0, tie=-1.0))
    assert scores["acc"] == scores["acc_norm"] == 3 / 5
    assert scores["stderr"] == pytest.approx(statistics.stdev([1, 0, 1, 0, 1]) / math.sqrt(5))
    assert scores["chance"] == pytest.approx((4 / 2 + 1 / 3) / 5)
    assert scores["bits_per_byte"] == pytest.approx((1 + 2 + 1 + 1 + 3) / math.log(2) / (2 + 5 + 2 + 2 + 3))
    assert (scores["items"], scores["total_items"]) == (5, 9)


def test_the_scores_of_last_words():
    items = (Item("?", ("a",), 0), Item("?", ("b",), 0))
    scores = score_file(TaskFile("t", "last word", items, 2), Table(a=-1.0, b=-3.0))
    assert (scores["acc"], scores["chance"]) == (0.5, 0)
    assert scores["perplexity"] == pytest.approx(math.exp(2))
    assert score_file(TaskFile("t", "last word", items[:1], 2), Table(a=-1.0))["stderr"] is None


def test_the_standard_error_of_bits_per_byte_is_that_of_a_bootstrap():
    random = np.random.default_rng(0)
    sizes = random.integers(1, 40, 400)
    nats = sizes * random.uniform(0.5, 1.5, 400) + 3
    scores = bits_per_byte([("", "x" * size) for size in sizes], [likelihood(-value) for value in nats])
    resamples = random.integers(400, size=(2000, 400))
    ratios = nats[resamples].sum(1) / sizes[resamples].sum(1) / math.log(2)
    assert scores["bits_per_byte_stderr"] == pytest.approx(ratios.std(), rel=0.05)
