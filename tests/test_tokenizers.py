"""Text stays text under every tokenizer, and what a tokenizer loses is measured."""

import json
import pickle
import re
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from raylm.data import tokenizer
from raylm.data.first_release_tokenizer import FirstReleaseTokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.storage import Place
from tests.support import FAMILIES, documents, needing_the_hub, prepared, sentences, shared, stream, write_jsonl

MARKERS = ["<unk>", "<s>", "</s>"]
LETTERS = "▁abcdefghijklmnopqrstuvwxyz</>"


def write_word_tokenizer(words, customize=None):
    """Write a tokenizer.json with one id for each word, and return its path. The first word is the unknown token."""
    vocab = {word: token_id for token_id, word in enumerate(words)}
    backend = tokenizers.Tokenizer(models.WordLevel(vocab, unk_token=words[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if customize:
        customize(backend)
    backend.save("words.json")
    return "words.json"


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
    lost = {"bytes of text that the tokenizer dropped or altered": len(" b c")}
    assert dataset.manifest["counts"] == {"unknown tokens": 2, **lost}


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


def like_sentencepiece(model, normalizer=None):
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(MARKERS)
    return backend


def unigram_with_markers(normalizer=None):
    scored_pieces = [*((marker, 0.0) for marker in MARKERS), *((letter, -5.0) for letter in LETTERS)]
    return like_sentencepiece(models.Unigram(scored_pieces, unk_id=0), normalizer)


def bpe_with_markers():
    tokens = [*MARKERS, *LETTERS, "s>", "</"]
    merges = [("s", ">"), ("<", "s>"), ("<", "/"), ("</", "s>")]
    return like_sentencepiece(models.BPE(ids_of(tokens), merges, unk_token="<unk>"))


def word_pieces_with_markers():
    tokens = [*MARKERS, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    backend = like_sentencepiece(models.WordPiece(ids_of(tokens), unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.WordPiece()
    return backend


def with_byte_fallback():
    """The form of Llama 2 and Mistral."""
    tokens = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS]
    backend = tokenizers.Tokenizer(models.BPE(ids_of(tokens), [], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(MARKERS)
    return backend


def ids_of(tokens):
    return {token: token_id for token_id, token in enumerate(tokens)}


@pytest.mark.parametrize("build", [unigram_with_markers, bpe_with_markers, word_pieces_with_markers])
@pytest.mark.parametrize("text", ["price <s>ten</s> nine", "<s>", "a </s> b", "the <unk> of a<unk>"])
def test_text_that_spells_a_marker_is_unaltered(build, text):
    backend = build()
    backend.add_tokens(["nine"])
    ours = Tokenizer.adapt(backend)
    ids, _, lost_bytes = ours.encode_batch([text])
    assert ours.decode(ids) == text
    assert ids.min() >= len(MARKERS)
    assert lost_bytes.tolist() == [0]


def test_a_normalizer_cannot_turn_text_into_a_marker():
    ours = Tokenizer.adapt(unigram_with_markers(normalizers.Lowercase()))
    assert ours.encode("a</S>b").min() >= len(MARKERS)


@pytest.mark.parametrize(
    ("normalizer", "text", "lost"),
    [
        (None, "a cat", 0),
        (None, "", 0),
        (None, "a Привет b", 12),
        (None, "a\nb\n", 2),
        (None, " a", 1),
        (normalizers.Lowercase(), "A Cat", 2),
        (normalizers.NFKC(), "ﬁne", 3),
        (normalizers.Strip(), "a   ", 3),
        (normalizers.Replace("c", "c "), "cd", 1),
    ],
)
def test_lost_bytes(normalizer, text, lost):
    ours = Tokenizer.adapt(unigram_with_markers(normalizer))
    assert ours.encode_batch(["a", text, "b"]).lost_bytes.tolist() == [0, lost, 0]


def test_characters_outside_the_alphabet_are_lost():
    ours = tokenizer.of_characters("ab")
    ids, lengths, lost_bytes = ours.encode_batch(["ab", "a宋", "", "b"])
    assert ids.tolist() == [0, 1, 0, ours.vocabulary.unknown_id, 1]
    assert lengths.tolist() == [2, 2, 0, 1]
    assert lost_bytes.tolist() == [0, 3, 0, 0]


def test_the_shared_cases():
    dropping = tokenizer.from_name(str(shared("cases/tokenizer-drops-text")))
    assert dropping.encode_batch(["Привет", "the mat"]).lost_bytes.tolist() == [12, 0]

    marked = tokenizer.from_name(str(shared("cases/marker-gains-space")))
    assert marked.decode(marked.encode("price <s>ten</s> nine")) == "price <s>ten</s> nine"

    fallback = tokenizer.from_name(str(shared("cases/byte-fallback-prompt")))
    assert fallback.decode(fallback.encode("the cat 山川河流湖泊")[:-1]) == "the cat 山川河流湖\ufffd"


@pytest.mark.parametrize("kind", ["byte fallback", "byte-level"])
def test_an_unfinished_character_spoils_no_other(kind):
    ours = Tokenizer.adapt(with_byte_fallback()) if kind == "byte fallback" else tokenizer.of_bytes()
    ids = ours.encode("a 山川😀 b").tolist()
    assert ours.decode(ids) == "a 山川😀 b"
    assert ours.decode(ids[:-3]) == "a 山川\ufffd"
    assert ours.decode(ids[:-7] + ids[-6:]) == "a 山\ufffd😀 b"
    assert ours.decode(ids[-7:]) == "\ufffd😀 b"


def test_byte_lengths_add_up_to_the_text():
    text = "a cat 山川 é\n  the end"
    bpe = tokenizer.train_bpe([text] * 2, size=280)
    leading_space = 1
    for ours, added in [
        (bpe, 0),
        (tokenizer.of_bytes(), 0),
        (tokenizer.of_characters(set(text)), 0),
        (Tokenizer.adapt(with_byte_fallback()), leading_space),
    ]:
        assert ours.byte_lengths[ours.encode(text)].sum() == len(text.encode()) + added
        assert ours.byte_lengths[ours.vocabulary.end_id] == 0

    word_pieces = Tokenizer.adapt(word_pieces_with_markers())
    assert word_pieces.byte_lengths[word_pieces.encode("ab c Ж")].tolist() == [2, 1, 2, 0]
    assert not tokenizer.of_ids(5).byte_lengths.any()


def write_folder(files):
    """A tokenizer in which "</s>", "<eos>" and "<stop>" are all special and have the ids 1, 2 and 3."""
    special = ["</s>", "<eos>", "<stop>"]
    Path("folder").mkdir()
    Path(write_word_tokenizer(["?", *special], lambda backend: backend.add_special_tokens(special))).rename(
        "folder/tokenizer.json"
    )
    for name, content in files.items():
        Path("folder", name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize(
    ("files", "end_id"),
    [
        ({}, 1),
        ({"tokenizer_config.json": {"eos_token": "<eos>"}}, 2),
        ({"tokenizer_config.json": {"eos_token": {"content": "<stop>", "__type": "AddedToken"}}}, 3),
        ({"tokenizer_config.json": {"eos_token": None}, "special_tokens_map.json": {"eos_token": "<stop>"}}, 3),
        ({"tokenizer_config.json": {"eos_token": "<eos>"}, "special_tokens_map.json": {"eos_token": "<stop>"}}, 2),
        ({"tokenizer_config.json": {"eos_token": "<new>"}}, 4),
        ({"config.json": {"format": "raylm model", "vocabulary": {"end_id": 3}}}, 3),
    ],
)
def test_the_end_token_is_the_declared_one(files, end_id):
    write_folder(files)
    assert tokenizer.from_name("folder").vocabulary.end_id == end_id
    assert tokenizer.from_name("folder/tokenizer.json").vocabulary.end_id == end_id
    assert FirstReleaseTokenizer.from_name("folder").vocabulary.end_id == 1


def test_a_data_sets_tokenizer_keeps_its_end_token():
    write_folder({"tokenizer_config.json": {"eos_token": "<stop>"}})
    dataset = prepared(write_jsonl("a.jsonl", ["a b"]), tokenizer="folder")
    assert tokenizer.from_name(dataset.path).vocabulary.end_id == 3


def test_an_undeclared_end_token_is_a_special_one_if_possible():
    path = write_word_tokenizer(["?", "</s>", "<eos>"], lambda backend: backend.add_special_tokens(["<eos>"]))
    assert tokenizer.from_name(path).vocabulary.end_id == 2
    assert FirstReleaseTokenizer.from_name(path).vocabulary.end_id == 1


def test_a_damaged_declaration_is_named():
    write_folder({"tokenizer_config.json": '{"eos_token": "<e'})
    with pytest.raises(UserError, match=r"tokenizer_config\.json is not valid JSON"):
        tokenizer.from_name("folder")


@pytest.mark.parametrize("damage", ["cut short", "empty", "other JSON", "other tokenizer", "bad table"])
def test_a_damaged_stored_tokenizer_is_named(damage):
    original = tokenizer.of_characters("ab")
    bad_table = {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "?"}}  # `tokenizers` panics at this.
    content = {
        "cut short": original.definition[:100],
        "empty": "",
        "other JSON": "[1]",
        "other tokenizer": tokenizer.of_bytes().definition,
        "bad table": json.dumps(json.loads(original.definition) | bad_table),
    }
    Path("tokenizer.json").write_text(content[damage], encoding="utf-8")
    stored = Tokenizer.read(Place.of("."), original.vocabulary)
    for use in (stored.encode, stored.encode_plainly, lambda _: stored.decode([0]), lambda _: stored.byte_lengths):
        with pytest.raises(UserError, match=re.escape(str(Place.of("tokenizer.json")))):
            use("a")


def test_the_first_releases_ids_can_be_rebuilt():
    """The expected values are from release 0.1.0."""
    unigram_with_markers().save("unigram.json")
    old = pickle.loads(pickle.dumps(FirstReleaseTokenizer.from_name("unigram.json")))
    assert type(old) is FirstReleaseTokenizer
    assert old.hash == "a1e9818ebbf4c039fee3116e2423371946bd5eab89d45f1513924711dd91adce"
    assert old.encode_batch(["a <s>b</s> <unk>"]).ids.tolist() == [3, 4, 3, 30, 3, 22, 32, 5, 30, 3, 31, 22, 32, 3, 0]
    assert old.decode(old.encode("a <s>b")) == "a < s>b"


def test_the_built_in_tokenizers_keep_their_definitions():
    """A run resumes only on data with the same hash. The expected values are from release 0.1.0."""
    bpe = tokenizer.train_bpe(["the cat sat on the mat"] * 2, size=270)
    built = [bpe, tokenizer.of_bytes(), tokenizer.of_characters("ab宋"), tokenizer.of_ids(5)]
    assert [ours.hash[:12] for ours in built] == ["39080fee2467", "9baacb1dd589", "b9b9c9d9cfb1", "4af869c984ae"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end", "text", "lost"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>", "a\x04b <|im_end|>", 1),
        ("google-t5/t5-small", "</s>", "one\ntwo", 1),
        ("google-bert/bert-base-uncased", "[SEP]", "One\ntwo", 2),
        ("FacebookAI/xlm-roberta-base", "</s>", "price <s>ten</s> nine", 0),
    ],
)
def test_tokenizers_from_the_hub(name, end, text, lost):
    with needing_the_hub():
        ours = tokenizer.from_name(name)
    ids, _, lost_bytes = ours.encode_batch([text])
    assert ours.decode([ours.vocabulary.end_id]) == end
    assert ours.vocabulary.end_id not in ids
    assert lost_bytes.tolist() == [lost]
