"""Prompts that are read but not scored: from files of every format to the loss."""

import csv
import gzip
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
import torch.nn.functional as F

import raylm
from raylm.data.loader import BatchLoader
from raylm.errors import UserError
from raylm.models.rows import PromptedRow
from raylm.settings.config import Config
from tests import support
from tests.support import ROOT, prepared, random_model, sentences, small_units

END = 256  # Of the byte tokenizer.
FIELDS = {"prompt_field": "q", "field": "a"}
PAIRS = [(f"Say {number}{', please' * (number % 2)}:", f" {number}{'é' * (number % 3)}") for number in range(80)]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_pairs(path, pairs=PAIRS):
    return write_records(path, [{"q": prompt, "a": response} for prompt, response in pairs])


def stored_examples(dataset, split="train"):
    """Each example's ids and flags, read as another program would."""
    tables = [pa.ipc.open_file(file).read_all() for file in sorted(Path(dataset.path, split).glob("*.arrow"))]
    return [(row["tokens"], row["scored"]) for table in tables for row in table.to_pylist()]


def stored_pairs(dataset, split="train"):
    pairs = []
    for ids, scored in stored_examples(dataset, split):
        start = scored.index(1)
        assert all(scored[start:]) and ids[-1] == dataset.vocabulary.end_id
        pairs.append((dataset.tokenizer.decode(ids[:start]), dataset.tokenizer.decode(ids[start:-1])))
    return pairs


def served(dataset, seq_len, **model):
    config = Config.checked({"data": {"seq_len": seq_len}, "model": {"family": "gpt", **model}})
    sequences = BatchLoader(dataset, config).held_out("train")[""]
    return [sequences[index] for index in range(len(sequences))]


@pytest.fixture(scope="module")
def on_pairs(tmp_path_factory):
    corpus = write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")
    return {
        "data.path": corpus,
        "data.prompt_field": "q",
        "data.field": "a",
        "data.tokenizer": "byte",
        "train.steps": 4,
    }


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.tsv", "a.parquet", "a.arrow"])
def test_every_format_gives_the_same_examples(name):
    pairs = [*PAIRS[:5], ('a "quoted",\nprompt', "007"), ("<|endoftext|>", "<|endoftext|>"), ("", "no prompt")]
    records = [{"id": number, "a": response, "Q": prompt} for number, (prompt, response) in enumerate(pairs)]
    if name.endswith("sv"):
        with open(name, "w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, ["id", "a", "Q"], delimiter="," if name == "a.csv" else "\t")
            writer.writeheader()
            writer.writerows(records)
    elif "json" in name:
        text = json.dumps(records, indent=1) if name == "a.json" else "\r\n\r\n".join(map(json.dumps, records))
        content = text.encode("utf-8-sig")
        Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    else:
        (pq.write_table if name == "a.parquet" else pyarrow.feather.write_feather)(pa.Table.from_pylist(records), name)

    dataset = prepared(name, **FIELDS)
    expected = [
        ([*prompt.encode(), *response.encode(), END], [0] * len(prompt.encode()) + [1] * (len(response.encode()) + 1))
        for prompt, response in pairs
    ]
    assert stored_examples(dataset) == expected
    assert dataset.totals("train")["documents"] == len(pairs)
    assert dataset.totals("train")["scored_tokens"] == sum(sum(scored) for _, scored in expected)
    with pytest.raises(UserError, match=r"no field 'question'.*data\.prompt_field"):
        prepared(name, prompt_field="question", field="a")


def test_several_fields_nested_records_numbered_columns_and_token_ids():
    records = [{"task": "Add.", "input": "1 2", "a": "3"}, {"task": "Greet.", "input": None, "a": "Hi"}]
    dataset = prepared(write_records("a.jsonl", records), prompt_field="[task, input]", field="a")
    assert stored_pairs(dataset) == [("Add.\n1 2", "3"), ("Greet.", "Hi")]

    nested = [{"qas": [{"q": "1", "a": {"text": "one"}}, {"q": "2", "a": {"text": "two"}}]}, {"qas": []}]
    dataset = prepared(write_records("b.jsonl", nested), prompt_field="qas.q", field="qas.a.text")
    assert stored_pairs(dataset) == [("1", "one"), ("2", "two")]

    Path("c.tsv").write_text("one\t1\ntwo\t2\n")
    assert stored_pairs(prepared("c.tsv", header=False, prompt_field=2, field=1)) == [("1", "one"), ("2", "two")]

    ids = write_pairs("d.jsonl", [([1, 2], [3]), ([4], [5, 6, 9])])
    dataset = prepared(ids, tokenizer="none", vocab_size=10, **FIELDS)
    assert stored_examples(dataset) == [([1, 2, 3, 9], [0, 0, 1, 1]), ([4, 5, 6, 9], [0, 1, 1, 1])]


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_a_learned_tokenizer_covers_both_fields_and_encodes_a_prompt_as_it_does_alone(tokenizer):
    dataset = prepared(write_pairs("a.jsonl"), tokenizer=tokenizer, vocab_size=300, **FIELDS)
    assert stored_pairs(dataset) == PAIRS
    for (ids, scored), (prompt, _) in zip(stored_examples(dataset), PAIRS, strict=True):
        assert ids[: scored.index(1)] == dataset.tokenizer.backend.encode(prompt).ids


def test_a_response_gains_no_space_from_a_tokenizer_that_marks_the_start_of_a_text():
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator(["Answer: yes", "Answer:yes"], vocab_size=12, show_progress=False)
    backend.save("tokenizer.json")
    pairs = [("Answer:", "yes"), ("Answer:", " yes")]
    dataset = prepared(write_pairs("a.jsonl", pairs), tokenizer="tokenizer.json", **FIELDS)
    assert [dataset.tokenizer.decode(ids[:-1]) for ids, _ in stored_examples(dataset)] == ["Answer:yes", "Answer: yes"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"a": "x"}', "no field 'q'"),
        ('{"q": "x"}', "no field 'a'"),
        ('{"q": ["x"], "a": "x"}', "in the field 'q'"),
        ('{"q": "x", "a": 4}', "in the field 'a'"),
        ('{"q": "\\ud800", "a": "x"}', "surrogate"),
        ('"x"', "has no fields"),
        ('{"q": "x", "a": ', "not valid JSON"),
    ],
)
def test_a_malformed_record_is_named_before_the_model_is_looked_for(cli, line, problem):
    Path("a.jsonl").write_text(f'{{"q": "x", "a": "y"}}\n\n{line}\n')
    settings = ["data.path=a.jsonl", "data.prompt_field=q", "data.field=a", "cluster.workers=0"]
    for command in (["pretrain", "train.init_from=./no-model"], ["evaluate", "./no-model"], ["prepare"]):
        result = cli(*command, *settings)
        assert result.status == 2
        assert "a.jsonl, line 3" in result.err and problem in result.err

    dataset = prepared("a.jsonl", bad_records="skip", **FIELDS)
    assert stored_pairs(dataset) == [("x", "y")]
    assert sum(count for key, count in dataset.manifest["counts"].items() if key.startswith("records skipped")) == 1


