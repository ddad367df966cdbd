"""Which files in a folder belong to the corpus, and which only lie beside it.

A folder that `datasets`, pyarrow or Spark wrote gives the files that those tools would read.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raylm.data.read.archives import Members, is_archive
from raylm.data.read.decoding import byte_blocks
from raylm.data.read.formats import FORMAT_BY_ENDING, FORMATS_WITH_FIELDS, TOKEN_FORMATS
from raylm.data.read.inputs import AUDIO_ADVICE, File
from raylm.errors import UserError
from raylm.storage import Place

# A file that the user names is read as text if its ending is unknown. These endings are known not to be text.
BINARY_ENDINGS = {".7z", ".rar", ".lz4", ".pdf", ".doc", ".docx", ".epub", ".xls", ".xlsx", ".npz", ".pkl"}
TORCH_FILE_STARTS = (b"PK\x03\x04", b"\x80")  # `torch.save` writes a zip archive, or in its old format a pickle.

# What Hugging Face `datasets` saves beside the data. The prefixes count only in a folder with a dataset_info.json.
HF_METADATA_NAMES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
HF_METADATA_PREFIXES = ("state.json", "cache-")

README_NAMES = ("readme", "license", "licence")
AUDIO_REASON = f"audio; {AUDIO_ADVICE}"


@dataclass(frozen=True)
class Search:
    """How to look for a corpus's files."""

    key: str  # The setting that holds the path, for messages.
    cache: Place  # Files in this folder are passed over.
    format: str | None = None  # `data.format`.
    takes_only_ids: bool = False  # Whether `data.tokenizer` is `none`.
    takes_audio: bool = False  # Whether `data.codec` is set.
    members: Mapping[Place, Members] = field(default_factory=dict)  # An archive that is not in here counts as a file.
    as_first_release: bool = False


class FolderRules:
    """What the files below one root say about each other."""

    def __init__(self, files: list[File], root: Place, search: Search) -> None:
        self.root = root
        self.search = search
        job_folders = _folders_holding(files, "run.json", "sweep.json", "comparison.json")
        own_folders = [folder for folder in job_folders if _is_own_output(root.at(folder))]
        self.output_folders = (f"{search.cache.path}/", *own_folders)
        self.hf_folders = _folders_holding(files, "dataset_info.json")
        if not search.as_first_release:
            # raylm's own output says nothing about the corpus. If it did, the same command would not resume its run.
            files = [file for file in files if not file.place.path.startswith(self.output_folders)]
        visible = files if search.as_first_release else [file for file in files if not self._is_hidden(file)]
        self.has_records = search.format not in (None, "text") or any(file.format != "text" for file in visible)
        if search.as_first_release:
            return

        self.has_other_data = any(
            file.ending in FORMAT_BY_ENDING and file.format not in TOKEN_FORMATS and not is_readme(file)
            for file in visible
        )
        self.is_table_folder = any(
            file.format in ("parquet", "arrow") or file.place.name == "_SUCCESS" or file.place.name.startswith("part-")
            for file in visible
        )
        self.saved_shards = _saved_shards(files, self.hf_folders)
        self.loose_files = {(file.place.name, file.size) for file in visible if not file.unpacked}
        for file in files:
            if "_delta_log" in self._names_below_root(file):
                raise UserError(
                    f"{search.key}: {root} holds a Delta table, whose folder keeps the files of deleted rows too. "
                    "Export the table to Parquet."
                )

    def _names_below_root(self, file: File) -> list[str]:
        return file.place.path.removeprefix(self.root.path).split("/")

    def _is_hidden(self, file: File) -> bool:
        return any(name.startswith(".") or name == "__MACOSX" for name in self._names_below_root(file))

    def reason_to_pass_over(self, file: File, is_asked_for: bool) -> str | None:
        """`is_asked_for` says that a glob names the file's ending."""
        path = file.place.path
        name = file.place.name
        if self._is_hidden(file):
            return "hidden"
        if path.startswith(self.output_folders):
            return "raylm's own output"
        if name in HF_METADATA_NAMES or (path.startswith(self.hf_folders) and name.startswith(HF_METADATA_PREFIXES)):
            return "describes the data set"
        # Among text files a README is one more document, but beside JSON or Parquet files it is not.
        if self.has_records and file.format == "text" and is_readme(file):
            return "describes the data set"
        if self.search.as_first_release:
            is_known = file.ending in FORMAT_BY_ENDING and FORMAT_BY_ENDING[file.ending] not in TOKEN_FORMATS
            return None if is_known or is_asked_for else "unknown ending"
        return self._reason_from_tools(file) or (None if is_asked_for else self._reason_from_ending(file))

    def _reason_from_tools(self, file: File) -> str | None:
        """Why the tool that wrote the folder would not read this file."""
        names = self._names_below_root(file)
        # pyarrow and Spark keep unfinished and bookkeeping files under such names. "_a=1" is a partition, though.
        if self.is_table_folder and any(name.startswith("_") and "=" not in name for name in names):
            return "hidden"
        if file.format in FORMATS_WITH_FIELDS and any(name.startswith("__") for name in names[:-1]):
            return "hidden"
        if file.place.name == "config.json":
            return "describes the data set"
        saved = self.saved_shards.get(file.place.parent)
        if saved is not None and file.place.name not in saved:
            return "not among the files that `datasets` saved"
        if file.unpacked and (file.place.name, file.size) in self.loose_files:
            return "also lies outside its archive"
        return None

    def _reason_from_ending(self, file: File) -> str | None:
        if is_archive(file):
            return "an archive inside an archive" if file.unpacked else None
        if file.is_audio:
            return None if self.search.takes_audio else AUDIO_REASON
        if self.search.format:
            return "not text" if is_binary(file) else None
        if file.format in TOKEN_FORMATS and self.has_other_data and not self.search.takes_only_ids:
            return "not text"
        return None if file.ending in FORMAT_BY_ENDING else "unknown ending"


