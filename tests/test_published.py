"""Published models in raylm, and after a round trip through it, against transformers on small random models."""

import json
import shutil
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import raylm
from raylm.convert import rwkv_layout
from raylm.data.tokenizer import train_bpe
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.settings import recipe
from tests.support import column, needing_the_hub, random_ids, random_model, sentences, write_jsonl

TEXT = "the cat sees a dog."
CHAT = [{"role": "user", "content": TEXT}]
TEMPLATE = "<s>{% for message in messages %}<|turn|>{{ message.content }}<|end|>{% endfor %}"
START, END, TURN, END_OF_TURN = range(280, 284)
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # With heads of 8, each of the three bands then has a frequency.
}


def publish(model_type="llama", dtype=torch.float32, shard_size="1GB", **changes):
    """Save a chat model with a start token, two stop ids and a padded embedding as `published`, and return it."""
    backend = tokenizers.Tokenizer.from_str(train_bpe(sentences(50), 280).definition)
    backend.add_special_tokens(["<s>", "</s>", "<|turn|>", "<|end|>"])
    template = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    backend.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), template])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("published")

    values = SIZES | {"vocab_size": 320, "num_hidden_layers": 2, "max_position_embeddings": 128}
    config = transformers.AutoConfig.for_model(model_type, bos_token_id=START, eos_token_id=END, **values | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)  # Biases of 0 and norms of 1 would hide mistakes.
    model.generation_config.update(eos_token_id=[END, END_OF_TURN], do_sample=True, temperature=0.6)
    model.to(dtype).save_pretrained("published", max_shard_size=shard_size)
    Path("published/README.md").write_text("---\nlicense: llama3.1\n---\n<b>A chat model</b>")
    return model


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def assert_same_logits(name="published"):
    token_ids = random_ids(1, 100, vocab_size=280)
    expected = AutoModelForCausalLM.from_pretrained(name)(token_ids).logits[0]
    torch.testing.assert_close(raylm.load(name).logits(token_ids[0].tolist()), expected, rtol=0, atol=5e-5)


