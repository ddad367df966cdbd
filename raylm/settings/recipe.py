"""From a recipe and overrides to checked settings with absolute paths."""

import glob
import json
import os
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from raylm.errors import UserError
from raylm.settings.config import BUILT_IN_CORPUS, LENGTHS, Config
from raylm.settings.families import FAMILIES
from raylm.settings.section import flatten, nest, suggestion
from raylm.storage import Place, hub, is_uri

DEFAULT = "gpt-tiny"
Recipe = str | os.PathLike[str] | Config
Override = str | Mapping[str, Any]  # "key=value", or keys (dotted or nested) with values.

# Keys that say the same thing in different ways: an override of one replaces the recipe's others.
_RIVALS = [
    [f"train.{key}" for key in LENGTHS],
    ["data.path", "data.mixture"],
    ["train.init_from", "train.resume_from"],
]


def packaged(folder: str) -> dict[str, Path]:
    """The YAML files of a folder in the package, by name."""
    return {file.stem: file for file in sorted(Path(str(resources.files("raylm")), folder).glob("*.yaml"))}


def read_mapping(name: str, built_in: Mapping[str, Path], kind: str) -> dict[str, Any]:
    """The content of a built-in file, or of the user's YAML or JSON file."""
    place = Place.of(built_in.get(name, name))
    if not place.exists() or place.is_folder():
        raise UserError(f"{name} is neither a built-in {kind} nor a file. {suggestion(name, built_in)}")
    try:
        content = place.read()
        values = json.loads(content) if place.name.lower().endswith(".json") else yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"The {kind} {place} cannot be read: {' '.join(str(error).split())}. Mend it.") from None
    if not isinstance(values, dict):
        raise UserError(f"The {kind} {place} should hold keys with values. Start from a built-in one.")
    return values


def parse(overrides: Iterable[Override]) -> dict[str, Any]:
    """Values from the command line stay text until their key's type is known, so `007` is a name where one is due."""
    parsed: dict[str, Any] = {}
    for override in overrides:
        if not isinstance(override, str):
            parsed |= {key: _plain(value) for key, value in flatten(override).items()}
            continue
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"{override!r} is not a setting. Write key=value, as in train.steps=100, after the recipe.")
        parsed[key] = None if value == "null" else value
    return parsed


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def name_of(recipe: Recipe) -> str:
    return recipe.model.family.rpartition(":")[2].lower() if isinstance(recipe, Config) else Path(recipe).stem


def load(recipe: Recipe = DEFAULT, *overrides: Override) -> Config:
    return anchored(Config.checked(nest(merged(recipe, parse(overrides)))))


def merged(recipe: Recipe, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's keys with the changes, unchecked."""
    built_in = packaged("recipes")
    if isinstance(recipe, Config):
        values = flatten(recipe.model_dump(exclude_unset=True)) | {"model.family": recipe.model.family}
    else:
        recipe = os.fspath(recipe)
        values = flatten(read_mapping(recipe, built_in, "recipe"))
    is_built_in = isinstance(recipe, str) and recipe in built_in

    def drop(prefix: str) -> None:
        for key in [key for key in values if f"{key}.".startswith(f"{prefix}.")]:
            del values[key]

    for rival in rivals_of(changes):
        drop(rival)
    family = changes.get("model.family") or values.get("model.family", "gpt")
    if family != values.get("model.family", "gpt"):  # Another family's keys mean nothing to this one.
        if is_built_in and family in FAMILIES:
            raise UserError(f"{recipe} is no recipe for model.family={family}. Start from the recipe {family}-tiny.")
        drop("model")
    if is_built_in and (changes.get("train.init_from") or changes.get("train.resume_from")):
        drop("model")  # Those weights bring their own architecture.
    return values | {"model.family": family} | dict(changes)


def rivals_of(changes: Mapping[str, Any]) -> list[str]:
    """The keys that these changes replace without naming them."""
    replaced = []
    for rivals in _RIVALS:
        changed = [it for it in rivals if any(f"{k}.".startswith(f"{it}.") and v for k, v in changes.items())]
        replaced += [it for it in rivals if changed and it not in changed]
    return replaced


def anchored(config: Config) -> Config:
    """With absolute paths, since workers and later commands have other current folders."""
    values = config.model_dump(exclude_unset=True)
    data, train = values.get("data", {}), values.get("train", {})
    for source in [data, *data.get("mixture", {}).values()]:
        for key in ("path", "validation_path", "test_path"):
            if paths := source.get(key):
                source[key] = _corpus(paths) if isinstance(paths, str) else [*map(_corpus, paths)]
    places = [(data, "cache_dir"), (train, "resume_from"), (values.get("run", {}), "dir")]
    if config.data.tokenizer not in ("bpe", "char", "byte", "none") and not hub.is_hub_name(config.data.tokenizer):
        places.append((data, "tokenizer"))
    if not hub.is_hub_name(config.train.init_from or ""):
        places.append((train, "init_from"))
    for section, key in places:
        if section.get(key):
            section[key] = str(Place.of(section[key]))
    file, _, name = config.model.family.rpartition(":")
    family = f"{Place.of(file)}:{name}" if file.endswith(".py") else config.model.family
    return Config.checked(values | {"model": values.get("model", {}) | {"family": family}})


def _corpus(path: str) -> str:
    if path == BUILT_IN_CORPUS or is_uri(path):
        return path
    place = Place.of(path)
    is_relative_glob = glob.has_magic(path) and not place.exists() and not path.startswith(("/", "~"))
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), path)) if is_relative_glob else str(place)


def describe(file: Path) -> str:
    """A built-in file's first comment line."""
    return file.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
