"""Reading YAML and JSON as the person who typed it meant it, within limits.

PyYAML follows YAML 1.1, in which 0100 is 64, 1:30 is 90 and a key `no` is False, and it keeps only the last of two
sections with one name. Here such values stay text, for each setting's own type to convert, and sections are merged.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import yaml

from raylm.terminal import warn

MAX_BYTES = 4_000_000
MAX_VALUES = 200_000  # An alias counts as all that it stands for.
MAX_DEPTH = 32

_MERGE_TAG = "tag:yaml.org,2002:merge"
_PLAIN_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,40}|0x[0-9a-fA-F_]{1,40})")


class TooLarge(ValueError):
    """The settings are past a limit. The message completes a sentence about them."""


def check_size(root: Any, children: Callable[[Any], Iterable[Any]] | None = None) -> None:
    """Raise for lists and mappings that are nested too deeply or hold too much, as when one contains itself."""
    children = children or _children
    pending = [(root, 0)]
    count = 0
    while pending:
        value, depth = pending.pop()
        count += 1
        _check_limits(depth, count + len(pending))
        pending += [(child, depth + 1) for child in children(value)]


def _check_limits(depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise TooLarge(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself")
    if count > MAX_VALUES:
        raise TooLarge(f"it has more than {MAX_VALUES:,} values, with its aliases spelled out")


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _child_nodes(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def merge_pairs(pairs: Iterable[tuple[str, Any]], prefix: str = "") -> dict[str, Any]:
    """Make a dict of keys that may repeat. Sections are merged, and of two values the later counts, with a warning."""
    merged: dict[str, Any] = {}
    for key, value in pairs:
        earlier = merged.get(key)
        if isinstance(earlier, dict) and isinstance(value, dict | None):
            value = merge_pairs([*earlier.items(), *(value or {}).items()], prefix=f"{prefix}{key}.")
        elif earlier is not None and earlier != value:
            warn(f"{prefix}{key} is given twice, as {earlier} and as {value}. The later one counts.")
        merged[key] = value
    return merged


class _Limited(yaml.composer.Composer):
    """Checks the limits before any value is built from the parsed nodes, since building spells out `<<` keys."""

    depth = 0
    count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.count += 1
        _check_limits(self.depth, self.count)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if parent is None:
            check_size(node, _child_nodes)
        return node


class TextLoader(_Limited, yaml.BaseLoader):
    """Leaves every value as text."""


class FirstReleaseLoader(_Limited, yaml.SafeLoader):
    """Reads as release 0.1.0 did, so that the recipe that began a run with it still resumes that run."""


class Loader(_Limited, yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        name = tag.rpartition(":")[2]
        is_surprising = (
            name in ("timestamp", "value")
            or (name == "int" and not _PLAIN_INTEGER.fullmatch(value))
            or (name == "float" and ":" in value)
        )
        return self.DEFAULT_SCALAR_TAG if is_surprising else tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        own_count = sum(key.tag != _MERGE_TAG for key, _ in node.value)
        self.flatten_mapping(node)  # This puts what `<<` brings in front of the mapping's own keys, which override it.
        pairs = [(self._key_text(key), self.construct_object(value, deep=True)) for key, value in node.value]
        inherited_count = len(pairs) - own_count
        return dict(pairs[:inherited_count]) | merge_pairs(pairs[inherited_count:])

    @staticmethod
    def _key_text(node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise yaml.constructor.ConstructorError(None, None, "a key should be a name", node.start_mark)
        return node.value


def parse_file(content: bytes, is_json: bool, as_first_release: bool = False) -> Any:
    """Raises `ValueError` or `yaml.YAMLError` for what cannot be read."""
    if len(content) > MAX_BYTES:
        raise TooLarge(f"it is larger than {MAX_BYTES:,} bytes")
    if not is_json:
        return yaml.load(content, FirstReleaseLoader if as_first_release else Loader)
    try:
        values = json.loads(content, object_pairs_hook=dict if as_first_release else merge_pairs)
    except RecursionError:
        raise TooLarge(f"it is nested more than {MAX_DEPTH} levels deep") from None
    check_size(values)
    return values
