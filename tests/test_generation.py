"""Generating from several prompts at once, and stopping at strings."""

import gzip
import json
import random
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

import raylm
from raylm.data import tokenizer as tokenizers
from raylm.data.loader import BatchLoader
from raylm.data.read.prompt_file import read_prompts
from raylm.data.stop_strings import StopStrings
from raylm.errors import UserError
from raylm.models.generation import generate_many
from raylm.models.sampling import sample_tokens
from raylm.settings.sampling import Sampling
from raylm.storage import Place
from raylm.training import evaluation
from tests.support import random_model, sentences
from tests.test_likelihood import CAUSAL_MODELS, record_passes


def generate_without_a_cache(model, prompt, sampling):
    generator = torch.Generator().manual_seed(sampling.seed)
    ids = prompt or [model.vocabulary.end_id]
    for count in range(sampling.max_tokens):
        logits = model(torch.tensor([ids[-(model.context or len(ids)) :]]))[0, -1:]
        token = int(sample_tokens(logits, sampling, generator, seen=ids))
        if token in model.stop_ids:
            return ids[len(ids) - count :]
        ids = [*ids, token]
    return ids[-sampling.max_tokens :]


@pytest.mark.parametrize("name", CAUSAL_MODELS)
@torch.no_grad()
def test_each_prompt_gives_what_it_gives_alone(name):
    """Some prompts hold end ids, some end early, and some outgrow the context of 24."""
    model = CAUSAL_MODELS[name]()
    draw = random.Random(0)
    prompts = [[min(draw.randrange(58), 49) for _ in range(length)] for length in (21, 0, 3, 26, 3, 6, 23)]
    sampling = Sampling(max_tokens=6, temperature=0.3, top_k=3, repetition_penalty=1.3)
    model.stop_ids = {generate_without_a_cache(model, prompts[2], sampling)[2]}

    expected = [generate_without_a_cache(model, prompt, sampling) for prompt in prompts]
    assert len({len(ids) for ids in expected}) > 1
    assert generate_many(model, prompts, sampling) == expected


@torch.no_grad()
def test_prompts_share_passes_and_leave_the_batch_when_they_stop():
    model = random_model("gpt")
    shapes = record_passes(model)
    sampling = Sampling(max_tokens=3, stop_at_end=False)
    generate_many(model, [[1, 2], [3, 4], [5, 6, 7]], sampling, lambda prompt, generated: prompt == [1, 2])
    assert shapes == [(3, 2), (2, 1), (2, 1), (1, 1)]


@pytest.mark.parametrize("prompt", ["", "ab"])
def test_a_sample_during_training_reads_the_start_token(workshop, prompt):
    job = workshop.job(changes={"data.tokenizer": "byte", "train.sample_prompt": prompt})
    tokenizer = job.dataset.tokenizer
    model = random_model("gpt", vocab_size=tokenizer.vocabulary.size, start_id=7)
    inputs = []
    model.embedding.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].tolist()))
    assert evaluation.sample(model, tokenizer, BatchLoader(job.dataset, job.config), "fp32").startswith(prompt)
    assert inputs[0] == [[7, *prompt.encode()]]


@pytest.mark.parametrize("tokenizer", [tokenizers.train_bpe(sentences(50), 320), tokenizers.of_bytes()])
def test_every_part_of_a_text_is_found_at_the_token_that_completes_it(tokenizer):
    text = " chases 日本 a dog."
    prompt = tokenizer.encode_plainly("the cat é").tolist()
    ids = tokenizer.encode_plainly(text).tolist()
    for start in range(len(text)):
        for stop in {text[start : start + length] for length in (1, 4, 11)}:
            stops = StopStrings(tokenizer, ["never", stop])
            counts = range(1, len(ids) + 1)
            count = next(count for count in counts if stops.is_reached(prompt, ids[:count]))
            assert count == next(count for count in counts if stop in tokenizer.decode(ids[:count]))

            before = text[: text.index(stop)]
            assert stops.text(prompt, ids[:count]) == stops.text(prompt, ids) == before
            whole_tokens = max(count for count in range(len(ids)) if before.startswith(tokenizer.decode(ids[:count])))
            assert stops.ids(prompt, ids) == ids[:whole_tokens]


