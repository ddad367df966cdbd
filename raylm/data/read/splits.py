"""The splits that a folder comes with. Reading such a folder as one corpus would train on its test split.

The rules are those of Hugging Face `datasets`. The first that applies decides:

1. dataset_dict.json lists the splits of a saved `DatasetDict`.
2. The card, README.md, lists subsets, which `datasets` calls configurations, and the files of their splits.
3. Files are named data/SPLIT-00000-of-00003.parquet.
4. The names of folders, or else of files, hold a word such as "train", "dev" or "test".

Rule 4 is narrower for plain text, since a book may have any such word in its title.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from raylm.data.read import cards
from raylm.data.read.files import FoundFiles
from raylm.data.read.folder_rules import read_json
from raylm.data.read.formats import FORMAT_BY_ENDING
from raylm.data.read.inputs import File
from raylm.errors import UserError

KEYWORDS = {
    "train": ("training", "train"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("testing", "test", "evaluation", "eval"),
}
_SPLIT_OF_KEYWORD = {keyword: split for split, keywords in KEYWORDS.items() for keyword in keywords}
# A keyword stands between the ends of a name, digits and "-._ ". "split=test" is a partition of pyarrow or Spark.
_KEYWORD = re.compile(rf"(?:^|^split=|(?<=[-._ 0-9]))({'|'.join(_SPLIT_OF_KEYWORD)})(?=$|[-._ 0-9])", re.IGNORECASE)
_SHARD = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*\.[^/]+")

ByPath = dict[str, File]  # By the path below the root.


class AmbiguousSplits(UserError):
    """The folder does not say which of its files are meant for training."""


@dataclass
class Splits:
    """The files of "train", and of "validation" and "test" if the folder has those."""

    files: dict[str, list[File]]
    passed_over: dict[str, str] = field(default_factory=dict)  # For each path that is in none of them, the reason.
    rule: str | None = None  # What the splits were taken from, for a message. It is None if nothing applied.
    subset: str | None = None  # The card's subset that was read.


def find(found: FoundFiles, subset: str | None, *, by_names: bool = True) -> Splits:
    """Divide the files of one path. Without `by_names`, only a card's subset is applied."""
    root = found.root
    if root is None:
        return Splits({"train": found.files})

    def by_path(files: list[File]) -> ByPath:
        return {file.place.path.removeprefix(root.path).lstrip("/"): file for file in files}

    files = by_path(found.files)
    listed = by_path(found.listed)
    chosen = cards.choose_subset(listed[cards.FILE], subset) if cards.FILE in listed else None
    if chosen is None:
        splits = _without_card(files, listed) if by_names else Splits({"train": found.files})
    else:
        splits = _from_card(chosen, files, by_names)

    used = {file.place for split_files in splits.files.values() for file in split_files}
    reason = f"not in the subset {chosen.name}" if chosen else "in no split"
    left_out = {str(file.place): reason for file in found.files if file.place not in used}
    splits.passed_over = left_out | splits.passed_over
    return splits


def _from_card(subset: cards.Subset, files: ByPath, by_names: bool) -> Splits:
    named = subset.select(files)
    rule = f"the subset {subset.name} of the card"
    if not by_names:
        splits = Splits({"train": [file for part in named.values() for file in part.values()]})
    elif None in named:  # The card gives only the subset's folder.
        splits = _without_card(named[None], {})
    else:
        splits = _from_named({str(name): list(part.values()) for name, part in named.items()})
    splits.rule = rule
    splits.subset = subset.name
    return splits


def _without_card(files: ByPath, listed: ByPath) -> Splits:
    named: dict[str, list[File]] = defaultdict(list)
    if "dataset_dict.json" in listed:
        listing = read_json(listed["dataset_dict.json"])
        names = listing.get("splits") if isinstance(listing, dict) else None
        if not isinstance(names, list):
            place = listed["dataset_dict.json"].place
            raise UserError(f"{place} does not list the splits of a saved DatasetDict. Restore it, or remove it.")
        for path, file in files.items():
            folder = path.partition("/")[0]
            if folder in names:
                named[folder].append(file)
        if named:
            return _from_named(named, rule="dataset_dict.json")

    for path, file in files.items():
        shard = _SHARD.fullmatch(path)
        if shard:
            named[shard[1]].append(file)
    if named:
        return _from_named(named, rule="the names of the files")
    return _from_keywords(files)