def test_settings_that_cannot_apply_are_refused():
    Path("a.txt").write_text("text")
    with pytest.raises(UserError, match="has no fields"):
        prepared("a.txt", **FIELDS)
    with pytest.raises(UserError, match="both name 'text'"):
        prepared("a.txt", prompt_field="text")
    with pytest.raises(UserError, match=r"prepared without this data\.prompt_field"):
        prepared(prepared("a.txt").path, **FIELDS)


def test_filters_keep_examples_whole_and_count_what_they_drop():
    corpus = write_pairs("a.jsonl", [("ab", "c"), ("a", "bc"), ("ab", "c"), ("x", ""), ("x", None), ("x", "y")])
    dataset = prepared(corpus, deduplicate=True, min_length=3, **FIELDS)
    assert stored_pairs(dataset) == [("ab", "c"), ("a", "bc")]
    assert dataset.manifest["counts"] == {
        "documents dropped as shorter than data.min_length": 1,
        "duplicates dropped": 1,
        "examples dropped because their response is empty": 2,
    }
    limited = prepared(corpus, max_tokens=11, **FIELDS)
    assert stored_pairs(limited) == [("ab", "c"), ("a", "bc")]
    assert limited.manifest["counts"]["tokens dropped by data.max_tokens"] == 7


@pytest.mark.parametrize("prompts", [20, 200])
def test_no_prompt_is_in_two_splits_however_the_work_is_divided(prompts):
    pairs = [(f"prompt {number}", f"response {answer}") for answer in range(3) for number in range(prompts)]
    settings = FIELDS | {"validation_fraction": 0.1, "test_fraction": 0.05}
    dataset = prepared(write_pairs("a.jsonl", pairs), **settings)
    by_split = [stored_pairs(dataset, split) for split in ("train", "validation", "test")]
    assert all(by_split) and sorted(pair for split in by_split for pair in split) == sorted(pairs)
    assert sum(len({prompt for prompt, _ in split}) for split in by_split) == prompts

    with small_units(1000):
        in_units = prepared(write_pairs("b.jsonl", pairs), **settings)
    assert len(in_units.shards) > len(dataset.shards)
    assert [stored_pairs(in_units, split) for split in ("train", "validation", "test")] == by_split


