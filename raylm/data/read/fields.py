"""Finding `data.field` among the keys of a record or the columns of a table."""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

from raylm.data.read.inputs import Reading
from raylm.data.read.records import BadRecord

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
        return _values(record, reading.field, enters_lists=not reading.as_first_release)
    except RecursionError:
        return [too_deep("")]


def _values(node: Any, field: str, enters_lists: bool) -> list[Any]:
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
        return _values(node[name], inner, enters_lists)
    return [BadRecord("without the field", missing_field_message(field, node), node)]


def _can_hold_fields(value: Any) -> bool:
    """A null counts, as an empty document."""
    if isinstance(value, list):
        return all(map(_can_hold_fields, value))
    return value is None or isinstance(value, dict)


def too_deep(text: str) -> BadRecord:
    return BadRecord("nested too deeply", "the JSON is nested deeper than the limit of some 900 levels", text)


def missing_field_message(field: str, names: Iterable[str]) -> str:
    shown = [repr(name[:MAX_NAME_CHARACTERS]) for name in itertools.islice(names, MAX_NAMES_SHOWN)]
    found = ", ".join(shown) or "none"
    return f"there is no field {field!r}; the fields are {found}. Name the right one in data.field"
