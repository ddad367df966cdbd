"""Evaluate, export, import and report."""

import gzip
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import raylm
from raylm.convert import transformers_layout
from raylm.errors import RaylmError, UserError
from raylm.results.finding import find_model
from raylm.results.scoring import Scoring
from tests.support import FAMILIES, assert_same_weights, column, needing_the_hub, sentences, shared, write_jsonl

TEXT = "12 the cat sees a dog. <|endoftext|>  my bird\nfollows that fox. " * 8
LONG = {"data.seq_len": 64, "data.tokenizer": "bpe", "optim.lr": 0.01, "train.steps": 6}


@pytest.mark.parametrize("family", FAMILIES)
def test_evaluate_gives_the_reports_figures_with_any_number_of_workers(workshop, family):
    run = workshop.trained(family)
    result = raylm.evaluate(run.final)
    expected = {key: value for key, value in run.report["val"].items() if key != "active_expert_loss"}
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert result["split"] == "validation" and ("bits_per_byte" in result) == (family != "denoiser")
    scoring = Scoring.of(find_model(run.final), {"train.micro_batch_size": 3})
    dataset = scoring.dataset(map)
    one, many = (scoring.result(dataset, [scoring.sums_on_rank(dataset, rank, n) for rank in range(n)]) for n in (1, 12))
    assert many["loss"] == pytest.approx(one["loss"], abs=1e-12) and many["targets"] == one["targets"]


@pytest.mark.ray
def test_evaluate_on_ray_workers(workshop):
    from tests.clusters import raylm_command

    path, size = workshop.trained().path, "train.micro_batch_size=2"
    output = raylm_command("evaluate", path, size, "cluster.workers=2", "--json").ends_with(0)
    assert json.loads(output[output.index("{") :])["loss"] == pytest.approx(
        raylm.evaluate(path, size)["loss"], abs=1e-12
    )


def test_evaluate_scores_all_of_another_corpus(workshop, cli):
    Path("other.txt").write_text("the cat sees Ж" * 10)
    result = json.loads(cli("evaluate", workshop.trained().path, "data.path=other.txt", "--json").out)
    assert (result["split"], result["targets"], result["counts"]) == ("all", 140, {"unknown tokens": 10})
    assert "bits_per_byte" in cli("evaluate", workshop.trained().path, "data.path=other.txt").out
    for mistake in ("model.width=8", "data.seq_len=99", "data.tokenizer=byte", "data.pth=x"):
        assert cli("evaluate", workshop.trained().path, mistake).status == 2