def test_a_long_run_of_byte_tokens_in_the_prompt_spoils_no_character():
    """Llama 2's decoder gives up on a whole run of byte tokens if it is shown one that starts inside a character."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": 256}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.save("tokenizer.json")
    stops = StopStrings(tokenizers.from_file(Place.of("tokenizer.json"), end_id=256), ["\n"])
    assert stops.text(list("日本".encode()), list("語\n語".encode()), with_prompt=True) == "日本語"


def test_a_stop_string_is_not_sought_in_the_prompt_nor_inside_a_number():
    stops = StopStrings(tokenizers.of_bytes(), ["ab"])
    assert not stops.is_reached(list(b"aba"), list(b"b"))

    stops = StopStrings(tokenizers.of_ids(100), ["7 1"])
    assert not stops.is_reached([7], [1, 17, 1, 7, 12])
    assert stops.is_reached([3], [17, 1, 7, 1])
    assert stops.ids([3], [17, 1, 7, 1]) == stops.ids([], [17, 1, 7, 1]) == [17, 1]
    assert stops.text([3], [17, 1, 7, 1]) == " 17 1"


@pytest.mark.parametrize("family", ["gpt", "denoiser"])
def test_a_loaded_model_takes_lists_of_prompts_and_stop_strings(workshop, family, cli):
    run = workshop.trained(family)
    model = raylm.load(run)
    options = {"max_tokens": 12, "stop_at_end": False}
    prompts = ["the cat", "", "a dog sees"]
    texts = model.generate(prompts, **options)
    assert texts == [model.generate(prompt, **options) for prompt in prompts]
    ids = model.generate([model.encode(prompt) for prompt in prompts], **options)
    assert [model.decode(each) for each in ids] == texts
    assert model.generate([], **options) == ids[1]

    continuation = model.generate("the cat", echo=False, **options)
    assert "the cat" + continuation == texts[0]
    stop = continuation[5:8]
    before = continuation[: continuation.index(stop)]
    assert model.generate(["the cat"], stop=stop, **options) == ["the cat" + before]
    command = ["generate", run.path, "--prompt", "the cat", "--max-tokens", 12, "--no-stop-at-end"]
    assert cli(*command, "--stop", "never", "--stop", stop).out == f"the cat{before}\n"
    Path("prompts.txt").write_text("the cat\na dog sees\n")
    batched = [*command[:2], *command[4:], "--prompts", "prompts.txt"]
    assert cli(*batched).out == f"{texts[0]}\n---\n{texts[2]}\n"
    assert json.loads(cli(*batched, "--json").out)[0] == {"prompt": "the cat", "generated": continuation}

    assert cli(*batched, "--prompt", "a").status == 2
    assert cli(*command, "--stop", "").status == 2
    with pytest.raises(UserError, match="neither a text nor a list of token ids"):
        model.generate(["the cat", None])
    with pytest.raises(UserError, match="suffix"):
        model.generate("the", suffix="cat", stop="a")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "the cat \n\né dog".encode()),
        ("a.txt", "the cat \r\né dog\r\n\r\n".encode("utf-8-sig")),
        ("a.txt", "the cat \r\né dog\r\n".encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "the cat "}\n\n{"id": 1, "prompt": "\\u00e9 dog"}\n')),
    ],
    ids=["plain", "BOM and CRLF", "UTF-16", "JSON Lines"],
)
def test_a_file_of_prompts_as_people_save_it(name, content):
    Path(name).write_bytes(content)
    assert read_prompts(Place.of(name)) == ["the cat ", "é dog"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "has no prompts"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"text": "b"}\n', "line 3"),
        ("a.jsonl", b'{"prompt": 7}\n', "line 1"),
        ("a.jsonl", b'{"prompt": "a"\n', "line 1"),
        ("a.csv", b"prompt\na\n", "a text file or a JSON Lines file"),
        ("a.txt", None, "is not a file"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_before_a_model_is_loaded(cli, name, content, message):
    if content is not None:
        Path(name).write_bytes(content)
    result = cli("generate", "no-model", "--prompts", name)
    assert result.status == 2 and message in " ".join(result.err.split())