def shown_by_transformers(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    return {
        "ids": tokenizer(f"{TEXT}<|end|>").input_ids,
        "chat": tokenizer.apply_chat_template(CHAT).input_ids,
        "template": tokenizer.chat_template,
        "special tokens": tokenizer.special_tokens_map,
        "generation": model.generation_config.to_dict(),
        "config": model.config.to_dict() | {"_name_or_path": None},
    }


def continuing(workshop, origin="published", *changes):
    settings = ["train.steps=2", "train.batch_size=2", "train.sample_every=0", "cluster.workers=0"]
    return ["gpt-tiny", f"train.init_from={origin}", f"data.path={workshop.corpus}", *settings, *changes]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("llama", {"head_dim": 12, "attention_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16}),
    ],
    ids=["llama3", "head size", "qwen2", "qwen3"],
)
def test_an_architecture_matches_and_comes_back_unchanged(model_type, changes):
    publish(model_type, **changes)
    assert_same_logits()
    raylm.export("published", "out")
    assert shown_by_transformers("out") == shown_by_transformers("published")
    weights = [load_file(f"{folder}/model.safetensors") for folder in ("out", "published")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_config_of_transformers_4_is_read_the_same():
    publish()
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_json("published/config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=500.0)
    assert_same_logits()


def test_a_round_trip_keeps_the_type_the_named_templates_and_the_card():
    publish(dtype=torch.bfloat16)
    Path("published/additional_chat_templates").mkdir()
    Path("published/additional_chat_templates/tool_use.jinja").write_text("tools")
    raylm.export("published", "out")

    shown = shown_by_transformers("out")
    assert shown == shown_by_transformers("published")
    assert shown["config"]["dtype"] == "bfloat16"
    assert shown["template"] == {"default": TEMPLATE, "tool_use": "tools"}

    card = Path("out/README.md").read_text()
    assert "license: llama3.1" in card
    assert "follows no instructions" not in card
    assert Path("out/ORIGINAL_README.md").read_text() == Path("published/README.md").read_text()


@pytest.mark.slow
def test_a_round_trip_through_an_object_store(s3):
    publish()
    Path("published/additional_chat_templates").mkdir()
    Path("published/additional_chat_templates/tool_use.jinja").write_text("tools")
    remote = s3("round-trip")
    raylm.export("published", remote)
    with pytest.raises(UserError, match="exists already"):
        raylm.export("published", remote)
    raylm.export(remote, "out")
    assert shown_by_transformers("out") == shown_by_transformers("published")


def test_training_changes_only_the_weights(workshop):
    publish(dtype=torch.bfloat16)
    expected = shown_by_transformers("published")
    expected["config"]["dtype"] = "float32"
    first = raylm.pretrain(*continuing(workshop, Path("published").absolute()))
    shutil.rmtree("published")
    shutil.rmtree("cache/models")

    second = raylm.pretrain(*continuing(workshop, first.path))
    raylm.export(second, "out")
    assert shown_by_transformers("out") == expected
    assert raylm.evaluate(second)["loss"] == pytest.approx(second.report["val"]["loss"], rel=1e-5)
    for name in ("provenance.json", "README.md"):
        assert str(Path.cwd().parent.parent) not in Path("out", name).read_text()


def test_prompts_are_encoded_and_continued_as_in_transformers():
    theirs = publish()
    tokenizer = AutoTokenizer.from_pretrained("published")
    ours = raylm.load("published")
    assert ours.encode(TEXT) == tokenizer(TEXT).input_ids
    assert ours.encode(TEXT)[0] == START
    assert (
        ours.encode(tokenizer.apply_chat_template(CHAT, tokenize=False))
        == tokenizer.apply_chat_template(CHAT).input_ids
    )

    for prompt in (TEXT, ""):
        options = {"do_sample": False, "max_new_tokens": 6, "suppress_tokens": list(range(284, 320))}
        their_ids = theirs.generate(**tokenizer(prompt, return_tensors="pt"), **options)[0]
        assert ours.generate(prompt, temperature=0, max_tokens=6) == tokenizer.decode(their_ids[1:])


def test_generation_stops_at_each_stop_id():
    publish()
    prompt = [START, 5, 6]
    continuation = raylm.load("published").generate(prompt, temperature=0, max_tokens=6)[len(prompt) :]
    stop_id = continuation[3]
    edit_json("published/generation_config.json", eos_token_id=[END, stop_id])
    stopped = raylm.load("published").generate(prompt, temperature=0, max_tokens=6)
    assert stopped == prompt + continuation[: continuation.index(stop_id)]


@pytest.mark.parametrize("seq_len", [128, 9])
def test_each_document_is_scored_after_the_start_token(seq_len):
    theirs = publish()
    tokenizer = AutoTokenizer.from_pretrained("published")
    texts = sentences(6)
    result = raylm.evaluate("published", f"data.path={write_jsonl('a.jsonl', texts)}", f"data.seq_len={seq_len}")

    losses = []
    for text in texts:
        chunks = list(torch.tensor(tokenizer(text).input_ids[1:]).split(seq_len - 1))
        chunks[-1] = torch.cat([chunks[-1], torch.tensor([END])])
        for targets in chunks:
            logits = theirs(torch.cat([torch.tensor([START]), targets[:-1]])[None]).logits[0]
            losses += torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()
    assert result["targets"] == len(losses)
    assert result["loss"] == pytest.approx(np.mean(losses), abs=1e-5)


def test_training_reads_the_start_token_and_predicts_the_end_token():
    (batch,) = random_model(start_id=0).updates([np.array([5, 49, 6, 7, 49])], np.random.default_rng(0))
    assert batch.inputs.tolist() == [[5, 0, 6, 7]]
    assert batch.targets.tolist() == [[49, 6, 7, 49]]


@pytest.mark.parametrize("changes", [[], ["run.dir=named"]])
def test_a_run_that_began_without_the_start_token_resumes_without_it(workshop, changes):
    publish()
    arguments = continuing(workshop, "published", *changes)
    builder = JobBuilder.of(recipe.load(*arguments))
    model = builder.config.model.model_copy(update={"start_id": None})
    as_released = replace(builder, config=builder.config.model_copy(update={"model": model}))
    stopped = workshop.train_job(as_released.job("gpt-tiny", builder.prepare(map)), stop_at=1)

    run = raylm.pretrain(*arguments)
    assert run == stopped
    assert run.is_completed
    assert raylm.load(run).module.settings.start_id is None


def test_shorter_sequences_draw_a_warning_and_do_not_shorten_the_model(workshop, cli):
    Path("long.txt").write_text(" ".join(sentences(20)))
    publish()
    trained_here = workshop.train(changes={"data.seq_len": 128, "train.steps": 1}).path
    for origin in ("published", trained_here):
        settings = continuing(workshop, origin, "optim.lr=1e-9", f"run.dir=after-{Path(origin).name}")
        assert "set data.seq_len=128" in cli("pretrain", *settings).err

        before, after = (raylm.evaluate(model, "data.path=long.txt") for model in (origin, settings[-1][8:]))
        assert before["seq_len"] == after["seq_len"] == 128
        assert after["loss"] == pytest.approx(before["loss"], abs=1e-4)
    assert "is shorter" not in cli("pretrain", *continuing(workshop, "published", "data.seq_len=128")).err


def test_a_published_qwen_learns(workshop):
    publish("qwen3", head_dim=16)
    run = raylm.pretrain(*continuing(workshop, "published", "train.eval_at_start=true", "train.precision=bf16"))
    loss_before, loss_after = column(run, "val/loss")
    assert loss_after < loss_before


@pytest.mark.parametrize("layout", ["one file", "shards", "pickle", "named in the config"])
def test_only_the_weights_that_transformers_loads_are_loaded(layout):
    model = publish(shard_size="30KB" if layout == "shards" else "1GB")
    stale = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    for name in ("model.fp16.safetensors", "model_old.safetensors", "model-00009-of-00009.safetensors"):
        save_file(stale, f"published/{name}")
    if layout == "pickle":
        Path("published/model.safetensors").unlink()
        torch.save(model.state_dict(), "published/pytorch_model.bin")
    if layout == "named in the config":
        edit_json("published/config.json", transformers_weights="model_old.safetensors")
    assert_same_logits()


def test_a_head_that_differs_is_not_tied_whatever_the_config_says():
    publish()
    edit_json("published/config.json", tie_word_embeddings=True)
    assert_same_logits()


@pytest.fixture
def downloads(monkeypatch):
    """Serves the folder `published` as the hub's model owner/model, and lists the files that are downloaded."""
    downloaded = set()

    def snapshot_download(repository, revision, allow_patterns):
        snapshot = Path("snapshots", "c0ffee").absolute()
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in Path("published").iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
                downloaded.add(file.name)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return downloaded


def test_only_the_shards_in_the_index_are_downloaded(downloads):
    publish(shard_size="30KB")
    shards = {file.name for file in Path("published").glob("*.safetensors")}
    Path("published/model.fp16.safetensors").write_text("another variant")
    assert raylm.load("owner/model").provenance["revision"] == "c0ffee"
    assert {name for name in downloads if name.endswith(".safetensors")} == shards


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "gemma"}, "model_type is gemma"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "scales its rotary positions by yarn"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"vocab_size": 100}, "284 ids and its embedding 100"),
        ({"num_hidden_layers": 10**9}, "model.layers"),
        ({"rope_scaling": "yes"}, "unexpected kind"),
        ({"transformers_weights": "../model.safetensors"}, "outside its folder"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_downloaded(downloads, changes, reason):
    publish()
    edit_json("published/config.json", **changes)
    with pytest.raises(UserError, match=f"Cannot import owner/model: .*{reason}"):
        raylm.load("owner/model")
    assert "model.safetensors" not in downloads


def test_an_rwkv_checkpoint_takes_a_smaller_tokenizer_that_is_added_later():
    model = random_model("rwkv7", vocab_size=320)
    torch.save(rwkv_layout.from_rwkv7(model), "rwkv.pth")
    assert not raylm.load("rwkv.pth").tokenizer.vocabulary.is_text

    tokenizer = train_bpe(sentences(50), 280)
    Path("tokenizer.json").write_text(tokenizer.definition)
    loaded = raylm.load("rwkv.pth")
    token_ids = tokenizer.encode(TEXT).tolist()
    torch.testing.assert_close(loaded.logits(TEXT), model(torch.tensor([token_ids]))[0])
    assert max(loaded.generate(token_ids, max_tokens=60, temperature=100, stop_at_end=False)) < 280


def test_a_checkpoint_that_is_cut_off_or_not_rwkv7_is_refused():
    torch.save({"emb.weight": torch.zeros(300, 32)}, "rwkv6.pth")
    with pytest.raises(UserError, match="not those of RWKV-7"):
        raylm.load("rwkv6.pth")
    for size in (0, 100, 10_000):
        Path("cut.pth").write_bytes(Path("rwkv6.pth").read_bytes()[:size])
        with pytest.raises(UserError, match=r"cut\.pth is cut off"):
            raylm.load("cut.pth")


@pytest.mark.slow
def test_a_real_chat_model_answers_as_in_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with needing_the_hub():
        model = raylm.load(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert model.encode(prompt) == tokenizer(prompt).input_ids
    assert model.generate(prompt, temperature=0) == prompt + "The capital of France is Paris."