def test_evaluate_finds_its_splits_again_without_the_cache(workshop):
    import shutil

    corpus = write_jsonl("a.jsonl", sentences(200))
    run = workshop.train(
        changes={"data.path": corpus, "data.cache_dir": "gone", "data.test_fraction": 0.1, "train.steps": 1}
    )
    shutil.rmtree("gone")
    assert raylm.evaluate(run)["test"] == pytest.approx(run.report["test"], rel=1e-5)
    write_jsonl("a.jsonl", sentences(150))
    with pytest.raises(UserError, match="corpus has changed"):
        raylm.evaluate(run)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt", {"model.style": "gpt2", "model.vocab_multiple": 64}),
        ("gpt", {"model.rope_base": 321}),
        ("gpt", {"model.style": "modern", "model.logit_cap": 5, "data.tokenizer": "char"}),
        ("moe", {}),
    ],
    ids=["gpt2", "llama", "modern", "moe"],
)
def test_exports_load_in_transformers(workshop, cli, family, changes):
    """User reports 20 and 21: tied weights after a resume, grouped heads and another rotary base."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = workshop.train(family, LONG | changes, run=workshop.train(family, LONG | changes, stop_at=3))
    assert cli("export", run.path, "out").status == 0
    ours, theirs, tokenizer = (
        raylm.load(run),
        AutoModelForCausalLM.from_pretrained("out"),
        AutoTokenizer.from_pretrained("out"),
    )
    ids = tokenizer(TEXT).input_ids
    assert ids == ours.tokenizer.encode(TEXT).tolist() and tokenizer.eos_token_id == ours.tokenizer.vocabulary.end_id
    torch.testing.assert_close(theirs(torch.tensor([ids[:64]])).logits[0], ours.logits(ids[:64]), rtol=0, atol=1e-4)
    is_tied = theirs.get_input_embeddings().weight is theirs.get_output_embeddings().weight
    assert is_tied == (family == "gpt" and changes.get("model.style") != "modern")
    greedy = theirs.generate(**tokenizer("the", return_tensors="pt"), do_sample=False, max_new_tokens=5)
    assert tokenizer.decode(greedy[0], skip_special_tokens=True) == ours.generate(
        "the", temperature=0, max_tokens=5, stop_at_end=True
    )
    assert "6 steps over 2,688 tokens of ` corpus.jsonl `" in Path("out/README.md").read_text()
    if is_tied:
        torch.testing.assert_close(raylm.load("out").logits(ids[:64]), ours.logits(ids[:64]))
    assert "exists already" in cli("export", run.path, "out").err


def test_an_rwkv_export_has_the_official_layout_and_comes_back(workshop):
    run = workshop.trained("rwkv7")
    assert raylm.export(run, "out") < 1e-4
    weights = torch.load("out/model.pth", weights_only=True)
    assert {"emb.weight", "blocks.0.ln0.bias", "blocks.1.att.v1", "head.weight"} <= weights.keys()
    assert_same_weights(raylm.load("out").path, run.best)
    torch.save(weights | {f"blocks.0.att.{it}": weights[f"blocks.1.att.{it}"] for it in ("v0", "v1", "v2")}, "all.pth")
    assert_same_weights(raylm.load("all.pth").path, run.best)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "rwkv7"])
def test_a_model_cards_example_runs_without_raylm(workshop, family):
    raylm.export(workshop.trained(family), "out")
    code = re.search(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.S)[1]
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['raylm'] = None\n{code}"], cwd="out", check=True)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("denoiser", {}, "raylm.load"),
        ("srcn", {}, "raylm.load"),
        ("moe", {"model.router_bias": "logit"}, "router_bias=logit"),
        ("gpt", {"model.logit_cap": 5}, "logit_cap"),
    ],
)
def test_what_cannot_be_expressed_is_refused(workshop, cli, family, changes, reason):
    run = workshop.train(family, changes | {"train.steps": 2})
    result = cli("export", run.path, "out")
    assert result.status == 2 and reason in result.err and not list(Path().iterdir())
    assert raylm.load(run).generate("a", max_tokens=2)


def test_a_wrong_export_is_not_published(workshop, monkeypatch):
    monkeypatch.setattr(transformers_layout, "_rotary_order", lambda heads, size, style: torch.arange(heads * size))
    with pytest.raises(RaylmError, match="off by"):
        raylm.export(workshop.trained(), "out")
    assert not list(Path().iterdir())


def test_a_published_llama_is_continued(workshop):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=64, num_key_value_heads=2, eos_token_id=3, initializer_range=0.2, **sizes)
    theirs = LlamaForCausalLM(config)
    theirs.save_pretrained("published", max_shard_size="30KB")
    Path("published/tokenizer.json").write_text(workshop.job().dataset.tokenizer.definition)
    ids = list(range(30))
    torch.testing.assert_close(
        raylm.load("published").logits(ids), theirs(torch.tensor([ids])).logits[0], rtol=0, atol=1e-5
    )
    words = [f"data.path={workshop.corpus}", "train.steps=3", "cluster.workers=0", "train.eval_at_start=true"]
    run = raylm.pretrain("gpt-tiny", "train.init_from=published", *words)
    assert column(run, "val/loss")[1] < column(run, "val/loss")[0] and not raylm.load(run).provenance["from_scratch"]
    config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}
    config.save_pretrained("published")
    with pytest.raises(UserError, match="scales its rotary positions"):
        raylm.load("published")


@pytest.mark.slow
def test_distilgpt2_has_transformers_own_loss():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text, name = (
        gzip.decompress(shared("data/wikitext2/test.txt.gz").read_bytes()).decode()[:2500],
        "distilbert/distilgpt2",
    )
    Path("wiki.txt").write_text(text)
    with needing_the_hub():
        result = raylm.evaluate(name, "data.path=wiki.txt")
    ids = torch.tensor([[*AutoTokenizer.from_pretrained(name)(text).input_ids, 50256]])
    assert result["loss"] == pytest.approx(
        AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item(), abs=1e-5
    )


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href")) and value[0] != "#"]

    def handle_data(self, data):
        self.text += data


def test_a_report_of_several_runs(workshop, cli):
    runs = [workshop.trained(family).path for family in FAMILIES] + [workshop.train(stop_at=3).path]
    page = Page(cli("report", *runs).out.strip())
    titles = ["Loss against steps", "against tokens", "against training seconds", "Learning rate", "Gradient norm"]
    titles += ["Tokens per second", "Expert loads", "Spike rate", "Accuracy by mask rate", "Settings that differ"]
    assert all(title in page.text for title in titles) and "unfinished" in page.text and not page.links
    assert f"{workshop.trained().report['val']['loss']:.5g}" in page.text
    assert "differ in their validation sequences" in page.text and "differ in tokenizer" not in page.text
    assert "differ in" not in Page(raylm.report(runs[0], runs[-1])).text
    assert "differ in tokenizer" in Page(raylm.report(runs[0], workshop.train(changes=LONG))).text
    Path("mine.html").write_text("mine")
    assert cli("report", runs[0], "-o", "mine.html").status == cli("report", "nowhere").status == 2


def test_users_text_stays_text_in_reports_and_on_the_terminal(workshop, capsys):
    nasty = "<script>alert(1)<img src=x> $^$ [bold] \x1b[2J"
    mixture = {"<b>$^$": {"path": workshop.corpus}}
    changes = {"data.path": None, "data.mixture": mixture, "data.tokenizer": "byte", "run.dir": nasty, "train.steps": 1}
    run = raylm.pretrain(workshop.config(changes=changes | {"train.sample_every": 1, "train.sample_prompt": nasty}))
    shown, printed = nasty.replace("\x1b", "\\x1b"), "".join(capsys.readouterr())
    assert shown in printed and "\x1b" not in printed
    page = Page(raylm.report(run))
    assert not {"script", "img", "b"} & page.tags and page.text.count(shown) >= 4 and "<b>$^$" in page.text
