"""Settings as people type them, and their limits."""

import json
from pathlib import Path

import pytest

import raylm
from raylm.drivers import earlier_runs
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.settings import recipe
from tests.support import ROOT, sentences, write_jsonl


def load(text, *overrides, name="mine.yaml"):
    Path(name).write_text(text)
    return recipe.load(name, *overrides)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "train: {steps: 7}\noptim: {lr: 0.5}\ntrain: {seed: 3}\ntrain:"),
        ("a.yaml", "train: {steps: 7}\ntrain.seed: 3"),
        ("a.yaml", "train: {<<: {steps: 1, seed: 3}, steps: 7}"),
        ("a.json", '{"train": {"steps": 7}, "train": {"seed": 3}}'),
    ],
)
def test_a_section_in_two_parts_keeps_both(name, text, capsys):
    train = load(text, name=name).train
    assert (train.steps, train.seed) == (7, 3)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("train: {steps: 1, steps: 7}", []),
        ("train: {steps: 1}\ntrain: {steps: 7}", []),
        ("train: {steps: 1}\ntrain.steps: 7", []),
        ("train: {}", ["train.steps=1", "train.steps=7"]),
    ],
)
def test_a_key_that_is_given_twice_gets_a_warning(text, overrides, capsys):
    assert load(text, *overrides).train.steps == 7
    assert "steps is given twice, as 1 and as 7" in capsys.readouterr().err


def test_yaml_means_what_was_typed():
    config = load("train: {steps: 0100, compile: yes}\nwandb: {name: 007, group: 2024-01-02, project: 1:30}")
    assert (config.train.steps, config.train.compile) == (100, True)
    assert (config.wandb.name, config.wandb.group, config.wandb.project) == ("007", "2024-01-02", "1:30")
    assert load(config.to_yaml()).model_dump() == config.model_dump()


@pytest.mark.parametrize("key", ["optim.lr", "optim.warmup", "optim.decay", "train.steps", "cluster.gpus_per_worker"])
def test_yes_is_no_number(key):
    with pytest.raises(UserError, match=f"{key}=True is not valid: it should be a number"):
        load(f"{key}: yes")


def test_a_source_may_have_any_name(workshop):
    corpus = write_jsonl("a.jsonl", sentences(60))
    sources = "".join(f"    {name}: {{path: {corpus}}}\n" for name in ("no", "wiki.en", "2024", "null"))
    config = load(f"data:\n  mixture:\n{sources}", "data.mixture.wiki.en.weight=3")
    assert {name: source.weight for name, source in config.data.mixture.items()} == {
        "no": 1, "wiki.en": 3, "2024": 1, "null": 1
    }  # fmt: skip

    mixture = {"data.path": None, "data.mixture.wiki.en.path": corpus, "data.mixture.no.path": corpus}
    run = workshop.train(changes=mixture | {"train.steps": 1})
    assert raylm.evaluate(run)["wiki.en/loss"] == pytest.approx(run.report["val"]["wiki.en/loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("text", "number"), [("2.5B", 2_500_000_000), ("10k", 10_000), ("4.35K", 4350), ("1_000", 1000), ("1e9", 10**9)]
)
def test_short_numbers(text, number):
    assert recipe.load("gpt-tiny", f"train.tokens={text}").train.tokens == number
    assert load(f"train: {{tokens: {text}}}").train.tokens == number


def test_a_lower_case_m_stays_minutes():
    assert recipe.load("gpt-tiny", "train.checkpoint_every=10m").train.checkpoint_every == "10m"
    with pytest.raises(UserError, match=r"such as 500, 10k, 2\.5M"):
        recipe.load("gpt-tiny", "train.tokens=10m")


@pytest.mark.parametrize(
    "setting",
    [
        "train.batch_size=1e9", "train.steps=1e15", "train.tokens=1e30", "train.epochs=1e20", "data.vocab_size=1e9",
        "data.seq_len=1e12", "cluster.threads=100000", "cluster.workers=1e9", "cluster.workers=[1,1e9]",
        "optim.lr=1e38", "optim.muon_lr_scale=1e20", "cluster.timeout=99999999999h", "train.steps=" + "9" * 9000,
    ],
    ids=lambda setting: setting[:30],
)  # fmt: skip
def test_a_value_past_its_limit_is_refused(setting):
    with pytest.raises(UserError, match=rf"^{setting.partition('=')[0]}=.{{1,200}} is not valid.*(at most|too large)"):
        recipe.load("gpt-tiny", setting)


def doubling(template):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {template.replace('@', f'*a{n - 1}')}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("a.yaml", "train: &a {x: *a}", "contains itself"),
        ("a.yaml", doubling("[@, @, @, @, @, @, @, @, @]"), "200,000 values"),
        ("a.yaml", doubling("{<<: [@, @, @, @, @, @, @, @, @]}"), "200,000 values"),
        ("a.yaml", "a: " + "[" * 5000, "32 levels"),
        ("a.yaml", ".".join("a" * 400) + ": 1", "32 levels"),
        ("a.json", "[" * 100_000, "32 levels"),
        ("a.json", '{"a":' * 40 + "1" + "}" * 40, "32 levels"),
        ("a.yaml", "#" * 4_000_001, "4,000,000 bytes"),
    ],
    ids=lambda value: value[:18],
)
def test_a_file_past_its_limits_is_refused(name, text, limit):
    with pytest.raises(UserError, match=limit):
        load(text, name=name)


