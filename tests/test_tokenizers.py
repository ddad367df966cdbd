"""Text stays text under every tokenizer, and the fast encoders give the ids of `tokenizers`."""

import gzip
import json
import sys
import unicodedata
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, processors

from raylm.data import tokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.data.word_ends import WORD_END
from tests.support import FAMILIES, documents, needing_the_hub, prepared, sentences, shared, stream, write_jsonl


def words(vocabulary, change=lambda backend: None, path="words.json"):
    backend = tokenizers.Tokenizer(models.WordLevel({word: id for id, word in enumerate(vocabulary)}, vocabulary[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    change(backend)
    backend.save(path)
    return path


@pytest.mark.parametrize(("size", "dtype"), [(70_000, "uint32"), (65_536, "uint32"), (65_535, "uint16")])
def test_large_ids_survive(size, dtype):
    """User report 12. The end id is added to each vocabulary."""
    path = words([f"w{id}" for id in range(size)])
    dataset = prepared(write_jsonl("a.jsonl", [f"w{size - 1} w3"]), tokenizer=path)
    assert stream(dataset) == [size - 1, 3, size] and dataset.mapped("train", "")[0].tokens.dtype == dtype


@pytest.mark.parametrize("kind", ["bpe", "char", "byte"])
def test_text_that_spells_a_special_token_stays_text(kind):
    """User report 13."""
    texts = ["a <|endoftext|> b [MASK] <pad> <|unknown|> c"] * 3
    assert documents(prepared(write_jsonl("a.jsonl", texts), tokenizer=kind)) == texts


def test_a_marker_among_a_models_own_pieces_cannot_form():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "ab</s>")]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save("pieces.json")
    assert documents(prepared(write_jsonl("a.jsonl", ["a</s>b"]), tokenizer="pieces.json")) == ["a</s>b"]


def test_truncation_padding_and_markers_are_off():
    """User reports 14 and 16."""

    def meddle(backend):
        backend.add_special_tokens(["<s>", "</s>"])
        backend.enable_truncation(16)
        backend.enable_padding(length=32)
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)])

    corpus = write_jsonl("a.jsonl", ["a a a", "a " * 1000, "a"])
    for change, end in ((meddle, 3), (lambda backend: None, 2)):
        dataset = prepared(corpus, tokenizer=words(["?", "a"], change))
        assert stream(dataset) == [1] * 3 + [end] + [1] * 1000 + [end, 1, end]


def test_unknown_tokens_are_counted():
    dataset = prepared(write_jsonl("a.jsonl", ["a b c"]), tokenizer=words(["?", "a"]))
    assert dataset.manifest["counts"] == {"unknown tokens": 2}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tokenizer_without_any_marker_serves_every_family(workshop, family):
    path = words(["?", "the", "a", "cat", "dog", "sees"])
    assert workshop.train(family, {"data.tokenizer": path, "train.steps": 1, "train.sample_every": 1}).is_completed


def test_the_alphabet_covers_all_splits_and_bpe_sees_only_training_text():
    corpus, held = write_jsonl("a.jsonl", sentences(50)), write_jsonl("held.jsonl", ["ЖЖЖЖ zzzz"] * 50)
    assert documents(prepared(corpus, validation_path=held, tokenizer="char"), "validation") == ["ЖЖЖЖ zzzz"] * 50
    merges = prepared(corpus, validation_path=held, tokenizer="bpe").tokenizer
    assert len(merges.encode(" chases")) == 1 and len(merges.encode("zzzz")) == 4
    Path("long.txt").write_text(" ".join(sentences(300)) + " zzzz" * 200)
    assert len(prepared("long.txt", tokenizer="bpe", validation_fraction=0.1).tokenizer.encode("zzzz")) == 4


