"""Text to token ids and back.

Every kind of tokenizer (BPE, characters, bytes, and the stand-in for data that is token ids already) is a
`tokenizer.json` of Hugging Face `tokenizers`, so that other tools can load it.
"""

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

# The end tokens of well-known tokenizers, in order of preference.
_COMMON_END_TOKENS = (END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>", "<｜end▁of▁sentence｜>", "[SEP]")
# `tokenizers` needs some hundred bytes of memory for each character of a call, so a long text is encoded in chunks.
_CHUNK_CHARACTERS = 1 << 20
_MIN_PAIR_FREQUENCY = 2  # BPE does not merge a pair that occurs only once.


class Tokenizer:
    """Encodes text as it is: it adds no special token, truncates nothing, and treats "<|endoftext|>" as plain text."""

    def __init__(self, definition: str, vocabulary: Vocabulary, revision: str | None = None) -> None:
        self.definition = definition  # The content of tokenizer.json.
        self.vocabulary = vocabulary
        self.revision = revision  # The hub commit that it came from, if any.

    def __reduce__(self) -> tuple[type[Tokenizer], tuple[str, Vocabulary, str | None]]:
        """Pickle without the cached encoders, which each process builds for itself."""
        return Tokenizer, (self.definition, self.vocabulary, self.revision)

    @classmethod
    def adapt(cls, backend: tokenizers.Tokenizer, end: str | None = None, is_text: bool = True) -> Tokenizer:
        """Wrap any tokenizer. Switch off all that would alter documents, and add an end token if it has none."""
        end = end or _find_end_token(backend)
        backend.add_special_tokens([AddedToken(end, special=True, normalized=False)])

        spec = json.loads(backend.to_str())
        spec.update(truncation=None, padding=None, post_processor=None)
        model = spec["model"]
        if model.get("dropout"):
            model["dropout"] = None

        # A Unigram model gives the id of its unknown token. The other models give its text.
        unknown_id = backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        ids = backend.get_vocab()
        vocabulary = Vocabulary(size=max(ids.values()) + 1, end_id=ids[end], is_text=is_text, unknown_id=unknown_id)
        return cls(json.dumps(spec, ensure_ascii=False), vocabulary)

    @classmethod
    def read(cls, folder: Place, vocabulary: Vocabulary) -> Tokenizer:
        """The tokenizer of a data set or a model folder."""
        return cls((folder / FILE).read().decode(errors="replace"), vocabulary)

    @cached_property
    def hash(self) -> str:
        """The SHA-256 of tokenizer.json."""
        return hashlib.sha256(self.definition.encode()).hexdigest()

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = _parse(self.definition, origin=FILE)
        backend.encode_special_tokens = True  # This makes it encode the spelling of a special token as plain text.
        return backend

    @cached_property
    def _spec(self) -> fast_encoding.Spec:
        return json.loads(self.definition)

    @cached_property
    def cuts_at_word_ends(self) -> bool:
        """Whether the parts of a text that is cut at a word end provably give the token ids of the whole."""
        return fast_encoding.splits_like_gpt2(self._spec) or fast_encoding.is_per_character(self._spec)

    @cached_property
    def fast_encoder(self) -> fast_encoding.Encoder | None:
        return fast_encoding.build(self._spec, self.backend)

    def encode(self, text: str) -> np.ndarray:
        """The same token ids as `encode_plainly`, by a fast path where there is one."""
        if self.fast_encoder is not None:
            ids = self.fast_encoder(text)
            if ids is not None:
                return ids
        return self.encode_plainly(text)

    def encode_plainly(self, text: str) -> np.ndarray:
        """Encode with `tokenizers` alone. For a short text, that is quicker than building the fast encoder."""
        chunks = list(_split_at_word_ends(text)) if self.cuts_at_word_ends else [text]
        ids = self._encode_chunks(chunks)

        pattern = self._special_token_pattern
        if pattern and pattern.search(text) and np.isin(ids, list(self._special_tokens)).any():
            # Some models have the special tokens in their ordinary vocabulary too, and so produce them from text.
            # Cutting the text after the first character of each keeps them from forming.
            cuts = [match.start() + 1 for match in pattern.finditer(text)]
            ids = self._encode_chunks([text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])])
        return ids

    def _encode_chunks(self, chunks: list[str]) -> np.ndarray:
        try:
            encoded = [self.backend.encode_batch_fast([chunk], add_special_tokens=False)[0].ids for chunk in chunks]
        except Exception as error:  # `tokenizers` raises no narrower type.
            raise UserError(f"The tokenizer cannot encode {chunks[0][:60]!r}: {error}. Choose another.") from None
        return np.concatenate([np.array(ids, np.uint32) for ids in encoded])

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        """The tokens that no text may produce, by id. The unknown token is not one of them."""
        return {
            token["id"]: token["content"]
            for token in self._spec["added_tokens"]
            if token["special"] and token["id"] != self.vocabulary.unknown_id
        }

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str] | None:
        if not self._special_tokens:
            return None
        return re.compile("|".join(re.escape(token) for token in self._special_tokens.values()))

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of these token ids, with special tokens spelled out."""
        return self.backend.decode(np.asarray(ids).tolist(), skip_special_tokens=False)


def _find_end_token(backend: tokenizers.Tokenizer) -> str:
    for token in _COMMON_END_TOKENS:
        if backend.token_to_id(token) is not None:
            return token
    return END


def _split_at_word_ends(text: str) -> Iterator[str]:
    """Cut a text into chunks, each at the first word end after `_CHUNK_CHARACTERS` characters."""
    start = 0
    while True:
        word_end = WORD_END.search(text, start + _CHUNK_CHARACTERS)
        if word_end is None:
            break
        yield text[start : word_end.start()]
        start = word_end.start()
    yield text[start:]


def _parse(definition: str, origin: Place | str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # `tokenizers` raises no narrower type.
        raise UserError(f"{origin} is not a tokenizer.json that `tokenizers` can read ({error}). Check it.") from None


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """Train a byte-level BPE, like GPT-2's, with at most `size` token ids."""
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size - 1,  # The last id is for the end token.
        min_frequency=_MIN_PAIR_FREQUENCY,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer.adapt(backend, END)


