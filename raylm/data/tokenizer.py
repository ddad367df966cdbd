"""Text to ids and back. Every kind of tokenizer is a `tokenizer.json`, so the ecosystem can load it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers

from raylm.data import fast_encoding
from raylm.data.word_ends import WORD_END
from raylm.errors import UserError
from raylm.storage import Place, hub
from raylm.vocabulary import Vocabulary

FILE = "tokenizer.json"
END = "<|endoftext|>"
UNKNOWN = "<|unknown|>"
_USUAL_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>", "<｜end▁of▁sentence｜>", "[SEP]")
_LONGEST_CALL = 1 << 20  # `tokenizers` needs some hundred bytes for each character that it is given.


class Tokenizer:
    """Encodes text as text: it adds no marker, cuts nothing, and never reads a special token into what spells one."""

    def __init__(self, definition: str, vocabulary: Vocabulary, revision: str | None = None) -> None:
        self.definition = definition  # The content of tokenizer.json.
        self.vocabulary = vocabulary
        self.revision = revision  # The hub commit that it came from.

    def __reduce__(self) -> tuple[type[Tokenizer], tuple[str, Vocabulary, str | None]]:
        return Tokenizer, (self.definition, self.vocabulary, self.revision)

    @classmethod
    def adapt(cls, backend: tokenizers.Tokenizer, end: str | None = None, is_text: bool = True) -> Tokenizer:
        """Switch off all that alters documents, and add an end token if there is none."""
        end = end or next((token for token in _USUAL_ENDS if backend.token_to_id(token) is not None), END)
        backend.add_special_tokens([AddedToken(end, special=True, normalized=False)])
        spec = json.loads(backend.to_str()) | {"truncation": None, "padding": None, "post_processor": None}
        model = spec["model"]
        if model.get("dropout"):
            model["dropout"] = None
        unknown = backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        ids = backend.get_vocab()
        vocabulary = Vocabulary(max(ids.values()) + 1, ids[end], is_text, unknown)
        return cls(json.dumps(spec, ensure_ascii=False), vocabulary)

    @classmethod
    def read(cls, folder: Place, vocabulary: Vocabulary) -> Tokenizer:
        """The tokenizer of a data set or a model folder."""
        return cls((folder / FILE).read().decode(errors="replace"), vocabulary)

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.definition.encode()).hexdigest()

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = _parse(self.definition, FILE)
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _spec(self) -> fast_encoding.Spec:
        return json.loads(self.definition)

    @cached_property
    def cuts_at_word_ends(self) -> bool:
        """Whether a text cut at a word end provably gives the ids of the whole."""
        return fast_encoding.splits_like_gpt2(self._spec) or fast_encoding.is_per_character(self._spec)

    @cached_property
    def fast_encoder(self) -> fast_encoding.Encoder | None:
        return fast_encoding.build(self._spec, self.backend)

    def encode(self, text: str) -> np.ndarray:
        """The ids of `encode_plainly`, by a faster way where there is one."""
        ids = self.fast_encoder(text) if self.fast_encoder else None
        return self.encode_plainly(text) if ids is None else ids

    def encode_plainly(self, text: str) -> np.ndarray:
        ids = self._encode(list(_pieces(text)) if self.cuts_at_word_ends else [text])
        if self._spelled and self._spelled.search(text) and np.isin(ids, list(self._markers)).any():
            # Some models hold the markers among their own pieces. Cut inside each, so that it cannot form.
            cuts = [0, *(match.start() + 1 for match in self._spelled.finditer(text)), len(text)]
            ids = self._encode([text[start:end] for start, end in pairwise(cuts)])
        return ids

    def _encode(self, pieces: list[str]) -> np.ndarray:
        try:
            encoded = [self.backend.encode_batch_fast([piece], add_special_tokens=False)[0].ids for piece in pieces]
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"The tokenizer cannot encode {pieces[0][:60]!r}: {error}. Choose another.") from None
        return np.concatenate([np.array(ids, np.uint32) for ids in encoded])

    @cached_property
    def _markers(self) -> dict[int, str]:
        special = {token["id"]: token["content"] for token in self._spec["added_tokens"] if token["special"]}
        return {id: content for id, content in special.items() if id != self.vocabulary.unknown_id}

    @cached_property
    def _spelled(self) -> re.Pattern[str] | None:
        return re.compile("|".join(map(re.escape, self._markers.values()))) if self._markers else None

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.backend.decode(np.asarray(ids).tolist(), skip_special_tokens=False)


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while match := WORD_END.search(text, start + _LONGEST_CALL):
        yield text[start : match.start()]
        start = match.start()
    yield text[start:]


def _parse(definition: str, origin: object) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{origin} is not a tokenizer.json that `tokenizers` can read ({error}). Check it.") from None


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    backend = _byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - 1, min_frequency=2, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return Tokenizer.adapt(backend, END)


def of_bytes() -> Tokenizer:
    """A byte's id is its value."""
    return Tokenizer.adapt(_byte_level(models.BPE(dict(fast_encoding.BYTE_OF_SYMBOL), [])), END)


def of_characters(alphabet: Iterable[str]) -> Tokenizer:
    """The unknown token is for prompts and for other corpora: the alphabet covers this one."""
    symbols = [*sorted(alphabet), UNKNOWN]
    backend = tokenizers.Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(symbols)}, [], unk_token=UNKNOWN))
    backend.decoder = decoders.Fuse()
    return Tokenizer.adapt(backend, END)


def of_ids(size: int) -> Tokenizer:
    """For ready ids. Their "text" is the numbers, with spaces between."""
    backend = tokenizers.Tokenizer(models.WordLevel({str(id): id for id in range(size - 1)}, unk_token=UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer.adapt(backend, END, is_text=False)


def from_file(file: Place, end_id: int | None = None) -> Tokenizer:
    if not file.exists():
        raise UserError(f"data.tokenizer: {file} does not exist. Give bpe, char, byte, none, a {FILE} or a hub name.")
    backend = _parse(file.read().decode("utf-8-sig", "replace"), file)
    return Tokenizer.adapt(backend, None if end_id is None else backend.id_to_token(end_id))


def named(name: str) -> Tokenizer:
    """A tokenizer.json, a folder with one, or a hub name."""
    if not hub.is_hub_name(name):
        place = Place.of(name)
        return from_file(place / FILE if place.is_folder() else place)
    folder, revision = hub.download(name, FILE)
    tokenizer = from_file(Place.of(folder) / FILE)
    tokenizer.revision = revision
    return tokenizer
