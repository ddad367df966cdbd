"""Exporting models to transformers and the rwkv package, and importing published ones."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import raylm
from raylm.convert import export, rwkv_layout, transformers_layout
from raylm.convert.local_paths import without_local_paths
from raylm.errors import RaylmError, UserError
from tests.support import assert_same_weights, column, random_model

TEXT = "12 the cat sees a dog. <|endoftext|>  my bird\nfollows that fox. " * 8
SEQ_LEN = 64


def assert_nothing_was_written():
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("family", "changes", "is_tied"),
    [
        ("gpt", {"model.style": "gpt2", "model.vocab_multiple": 64}, True),
        ("gpt", {"model.rope_base": 321}, True),
        ("gpt", {"model.qk_norm": True, "model.head_size": 6}, True),
        ("gpt", {"model.style": "modern", "model.logit_cap": 5, "data.tokenizer": "char"}, False),
        ("moe", {}, False),
    ],
    ids=["gpt2", "llama", "qwen3", "modern", "moe"],
)
def test_exports_load_in_transformers(workshop, cli, family, changes, is_tied):
    """Exporters tend to get three things wrong: tied weights after a resume, grouped heads, and the RoPE base."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    changes = {"data.seq_len": SEQ_LEN, "data.tokenizer": "bpe", "optim.lr": 0.01, "train.steps": 6} | changes
    stopped = workshop.train(family, changes, stop_at=3)
    run = workshop.train(family, changes, run=stopped)
    assert cli("export", run.path, "out").status == 0
    ours = raylm.load(run)
    theirs = AutoModelForCausalLM.from_pretrained("out")
    their_tokenizer = AutoTokenizer.from_pretrained("out")

    token_ids = their_tokenizer(TEXT).input_ids
    assert token_ids == ours.tokenizer.encode(TEXT).tolist()
    assert their_tokenizer.eos_token_id == ours.tokenizer.vocabulary.end_id

    sequence = token_ids[:SEQ_LEN]
    their_logits = theirs(torch.tensor([sequence])).logits[0]
    torch.testing.assert_close(their_logits, ours.logits(sequence), rtol=0, atol=1e-4)
    assert (theirs.get_input_embeddings().weight is theirs.get_output_embeddings().weight) == is_tied

    their_ids = theirs.generate(**their_tokenizer("the", return_tensors="pt"), do_sample=False, max_new_tokens=5)[0]
    our_text = ours.generate("the", temperature=0, max_tokens=5, stop_at_end=True)
    assert their_tokenizer.decode(their_ids, skip_special_tokens=True) == our_text

    assert "6 steps over 2,688 tokens of ` corpus.jsonl `" in Path("out/README.md").read_text()
    assert "exists already" in cli("export", run.path, "out").err
    if theirs.config.model_type in ("gpt2", "llama", "qwen3"):  # These can be imported again.
        torch.testing.assert_close(raylm.load("out").logits(sequence), ours.logits(sequence))


@pytest.mark.slow
def test_an_rwkv_export_has_the_official_layout_and_comes_back(workshop):
    run = workshop.trained("rwkv7")
    assert raylm.export(run, "out") < 1e-4
    weights = torch.load("out/model.pth", weights_only=True)
    assert {"emb.weight", "blocks.0.ln0.bias", "blocks.1.att.v1", "head.weight"} <= weights.keys()
    assert_same_weights(raylm.load("out").path, run.best)

    # Official checkpoints may also hold these for the first block, which never uses them.
    unused = {f"blocks.0.att.{name}": weights[f"blocks.1.att.{name}"] for name in ("v0", "v1", "v2")}
    torch.save(weights | unused, "official.pth")
    assert_same_weights(raylm.load("official.pth").path, run.best)


def test_an_export_that_rwkv_cannot_run_is_not_published(workshop, monkeypatch):
    run = workshop.trained("rwkv7")
    environment = dict(os.environ)
    monkeypatch.setitem(sys.modules, "rwkv.model", None)  # Importing it here would change torch's settings.
    monkeypatch.setattr(rwkv_layout, "from_rwkv7", lambda model: {})

    with pytest.raises(RaylmError, match=r"(?s)could not run the export.*KeyError"):
        raylm.export(run, "out")
    assert_nothing_was_written()
    assert os.environ == environment


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "rwkv7"])
def test_a_model_cards_example_runs_without_raylm(workshop, family):
    raylm.export(workshop.trained(family), "out")
    example = re.search(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)[1]
    forbid_raylm = "import sys; sys.modules['raylm'] = None\n"
    subprocess.run([sys.executable, "-c", forbid_raylm + example], cwd="out", check=True)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("denoiser", {}, "raylm.load"),
        ("srcn", {}, "raylm.load"),
        ("moe", {"model.router_bias": "logit"}, "router_bias=logit"),
        ("gpt", {"model.logit_cap": 5}, "logit_cap"),
        ("gpt", {"model.qk_norm": True, "model.qkv_bias": True}, "qk_norm"),
    ],
)
def test_what_cannot_be_expressed_is_refused(workshop, cli, family, changes, reason):
    run = workshop.train(family, changes | {"train.steps": 2})
    result = cli("export", run.path, "out")
    assert result.status == 2
    assert reason in result.err
    assert_nothing_was_written()
    assert raylm.load(run).generate("a", max_tokens=2)