def of_bytes() -> Tokenizer:
    """A tokenizer with one token for each byte of UTF-8. A byte's id is its value."""
    model = models.BPE(vocab=dict(fast_encoding.BYTE_OF_SYMBOL), merges=[])
    return Tokenizer.adapt(_byte_level(model), END)


def of_characters(alphabet: Iterable[str]) -> Tokenizer:
    """A tokenizer with one token for each character.

    The alphabet covers the corpus that it was taken from. The unknown token is for prompts and for other corpora.
    """
    symbols = [*sorted(alphabet), UNKNOWN]
    vocab = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    backend = tokenizers.Tokenizer(models.BPE(vocab=vocab, merges=[], unk_token=UNKNOWN))
    backend.decoder = decoders.Fuse()
    return Tokenizer.adapt(backend, END)


def of_ids(size: int) -> Tokenizer:
    """A stand-in for data that is token ids already. Its text is the numbers, with spaces between them."""
    vocab = {str(token_id): token_id for token_id in range(size - 1)}  # The last id is for the end token.
    backend = tokenizers.Tokenizer(models.WordLevel(vocab, unk_token=UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer.adapt(backend, END, is_text=False)


def from_file(file: Place, end_id: int | None = None) -> Tokenizer:
    """Load another tool's tokenizer.json. Without `end_id`, the end token is recognised by its spelling."""
    if not file.exists():
        raise UserError(f"data.tokenizer: {file} does not exist. Give bpe, char, byte, none, a {FILE} or a hub name.")
    backend = _parse(file.read().decode("utf-8-sig", errors="replace"), origin=file)
    end = None if end_id is None else backend.id_to_token(end_id)
    return Tokenizer.adapt(backend, end)


def from_name(name: str) -> Tokenizer:
    """Load a tokenizer by the path of its tokenizer.json, the path of a folder with one, or its name on the hub."""
    if hub.is_hub_name(name):
        folder, revision = hub.download(name, FILE)
        tokenizer = from_file(Place.of(folder) / FILE)
        tokenizer.revision = revision
        return tokenizer
    place = Place.of(name)
    return from_file(place / FILE if place.is_folder() else place)