def is_binary(file: File) -> bool:
    if file.ending == ".pt":  # Parallel corpora give this ending to their Portuguese text.
        return b"".join(byte_blocks(file, 0, end=4)).startswith(TORCH_FILE_STARTS)
    return file.ending in BINARY_ENDINGS


def is_readme(file: File) -> bool:
    return file.place.name.lower().partition(".")[0] in README_NAMES


def _saved_shards(files: list[File], hf_folders: tuple[str, ...]) -> dict[Place, set[str]]:
    """The names of the shards in each folder that `datasets` saved. An earlier save may have left others there."""
    states = [file for file in files if file.place.name == "state.json" and f"{file.place.parent.path}/" in hf_folders]
    shards = {}
    for file in states:
        state = read_json(file)
        if isinstance(state, dict) and "_data_files" in state:
            names = {entry["filename"] for entry in state["_data_files"]}
            missing = names - {other.place.name for other in files if other.place.parent == file.place.parent}
            if missing:
                raise UserError(f"The saved data set {file.place.parent} lacks {min(missing)}. Copy the whole folder.")
            shards[file.place.parent] = names
    return shards


def _folders_holding(files: list[File], *names: str) -> tuple[str, ...]:
    """The folders that hold a file with one of these names. Each ends in a slash, for `str.startswith`."""
    return tuple(f"{file.place.parent.path}/" for file in files if file.place.name in names)


def _is_own_output(folder: Place) -> bool:
    """A corpus may have a run.json of its own, so a second file must confirm that raylm wrote this folder."""
    return any((folder / name).exists() for name in ("attempt.json", "config.yaml", "trials.csv"))


def read_json(file: File) -> Any:
    """The value in a small file that describes a data set."""
    try:
        return json.loads(b"".join(byte_blocks(file)))
    except ValueError as error:
        raise UserError(f"{file.place} is damaged: {error}. Restore it from a copy.") from None
