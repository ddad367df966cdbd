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
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers

from raylm.data import chat_template, fast_encoding, special_tokens, token_text, tokenizer_forms
from raylm.data.chat_template import ChatTemplate
from raylm.data.special_tokens import END
from raylm.data.word_ends import WORD_END
from raylm.errors import UserError
from raylm.storage import Place, hub
from raylm.vocabulary import Vocabulary

FILE = "tokenizer.json"
UNKNOWN = "<|unknown|>"

# `tokenizers` needs some hundred bytes of memory for each character of a call, so a long text is encoded in chunks.
_CHUNK_CHARACTERS = 1 << 20
_MIN_PAIR_FREQUENCY = 2  # BPE does not merge a pair that occurs only once.


class Encoded(NamedTuple):
    """The token ids of several texts."""

    ids: np.ndarray  # uint32: the ids of all texts, end to end, without end ids.
    lengths: np.ndarray  # int64: the number of ids of each text.
    lost_bytes: np.ndarray  # int64: for each text, the UTF-8 bytes that its ids do not give back.


class Tokenizer:
    """Encodes text as it is: it adds no special token, truncates nothing, and treats "<|endoftext|>" as plain text."""

    def __init__(self, definition: str, vocabulary: Vocabulary, revision: str | None = None) -> None:
        self.definition = definition  # The content of tokenizer.json.
        self.vocabulary = vocabulary
        self.revision = revision  # The hub commit that it came from, if any.
        self._origin = FILE  # What error messages call the definition.
        # These two are no part of tokenizer.json. They come from the files or the model that it came with.
        self.chat_template: ChatTemplate | None = None
        self.start_id: int | None = None

    def __reduce__(self) -> tuple[type[Tokenizer], tuple[str, Vocabulary, str | None], dict[str, Any]]:
        """Pickle without the cached encoders, which each process builds for itself."""
        state = {"chat_template": self.chat_template, "start_id": self.start_id}
        return type(self), (self.definition, self.vocabulary, self.revision), state

    @classmethod
    def adapt(cls, backend: tokenizers.Tokenizer, end: str | None = None, is_text: bool = True) -> Tokenizer:
        """Wrap any tokenizer. Switch off all that would alter documents, and add an end token if it has none."""
        end = end or special_tokens.usual_end_token(backend)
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
    def read(cls, folder: Place, vocabulary: Vocabulary) -> Self:
        """The tokenizer of a data set or a model folder."""
        stored = cls((folder / FILE).read().decode(errors="replace"), vocabulary)
        stored._origin = str(folder / FILE)
        return stored

    @cached_property
    def hash(self) -> str:
        """The SHA-256 of tokenizer.json."""
        return hashlib.sha256(self.definition.encode()).hexdigest()

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return self._new_backend()

    def _new_backend(self) -> tokenizers.Tokenizer:
        backend = _parse(self.definition, self._origin)
        backend.encode_special_tokens = True  # This makes it encode the spelling of a special token as plain text.
        ids = backend.get_vocab().values()
        if self.vocabulary.end_id not in ids or max(ids) >= self.vocabulary.size:
            raise UserError(
                f"{self._origin} does not have the {self.vocabulary.size:,} token ids that it was stored with. "
                "Restore the original file."
            )
        return backend

    @cached_property
    def _spec(self) -> tokenizer_forms.Spec:
        """The definition as `tokenizers` understands it, with every default spelled out."""
        return json.loads(self.backend.to_str())

    @cached_property
    def cuts_at_word_ends(self) -> bool:
        """Whether the parts of a text that is cut at a word end provably give the token ids of the whole."""
        return self._safe_cuts is WORD_END

    @cached_property
    def _safe_cuts(self) -> re.Pattern[str] | None:
        return tokenizer_forms.safe_cuts(self._spec)

    @cached_property
    def _fast_encoder_or_reason(self) -> fast_encoding.Encoder | str:
        try:
            return fast_encoding.build(self._spec)
        except fast_encoding.UnsupportedError as error:
            return str(error)

    @property
    def fast_encoder(self) -> fast_encoding.Encoder | None:
        encoder = self._fast_encoder_or_reason
        return None if isinstance(encoder, str) else encoder

    @property
    def slow_path_reason(self) -> str | None:
        """A phrase that says why no fast encoder serves this tokenizer, or None if one does or it encodes no text."""
        if not self.vocabulary.is_text:
            return None
        reason = self._fast_encoder_or_reason
        return reason if isinstance(reason, str) else None

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """For each id, the UTF-8 bytes of text that it stands for. Special ids stand for none."""
        if not self.vocabulary.is_text:
            return np.zeros(self.vocabulary.size, np.int64)
        lengths = token_text.byte_lengths(self.backend, self.vocabulary.size)
        lengths[self._is_special] = 0
        return lengths

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        """Encode several texts, and measure what each loses. Several threads may call this at once."""
        chunks_of_texts = [self._chunks(text) for text in texts]
        ids, lengths, lost_bytes = self._encode_chunks([chunk for chunks in chunks_of_texts for chunk in chunks])
        if len(lengths) > len(texts):
            first_chunks = np.cumsum([0, *map(len, chunks_of_texts[:-1])])
            lengths = np.add.reduceat(lengths, first_chunks)
            lost_bytes = np.add.reduceat(lost_bytes, first_chunks)
        return Encoded(ids, lengths, lost_bytes)

    def encode_each(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, int]]:
        """The result of `encode_batch`, as the ids and the lost bytes of each text."""
        encoded = self.encode_batch(texts)
        start = 0
        for length, lost_bytes in zip(encoded.lengths.tolist(), encoded.lost_bytes.tolist(), strict=True):
            yield encoded.ids[start : start + length], lost_bytes
            start += length

    def _encode_chunks(self, chunks: list[str]) -> Encoded:
        ids, lengths, is_done = self._encode_fast(chunks)
        lost_bytes = np.zeros(len(chunks), np.int64)
        encoder = self.fast_encoder
        may_lose = ~is_done
        if encoder is not None:
            may_lose |= np.array([encoder.may_alter(chunk) for chunk in chunks], bool)
        if not may_lose.any():
            return Encoded(ids, lengths, lost_bytes)

        arrays = np.split(ids, np.cumsum(lengths[:-1]))
        for index in np.flatnonzero(may_lose):
            if not is_done[index]:
                arrays[index] = self.encode_plainly(chunks[index])
                lengths[index] = len(arrays[index])
            known_ids = arrays[index][arrays[index] != self.vocabulary.unknown_id]
            lost_bytes[index] = token_text.lost_bytes(chunks[index], self.decode(known_ids))
        return Encoded(np.concatenate(arrays), lengths, lost_bytes)

    def _encode_fast(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The fast encoder's ids, their number for each text, and for each text whether its ids can be used."""
        encoder = self.fast_encoder
        if encoder is None:
            return np.empty(0, np.uint32), np.zeros(len(texts), np.int64), np.zeros(len(texts), bool)

        is_done = np.array([encoder.accepts(text) for text in texts], bool)
        accepted = [text if is_accepted else "" for text, is_accepted in zip(texts, is_done, strict=True)]
        ids, lengths = encoder.encode(accepted)
        # A model whose merges form a special token needs the care of `encode_plainly`.
        special_positions = np.flatnonzero(self._is_special.take(ids))
        is_done[np.searchsorted(np.cumsum(lengths), special_positions, side="right")] = False
        return ids, lengths, is_done

    def _chunks(self, text: str) -> list[str]:
        if len(text) <= _CHUNK_CHARACTERS or self._safe_cuts is None:
            return [text]
        return list(_split(text, self._safe_cuts))

    def encode(self, text: str) -> np.ndarray:
        """The same token ids as `encode_plainly`, by a fast path where there is one."""
        ids, _, is_done = self._encode_fast([text])
        return ids.copy() if is_done[0] else self.encode_plainly(text)  # The fast encoder's array is read-only.

    def encode_plainly(self, text: str) -> np.ndarray:
        """Encode with `tokenizers` alone. For a short text, that is quicker than building the fast encoder."""
        ids = self._encode_with(self.backend, text)

        # Some models have the special tokens in their ordinary vocabulary too, and so form them from text.
        unknown_id = self.vocabulary.unknown_id
        spells_unknown = unknown_id in self._special_tokens and self._special_tokens[unknown_id] in text
        if (spells_unknown and unknown_id in ids) or self._is_reserved[ids].any():
            return self._encode_with(self._backend_without_special_tokens, text)
        return ids

    def _encode_with(self, backend: tokenizers.Tokenizer, text: str) -> np.ndarray:
        chunks = self._chunks(text)
        try:
            encoded = [backend.encode_batch_fast([chunk], add_special_tokens=False)[0].ids for chunk in chunks]
        except Exception as error:  # `tokenizers` raises no narrower type.
            raise UserError(f"The tokenizer cannot encode {text[:60]!r}: {error}. Choose another.") from None
        return np.concatenate([np.array(ids, np.uint32) for ids in encoded])

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        """The spelling of each special token, by id."""
        added = self.backend.get_added_tokens_decoder()
        return {token_id: added[token_id].content for token_id in sorted(added) if added[token_id].special}

    @property
    def marker_ids(self) -> dict[str, int]:
        """The id of each special token, by its spelling. A chat template writes these around the messages."""
        return {spelling: token_id for token_id, spelling in self._special_tokens.items()}

    def spelling(self, token_id: int) -> str:
        token = self.backend.id_to_token(token_id)
        if token is None:
            raise UserError(f"The tokenizer has no token with the id {token_id}.")
        return token

    @cached_property
    def _is_reserved(self) -> np.ndarray:
        """For each id, whether no text may produce it. That holds for all special tokens but the unknown one."""
        is_reserved = np.zeros(self.vocabulary.size, bool)
        is_reserved[[token_id for token_id in self._special_tokens if token_id != self.vocabulary.unknown_id]] = True
        return is_reserved

    @cached_property
    def _is_special(self) -> np.ndarray:
        """For each id, whether it is reserved or is the unknown token."""
        return self._is_reserved | (np.arange(self.vocabulary.size) == self.vocabulary.unknown_id)

    @cached_property
    def _backend_without_special_tokens(self) -> tokenizers.Tokenizer:
        return self.new_backend_without_special_tokens()

    def new_backend_without_special_tokens(self) -> tokenizers.Tokenizer:
        """A backend of the caller's own, whose model cannot form a special token out of text either."""
        backend = self._new_backend()
        # A token of one character stays, because that character could not be spelled without it.
        special_tokens.hide_from_model(backend, {token for token in self._special_tokens.values() if len(token) > 1})
        return backend

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of these token ids, with special tokens spelled out."""
        return token_text.decode(self.backend, np.asarray(ids).tolist())


def _split(text: str, safe_cuts: re.Pattern[str]) -> Iterator[str]:
    """Cut a text into chunks, each at the first safe place after `_CHUNK_CHARACTERS` characters."""
    start = 0
    while True:
        cut = safe_cuts.search(text, start + _CHUNK_CHARACTERS)
        if cut is None:
            break
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def _parse(definition: str, origin: Place | str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # `tokenizers` raises no narrower type, and its Rust panics are no Exception.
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
    """Load another tool's tokenizer.json. Without `end_id`, the end token is the one that its folder declares."""
    backend = read_backend(file)
    end = None if end_id is None else backend.id_to_token(end_id)
    if end is None and file.name == FILE:
        end = special_tokens.declared_end_token(file.parent, backend)
    return Tokenizer.adapt(backend, end)


def from_name(name: str) -> Tokenizer:
    """Load a tokenizer by the path of its tokenizer.json, the path of a folder with one, or its name on the hub."""
    file, revision = locate(name)
    tokenizer = from_file(file)
    tokenizer.revision = revision
    if file.name == FILE:
        tokenizer.chat_template = _chat_template_in(file.parent)
    return tokenizer


def _chat_template_in(folder: Place) -> ChatTemplate | None:
    config: dict[str, Any] = {}
    for name in chat_template.CONFIG_FILES:
        content = special_tokens.read_config(folder / name)
        config |= content if isinstance(content, dict) else {}
    file = folder / chat_template.FILE
    text = file.read().decode("utf-8-sig", errors="replace") if file.exists() else None
    return ChatTemplate.of_tokenizer(config, text)


def locate(name: str) -> tuple[Place, str | None]:
    """The tokenizer.json that a name stands for, and the hub commit if it had to be downloaded."""
    if hub.is_hub_name(name):
        folder, revision = hub.download(name, FILE, chat_template.FILE, *special_tokens.DECLARING_FILES)
        return Place.of(folder) / FILE, revision
    place = Place.of(name)
    return (place / FILE if place.is_folder() else place), None


def read_backend(file: Place) -> tokenizers.Tokenizer:
    """Parse another tool's tokenizer.json as it is."""
    if not file.exists():
        raise UserError(f"data.tokenizer: {file} does not exist. Give bpe, char, byte, none, a {FILE} or a hub name.")
    return _parse(file.read().decode("utf-8-sig", errors="replace"), origin=file)
