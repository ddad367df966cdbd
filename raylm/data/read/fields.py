"""Finding `data.field` and `data.prompt_field` among the keys of a record or the columns of a table."""

import itertools
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

from raylm.data.read.inputs import AUDIO_ADVICE, Reading
from raylm.data.read.records import BadRecord, Fields

# Limits on the names in a message. In a file without a header, the "names" are whole documents.
MAX_NAMES_SHOWN = 30
MAX_NAME_CHARACTERS = 40


def find_name(names: Collection[str], field: str) -> str | None:
    """`field` if it is among `names`, or else the first name that differs only in case and surrounding space."""
    if field in names:
        return field
    for name in names:
        if name.strip().casefold() == field.casefold():
            return name
    return None


def field_values(record: Any, reading: Reading) -> list[Any]:
    """The values that `data.field` leads to in a record. There is at least one, which may be a `BadRecord`.

    A name such as "data.paragraphs.context" reaches into nested records, and into each item of a list on the way.
    """
    try:
        if reading.reads_examples:
            return _example_fields(record, [*reading.prompt_fields, reading.field])
        return _values(record, reading.field, enters_lists=not reading.as_first_release)
    except RecursionError:
        return [too_deep("")]


def _example_fields(node: Any, fields: list[str]) -> list[Fields | BadRecord]:
    """The values of `fields`, of which the last is `data.field`.

    Only the part of their names that they share reaches into lists, so that a response always meets its own prompt.
    """
    if not isinstance(node, dict):
        if len(fields) == 1 and isinstance(node, list):
            return [Fields((), node)]  # A bare list of messages is itself the chat.
        return [BadRecord("without the field", f"the record is {reprlib.repr(node)}, which has no fields", node)]

    outer_names = {field.partition(".")[0] for field in fields}
    is_nested = all("." in field and find_name(node, field) is None for field in fields)
    shared_name = find_name(node, outer_names.pop()) if is_nested and len(outer_names) == 1 else None
    if shared_name is not None:
        inner_fields = [field.partition(".")[2] for field in fields]
        items = node[shared_name] if isinstance(node[shared_name], list) else [node[shared_name]]
        return [found for item in items for found in _example_fields(item, inner_fields)]

    values: list[Any] = []
    for field in fields:
        setting = "data.field" if len(values) == len(fields) - 1 else "data.prompt_field"
        (value,) = _values(node, field, enters_lists=False, setting=setting)
        if isinstance(value, BadRecord):
            return [value]
        values.append(value)
    return [Fields(tuple(values[:-1]), values[-1])]


def _values(node: Any, field: str, enters_lists: bool, setting: str = "data.field") -> list[Any]:
    """`field` is what remains of the name, and is empty once all of it has been followed."""
    is_list_of_records = isinstance(node, list) and not (node and isinstance(node[0], int | float))
    if is_list_of_records and enters_lists:
        return [value for item in node for value in _values(item, field, enters_lists)] or [None]
    if not field or not isinstance(node, dict):
        return [node]  # A bare string or list of token ids is itself the document.

    name = find_name(node, field)
    if name is not None:
        return _values(node[name], "", enters_lists)
    outer, _, inner = field.partition(".")
    name = find_name(node, outer)
    if name is not None and _can_hold_fields(node[name]):
        return _values(node[name], inner, enters_lists, setting)
    return [BadRecord("without the field", missing_field_message(field, node, setting), node)]


def _can_hold_fields(value: Any) -> bool:
    """A null counts, as an empty document."""
    if isinstance(value, list):
        return all(map(_can_hold_fields, value))
    return value is None or isinstance(value, dict)


def too_deep(text: str) -> BadRecord:
    return BadRecord("nested too deeply", "the JSON is nested deeper than the limit of some 900 levels", text)


def repeated_name_message(name: str, names: list[str]) -> str:
    return f"{names.count(name)} columns are named {name!r}. Rename all but the one that is meant"


def missing_field_message(field: str, names: Iterable[str], setting: str = "data.field") -> str:
    shown = [repr(name[:MAX_NAME_CHARACTERS]) for name in itertools.islice(names, MAX_NAMES_SHOWN)]
    found = ", ".join(shown) or "none"
    hint = ""
    if field == "text" and {"'audio'", "'audio_token'"} & set(shown):
        hint = f" ({AUDIO_ADVICE})"
    elif field == "text" and "'prompt'" in shown:
        hint = " (to read a prompt without scoring it, add data.prompt_field=prompt)"
    return f"there is no field {field!r}; the fields are {found}{hint}. Name the right one in {setting}"