def test_an_override_past_its_limits_is_refused():
    circle = {}
    circle["train"] = circle
    for override in (circle, "data.path=" + "[" * 5000, "data.path=[&a [*a]]"):
        with pytest.raises(UserError, match="32 levels"):
            recipe.load("gpt-tiny", override)


def test_a_run_that_began_with_a_misread_recipe_keeps_its_settings(capsys):
    today = load("train: {seed: 3}\ntrain: {steps: 010}\nrun: {dir: run}")
    assert earlier_runs.settings_as_begun("mine.yaml", [], today) is today

    Path("run").mkdir()
    Path("run/config.yaml").write_text("train: {steps: 8}")
    Path("run/run.json").write_text(json.dumps({"format": "raylm run", "version": 1, "identity": {}}))
    train = earlier_runs.settings_as_begun("mine.yaml", [], today).train
    assert (train.steps, train.seed) == (8, 0)
    assert "goes on with the settings that it began with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gpt-tiny optim.name=adamw optim.momentum=0.5", "optim.name=adamw"),
        ("gpt-tiny optim.name=sgd optim.muon_lr_scale=2", "optim.name=sgd"),
        ("gpt-tiny optim.name=sgd optim.eps=1e-6", "optim.name=sgd"),
        ("gpt-tiny optim.schedule=cosine optim.decay=0.5", "optim.schedule=cosine"),
        ("gpt-tiny optim.schedule=constant optim.final_lr_scale=0", "optim.schedule=constant"),
        ("gpt-tiny data.tokenizer=byte data.vocab_size=500", "data.tokenizer=byte"),
        ("gpt-tiny train.init_from=org/model data.tokenizer_sample=10k", "train.init_from=org/model"),
        ("rwkv7-speech data.vocab_size=500", "data.codec=codec2"),
        ("rwkv7-speech data.stride=8", "data.codec=codec2"),
        ("denoiser-tiny data.stride=8", "model.family=denoiser"),
        ("gpt-tiny optim.name=muon optim.momentum=0.5 optim.eps=1e-6 data.stride=8 data.vocab_size=500", None),
        ("gpt-tiny data.tokenizer=none data.vocab_size=500", None),
        ("gpt-tiny data.tokenizer=byte data.vocab_size=null", None),
        ("gpt-tiny data.tokenizer=byte optim.name=adamw", None),  # What the recipe itself holds does not count.
    ],
)
def test_an_override_without_effect_gets_a_warning(cli, words, cause):
    """`eval.limit` without a task ends the command right after the warning, before anything is downloaded."""
    *_, last = words.split()
    warnings = cli("pretrain", *words.split(), "data.path=absent", "cluster.workers=0", "eval.limit=1").err
    if cause:
        assert f"Warning: {last.partition('=')[0]} has no effect with {cause}" in warnings
    else:
        assert "Warning" not in warnings


def test_a_key_that_a_users_family_never_reads_gets_a_warning(workshop, capsys):
    family = f"{ROOT}/tests/stored/own_family.py:Own"
    JobBuilder.of(workshop.config(family, {"model.width": 16, "model.mask_documents": True})).check()
    warnings = capsys.readouterr().err
    assert "model.mask_documents has no effect unless" in warnings
    assert "model.width" not in warnings
