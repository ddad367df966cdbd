"""Finding `data.field` among the keys of a record or the columns of a table."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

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


def field_value(record: Any, field: str) -> Any:
    """The value of `field` in a record, or a `BadRecord`. A name such as "meta.body" reaches into nested records."""
    if not isinstance(record, Mapping):
        return record  # A bare string or list of token ids is itself the document.
    name = find_name(record, field)
    if name is not None:
        return record[name]
    if "." in field:
        outer, _, inner = field.partition(".")
        nested = record.get(find_name(record, outer))
        if isinstance(nested, Mapping):
            return field_value(nested, inner)
    return BadRecord("without the field", missing_field_message(field, record))


def missing_field_message(field: str, names: Iterable[str]) -> str:
    shown = [repr(name[:MAX_NAME_CHARACTERS]) for name in itertools.islice(names, MAX_NAMES_SHOWN)]
    found = ", ".join(shown) or "none"
    return f"there is no field {field!r}; the fields are {found}. Name the right one in data.field"
