"""`raylm evaluate`."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch

import raylm
from raylm.errors import UserError
from raylm.results.finding import find_model
from raylm.results.scoring import Scoring
from tests.clusters import raylm_command
from tests.support import FAMILIES, needing_the_hub, sentences, shared, write_jsonl
from tests.task_support import choice_items, write_items


@pytest.mark.parametrize("family", FAMILIES)
def test_evaluate_gives_the_figures_of_the_runs_report(workshop, family):
    run = workshop.trained(family)
    result = raylm.evaluate(run.final)

    # Only a model in training has an active expert.
    expected = {key: value for key, value in run.report["val"].items() if key != "active_expert_loss"}
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert result["split"] == "validation"
    assert result["bits_per_byte"] > 0
    assert result.get("is_bound", False) == (family == "denoiser")


@pytest.mark.parametrize("family", FAMILIES)
def test_evaluate_gives_the_same_figures_at_any_world_size(workshop, family):
    scoring = Scoring.of(find_model(workshop.trained(family).final), {"train.micro_batch_size": 3})
    dataset = scoring.dataset(map)

    def evaluate(world_size):
        sums = [scoring.sums_on_rank(dataset, rank, world_size) for rank in range(world_size)]
        return scoring.result(dataset, sums)

    alone = evaluate(world_size=1)
    spread = evaluate(world_size=12)
    assert spread["loss"] == pytest.approx(alone["loss"], abs=1e-12)
    assert spread["targets"] == alone["targets"]


@pytest.mark.ray
def test_evaluate_on_ray_workers(workshop):
    many = write_items("many.jsonl", choice_items(300))  # Each worker gets a chunk of these.
    arguments = [workshop.trained().path, "train.micro_batch_size=2", f"eval.tasks={many}"]
    output = raylm_command("evaluate", *arguments, "cluster.workers=2", "--json").ends_with(0)
    on_ray = json.loads(output[output.index("{") :])
    here = raylm.evaluate(*arguments)
    assert on_ray["loss"] == pytest.approx(here["loss"], abs=1e-12)
    assert on_ray["tasks"] == here["tasks"]


def test_evaluate_scores_all_of_another_corpus(workshop, cli):
    Path("other.txt").write_text("the cat sees Ж" * 10)
    command = ["evaluate", workshop.trained().path, "data.path=other.txt"]

    result = json.loads(cli(*command, "--json").out)
    assert result["split"] == "all"
    assert result["targets"] == 140
    assert result["counts"] == {"unknown tokens": 10, "bytes of text that the tokenizer dropped or altered": 20}
    assert result["lost_fraction"] == 20 / 150
    (line,) = [line for line in cli(*command).out.splitlines() if line.startswith("bits_per_byte")]
    assert "too low, since the tokenizer lost some of the text" in line


@pytest.mark.parametrize("mistake", ["model.width=8", "data.seq_len=99", "data.tokenizer=byte", "data.pth=x"])
def test_evaluate_refuses_a_setting_that_does_not_apply(workshop, cli, mistake):
    assert cli("evaluate", workshop.trained().path, mistake).status == 2


def test_evaluate_finds_its_splits_again_without_the_cache(workshop):
    corpus = write_jsonl("a.jsonl", sentences(200))
    changes = {"data.path": corpus, "data.cache_dir": "gone", "data.test_fraction": 0.1, "train.steps": 1}
    run = workshop.train(changes=changes)
    shutil.rmtree("gone")
    assert raylm.evaluate(run)["test"] == pytest.approx(run.report["test"], rel=1e-5)

    write_jsonl("a.jsonl", sentences(150))
    with pytest.raises(UserError, match="corpus has changed"):
        raylm.evaluate(run)


@pytest.mark.slow
def test_distilgpt2_has_the_same_loss_as_in_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = gzip.decompress(shared("data/wikitext2/test.txt.gz").read_bytes()).decode()[:2500]
    Path("wiki.txt").write_text(text)
    with needing_the_hub():
        result = raylm.evaluate(name, "data.path=wiki.txt")

    tokenizer = AutoTokenizer.from_pretrained(name)
    token_ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    their_loss = AutoModelForCausalLM.from_pretrained(name)(token_ids, labels=token_ids).loss.item()
    assert result["loss"] == pytest.approx(their_loss, abs=1e-5)
