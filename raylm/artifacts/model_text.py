"""Turns a user's text into the token ids that a model reads: a prompt, a chat, or a context with a continuation.

Pairs are encoded as in EleutherAI's lm-evaluation-harness (`TemplateLM._encode_pair`), so that scores compare with
published ones.
"""

from collections.abc import Sequence
from typing import Any

from raylm.artifacts.published import SPECIAL_TOKENS, TOKENIZER_CONFIG, Published
from raylm.data.example_encoding import chat_prompt_ids
from raylm.data.messages import SYSTEM_ROLES, ChatError, parse_messages
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint


class ModelText:
    """A model's tokenizer, with its start token and, if it descends from a published model, that one's conventions."""

    def __init__(self, tokenizer: Tokenizer, blueprint: Blueprint) -> None:
        self.tokenizer = tokenizer
        self._published = Published(blueprint.published_files) if blueprint.published_files else None
        start_id = blueprint.settings.document_start_id()
        self._start = [] if start_id is None else [start_id]
        self._empty_context = self._start or self._declared_start()

    def encode(self, text: str) -> list[int]:
        """Encode without a start token. A character that the tokenizer lacks becomes its unknown token.

        For a model of pre-tokenized data, the text is numbers with spaces or commas between.
        """
        if not self.tokenizer.vocabulary.is_text:
            return self._parse_token_ids(text)
        try:
            text.encode()
        except UnicodeEncodeError:  # Python turns the bytes of a command line that are not UTF-8 into surrogates.
            raise UserError("The prompt is not valid UTF-8. Check the terminal's encoding.") from None
        if self._published:
            return self._published.encode_prompt(text)
        return self.tokenizer.encode_plainly(text).tolist()

    def with_start(self, token_ids: list[int]) -> list[int]:
        """Put the model's start token first, if it has one. A chat template may have written it already."""
        return token_ids if token_ids[:1] == self._start else self._start + token_ids

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Return the ids of a context, with any start token, and those of its continuation.

        A token usually begins with its space, so the context's trailing whitespace moves to the continuation. Both are
        then encoded as one text, which is cut after as many tokens as the context has alone.
        """
        if not self.tokenizer.vocabulary.is_text:
            return self.with_start(self.encode(context)), self.encode(continuation)

        whole = context + continuation
        context = context.rstrip()
        context_ids = self.encode(context)
        # If the whole continuation merges into the context's last token, it is encoded alone, or it would cost nothing.
        continuation_ids = self.encode(whole)[len(context_ids) :] or self.encode(whole[len(context) :])
        if context_ids:
            return self.with_start(context_ids), continuation_ids

        first = self._empty_context or [self.tokenizer.vocabulary.end_id]
        if continuation_ids[:1] == first:  # The text spells the token that would be put before it.
            return first, continuation_ids[1:]
        return list(self._empty_context), continuation_ids

    def encode_chat(self, chat: Any, system: str | None = None) -> list[int]:
        """Encode a list of messages, or the user's one text, so that the assistant's turn follows."""
        try:
            messages = parse_messages([{"role": "user", "content": chat}] if isinstance(chat, str) else chat)
            if messages[-1].role == "assistant":
                raise ChatError("its last message is the assistant's already")
            if system is not None:
                if messages[0].role in SYSTEM_ROLES:
                    raise ChatError("it has a system message, and was given another")
                messages = parse_messages([{"role": "system", "content": system}]) + messages
            return chat_prompt_ids(messages, self.tokenizer)
        except ChatError as error:
            raise UserError(f"The chat cannot be answered: {error}.") from None

    def has_unknown(self, token_ids: Sequence[int]) -> bool:
        """Whether these ids hold the unknown token, so that they stand for only a part of their text."""
        vocabulary = self.tokenizer.vocabulary
        return vocabulary.unknown_id != vocabulary.end_id and vocabulary.unknown_id in token_ids

    def check_in_vocabulary(self, token_ids: Sequence[int]) -> None:
        vocab_size = self.tokenizer.vocabulary.size
        for token_id in token_ids:
            if not 0 <= token_id < vocab_size:
                raise UserError(f"The token id {token_id} is not in this model's vocabulary. Use 0…{vocab_size - 1}.")

    def _parse_token_ids(self, text: str) -> list[int]:
        words = text.strip().strip("[]").replace(",", " ").split()
        if not all(word.isdecimal() for word in words):
            if self.tokenizer.vocabulary.codec:
                raise UserError(f"This is a model of speech. Use `speak` for a text such as {text!r}.")
            raise UserError(f"This model reads token ids, not text. Give a prompt such as '12 7', not {text!r}.")
        token_ids = [int(word) for word in words]
        self.check_in_vocabulary(token_ids)
        return token_ids

    def _declared_start(self) -> list[int]:
        """A published `bos_token` stands for an empty context, even if the tokenizer puts it before no other text."""
        if not self._published:
            return []
        config = self._published.mapping(SPECIAL_TOKENS) | self._published.mapping(TOKENIZER_CONFIG)
        match config.get("bos_token"):
            case str(token) | {"content": str(token)}:
                token_id = self.tokenizer.backend.token_to_id(token)
                return [] if token_id is None else [token_id]
        return []
