"""Taking the user's paths out of a provenance, before it goes into an export that others may get."""

import posixpath
import re
from typing import Any

# An absolute path, or a URI other than the hub's. A URI tells a bucket's name, and its query can tell an endpoint.
_PRIVATE_PATH = re.compile(r"[/~]|(?!hf://)\w+://")
_KEYS_OF_FREE_TEXT = ("separator", "sample_prompt")


def without_local_paths(value: Any) -> Any:
    """Return a copy of a provenance, or of a part of it, with only the last name of each path."""
    if isinstance(value, str):
        return _last_name(value) if _PRIVATE_PATH.match(value) else value
    if isinstance(value, list):
        return [without_local_paths(item) for item in value]
    if not isinstance(value, dict):
        return value

    result = {key: item if key in _KEYS_OF_FREE_TEXT else without_local_paths(item) for key, item in value.items()}
    if "published_as" in value and not value.get("revision"):  # It is not from the hub, and may be a relative path.
        result["published_as"] = _last_name(str(value["published_as"]))
    return result


def _last_name(path: str) -> str:
    without_query = re.sub(r"\?[^?]*=.*", "", path)
    return posixpath.basename(without_query.rstrip("/"))
