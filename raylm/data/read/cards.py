"""The subsets that a data set's card defines. They may overlap, so only one of them is read.

The card is a README.md that starts with YAML, in which Hugging Face `datasets` calls the subsets `configs`:

    configs:
    - config_name: default
      data_files:
      - {split: train, path: data/*/*}
"""

import posixpath
import re
from dataclasses import dataclass
from typing import Any

import yaml

from raylm.data.read import listing
from raylm.data.read.decoding import byte_blocks
from raylm.data.read.inputs import File
from raylm.errors import UserError
from raylm.settings.section import suggestion

FILE = "README.md"
MAX_SUBSETS_SHOWN = 30
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)


@dataclass(frozen=True)
class Subset:
    name: str
    card: File
    folder: str
    patterns: dict[str, list[str]] | None  # By split. It is None if the card leaves the splits to the files' names.

    def select(self, files: dict[str, File]) -> dict[str | None, dict[str, File]]:
        """The files of each split, by their paths below the subset's folder. `files` has paths below the card's."""
        prefix = f"{self.folder}/" if self.folder else ""
        inside = {path.removeprefix(prefix): file for path, file in files.items() if path.startswith(prefix)}
        if self.patterns is None:
            selected: dict[str | None, dict[str, File]] = {None: inside}
        else:
            selected = {split: _matching(patterns, inside) for split, patterns in self.patterns.items()}
        # A copy may lack a split, as when only the training files were downloaded.
        selected = {split: part for split, part in selected.items() if part}
        if not selected:
            raise UserError(
                f"{self.card.place} defines the subset {self.name}, but none of its files is there. "
                "Choose another with data.subset, or name the files' folder in data.path."
            )
        return selected


def _matching(patterns: list[str], files: dict[str, File]) -> dict[str, File]:
    regexes = [listing.glob_regex(posixpath.normpath(pattern)) for pattern in patterns]
    return {path: file for regex in regexes for path, file in files.items() if regex.match(path)}


def choose_subset(card: File, name: str | None) -> Subset | None:
    """The subset of this name, or else the default one. It is None if the card defines none."""
    configs = _configs(card)
    if not configs:
        return None
    if name is None:
        defaults = [key for key, config in configs.items() if key == "default" or config.get("default")]
        if len(configs) > 1 and not defaults:
            shown = ", ".join(list(configs)[:MAX_SUBSETS_SHOWN])
            raise UserError(
                f"{card.place} defines {len(configs)} subsets and no default. Choose one with data.subset: {shown}."
            )
        name = (defaults or list(configs))[0]
    if name not in configs:
        raise UserError(f"data.subset={name} is not a subset in {card.place}. {suggestion(name, configs)}")

    config = configs[name]
    folder = posixpath.normpath(str(config.get("data_dir") or ".")).removeprefix(".")
    try:
        return Subset(name, card, folder, _patterns(config.get("data_files")))
    except (KeyError, TypeError):
        raise UserError(f"{card.place}: the data_files of {name} should be globs, or splits with paths.") from None


def _configs(card: File) -> dict[str, dict[str, Any]]:
    front_matter = _FRONT_MATTER.match(b"".join(byte_blocks(card)).decode("utf-8-sig", errors="replace"))
    if not front_matter or "configs" not in front_matter[1]:
        return {}
    try:
        values = yaml.safe_load(front_matter[1])
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"The YAML at the start of {card.place} cannot be read: {reason}. Mend it.") from None
    configs = values.get("configs") if isinstance(values, dict) else None
    if not isinstance(configs, list):
        return {}
    return {str(config.get("config_name")): config for config in configs if isinstance(config, dict)}


def _patterns(data_files: Any) -> dict[str, list[str]] | None:
    if not data_files:
        return None
    entries = _as_list(data_files)
    if all(isinstance(entry, str) for entry in entries):
        return {"train": entries}
    return {str(entry["split"]): [str(path) for path in _as_list(entry["path"])] for entry in entries}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
