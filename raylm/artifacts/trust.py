"""Whether to run the code, or read the files, that a model folder names. The folder may come from anyone.

Nothing in a folder can prove whose it is. So when this user starts a run, raylm notes its family and its corpus in the
user's home folder, each as an empty file that is named by a hash. Those are trusted later. For all else, the variable
RAYLM_TRUST decides:

    ask      the default: name it, and on a terminal ask first. Without a terminal, run code, but read no file.
    never    refuse
    always   name it, and go on
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from raylm.artifacts.model_folder import PROVENANCE, ModelFolder, source_file
from raylm.errors import UserError
from raylm.settings.config import BUILT_IN_CORPUS, Config, DataSettings
from raylm.storage import digest
from raylm.terminal import alert, warn

VARIABLE = "RAYLM_TRUST"
POLICIES = ("ask", "never", "always")


def note_training(config: Config, sources: dict[str, str]) -> None:
    """Note that this user trains with these settings, and with this code of their own; see `Blueprint.sources`."""
    for path in _corpus_paths(config.data):
        _note("corpus", path)
    for key, reference in config.model.code_references().items():
        # The path counts too, because the code may import the files beside that path.
        _note("family", reference, sources[key])


def confirm_code(folder: ModelFolder) -> None:
    """Raise unless the folder's model may be built. That runs its `family.py`, `mixer.py` or `mlp.py`, if any."""
    for key in folder.blueprint.sources:
        confirm_file(folder, key)


def confirm_file(folder: ModelFolder, key: str) -> None:
    """Raise unless the folder's code for the setting `model.KEY` may be run."""
    code = (folder.blueprint.settings.code_references()[key], folder.blueprint.sources[key])
    if _is_noted("family", *code):
        return

    file = folder.place / source_file(key)
    notice = f"Loading this model runs the Python code in {file}, which you did not train here."
    policy = _policy()
    if policy == "never":
        raise UserError(f"{notice} {VARIABLE}=never forbids that. If you trust the file, set {VARIABLE}=always.")
    if _is_noted("approved family", *code):
        return
    warn(notice)
    if policy == "ask" and _has_terminal():
        if not _agrees("Run it?"):
            raise UserError(f"{file} was not run. Read it, and load the model again if you trust it.")
        _note("approved family", *code)


def confirm_corpus(folder: ModelFolder, data: DataSettings) -> None:
    """Raise unless the corpus may be read. `data` are the settings that the folder's provenance gives."""
    unknown = [path for path in _corpus_paths(data) if not _is_noted("corpus", path)]
    if not unknown:
        return

    notice = f"{folder.place / PROVENANCE} names {', '.join(unknown)} as its corpus, which you did not train on here."
    policy = _policy()
    if policy == "always":
        warn(notice)
    elif policy == "never" or not _has_terminal() or not _agrees(f"{notice} Read it?"):
        raise UserError(
            f"{notice} It was not read. Name a corpus in data.path, or set {VARIABLE}=always to score its own splits."
        )


def _corpus_paths(data: DataSettings) -> Iterator[str]:
    values = data.model_dump()
    for source in [values, *values["mixture"].values()]:
        for key in ("path", "validation_path", "test_path"):
            paths: Iterable[str] = [source[key]] if isinstance(source.get(key), str) else source.get(key) or []
            yield from (path for path in paths if path != BUILT_IN_CORPUS)


def _policy() -> str:
    policy = os.environ.get(VARIABLE, "").lower() or "ask"
    if policy not in POLICIES:
        raise UserError(f"{VARIABLE}={policy} is not valid. Choose from {', '.join(POLICIES)}.")
    return policy


def _has_terminal() -> bool:
    """Whether someone can see a question and answer it."""
    return all(stream is not None and not stream.closed and stream.isatty() for stream in (sys.stdin, sys.stderr))


def _agrees(question: str) -> bool:
    alert(f"{question} [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _note_file(subject: tuple[Any, ...]) -> Path:
    state_folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_folder, "raylm", "trusted", digest(subject))


def _is_noted(*subject: Any) -> bool:
    return os.path.exists(_note_file(subject))


def _note(*subject: Any) -> None:
    file = _note_file(subject)
    with suppress(OSError):  # A home folder that cannot be written must not stop a run.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