def test_prompts_that_cannot_be_kept_apart_draw_a_warning():
    labelled = [(f"speaker {number % 3}", f"utterance {number}") for number in range(60)]
    dataset = prepared(write_pairs("a.jsonl", labelled), validation_fraction=0.1, **FIELDS)
    assert len(stored_pairs(dataset, "validation")) == 6
    assert "only a few different prompts" in dataset.manifest["warnings"][0]

    held_out = write_pairs("held.jsonl", [(PAIRS[0][0], "another response"), ("new", "response")])
    dataset = prepared(write_pairs("b.jsonl"), validation_path=held_out, **FIELDS)
    assert "prompts of 1 of the 2 examples in the validation split" in dataset.manifest["warnings"][0]

    dataset = prepared(write_pairs("c.jsonl", PAIRS[:1]), validation_fraction=0.1, **FIELDS)
    assert list(dataset.splits) == ["train"] and "too few" in dataset.manifest["warnings"][0]


def test_a_long_example_loses_its_end_or_is_left_out_and_is_counted(cli):
    corpus = write_pairs("a.jsonl", [("abc", "de"), ("abc", "def"), ("abcde", "fgh"), ("abcdef", "g"), ("", "abcde")])
    dataset = prepared(corpus, **FIELDS)
    rows = served(dataset, seq_len=5)
    assert [row.tolist() for row in rows] == [[*b"abcde", END], [*b"abcdef"], [*b"abcdef"], [END, *b"abcde"]]
    assert [int(row.is_scored.sum()) for row in rows] == [3, 3, 1, 5]
    assert [row.tolist() for row in served(dataset, seq_len=5, start_id=7)] == [[7, *b"abcde"]] * 3

    settings = ["data.prompt_field=q", "data.field=a", "data.tokenizer=byte", "data.validation_fraction=0"]
    result = cli("prepare", f"data.path={corpus}", *settings, "data.seq_len=5", "--json")
    counts = {"examples too long, and cut at the end": 3, "examples too long, and left out": 1}
    assert json.loads(result.out)["counts"] == counts
    assert "too short for 4 of 5 examples" in result.err

    with pytest.raises(UserError, match=r"every prompt fills data\.seq_len=5"):
        served(prepared(write_pairs("b.jsonl", PAIRS[:3]), **FIELDS), seq_len=5)


def test_the_rows_of_a_step_show_what_is_scored(cli, workshop, on_pairs):
    recipe = workshop.recipe_file("gpt", on_pairs)
    rows = raylm.batch(recipe, step=2)
    shown = cli("prepare", recipe, "--step", 2).out
    for row in rows:
        prompt, response = next(pair for pair in PAIRS if row.text == f"{pair[0]}{pair[1]}<|endoftext|>")
        assert f"{prompt}⟦{response}<|endoftext|>⟧" in shown
    assert json.loads(cli("prepare", recipe, "--step", 2, "--json").out)["scored"] == [row.scored for row in rows]


def loss_by_hand(model, pairs):
    """The summed loss of the responses and their end ids, and those targets."""
    loss = 0.0
    targets = []
    for prompt, response in pairs:
        scored = [*response.encode(), END]
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt.encode(), *response.encode()]]))[0, -len(scored) :]
        loss += float(F.cross_entropy(logits, torch.tensor(scored), reduction="sum"))
        targets += scored
    return loss, targets


@pytest.mark.parametrize("family", ["gpt", "moe", "rwkv7"])
def test_training_and_evaluation_score_only_the_responses(workshop, on_pairs, family):
    plain = {"gpt": {"model.dropout": 0.0}, "moe": {"model.rotation_steps": 0}}.get(family, {})
    job = workshop.job(family, on_pairs | plain)
    texts = [job.dataset.tokenizer.decode(row[:-1]) for row in BatchLoader(job.dataset, job.config).batch(0)]
    first_batch = [pair for pair in PAIRS if "".join(pair) in texts]
    loss, targets = loss_by_hand(job.blueprint.build(job.config.train.seed), first_batch)
    run = workshop.train_job(job)
    assert support.column(run)[0] == pytest.approx(loss / len(targets), abs=1e-4)

    held_out = stored_pairs(job.dataset, "validation")
    loss, targets = loss_by_hand(raylm.load(run).module, held_out)
    trained = [id for _, response in stored_pairs(job.dataset) for id in (*response.encode(), END)]
    frequencies = (np.bincount(trained, minlength=END + 1) + 1) / (len(trained) + END + 1)
    expected = {
        "loss": loss / len(targets),
        "targets": len(targets),
        "unigram_loss": -np.log(frequencies[targets]).mean(),
        "bits_per_byte": loss / math.log(2) / sum(len(response.encode()) for _, response in held_out),
    }
    for scores in (raylm.evaluate(run), run.report["val"]):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_padding_counts_in_neither_the_loads_nor_the_balance_loss_of_experts():
    model = random_model("moe", rotation_steps=0)
    draw = np.random.default_rng(0)
    rows = [PromptedRow.of(draw.integers(49, size=length), np.arange(length) >= 3) for length in (20, 5, 9)]

    def sums(part):
        model.separate_sequences(np.zeros(len(part), np.int64))
        return model.objective(model.updates(part, draw)[0], {}).sums

    alone = [sums([row]) for row in rows]
    for key, together in sums(rows).items():
        torch.testing.assert_close(together, sum(each[key] for each in alone))


