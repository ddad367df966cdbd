"""Chat templates: the Jinja programs with which transformers turns messages into one text.

A template writes markers, which are special tokens such as "<|im_end|>", around the messages. A message may spell such
a token too. So each spelling in a message is escaped before the template runs, and only the others count as markers.

An assistant's turn is scored from where the template's generation prompt ends through the marker that ends the turn.
That is exactly what the model has to write when it is asked.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from raylm.data.examples import Part
from raylm.data.messages import RESERVED, ChatError, Message
from raylm.errors import UserError

FILE = "chat_template.jinja"
CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # The later one wins.
TRAINING_DATE = datetime(2025, 1, 1)  # Some templates write the date. Prepared data must not change with the day.

# Its only marker is the end token, which every model has. So it needs no new row in a trained model's embedding.
_BUILT_IN = (
    "{%% for message in messages %%}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] + %(end)s }}"
    "{%% endfor %%}"
    "{%% if add_generation_prompt %%}{{ 'Assistant:\\n' }}{%% endif %%}"
)
_PROBE = (Message("user", "A question"), Message("assistant", "The probe's answer"))


@dataclass(frozen=True)
class ChatTemplate:
    """A template, as a data set's manifest and a model's provenance store it."""

    source: str
    tokens: dict[str, str] = field(default_factory=dict)  # The special tokens that it may name, such as `eos_token`.

    @classmethod
    def built_in(cls, end_token: str, start_token: str | None = None) -> ChatTemplate:
        start = f"{{{{ {_literal(start_token)} }}}}" if start_token else ""
        return cls(start + _BUILT_IN % {"end": _literal(end_token)})

    @classmethod
    def of_tokenizer(cls, config: dict[str, Any], file_text: str | None) -> ChatTemplate | None:
        """The default template of a tokenizer for transformers, from its `CONFIG_FILES` and its `FILE`."""
        source = file_text or config.get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
        if not source or not isinstance(source, str):
            return None

        tokens = {}
        for name, value in config.items():
            match value:
                case str(token) | {"content": str(token)} if name.endswith("_token"):
                    tokens[name] = token
        return cls(source, tokens)


@dataclass(frozen=True)
class ChatLayout:
    """A template together with a tokenizer's markers. It turns messages into the parts of an example."""

    template: ChatTemplate
    markers: tuple[str, ...]

    def example_parts(self, messages: Sequence[Message]) -> list[Part]:
        """Lay out a chat for training. It ends with its last scored turn."""
        end_of_turn = self.end_of_turn()
        text = self.render(messages, TRAINING_DATE)
        parts = []
        position = 0
        for index, message in enumerate(messages):
            if not message.is_scored:
                continue
            prompt = self.render(messages[:index], TRAINING_DATE, add_generation_prompt=True)
            markers = _marker_pattern(self.markers).finditer(text, len(prompt))
            end = next((marker.end() for marker in markers if marker[0] == end_of_turn), None)
            if end is None or len(prompt) < position or not text.startswith(prompt):
                raise ChatError(
                    f"the chat template writes what comes before message {index + 1} in one way when it asks for "
                    "that message, and in another way afterwards. Use data.chat_template=builtin, or a file of your own"
                )
            parts += self._parts(text[position : len(prompt)], is_scored=False)
            parts += self._parts(text[len(prompt) : end], is_scored=True)
            position = end
        return parts

    def prompt_parts(self, messages: Sequence[Message]) -> list[Part]:
        """Lay out a chat so that the assistant's next turn follows."""
        return self._parts(self.render(messages, datetime.now(), add_generation_prompt=True), is_scored=False)

    def end_of_turn(self) -> str:
        """The marker that follows an assistant's message."""
        return _end_of_turn(self)

    def __hash__(self) -> int:
        return hash(self.template.source)

    def render(self, messages: Sequence[Message], date: datetime, add_generation_prompt: bool = False) -> str:
        """The template's text, in which `RESERVED` stands before each marker that a message only spells."""
        spelled_marker = _spelled_marker_pattern(self.markers)
        variables = {
            "messages": [
                {"role": message.role, "content": spelled_marker.sub(RESERVED, message.content)} for message in messages
            ],
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": date.strftime,
            "tools": None,
            "documents": None,
        }
        compiled = _compile(self.template.source)
        try:
            return compiled.render(self.template.tokens | variables)
        except Exception as error:  # A template is a program, so it can raise anything.
            raise ChatError(f"the chat template refuses these messages ({error})") from None

    def _parts(self, text: str, is_scored: bool) -> list[Part]:
        pieces = _marker_pattern(self.markers).split(text)  # Texts and markers alternate.
        return [
            Part(piece.replace(RESERVED, ""), is_scored, is_marker=index % 2 == 1)
            for index, piece in enumerate(pieces)
            if piece
        ]


@lru_cache(maxsize=8)
def _end_of_turn(layout: ChatLayout) -> str:
    try:
        text = layout.render(_PROBE, TRAINING_DATE)
    except ChatError as error:
        raise UserError(f"Even for one question and its answer, {error}. Use another template.") from None
    _, _, after_answer = text.partition(_PROBE[-1].content)
    marker = _marker_pattern(layout.markers).search(after_answer)
    if marker is None:
        raise UserError(
            "The chat template does not write the assistant's message and then one of the tokenizer's special tokens, "
            "so a model could not learn to stop. Add {{ eos_token }} to it, or train with data.chat_template=builtin."
        )
    return marker[0]


@lru_cache(maxsize=8)
def _marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"(?<!{RESERVED})({_any_of(markers)})")


@lru_cache(maxsize=8)
def _spelled_marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """It matches the empty text before each marker, and so also finds those that overlap."""
    return re.compile(f"(?={_any_of(markers)})")


def _any_of(markers: tuple[str, ...]) -> str:
    return "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))


class _GenerationTag(Extension):
    """Lets a template use transformers' `{% generation %}`, which changes nothing in its text."""

    tags = {"generation"}  # noqa: RUF012  Jinja declares it as an attribute of the instance.

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """Compile with transformers' options. The sandbox matters, since a template may come from anyone."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _literal  # Jinja's own filter would escape characters for HTML.
    environment.globals["raise_exception"] = _raise
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}") from None


def _literal(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """A value as JSON. Jinja reads a text in that form as a string."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
