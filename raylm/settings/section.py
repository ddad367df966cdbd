"""What all settings share: strict checking, and errors that name the key and the remedy."""

import difflib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from raylm.errors import UserError


def _whole(value: Any) -> Any:
    """Let 1e9 stand for a whole number, and keep YAML's `yes` from standing for 1."""
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def bracketed(value: Any) -> Any:
    """Read `[a, b]` and `{a: b}` from the command line. What they hold stays text until its own type is known."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(yaml.YAMLError):
            return yaml.load(value, yaml.BaseLoader)
    return value


Bracketed = BeforeValidator(bracketed)
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."


class UnknownKey(ValueError):
    def __init__(self, key: str, known: Iterable[str]) -> None:
        self.key, self.known = key, list(known)


class Section(BaseModel):
    """A group of settings. The string under each field is its entry in docs/settings.md."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_config["extra"] == "forbid":
            for key in values:
                if key not in cls.model_fields:
                    raise UnknownKey(str(key), cls.model_fields)
        return values

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Like the constructor, but a mistake is a `UserError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(_explain(error, values, prefix)) from None


def _explain(error: ValidationError, values: Mapping[str, Any], prefix: str) -> str:
    def key_of(problem: Any) -> str:
        """Pydantic's location, less the names that it gives to the members of a union."""
        names, node = [prefix] if prefix else [], values
        for name in problem["loc"]:
            if isinstance(node, Mapping) and (name in node or problem["type"] == "missing"):
                names.append(str(name))
                node = node.get(name, {})
        return ".".join(names)

    first = error.errors()[0]
    key, cause = key_of(first), first.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        lead = f"{key}." if key else ""
        close = difflib.get_close_matches(cause.key, cause.known, n=1)
        hint = f"Did you mean {lead}{close[0]}?" if close else f"The keys here are {', '.join(cause.known)}."
        return f"Unknown setting {lead}{cause.key}. {hint}"
    if first["type"] == "missing":
        return f"The setting {key} is missing. Add it."
    if cause is not None and isinstance(first["input"], Mapping):  # A rule between keys, which names them itself.
        return str(cause)
    wanted = dict.fromkeys(
        problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
        for problem in error.errors()
        if key_of(problem) == key
    )
    return f"{key}={first['input']} is not valid: it {', or '.join(wanted)}."


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`. Later keys win."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        node = tree
        for name in parents:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node = node[name]
        node[leaf] = dict(value) if isinstance(value, Mapping) else value
    return tree