def test_a_wrong_export_is_not_published(workshop, monkeypatch):
    def unpermuted(heads, head_size, style):
        return torch.arange(heads * head_size)

    monkeypatch.setattr(transformers_layout, "_rotary_order", unpermuted)
    with pytest.raises(RaylmError, match="off by"):
        raylm.export(workshop.trained(), "out")
    assert_nothing_was_written()


def test_an_export_has_the_keys_that_other_engines_read():
    config, _ = transformers_layout.from_gpt(random_model(style="gpt2", seq_len=24))
    assert config["n_ctx"] == 24

    config, _ = transformers_layout.from_moe(random_model("moe", yarn_seq_len=16, yarn_factor=4.0, rope_base=500.0))
    assert (config["scoring_func"], config["topk_method"], config["rope_theta"]) == ("sigmoid", "noaux_tc", 500.0)
    assert config["rope_scaling"].items() >= {"rope_type": "yarn", "factor": 4.0}.items()


def test_a_start_token_of_the_users_choice_is_exported(workshop):
    from transformers import AutoTokenizer

    run = workshop.train(changes={"model.start_id": 0, "data.tokenizer": "byte", "train.steps": 1})
    raylm.export(run, "out")
    assert AutoTokenizer.from_pretrained("out")("ab").input_ids == raylm.load(run).encode("ab") == [0, 97, 98]


def test_an_exports_provenance_has_no_paths(workshop):
    raylm.export(workshop.trained(), "out")
    text = Path("out/provenance.json").read_text()
    assert json.loads(text)["settings"]["data"]["path"] == "corpus.jsonl"
    assert '"/' not in text

    remote = {"path": ["s3://bucket/a.txt?endpoint_override=host/x", "hf://datasets/a/b"], "separator": "//"}
    assert without_local_paths(remote) == {"path": ["a.txt", "hf://datasets/a/b"], "separator": "//"}


@pytest.mark.parametrize("target", [".", "link", "link to nothing", "new disk"])
def test_an_export_fills_an_empty_folder_and_does_not_replace_it(workshop, monkeypatch, target):
    folder = Path("folder").absolute()
    if target != "link to nothing":
        folder.mkdir()
    if target == ".":
        monkeypatch.chdir(folder)
    elif target == "new disk":
        (folder / "lost+found").mkdir()
        target = folder
    else:
        Path(target).symlink_to(folder)
    inode = folder.stat().st_ino if folder.exists() else None

    raylm.export(workshop.trained(), target)
    assert Path(target, "config.json").samefile(folder / "config.json")
    assert inode in (None, folder.stat().st_ino)  # A mount point could not be renamed.
    assert not list(folder.parent.rglob(".draft*"))


@pytest.mark.parametrize("exists", [True, False])
def test_an_export_keeps_what_appears_in_its_folder_meanwhile(workshop, monkeypatch, exists):
    def write_notes(*arguments, **options):
        Path("out").mkdir(exist_ok=True)
        Path("out/README.md").write_text("mine")
        return "card"

    if exists:
        Path("out").mkdir()
    monkeypatch.setattr(export, "model_card", write_notes)
    with pytest.raises(UserError, match="exists already"):
        raylm.export(workshop.trained(), "out")
    assert {str(path) for path in Path().rglob("*")} == {"out", "out/README.md"}
    assert Path("out/README.md").read_text() == "mine"


def test_a_published_llama_is_continued(workshop):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=3,
        initializer_range=0.2,
    )
    theirs = LlamaForCausalLM(config)
    theirs.save_pretrained("published", max_shard_size="30KB")  # The weights take several files.
    Path("published/tokenizer.json").write_text(workshop.job().dataset.tokenizer.definition)

    token_ids = list(range(30))
    their_logits = theirs(torch.tensor([token_ids])).logits[0]
    torch.testing.assert_close(raylm.load("published").logits(token_ids), their_logits, rtol=0, atol=1e-5)

    overrides = [f"data.path={workshop.corpus}", "train.steps=3", "cluster.workers=0", "train.eval_at_start=true"]
    run = raylm.pretrain("gpt-tiny", "train.init_from=published", *overrides)
    loss_before, loss_after = column(run, "val/loss")
    assert loss_after < loss_before
    assert not raylm.load(run).provenance["from_scratch"]

    # A changed file is converted again, and this change is one that raylm cannot express.
    config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}
    config.save_pretrained("published")
    with pytest.raises(UserError, match="scales its rotary positions"):
        raylm.load("published")