def _from_named(named: dict[str, list[File]], rule: str | None = None) -> Splits:
    """Map splits with any names, such as "dev" or "test_sft", to raylm's three."""
    names_by_split: dict[str | None, list[str]] = defaultdict(list)
    for name in named:
        keywords = _splits_named_in(name)
        held_out = sorted(keywords - {"train"})
        names_by_split[held_out[0] if held_out else next(iter(keywords), None)].append(name)

    chosen = {split: [split] if split in named else names_by_split[split] for split in KEYWORDS}
    if len(chosen["train"]) > 1:
        choices = ", ".join(f"{name} (as in {named[name][0].place})" for name in chosen["train"])
        raise AmbiguousSplits(
            f"The data set has several training splits, which may overlap: {choices}. "
            "Name the files of those that you want in data.path, as globs."
        )
    chosen["train"] = chosen["train"] or names_by_split[None]
    if not chosen["train"]:  # The user points at held-out data alone, as for an evaluation.
        chosen = {"train": list(named)}

    splits = Splits({}, rule=rule)
    for split, names in chosen.items():
        if names:
            splits.files[split] = [file for name in names for file in named[name]]
    for name in named.keys() - {name for names in chosen.values() for name in names}:
        splits.passed_over |= {str(file.place): f"the split {name}" for file in named[name]}
    return splits


def _splits_named_in(name: str) -> set[str]:
    return {_SPLIT_OF_KEYWORD[keyword.lower()] for keyword in _KEYWORD.findall(name)}


def _from_keywords(files: ByPath) -> Splits:
    everything = Splits({"train": list(files.values())})
    is_text = all(file.format == "text" for file in files.values())
    are_clips = all(file.is_audio for file in files.values())  # A clip's name, such as test.wav, says nothing.
    for in_folders in (True,) if are_clips else (True, False):
        labels = {path: label for path in files if (label := _label(path, in_folders))}
        if is_text:
            labels = _labels_with_counterparts(labels)
        if any(split != "train" for split, _ in labels.values()):
            break
    else:
        return everything

    by_split: dict[str, list[File]] = defaultdict(list)
    for path, (split, _) in labels.items():
        by_split[split].append(files[path])
    others = [file for path, file in files.items() if path not in labels]
    if "train" not in by_split and not others:  # The user points at held-out data alone, as for an evaluation.
        return everything
    if is_text and any(file.ending not in FORMAT_BY_ENDING for file in others):
        return everything  # This is source code, with a train.py and a test.py.

    # Other files, such as a vocabulary or an example, are passed over unless they are most of the folder.
    labelled_bytes = sum(files[path].size for path in labels)
    labelled_formats = {files[path].format for path in labels}
    other_bytes = sum(file.size for file in others if file.format in labelled_formats)
    if "train" not in by_split or other_bytes > labelled_bytes:
        held_out = next(path for path, (split, _) in labels.items() if split != "train")
        raise AmbiguousSplits(
            f"By its name, {files[held_out].place} is held out, but {others[0].place} is named for no split. Either "
            "name the held-out files in data.validation_path or data.test_path, or name only the training files in "
            "data.path, or set data.find_splits=false to train on all of them."
        )
    ordered = {split: by_split[split] for split in KEYWORDS if split in by_split}
    return Splits(ordered, rule=f"the names of the {'folders' if in_folders else 'files'}")


def _label(path: str, in_folders: bool) -> tuple[str, str] | None:
    """The split that a path names, and the path up to that name without its keyword and digits."""
    *folders, file_name = path.split("/")
    for depth, name in enumerate(folders if in_folders else [file_name]):
        splits = _splits_named_in(name)
        if len(splits) == 1:  # A name such as "train_test_split" says nothing.
            parents = folders[:depth] if in_folders else folders
            rest = re.sub(r"[-_ 0-9]|of", "", _KEYWORD.sub("", name))
            return splits.pop(), "/".join([*parents, rest])
    return None


def _labels_with_counterparts(labels: dict[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Keep wiki.train.txt with wiki.test.txt, but not night-train.txt with the-acid-test.txt."""
    train_names = {rest for split, rest in labels.values() if split == "train"}
    held_out_names = {rest for split, rest in labels.values() if split != "train"}
    paired_names = train_names & held_out_names
    return {path: label for path, label in labels.items() if label[1] in paired_names}
