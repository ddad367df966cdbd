"""Turns a recipe and overrides into a validated `Config` with absolute paths. Start at `load`.

A recipe is a built-in name, a YAML or JSON file, or a `Config`. Until they are validated, settings are held as flat
dicts with dotted keys, such as {"train.steps": 100}.
"""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from raylm.errors import UserError
from raylm.settings import parsing, user_code
from raylm.settings.config import BUILT_IN_CORPUS, LENGTHS, Config
from raylm.settings.families import CODE_KEYS, DEFAULT_FAMILY, FAMILIES
from raylm.settings.section import flatten, nest, suggestion
from raylm.storage import Place, hub, is_uri

DEFAULT = "gpt-tiny"
Recipe = str | os.PathLike[str] | Config
Override = str | Mapping[str, Any]  # Either "key=value", or a mapping with dotted or nested keys.

_BUILT_IN_TOKENIZERS = ("bpe", "char", "byte", "none")
_TASK_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|jsonlines|ya?ml|gz|gzip|zstd?|bz2|xz)$", re.IGNORECASE)

# The keys in each group are mutually exclusive, so an override of one removes the others from the recipe.
_EXCLUSIVE_KEYS = [
    [f"train.{key}" for key in LENGTHS],
    ["data.path", "data.mixture"],
    ["train.init_from", "train.resume_from"],
]


def load(recipe: Recipe = DEFAULT, *overrides: Override, as_first_release: bool = False) -> Config:
    """Apply the overrides to the recipe, validate the result, and make its paths absolute."""
    changes = parse(overrides)
    config = Config.checked(nest(merged(recipe, changes, as_first_release)))
    refuse_replaced(config, changes)
    return with_absolute_paths(config)


def refuse_replaced(config: Config, changes: Mapping[str, Any]) -> None:
    """Refuse an override for a layer that a user's part replaces. A recipe may hold such a key for the stock model."""
    for key, part in config.model.replaced_keys().items():
        if f"model.{key}" in changes:
            raise UserError(f"model.{key} has no effect, because model.{part} replaces that layer. Leave it out.")


def is_override(argument: Recipe | Override) -> bool:
    """Tell an override from a recipe. A recipe file may have a name that looks like a setting, such as lr=0.1.yaml."""
    if isinstance(argument, str):
        return bool(re.match(r"[\w.]+=", argument)) and not os.path.isfile(argument)
    return isinstance(argument, Mapping)


def name_of(recipe: Recipe) -> str:
    """Return a short name for a run folder: the recipe file's stem, or the name of a `Config`'s family."""
    if isinstance(recipe, Config):
        return recipe.model.family.rpartition(":")[2].lower()
    return Path(recipe).stem


def packaged(folder: str) -> dict[str, Path]:
    """Return the YAML files in a folder of the installed package, by name."""
    files = Path(str(resources.files("raylm")), folder).glob("*.yaml")
    return {file.stem: file for file in sorted(files)}


def describe(file: Path) -> str:
    """Return a built-in file's description, which is the comment on its first line."""
    first_line = file.read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("# ")


def read_mapping(name: str, built_in: Mapping[str, Path], kind: str, as_first_release: bool = False) -> dict[str, Any]:
    """Read a built-in file by name, or the user's YAML or JSON file. `kind` is what error messages call it."""
    place = Place.of(built_in.get(name, name))
    if not place.exists() or place.is_folder():
        raise UserError(f"{name} is neither a built-in {kind} nor a file. {suggestion(name, built_in)}")
    is_json = place.name.lower().endswith(".json")
    try:
        content = place.read_range(0, parsing.MAX_BYTES + 1)
        values = parsing.parse_file(content, is_json, as_first_release)
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).split())  # YAML's errors span several lines.
        raise UserError(f"The {kind} {place} cannot be read: {reason}. Correct the file.") from None
    if not isinstance(values, dict):
        raise UserError(f"The {kind} {place} should hold keys with values. Start from a built-in one.")
    return values


def parse(overrides: Iterable[Override], quietly: bool = False) -> dict[str, Any]:
    """Collect the overrides into one flat dict.

    A value from the command line stays text until its key's type is known, so `wandb.name=007` does not become 7.
    """
    parsed: dict[str, Any] = {}
    typed = []  # A program may override on purpose, but a person who types a key twice has overlooked one.
    for override in overrides:
        if isinstance(override, str):
            key, equals_sign, text = override.partition("=")
            if not equals_sign or not key:
                raise UserError(
                    f"{override!r} is not a setting. Write key=value, as in train.steps=100, after the recipe."
                )
            parsed[key] = None if text == "null" else text
            typed.append((key, text))
        else:
            _check_size(override)
            for key, value in flatten(override).items():
                parsed[key] = _to_yaml_types(value)
    for key in (f"model.{name}" for name in CODE_KEYS):
        if key in parsed:
            parsed[key] = user_code.as_text(parsed[key])
    if not quietly:
        parsing.merge_pairs(typed)  # It warns of those.
    _check_size(nest(parsed))
    return parsed


def _check_size(values: Mapping[str, Any]) -> None:
    try:
        parsing.check_size(values)
    except parsing.TooLarge as error:
        raise UserError(f"The set of settings cannot be read: {error}.") from None