def test_the_sample_is_bounded_and_drawn_from_across_the_corpus(monkeypatch):
    samples, train = [], tokenizer.train_bpe
    monkeypatch.setattr(tokenizer, "train_bpe", lambda texts, size: samples.append(texts) or train(texts, size))
    corpus = write_jsonl("a.jsonl", [f"{number:04} words" for number in range(4000)])
    one, other = (prepared(corpus, tokenizer="bpe", tokenizer_sample=2000, cache_dir=name) for name in "ab")
    assert samples[0] == samples[1] and one.identity == other.identity
    assert sum(map(len, samples[0])) == 2000 and {int(text[:4]) // 400 for text in samples[0]} == set(range(10))


@cache
def example(kind):
    if kind == "bpe":
        return tokenizer.train_bpe([*sentences(200), "aaaaaaa   \n\n\n it's é宋词 1234 ''ll"] * 3, 500)
    return tokenizer.of_bytes() if kind == "byte" else tokenizer.of_characters("abc é宋\n")


fragments = [
    "a",
    "aa",
    "the",
    " cat",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'ll",
    "'",
    "12",
    "é",
    "宋",
    ".",
    "<|endoftext|>",
    "<|unused|>",
]
texts = st.lists(st.sampled_from([*fragments, "\x1c", "\x85", "\xa0", "\u3000"]) | st.characters(codec="utf-8")).map(
    "".join
)


@pytest.mark.parametrize("kind", ["bpe", "byte", "char"])
@given(text=texts)
def test_fast_ids_and_ids_of_pieces_are_the_librarys(kind, text):
    ours = example(kind)
    expected = ours.backend.encode(text).ids
    assert ours.fast_encoder and ours.encode(text).tolist() == expected
    assert [
        id for piece in WORD_END.sub("\U0010fffe\\g<0>", text).split("\U0010fffe") for id in ours.encode(piece)
    ] == expected


@given(merges=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=8), text=st.text("ab", max_size=30))
def test_any_merge_list_is_encoded_right_or_left_to_the_library(merges, text):
    tokens, pairs = ["a", "b"], []
    for left, right in merges:
        pairs.append((tokens[left % len(tokens)], tokens[right % len(tokens)]))
        tokens.append("".join(pairs[-1]))
    vocabulary = {token: id for id, token in enumerate(sorted({*pre_tokenizers.ByteLevel.alphabet(), *tokens}))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, list(dict.fromkeys(pairs))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ours = Tokenizer.adapt(backend)
    for sample in [text, *tokens]:
        assert ours.encode(sample).tolist() == backend.encode(sample).ids


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: setattr(backend, "normalizer", normalizers.Lowercase()),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda backend: backend.add_tokens(["e c"]),
    ],
    ids=["normalizer", "prefix space", "added token"],
)
def test_what_tiktoken_cannot_do_falls_back(change):
    backend = tokenizers.Tokenizer.from_str(example("bpe").definition)
    change(backend)
    ours = Tokenizer.adapt(backend)
    assert not ours.fast_encoder and not ours.cuts_at_word_ends
    assert ours.encode("The cat").tolist() == backend.encode("The cat").ids


def test_a_million_spaces():
    text = "a" + " " * 1_100_000 + "b"
    assert example("bpe").decode(example("bpe").encode(text)) == text


@pytest.mark.slow
def test_both_libraries_class_every_known_character_alike():
    """Each character stands between a letter, a digit and a space, and any merge across those would show."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = [(left, right) for left in "a1Ġ!" for right in alphabet]
    vocabulary = {token: id for id, token in enumerate([*alphabet, *map("".join, pairs)])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, pairs))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ours = Tokenizer.adapt(backend)
    known = [it for it in map(chr, range(min(sys.maxunicode, 0x40000))) if unicodedata.category(it) not in ("Cn", "Cs")]
    text = "".join(f"a{it}\n1{it}\n!{it}\n" for it in known)
    assert ours.fast_encoder(text).tolist() == ours.encode_plainly(text).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "bpe"])
def test_fast_ids_on_all_real_corpora(name):
    corpora = []
    for file in sorted(shared("data").glob("*/*")):
        if file.suffix in (".gz", ".txt"):
            text = (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()).decode()
            is_jsonl = ".jsonl" in file.name
            corpora.append(
                "\n".join(json.loads(line)["text"] for line in text.split("\n") if line) if is_jsonl else text
            )
    with needing_the_hub():
        ours = (
            tokenizer.train_bpe([text[:200_000] for text in corpora], 8192) if name == "bpe" else tokenizer.named(name)
        )
    assert len(corpora) >= 9 and (name == "bpe" or (ours.vocabulary.end_id, len(ours.revision)) == (50256, 40))
    for text in corpora:
        assert ours.fast_encoder(text).tolist() == ours.encode_plainly(text).tolist()
