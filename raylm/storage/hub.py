"""Files from the Hugging Face hub."""

import re
from pathlib import Path

from raylm.errors import UserError
from raylm.storage import Place


def is_hub_name(text: str) -> bool:
    """Whether this can only be meant as `name` or `owner/name`, with an optional `@revision`."""
    shaped = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", text) and not text.endswith((".json", ".pth"))
    return bool(shaped) and not Place.of(text.split("/")[0]).exists()


def download(name: str, *patterns: str) -> tuple[Path, str]:
    """A local folder with the matching files, and the commit that they come from."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, _, revision = name.partition("@")
    disable_progress_bars()
    try:
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))
    except Exception as error:  # The client raises its own errors and those of two HTTP libraries.
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(
            f"{name} is not a path here, and the Hugging Face hub did not give it ({reason}). "
            "Check the spelling and the connection, or download it and give its path."
        ) from None
    return folder, folder.name
