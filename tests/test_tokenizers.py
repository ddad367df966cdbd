"""Text stays text under every tokenizer, and the fast encoders give the token ids of `tokenizers`."""

import gzip
import json
import subprocess
import sys
import unicodedata
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from raylm.data import tokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.data.word_ends import WORD_END
from tests.support import FAMILIES, ROOT, documents, needing_the_hub, prepared, sentences, shared, stream, write_jsonl

REAL_TEXT_CORPORA = [
    "chinese/song_ci.jsonl.gz",
    "sotu/sotu.jsonl.gz",
    "tinyshakespeare/train.txt",
    "tinyshakespeare/val.txt",
    "tinystories/stories.jsonl.gz",
    "turkish/paragraphs.jsonl.gz",
    "turkish/sentences.jsonl.gz",
    "wikitext2/test.txt.gz",
    "wikitext2/valid.txt.gz",
]


def write_word_tokenizer(words, customize=None):
    """Write a tokenizer.json with one id for each word, and return its path. The first word is the unknown token."""
    vocab = {word: token_id for token_id, word in enumerate(words)}
    backend = tokenizers.Tokenizer(models.WordLevel(vocab, unk_token=words[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if customize:
        customize(backend)
    backend.save("words.json")
    return "words.json"


def byte_level_bpe(tokens, merges):
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return backend


@cache
def small_tokenizer(kind):
    if kind == "bpe":
        return tokenizer.train_bpe([*sentences(200), "aaaaaaa   \n\n\n it's é宋词 1234 ''ll"] * 3, size=500)
    if kind == "byte":
        return tokenizer.of_bytes()
    return tokenizer.of_characters("abc é宋\n")


@cache
def read_real_corpus(name):
    content = shared(f"data/{name}").read_bytes()
    if name.endswith(".gz"):
        content = gzip.decompress(content)
    text = content.decode()
    if ".jsonl" in name:
        return "\n".join(json.loads(line)["text"] for line in text.split("\n") if line)
    return text


@pytest.mark.parametrize(("size", "dtype"), [(70_000, "uint32"), (65_536, "uint32"), (65_535, "uint16")])
def test_large_ids_survive(size, dtype):
    path = write_word_tokenizer([f"w{number}" for number in range(size)])
    dataset = prepared(write_jsonl("a.jsonl", [f"w{size - 1} w3"]), tokenizer=path)
    end_id = size  # It is added to the vocabulary, which makes 65,536 words one too many for uint16.
    assert stream(dataset) == [size - 1, 3, end_id]
    assert dataset.mapped("train", "")[0].tokens.dtype == dtype


@pytest.mark.parametrize("kind", ["bpe", "char", "byte"])
def test_text_that_spells_a_special_token_stays_text(kind):
    texts = ["a <|endoftext|> b [MASK] <pad> <|unknown|> c"] * 3
    assert documents(prepared(write_jsonl("a.jsonl", texts), tokenizer=kind)) == texts


def test_a_special_token_in_the_ordinary_vocabulary_cannot_form():
    scored_pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "ab</s>")]
    backend = tokenizers.Tokenizer(models.Unigram(scored_pieces, unk_id=0))
    backend.decoder = decoders.Fuse()
    backend.save("unigram.json")
    assert documents(prepared(write_jsonl("a.jsonl", ["a</s>b"]), tokenizer="unigram.json")) == ["a</s>b"]


def truncate_pad_and_add_markers(backend):
    backend.add_special_tokens(["<s>", "</s>"])
    backend.enable_truncation(16)
    backend.enable_padding(length=32)
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)])


@pytest.mark.parametrize(("customize", "end_id"), [(truncate_pad_and_add_markers, 3), (None, 2)])
def test_truncation_padding_and_markers_are_off(customize, end_id):
    corpus = write_jsonl("a.jsonl", ["a a a", "a " * 1000, "a"])
    dataset = prepared(corpus, tokenizer=write_word_tokenizer(["?", "a"], customize))
    assert stream(dataset) == [1] * 3 + [end_id] + [1] * 1000 + [end_id] + [1, end_id]


def test_unknown_tokens_are_counted():
    dataset = prepared(write_jsonl("a.jsonl", ["a b c"]), tokenizer=write_word_tokenizer(["?", "a"]))
    assert dataset.manifest["counts"] == {"unknown tokens": 2}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tokenizer_without_any_special_token_serves_every_family(workshop, family):
    path = write_word_tokenizer(["?", "the", "a", "cat", "dog", "sees"])
    run = workshop.train(family, {"data.tokenizer": path, "train.steps": 1, "train.sample_every": 1})
    assert run.is_completed


def test_the_alphabet_covers_all_splits():
    held_out_texts = ["ЖЖЖЖ zzzz"] * 50
    corpus = write_jsonl("a.jsonl", sentences(50))
    dataset = prepared(corpus, validation_path=write_jsonl("held.jsonl", held_out_texts), tokenizer="char")
    assert documents(dataset, "validation") == held_out_texts


def test_bpe_does_not_learn_from_held_out_files():
    corpus = write_jsonl("a.jsonl", sentences(50))
    held_out = write_jsonl("held.jsonl", ["ЖЖЖЖ zzzz"] * 50)
    bpe = prepared(corpus, validation_path=held_out, tokenizer="bpe").tokenizer
    assert len(bpe.encode(" chases")) == 1
    assert len(bpe.encode("zzzz")) == 4


def test_bpe_does_not_learn_from_a_held_out_tail():
    Path("long.txt").write_text(" ".join(sentences(300)) + " zzzz" * 200)
    bpe = prepared("long.txt", tokenizer="bpe", validation_fraction=0.1).tokenizer
    assert len(bpe.encode("zzzz")) == 4


