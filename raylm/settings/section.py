"""The base class and value types of all settings, and error messages that name the key and the remedy."""

import difflib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from raylm.errors import UserError
from raylm.settings.parsing import TextLoader

# Far above any real value, and within the ranges of int64 and float32. Some settings have lower limits.
MAX_COUNT = 10**18
MAX_NUMBER = 1e30
MAX_SHOWN_CHARACTERS = 200  # Of a wrong value, in a message.
_MIXTURE_PREFIX = "data.mixture."

# A lower-case m is left out, since it means minutes in a time.
_FACTORS = {"k": 10**3, "K": 10**3, "M": 10**6, "b": 10**9, "B": 10**9, "G": 10**9, "T": 10**12}
_SHORT_NUMBER = re.compile(rf"(\d{{1,20}}(?:\.\d{{1,20}})?) ?([{''.join(_FACTORS)}])")


def parse_number(value: Any) -> Any:
    """Accept `1e9`, `10k` and `2.5B`. Refuse booleans, or YAML's `yes` would count as 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if not isinstance(value, str):
        return value
    short = _SHORT_NUMBER.fullmatch(value.strip())
    if short:
        number = Decimal(short[1]) * _FACTORS[short[2]]  # In floats, 4.35 × 100 is not 435.
        return int(number) if number == int(number) else float(number)
    if "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def parse_brackets(value: Any) -> Any:
    """Parse `[a, b]` and `{a: b}` from the command line. The items stay text, for their own types to convert."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(yaml.YAMLError):
            return yaml.load(value, TextLoader)
    return value


Bracketed = BeforeValidator(parse_brackets)  # Add this to a field that takes a list or a mapping.
_Typed = BeforeValidator(parse_number)
Count = Annotated[int, Field(gt=0, le=MAX_COUNT), _Typed]
Natural = Annotated[int, Field(ge=0, lt=2**63), _Typed]  # It fits an int64.
Positive = Annotated[float, Field(gt=0, le=MAX_NUMBER), _Typed]
NonNegative = Annotated[float, Field(ge=0, le=MAX_NUMBER), _Typed]
Share = Annotated[float, Field(ge=0, le=1), _Typed]  # A fraction that may be 1.
Fraction = Annotated[float, Field(ge=0, lt=1), _Typed]  # A fraction that must stay below 1.
Name = Annotated[str, Field(min_length=1)]
# An option that is off by default. False is stored as None, so that a run from before the option has the same settings.
Switch = Annotated[bool | None, AfterValidator(lambda is_on: is_on or None)]


def _closest(word: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word, list(known), n=1)
    return matches[0] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known word closest to a misspelled one, or else lists them all."""
    known = list(known)
    closest = _closest(word, known)
    return f"Did you mean {closest}?" if closest else f"Choose from {', '.join(known)}."


class UnknownKey(ValueError):
    """Unlike pydantic's own error for an extra key, this one carries the known keys, so that one can be suggested."""

    def __init__(self, key: str, known: Iterable[str]) -> None:
        self.key = key
        self.known = list(known)


class Section(BaseModel):
    """An immutable group of settings. The string under each field is its entry in docs/settings.md."""

    # `defer_build` builds a class's validator on first use, which keeps the command line's start quick.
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
        """Validate `values`, and raise a `UserError` for the first mistake. `prefix` is this section's dotted key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(_explain(error, values, prefix)) from None


def _explain(error: ValidationError, values: Mapping[str, Any], prefix: str) -> str:
    """Turn the first of pydantic's errors into a message for the user."""
    problems = error.errors()
    first = problems[0]
    key = _dotted_key(first, values, prefix)
    cause = first.get("ctx", {}).get("error")

    if isinstance(cause, UnknownKey):
        return _explain_unknown_key(cause, section_key=key)
    if first["type"] == "missing":
        return f"The setting {key} is missing. Add it."
    if cause is not None and isinstance(first["input"], Mapping):
        # A check across several keys of a section failed. Its message names the keys itself.
        return str(cause)

    # A key with a union type has one error for each member of the union.
    requirements = [_requirement(problem) for problem in problems if _dotted_key(problem, values, prefix) == key]
    distinct_requirements = dict.fromkeys(requirements)
    value = first["input"]
    message = f"{key}={str(value)[:MAX_SHOWN_CHARACTERS]} is not valid: it {', or '.join(distinct_requirements)}."
    if isinstance(value, bool):
        message += " YAML reads yes, no, on and off as true or false, unless they are in quotes."
    return message


def _explain_unknown_key(error: UnknownKey, section_key: str) -> str:
    prefix = f"{section_key}." if section_key else ""
    closest = _closest(error.key, error.known)
    hint = f"Did you mean {prefix}{closest}?" if closest else f"The keys here are {', '.join(error.known)}."
    return f"Unknown setting {prefix}{error.key}. {hint}"


def _dotted_key(problem: ErrorDetails, values: Mapping[str, Any], prefix: str) -> str:
    """Return the key that an error is about.

    Pydantic's location also names the members of a union, so this keeps only the parts that are keys of `values`.
    """
    parts = [prefix] if prefix else []
    node: Any = values
    for part in problem["loc"]:
        if isinstance(node, Mapping) and (part in node or problem["type"] == "missing"):
            parts.append(str(part))
            node = node.get(part, {})
    return ".".join(parts)


def _requirement(problem: ErrorDetails) -> str:
    """Shorten "Input should be a valid integer, unable to parse..." to "should be a valid integer"."""
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    limit = problem.get("ctx", {}).get("le", 0)
    if limit >= 1000:
        return f"should be at most {limit:,.0f}" if limit < 1e13 else f"should be at most {limit:g}"
    if problem["type"] == "int_parsing_size":
        return "is too large"
    if problem["type"] == "int_parsing":
        return "should be a valid integer, such as 500, 10k, 2.5M or 1e9"
    return message.split(", unable to")[0]


def flatten(tree: Mapping[str, Any], prefix: str = "", *, separator: str = ".") -> dict[str, Any]:
    """Turn {"a": {"b": 1}} into {"a.b": 1}. An empty mapping stays a value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}{separator}", separator=separator)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any], *, separator: str = ".") -> dict[str, Any]:
    """Turn {"a.b": 1} into {"a": {"b": 1}}. Where two keys conflict, the later one wins."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = _split_key(key, separator)
        node = tree
        for name in parents:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node = node[name]
        # A mapping is copied, because a later key may write into it.
        node[leaf] = dict(value) if isinstance(value, Mapping) else value
    return tree


def _split_key(key: str, separator: str) -> list[str]:
    if separator == "." and key.startswith(_MIXTURE_PREFIX):
        # A source's name may hold dots, as in data.mixture.wiki.en.weight.
        return ["data", "mixture", *key.removeprefix(_MIXTURE_PREFIX).rsplit(".", maxsplit=1)]
    return key.split(separator)
