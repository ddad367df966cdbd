"""Finding out which sources hold examples, and which chat template lays them out.

A source holds prompts with responses if `data.prompt_field` is set for it. It holds chats if its first records do.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raylm.data.chat_template import ChatLayout, ChatTemplate
from raylm.data.messages import MESSAGES_FIELD, looks_like_chat
from raylm.data.read.formats import FORMATS_WITH_FIELDS, TABLE_FORMATS, first_values
from raylm.data.read.inputs import DEFAULT_FIELD, File, Reading
from raylm.data.special_tokens import END
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.settings.config import DataSettings
from raylm.storage import Place

INSPECTED_FILES = 4  # The first ones may be empty.


def with_examples(
    reading: Reading, files: Sequence[File], settings: DataSettings, tokenizer: Tokenizer | None
) -> Reading:
    """A source's reading, changed to give examples if its files hold any. A tokenizer that is None will be learned."""
    chat_field = None if reading.as_first_release or not reading.takes_text else _field_of_chats(reading, files)
    if not chat_field and not reading.prompt_fields:
        return reading

    for file in files:
        if file.format not in FORMATS_WITH_FIELDS:
            kind = "holds chats" if chat_field else "has a data.prompt_field"
            raise UserError(
                f"{file.place} is read as {file.format}, which has no fields, but its corpus {kind}. Leave the file "
                "out, or name its format in data.format. To train on both kinds, make each a source of data.mixture, "
                "and give prompt_field only to the source that has one."
            )
    reading = replace(reading, reads_examples=True, field=chat_field or reading.field)
    if not chat_field and not settings.chat_template:
        return reading

    layout = ChatLayout(chosen_template(settings, tokenizer), tuple(tokenizer.marker_ids) if tokenizer else (END,))
    layout.end_of_turn()  # This refuses a template that cannot work, before any record is blamed.
    return replace(reading, chat=layout)


def _field_of_chats(reading: Reading, files: Sequence[File]) -> str | None:
    """`data.field` if it holds chats. Records that lack the default field may have theirs in "messages"."""
    nested_files = [file for file in files if file.format in FORMATS_WITH_FIELDS and file.format not in TABLE_FORMATS]
    for field in [reading.field, *([MESSAGES_FIELD] if reading.field == DEFAULT_FIELD else [])]:
        values = _sample_values(replace(reading, field=field, reads_examples=True), nested_files)
        if values:
            return field if 2 * sum(map(looks_like_chat, values)) >= len(values) else None
    return None


def _sample_values(reading: Reading, files: Sequence[File]) -> list[Any]:
    """The first values that are not empty, from the first file that has any."""
    for file in files[:INSPECTED_FILES]:
        values: list[Any] = []
        with suppress(UserError):  # Reading the file in earnest will say what is wrong with it.
            values.extend(value for value in first_values(file, reading) if value)
        if values:
            return values
    return []


def chosen_template(settings: DataSettings, tokenizer: Tokenizer | None) -> ChatTemplate:
    """The template that `data.chat_template` names. By default, that is the tokenizer's or else the built-in one."""
    if tokenizer and not tokenizer.vocabulary.is_text:
        raise UserError("data.chat_template lays out text, and this corpus is token ids. Leave it out.")
    name = settings.chat_template
    own = tokenizer.chat_template if tokenizer else None
    if own and name in (None, "tokenizer"):
        return own
    if name == "tokenizer":
        raise UserError("data.chat_template=tokenizer, but the tokenizer has none. Give builtin or a .jinja file.")

    end_token = tokenizer.spelling(tokenizer.vocabulary.end_id) if tokenizer else END
    start_token = tokenizer.spelling(tokenizer.start_id) if tokenizer and tokenizer.start_id is not None else None
    if name in (None, "builtin"):
        return ChatTemplate.built_in(end_token, start_token)

    file = Place.of(name)
    if not file.exists() or file.is_folder():
        raise UserError(f"data.chat_template: {file} is not a file. Give tokenizer, builtin or a .jinja file.")
    try:
        source = file.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UserError(f"data.chat_template: {file} is not valid UTF-8 ({error.reason}). Convert it.") from None
    tokens = {"eos_token": end_token} | ({"bos_token": start_token} if start_token else {})
    return ChatTemplate(source, tokens | (own.tokens if own else {}))


def describe_template(settings: DataSettings, tokenizer: Tokenizer | None) -> str:
    name = settings.chat_template or ("tokenizer" if tokenizer and tokenizer.chat_template else "builtin")
    origin = {"tokenizer": "the tokenizer's template", "builtin": "the built-in template"}.get(name, name)
    return f"Chats are laid out by {origin}, and only the assistant's turns are scored."
