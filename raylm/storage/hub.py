"""Downloads from the Hugging Face hub."""

import re
from pathlib import Path

from raylm.errors import UserError
from raylm.storage.place import Place

# `name` or `owner/name`, with an optional `@revision`.
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")


def is_hub_name(text: str) -> bool:
    """Return whether the text names a hub repository. If it could also be a local path, the path wins."""
    if not _HUB_NAME.fullmatch(text) or text.endswith((".json", ".pth")):
        return False
    first_part = text.split("/")[0]
    return not Place.of(first_part).exists()


def at_commit(name: str, commit: str) -> str:
    """Return the name under which further files come from the same commit, even if its branch moves on."""
    return f"{name.partition('@')[0]}@{commit}"


def download(name: str, *patterns: str) -> tuple[Path, str]:
    """Download the files that match the glob patterns. Return their local folder and the commit that they are from."""
    # The client is imported late, to keep the command line's start quick.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, _, revision = name.partition("@")
    disable_progress_bars()
    try:
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))
    except Exception as error:  # The client raises its own errors and those of two HTTP libraries.
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(
            f"{name} is not a local path, and it could not be downloaded from the Hugging Face hub ({reason}). "
            "Check the spelling and the connection, or download it and give its path."
        ) from None
    commit = folder.name  # The hub's cache names each snapshot after its commit.
    return folder, commit
