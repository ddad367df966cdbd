"""Turning examples into token ids, with a flag for each id that says whether it is scored.

A prompt gets the ids that it has alone, because those are what the model is given when it is asked. A chat gets the ids
that transformers' `apply_chat_template` gives it, except that text which spells a marker stays text.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken

from raylm.data.chat_template import ChatLayout
from raylm.data.examples import Content, Example, Part
from raylm.data.messages import RESERVED, Message
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError


class EncodedExample(NamedTuple):
    ids: np.ndarray  # With the end id or the marker that ends the example.
    is_scored: np.ndarray  # [ids] bool
    text_bytes: int
    lost_bytes: int  # How many of `text_bytes` the ids do not give back.


def encode_examples(examples: Sequence[Example], tokenizer: Tokenizer) -> list[EncodedExample]:
    """Several threads may call this at once."""
    runs_of_examples = [_runs(example.parts) for example in examples]
    texts = [run.content for runs in runs_of_examples for run in runs if isinstance(run.content, str)]
    encoded_texts = tokenizer.encode_each(texts)

    encoded = []
    for example, runs in zip(examples, runs_of_examples, strict=True):
        ids_of_runs = []
        text_bytes = 0
        lost_bytes = 0
        for run in runs:
            if isinstance(run.content, str):
                run_ids, run_lost_bytes = next(encoded_texts)
                text_bytes += len(run.content.encode())
                lost_bytes += run_lost_bytes
            else:
                run_ids = run.content
                text_bytes += int(tokenizer.byte_lengths[run_ids].sum())
            ids_of_runs.append(run_ids)

        if example.is_chat:
            ids, is_scored = _chat_encoder(tokenizer).encode(example.parts)
        else:
            ids, is_scored = _join(runs, ids_of_runs, tokenizer)
        encoded.append(EncodedExample(ids, is_scored, text_bytes, lost_bytes))
    return encoded


def _runs(parts: Sequence[Part]) -> list[Part]:
    """The parts other than markers. Neighbouring texts become one, if both are scored or neither is."""
    runs: list[Part] = []
    for (is_text, is_scored), group in itertools.groupby(parts, key=lambda part: (_is_text(part), part.is_scored)):
        if is_text:
            runs.append(Part("".join(str(part.content) for part in group), is_scored))
        else:
            runs += [part for part in group if not part.is_marker]
    return runs


def _is_text(part: Part) -> bool:
    return isinstance(part.content, str) and not part.is_marker


def _join(runs: list[Part], ids_of_runs: list[np.ndarray], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    if len(runs) > 1 and tokenizer.fast_encoder is None:  # No tokenizer with a fast encoder marks a text's start.
        continued = _as_continuation(runs[-2].content, ids_of_runs[-2], runs[-1].content, tokenizer)
        if continued is not None:
            ids_of_runs = [*ids_of_runs[:-1], continued]
    ids = np.concatenate([*ids_of_runs, np.array([tokenizer.vocabulary.end_id], np.uint32)])
    is_scored = np.repeat([run.is_scored for run in runs], [len(run_ids) for run_ids in ids_of_runs])
    return ids, np.append(is_scored, True)


def _as_continuation(
    prompt: Content, prompt_ids: np.ndarray, response: Content, tokenizer: Tokenizer
) -> np.ndarray | None:
    """The response's ids within the whole text, or None if a token spans the boundary.

    Encoded alone, the response would gain the space that SentencePiece puts before every text.
    """
    if not isinstance(prompt, str) or not isinstance(response, str):
        return None
    whole = tokenizer.encode_plainly(prompt + response)
    is_cut_cleanly = len(whole) > len(prompt_ids) and np.array_equal(whole[: len(prompt_ids)], prompt_ids)
    return whole[len(prompt_ids) :] if is_cut_cleanly else None


def chat_prompt_ids(messages: Sequence[Message], tokenizer: Tokenizer) -> list[int]:
    """The ids after which the assistant's next turn follows, in the tokenizer's template."""
    ids, _ = _chat_encoder(tokenizer).encode(_layout_of(tokenizer).prompt_parts(messages))
    return ids.tolist()


def end_of_turn_id(tokenizer: Tokenizer) -> int:
    """The id that ends the assistant's turn, in the tokenizer's template."""
    return tokenizer.marker_ids[_layout_of(tokenizer).end_of_turn()]


def _layout_of(tokenizer: Tokenizer) -> ChatLayout:
    if tokenizer.chat_template is None:
        raise UserError(
            "This model has no chat template, since it was not trained on chats. Give it a plain prompt instead."
        )
    return ChatLayout(tokenizer.chat_template, tuple(tokenizer.marker_ids))


class _ChatEncoder:
    """Encodes a chat as one text, since the ids of a text can depend on the markers around it.

    No text can produce a special token in its backend. Instead, each marker has a stand-in, an added token that no
    message can spell. The stand-ins' ids are then exchanged for the markers' own.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        marker_ids = tokenizer.marker_ids
        added = tokenizer.backend.get_added_tokens_decoder()
        self._stand_ins = {marker: f"{RESERVED}{token_id}{RESERVED}" for marker, token_id in marker_ids.items()}
        self._backend = tokenizer.new_backend_without_special_tokens()
        self._backend.add_tokens(
            [
                AddedToken(
                    self._stand_ins[marker],
                    lstrip=added[token_id].lstrip,
                    rstrip=added[token_id].rstrip,
                    normalized=False,
                )
                for marker, token_id in marker_ids.items()
            ]
        )

        vocab = self._backend.get_vocab()
        stand_in_ids = [vocab[stand_in] for stand_in in self._stand_ins.values()]
        self._real_ids = np.arange(max(tokenizer.vocabulary.size, *stand_in_ids) + 1, dtype=np.uint32)
        self._real_ids[stand_in_ids] = list(marker_ids.values())

    def encode(self, parts: Sequence[Part]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which are scored. A token is scored if it holds any character of a scored part."""
        texts = [self._stand_ins[str(part.content)] if part.is_marker else str(part.content) for part in parts]
        text = "".join(texts)
        try:
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)  # This releases the GIL.
        except Exception as error:  # `tokenizers` raises no narrower type.
            raise UserError(f"The tokenizer cannot encode a chat: {error}. Choose another.") from None

        is_character_scored = np.repeat([part.is_scored for part in parts], [len(text) for text in texts])
        scored_before = np.concatenate([[0], np.cumsum(is_character_scored)])
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return self._real_ids[encoding.ids], scored_before[ends] > scored_before[starts]


@lru_cache(maxsize=1)
def _chat_encoder(tokenizer: Tokenizer) -> _ChatEncoder:
    return _ChatEncoder(tokenizer)