@pytest.mark.slow
def test_a_mixture_with_prompts_trains_the_same_on_two_workers_and_across_a_stop(workshop, on_pairs):
    mixture = {"pairs": {"path": on_pairs["data.path"], **FIELDS}, "plain": {"path": workshop.corpus}}
    changes = {"data.path": None, "data.mixture": mixture, "train.steps": 4, "train.precision": "fp64"}
    alone = workshop.train("moe", changes)
    together = workshop.train("moe", changes, run=workshop.train("moe", changes, workers=2, stop_at=2))
    for key in ("train/loss", "val/pairs/loss", "val/plain/loss", "val/bits_per_byte"):
        assert support.column(together, key) == pytest.approx(support.column(alone, key), abs=1e-6)
    support.assert_same_weights(alone.best, together.best, tolerance=1e-6)


OWN_FAMILY = """
import numpy as np, torch, raylm

class Careful(raylm.Family):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.table = torch.nn.Embedding(self.vocabulary.size, self.vocabulary.size)

    def features(self, ids, cache=None):
        return self.table(ids)

class TrainsOnAll(Careful):
    def updates(self, rows, random):
        return super().updates([np.array(row) for row in rows], random)

class ScoresAll(Careful):
    def evaluate(self, rows, *arguments):
        return super().evaluate([np.array(row) for row in rows], *arguments)
"""


@pytest.mark.parametrize(
    ("family", "problem"),
    [
        ("denoiser", "cannot take prompts"),
        ("srcn", "cannot train on prompts"),
        ("own.py:TrainsOnAll", "would train on the prompts"),
        ("own.py:ScoresAll", "scores the prompts too"),
        ("own.py:Careful", None),
    ],
)
def test_a_family_that_would_get_prompts_wrong_is_refused(workshop, on_pairs, family, problem):
    Path("own.py").write_text(OWN_FAMILY)
    if problem is None:
        assert workshop.train(family, on_pairs).is_completed
        return
    with pytest.raises(UserError, match=problem):
        workshop.train(family, on_pairs)


def test_examples_are_served_from_an_object_store(s3):
    corpus = write_pairs("a.jsonl")
    remote = prepared(corpus, cache_dir=s3("prompts"), **FIELDS)
    for _ in range(2):  # The second time, the counts are read from the store.
        rows = [
            [(row.tolist(), row.is_scored.tolist()) for row in served(data, 16)]
            for data in (remote, prepared(corpus, **FIELDS))
        ]
        assert rows[0] == rows[1]


def test_only_a_data_set_with_prompts_has_the_new_version_and_keys():
    plain = prepared(support.write_jsonl("a.jsonl", sentences(3))).manifest
    assert plain["version"] == 1
    assert not any(
        word in json.dumps(plain) for word in ("scored_tokens", "prompt_field", "chat_template", '"examples"')
    )
    assert prepared(write_pairs("b.jsonl"), **FIELDS).manifest["version"] == 2


def test_the_stored_data_set_of_version_2_opens_and_its_corpus_still_gives_the_same(cli):
    shutil.copytree(ROOT / "tests/stored/dataset-v2", ".", dirs_exist_ok=True)
    stored = raylm.prepare("recipe.yaml", "data.path=dataset")
    assert raylm.prepare("recipe.yaml").identity == stored.identity
    shown = cli("prepare", "recipe.yaml", "data.path=dataset", "--show", 1).out
    assert "User:\nSay 0<|endoftext|>Assistant:\n⟦0<|endoftext|>⟧" in shown
    assert "Say 0:⟦ 0<|endoftext|>⟧" in shown

    expected = json.loads(Path("expected.json").read_text())
    assert raylm.load("model").chat("Say 1", temperature=0, max_tokens=8) == expected["answer"]


@pytest.mark.slow
def test_a_sample_answers_the_first_held_out_prompt_and_ends_there(workshop, on_pairs, cli):
    recipe = workshop.recipe_file(changes=on_pairs | {"train.sample_every": 1, "train.steps": 30, "optim.lr": 0.02})
    result = cli("pretrain", recipe, "run.dir=out")
    (prompt, _), *_ = stored_pairs(raylm.prepare(recipe), "validation")
    for line in Path("out/samples.jsonl").read_text().splitlines():
        assert json.loads(line)["text"].startswith(prompt)
        assert "<|endoftext|>" not in line
    assert "--prompt YOUR_PROMPT" in result.out