def test_the_bpe_sample_is_bounded_and_drawn_from_across_the_corpus(monkeypatch):
    samples = []
    train_bpe = tokenizer.train_bpe

    def record_and_train(texts, size):
        samples.append(texts)
        return train_bpe(texts, size)

    monkeypatch.setattr(tokenizer, "train_bpe", record_and_train)
    corpus = write_jsonl("a.jsonl", [f"{number:04} words" for number in range(4000)])
    one = prepared(corpus, tokenizer="bpe", tokenizer_sample=2000, cache_dir="a")
    other = prepared(corpus, tokenizer="bpe", tokenizer_sample=2000, cache_dir="b")

    assert samples[0] == samples[1]
    assert one.identity == other.identity
    assert sum(len(text) for text in samples[0]) == 2000
    tenths_of_the_corpus = {int(text[:4]) // 400 for text in samples[0]}
    assert tenths_of_the_corpus == set(range(10))


# Texts are made of any characters, and of fragments that the pre-tokenizer or the merges treat specially.
WORDS = ["a", "aa", "the", " cat", "'s", "'ll", "'", "12", "é", "宋", ".", "<|endoftext|>", "<|unused|>"]
SPACES = [" ", "  ", "\n", "\r\n", "\t", "\x1c", "\x85", "\xa0", "\u3000"]
tricky_texts = st.lists(st.sampled_from(WORDS + SPACES) | st.characters(codec="utf-8")).map("".join)


@pytest.mark.parametrize("kind", ["bpe", "byte", "char"])
@given(text=tricky_texts)
def test_the_fast_encoder_and_cuts_at_word_ends_give_the_librarys_ids(kind, text):
    ours = small_tokenizer(kind)
    expected = ours.backend.encode(text).ids
    assert ours.fast_encoder is not None
    assert ours.encode(text).tolist() == expected

    cuts = [0, *(match.start() for match in WORD_END.finditer(text)), len(text)]
    pieces = [text[start:stop] for start, stop in pairwise(cuts)]
    assert [token_id for piece in pieces for token_id in ours.encode(piece)] == expected


@given(choices=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=8), text=st.text("ab", max_size=30))
def test_any_merge_list_is_encoded_right_or_left_to_the_library(choices, text):
    tokens = ["a", "b"]
    merges = []
    for left_choice, right_choice in choices:
        left = tokens[left_choice % len(tokens)]
        right = tokens[right_choice % len(tokens)]
        tokens.append(left + right)
        if (left, right) not in merges:
            merges.append((left, right))
    backend = byte_level_bpe(sorted({*pre_tokenizers.ByteLevel.alphabet(), *tokens}), merges)

    ours = Tokenizer.adapt(backend)
    for sample in [text, *tokens]:
        assert ours.encode(sample).tolist() == backend.encode(sample).ids


def add_normalizer(backend):
    backend.normalizer = normalizers.Lowercase()


def add_prefix_space(backend):
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)


def add_token_across_words(backend):
    backend.add_tokens(["e c"])


@pytest.mark.parametrize("customize", [add_normalizer, add_prefix_space, add_token_across_words])
def test_what_tiktoken_cannot_do_falls_back(customize):
    backend = tokenizers.Tokenizer.from_str(small_tokenizer("bpe").definition)
    customize(backend)
    ours = Tokenizer.adapt(backend)
    assert ours.fast_encoder is None
    assert not ours.cuts_at_word_ends
    assert ours.encode("The cat").tolist() == backend.encode("The cat").ids


def test_a_million_spaces():
    text = "a" + " " * 1_100_000 + "b"
    bpe = small_tokenizer("bpe")
    assert bpe.decode(bpe.encode(text)) == text


def test_tiktoken_is_imported_only_to_build_its_encoder():
    program = """
import sys
from raylm.data import tokenizer
from raylm.data.build import prepare
tokenizer.of_characters("ab").encode("ab")
tokenizer.of_bytes().encode_plainly("ab")
assert "tiktoken" not in sys.modules
tokenizer.of_bytes().encode("ab")
assert "tiktoken" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.slow
def test_both_libraries_class_every_known_character_alike():
    """Each character follows a letter, a digit and a punctuation mark, and merges with the one of its own class."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(left, right) for left in "a1Ġ!" for right in alphabet]  # "Ġ" is the byte-level spelling of a space.
    ours = Tokenizer.adapt(byte_level_bpe([*alphabet, *map("".join, merges)], merges))

    unassigned_or_surrogate = ("Cn", "Cs")
    characters = [
        char for char in map(chr, range(0x40000)) if unicodedata.category(char) not in unassigned_or_surrogate
    ]
    text = "".join(f"a{char}\n1{char}\n!{char}\n" for char in characters)
    assert ours.fast_encoder(text).tolist() == ours.encode_plainly(text).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "bpe"])
def test_fast_ids_on_all_real_corpora(name):
    texts = {corpus: read_real_corpus(corpus) for corpus in REAL_TEXT_CORPORA}
    if name == "bpe":
        ours = tokenizer.train_bpe([text[:200_000] for text in texts.values()], size=8192)
    else:
        with needing_the_hub():
            ours = tokenizer.from_name(name)
        assert ours.vocabulary.end_id == 50256
        assert len(ours.revision) == 40  # A git commit.

    for corpus, text in texts.items():
        assert ours.fast_encoder(text).tolist() == ours.encode_plainly(text).tolist(), corpus
