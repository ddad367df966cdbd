"""Checking the reading options against the files that were found, and the splits against each other.

A setting that would make raylm misread the corpus is refused. One that merely changes nothing gets a warning, because a
recipe may hold it for another corpus.
"""

import difflib
import os
import re
from collections import defaultdict

from raylm.data.build.corpus import Corpus
from raylm.data.dataset import HELD_OUT_SPLITS
from raylm.data.read import files
from raylm.data.read.formats import (
    COLUMNAR_FORMATS,
    FORMAT_BY_ENDING,
    FORMATS_WITH_FIELDS,
    TABLE_FORMATS,
    TOKEN_FORMATS,
    schema_of,
)
from raylm.data.read.inputs import AUDIO_ADVICE, DEFAULT_FIELD, File
from raylm.errors import UserError
from raylm.settings.config import DataSettings
from raylm.terminal import plural

_FORMATS_OF_OPTION = {
    "field": FORMATS_WITH_FIELDS,
    "separator": ("text",),
    "encoding": ("text", "jsonl", "json", *TABLE_FORMATS),
    "delimiter": TABLE_FORMATS,
    "quoting": TABLE_FORMATS,
    "header": TABLE_FORMATS,
}
_OPTIONS_THAT_MAY_BE_IDLE = ("field", "separator", "encoding")

# What people type when they mean one of the two named separators, in lower case and with letters only.
_SEPARATOR_OF_WORD = {
    "line": "line",
    "newline": "line",
    "linebreak": "line",
    "blank": "blank-line",
    "blankline": "blank-line",
    "emptyline": "blank-line",
    "doublenewline": "blank-line",
    "paragraph": "blank-line",
}
_MIN_SIMILARITY = 0.75  # "lien" has this similarity to "line".
_TYPED_LINE_END = re.compile(r"\\[nr](?![a-zA-Z])")  # It does not match LaTeX's \newpage.


def check_separators(settings: DataSettings) -> None:
    """Refuse a near miss of `line` or `blank-line`. Taken as a marker, "lines" would cut "Airlines" in two."""
    for source in settings.sources().values():
        separator = source.separator
        if separator is None or separator in _SEPARATOR_OF_WORD.values():
            continue
        if _TYPED_LINE_END.search(separator):
            raise UserError(
                f"data.separator={separator} holds a backslash and a letter, not a line end. Use line or blank-line, "
                "or give the marker alone: the line ends around it are removed with it."
            )
        if re.fullmatch(r"[A-Za-z][A-Za-z_ -]*", separator):
            word = re.sub("[^a-z]", "", separator.lower())
            for close in difflib.get_close_matches(word, _SEPARATOR_OF_WORD, n=1, cutoff=_MIN_SIMILARITY):
                raise UserError(
                    f"data.separator={separator} would cut the text wherever those letters occur. "
                    f"Did you mean data.separator={_SEPARATOR_OF_WORD[close]}?"
                )


def warnings(corpus: Corpus) -> list[str]:
    """The warnings about a corpus whose archives are unpacked. This raises for what is refused."""
    _check_subsets(corpus)
    return [*_idle_options(corpus), *_leaks(corpus), *_likely_copies(corpus), *_about_speech(corpus)]


def _sources_by_key(settings: DataSettings, option: str) -> dict[str, list[str]]:
    """For each setting that gives this option a value, the names of the sources that take it from there."""
    by_key = defaultdict(list)
    for name, source in settings.sources().items():
        if getattr(source, option) not in (None, DEFAULT_FIELD if option == "field" else None):
            is_own = name and getattr(settings.mixture[name], option) is not None
            by_key[f"data.mixture.{name}.{option}" if is_own else f"data.{option}"].append(name)
    return by_key


def _check_subsets(corpus: Corpus) -> None:
    for key, sources in _sources_by_key(corpus.settings, "subset").items():
        if corpus.sources_with_subsets.isdisjoint(sources):
            raise UserError(f"{key} applies to nothing: no README.md at the top of the corpus defines subsets.")


def _idle_options(corpus: Corpus) -> list[str]:
    found = []
    for option, formats in _FORMATS_OF_OPTION.items():
        for key, sources in _sources_by_key(corpus.settings, option).items():
            covered = [file for source in sources for file in corpus.files_of(source)]
            if any(file.format in formats for file in covered):
                continue
            if option == "field" and all(file.format in TOKEN_FORMATS for file in covered):
                continue  # The recipes for token ids name a field, and no one would take it to apply here.
            file = covered[0]
            message = (
                f"{key} applies to no file: it is for {', '.join(formats)}, and {file.place} is read as {file.format}. "
                "Leave it out, or name the files' format in data.format."
            )
            is_format_unknown = file.ending not in FORMAT_BY_ENDING and not corpus.settings.sources()[sources[0]].format
            if option not in _OPTIONS_THAT_MAY_BE_IDLE or (option == "field" and is_format_unknown):
                raise UserError(message)
            found.append(message)
    return found


def _leaks(corpus: Corpus) -> list[str]:
    trained = {files.identity(file) for by_split in corpus.files.values() for file in by_split["train"]}
    found = []
    for split in HELD_OUT_SPLITS:
        held_out = [file for by_split in corpus.files.values() for file in by_split.get(split, [])]
        leaked = [file for file in held_out if files.identity(file) in trained]
        if leaked:
            found.append(
                f"The {split} split is also trained on ({plural(len(leaked), 'file')}, such as {leaked[0].place}), "
                "so its loss says nothing about unseen text."
            )
    return found


def _about_speech(corpus: Corpus) -> list[str]:
    settings = corpus.settings
    if settings.codec:
        if settings.tokenizer in ("bpe", "none"):
            return []
        return [f"data.tokenizer={settings.tokenizer} has no effect, since data.codec takes its place."]

    first_table = next((file for file in corpus.all_files if file.format in COLUMNAR_FORMATS), None)
    if settings.is_text and first_table and "audio" in schema_of(first_table).names:
        return [f"The column audio of {first_table.place} is not read, since this run is on text ({AUDIO_ADVICE})."]
    return []


def _likely_copies(corpus: Corpus) -> list[str]:
    """Files such as a.csv and a.parquet, or a.jsonl and a.jsonl.gz, usually hold the same documents."""
    by_stem: dict[str, File] = {}
    for file in corpus.all_files:
        if file.ending not in FORMAT_BY_ENDING:
            continue
        stem = os.path.splitext(file.place.path)[0] if file.compression else file.place.path
        first = by_stem.setdefault(os.path.splitext(stem)[0], file)
        if first.place != file.place:
            return [
                f"Both {first.place} and {file.place.name} are read. If one is a copy of the other, name only one kind "
                "in data.path, by a glob."
            ]
    return []
