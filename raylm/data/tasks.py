"""The tasks that `eval.tasks` names, and the reading of task files.

A task file is JSON Lines with items of one kind. Each kind is brought into one form, a context with continuations.
"""

import importlib.util
import json
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from raylm.data.read import listing
from raylm.data.read.formats.json_lines import DECODER
from raylm.data.read.inputs import File, split_endings
from raylm.data.read.lines import numbered_lines
from raylm.errors import UserError
from raylm.settings.config import EvalSettings
from raylm.settings.recipe import is_task_path
from raylm.storage import Place, digest

Kind = Literal["multiple choice", "minimal pair", "last word"]

_YAML_ENDINGS = (".yaml", ".yml")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CACHED_FILES = 64  # A sweep asks for the same files for each of its trials.
_MAX_SHOWN_CHARACTERS = 60
_HASH_DIGITS = 12


class Item(NamedTuple):
    """One question. A space is put before each choice when it is scored."""

    context: str
    choices: tuple[str, ...]  # A last word is its item's only choice.
    answer: int


@dataclass(frozen=True)
class TaskFile:
    name: str
    kind: Kind
    items: tuple[Item, ...]  # At most `eval.limit` of them.
    total_items: int


@dataclass(frozen=True)
class Tasks:
    """All that `eval` asks for. It holds the items themselves, so that the workers need not reach the files."""

    files: tuple[TaskFile, ...] = ()
    of_lm_eval: tuple[str, ...] = ()  # Names of lm-eval's tasks, and paths of task definitions in its YAML format.
    limit: int | None = None

    def __bool__(self) -> bool:
        return bool(self.files or self.of_lm_eval)

    def fingerprint(self, name: str) -> str:
        """A text that changes with the items on which this task is scored. Of lm-eval's, only the limit is known."""
        for file in self.files:
            if file.name == name:
                return f"{len(file.items):,} (hash {digest(file.items)[:_HASH_DIGITS]})"
        return f"at most {self.limit:,}" if self.limit else "all"


class _MalformedItem(Exception):
    """Its message completes a sentence that begins with the file and the line."""


def read_tasks(settings: EvalSettings) -> Tasks:
    """Read and check all task files, whatever the limit. Of lm-eval, only check that it is installed."""
    if settings.limit and not settings.tasks:
        raise UserError("eval.limit has no effect without eval.tasks. Name a task, or leave it out.")

    places: dict[str, Place] = {}
    of_lm_eval = []
    for task in settings.tasks:
        if not is_task_path(task) or task.lower().endswith(_YAML_ENDINGS):
            _check_for_lm_eval(task)
            of_lm_eval.append(task)
            continue
        place = Place.of(task)
        name = _name_of(place)
        if name in places:
            raise UserError(f"eval.tasks: {places[name]} and {place} would both be reported as {name}. Rename one.")
        places[name] = place

    files = []
    for name, place in places.items():
        _check_is_file(place)
        kind, items = _read_items(listing.stat(place))
        files.append(TaskFile(name, kind, items[: settings.limit], total_items=len(items)))
    return Tasks(tuple(files), tuple(dict.fromkeys(of_lm_eval)), settings.limit)


def _name_of(place: Place) -> str:
    """A file's name without the endings of its format and its compression."""
    name = place.name
    _, compression = split_endings(name)
    if compression:
        name = os.path.splitext(name)[0]
    return os.path.splitext(name)[0]


def _check_is_file(place: Place) -> None:
    if place.is_folder():
        raise UserError(f"eval.tasks: {place} is a folder. List its files, as in eval.tasks=[a.jsonl,b.jsonl].")
    if not place.exists():
        raise UserError(f"eval.tasks: {place} does not exist. Check the path.")


def _check_for_lm_eval(task: str) -> None:
    if is_task_path(task):
        place = Place.of(task)
        if not place.is_local:
            raise UserError(f"eval.tasks: lm-eval reads only local task definitions. Download {place} first.")
        _check_is_file(place)
    if not importlib.util.find_spec("lm_eval"):
        raise UserError(
            f"eval.tasks: {task} is not a JSON Lines file, so it is taken for a task of lm-eval, which is not "
            "installed. Check the path, or install raylm's extra `tasks`, as in pip install 'raylm[tasks]'."
        )


@lru_cache(maxsize=_CACHED_FILES)
def _read_items(file: File) -> tuple[Kind, tuple[Item, ...]]:
    file_kind = None
    items = []
    for line, text in numbered_lines(file):
        try:
            record = _parse(text)
            kind = _kind_of(record)
            file_kind = file_kind or kind
            if kind != file_kind:
                raise _MalformedItem(f"this is a {kind} item among {file_kind} items. Give each kind a file of its own")
            items.append(_to_item(kind, record))
        except _MalformedItem as error:
            raise UserError(f"{file.place}, line {line}: {error}.") from None
    if file_kind is None:
        raise UserError(f"eval.tasks: {file.place} has no items. Write one JSON object on each line.")
    return file_kind, tuple(items)


def _parse(text: str) -> dict[str, Any]:
    try:
        record = DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise _MalformedItem(f"this is not valid JSON ({reason}). Write one JSON object on each line") from None
    if not isinstance(record, dict):
        raise _MalformedItem("this is not a JSON object. Write one object on each line, with no list around them")
    return record


def _kind_of(record: dict[str, Any]) -> Kind:
    if "choices" in record:
        return "multiple choice"
    if "good" in record or "bad" in record:
        return "minimal pair"
    if "text" in record:
        return "last word"
    raise _MalformedItem(
        f"an item needs `context`, `choices` and `answer`; or `good` and `bad`; or `text`. This one has "
        f"{_show(list(record))}"
    )


def _to_item(kind: Kind, record: dict[str, Any]) -> Item:
    if kind == "minimal pair":
        sentences = tuple(_check_text(_field(record, key), f"`{key}`") for key in ("good", "bad"))
        return Item("", sentences, answer=0)

    if kind == "last word":
        context, space, word = _check_text(record["text"], "`text`").rpartition(" ")
        if not space or not word.strip():
            raise _MalformedItem("`text` should end with a space and the word to predict")
        return Item(context, (word,), answer=0)

    context = _check_text(_field(record, "context"), "`context`", may_be_empty=True)
    choices = record["choices"]
    if not isinstance(choices, list) or len(choices) < 2:
        raise _MalformedItem(f"`choices` should be a list of two or more texts, and is {_show(choices)}")
    answer = _field(record, "answer")
    if type(answer) is not int or not 0 <= answer < len(choices):  # `isinstance` would let a boolean pass.
        raise _MalformedItem(
            f"`answer` should be the index of the right choice, from 0 to {len(choices) - 1}, and is {_show(answer)}"
        )
    return Item(context, tuple(_check_text(choice, "each of `choices`") for choice in choices), answer)


def _field(record: dict[str, Any], key: str) -> Any:
    if key not in record:
        raise _MalformedItem(f"the item lacks `{key}`. It has {_show(list(record))}")
    return record[key]


def _check_text(value: Any, label: str, *, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise _MalformedItem(f"{label} should be a text, not {_show(value)}")
    if not value and not may_be_empty:
        raise _MalformedItem(f"{label} must not be empty")
    if _SURROGATE.search(value):
        raise _MalformedItem(f"{label} must be Unicode text, but half of a surrogate pair is in {_show(value)}")
    return value


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}…"