def _to_yaml_types(value: Any) -> Any:
    """Turn tuples into lists and path objects into strings, as a recipe file would hold them."""
    if isinstance(value, list | tuple):
        return [_to_yaml_types(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def merged(recipe: Recipe, changes: Mapping[str, Any], as_first_release: bool = False) -> dict[str, Any]:
    """Return the recipe's settings with the changes applied, as a flat dict that is not yet validated."""
    if isinstance(recipe, Config):
        is_built_in = False
        values = flatten(recipe.model_dump(exclude_unset=True))
        values["model.family"] = recipe.model.family
    else:
        built_in = packaged("recipes")
        recipe = os.fspath(recipe)
        is_built_in = recipe in built_in
        sections = read_mapping(recipe, built_in, "recipe", as_first_release).items()
        # A file may give one key both in its section and with dots.
        values = parsing.merge_pairs(pair for key, value in sections for pair in flatten({key: value}).items())
        _check_size(nest(values))

    for key in keys_replaced_by(changes):
        values = _without(values, key)

    recipe_family = values.get("model.family", DEFAULT_FAMILY)
    family = changes.get("model.family") or recipe_family
    extends = _extended_family(family, changes if family != recipe_family else values | dict(changes))
    if extends and as_first_release:
        # That release gave a subclass free keys, like any other class of a user. It worked if all keys were given.
        extends = None
        changes = {"model.rows": "windows", **changes}
    if family != recipe_family:
        if is_built_in and family in FAMILIES:
            raise UserError(f"{recipe} is not a recipe for model.family={family}. Start from the recipe {family}-tiny.")
        # One family's keys mean nothing to another, unless it is a subclass.
        if extends is None or extends != (_extended_family(recipe_family, values) or recipe_family):
            values = _without(values, "model")

    starts_from_weights = changes.get("train.init_from") or changes.get("train.resume_from")
    if is_built_in and starts_from_weights:
        # The weights bring their own architecture.
        values = _without(values, "model")

    if extends:
        values["model.extends"] = extends
    return values | {"model.family": family} | dict(changes)


def _extended_family(family: str, values: Mapping[str, Any]) -> str | None:
    """Return the built-in family that a user's class extends. Only a family with free keys has `model.rows`."""
    if "model.extends" in values or "model.rows" in values:
        return values.get("model.extends")
    return user_code.extended_family(family)


def keys_replaced_by(changes: Mapping[str, Any]) -> list[str]:
    """Return the keys that the changes exclude, such as `train.steps` if they set `train.tokens`."""
    given = [key for key, value in changes.items() if value]
    replaced = []
    for group in _EXCLUSIVE_KEYS:
        changed = [member for member in group if any(_is_within(key, member) for key in given)]
        if changed:
            replaced += [member for member in group if member not in changed]
    return replaced


def _is_within(key: str, parent: str) -> bool:
    """Return whether the dotted key is `parent` itself or is nested under it."""
    return key == parent or key.startswith(f"{parent}.")


def _without(values: Mapping[str, Any], parent: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not _is_within(key, parent)}


def with_absolute_paths(config: Config) -> Config:
    """Make every path absolute, because workers and later commands run in other working directories."""
    # Leaving out the unset keys lets later code tell what the user chose from what is a default.
    values = config.model_dump(exclude_unset=True)
    data = values.get("data", {})
    train = values.get("train", {})

    for source in [data, *data.get("mixture", {}).values()]:
        for key in ("path", "validation_path", "test_path"):
            paths = source.get(key)
            if isinstance(paths, str):
                source[key] = _absolute_corpus_path(paths)
            elif paths:
                source[key] = [_absolute_corpus_path(path) for path in paths]

    _make_absolute(data, "cache_dir")
    if config.data.chat_template not in ("tokenizer", "builtin"):
        _make_absolute(data, "chat_template")
    if config.data.codec and _is_codec_folder(config.data.codec):
        _make_absolute(data, "codec")
    _make_absolute(train, "resume_from")
    _make_absolute(values.get("run", {}), "dir")
    if config.data.tokenizer not in _BUILT_IN_TOKENIZERS and not hub.is_hub_name(config.data.tokenizer):
        _make_absolute(data, "tokenizer")
    if config.train.init_from and not hub.is_hub_name(config.train.init_from):
        _make_absolute(train, "init_from")

    if config.eval.tasks:
        values["eval"]["tasks"] = [str(Place.of(task)) if is_task_path(task) else task for task in config.eval.tasks]

    model = values["model"] = values.get("model", {}) | {"family": config.model.family}
    model |= {key: user_code.absolute(reference) for key, reference in config.model.code_references().items()}
    extends = _extended_family(config.model.family, flatten({"model": model}))
    if extends:
        model["extends"] = extends
    return Config.checked(values)


def is_task_path(task: str) -> bool:
    """Tell a file in `eval.tasks` from the name of one of lm-eval's tasks."""
    return "/" in task or bool(_TASK_FILE_ENDING.search(task)) or os.path.isfile(task)


def _is_codec_folder(codec: str) -> bool:
    name = re.sub(r":\w+$", "", codec)  # A mode or a number of codebooks may follow.
    return name.lower() not in ("codec2", "none") and not hub.is_hub_name(name)


def _make_absolute(section: dict[str, Any], key: str) -> None:
    if section.get(key):
        section[key] = str(Place.of(section[key]))


def _absolute_corpus_path(path: str) -> str:
    if path == BUILT_IN_CORPUS or is_uri(path):
        return path
    place = Place.of(path)
    is_relative_glob = glob.has_magic(path) and not place.exists() and not path.startswith(("/", "~"))
    if is_relative_glob:
        # The working directory's own name may contain characters such as "[", which must not act as wildcards.
        return os.path.normpath(os.path.join(glob.escape(os.getcwd()), path))
    return str(place)
