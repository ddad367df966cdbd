"""Reads the file of `raylm generate --prompts`: a prompt on each line, or JSON Lines with the field "prompt"."""

from raylm.data.read import listing
from raylm.data.read.formats.json_lines import DECODER
from raylm.data.read.lines import numbered_lines
from raylm.errors import UserError
from raylm.storage import Place


def read_prompts(place: Place) -> list[str]:
    """Blank lines are left out. All other white space is part of its prompt."""
    if place.is_folder() or not place.exists():
        raise UserError(f"--prompts: {place} is not a file. Check the path.")
    file = listing.stat(place)
    is_json = file.format in ("jsonl", "json")
    if not is_json and file.format != "text":
        raise UserError(f"--prompts: {place} is read as {file.format}. Give a text file or a JSON Lines file.")

    prompts = [_prompt_in_record(text, place, line) if is_json else text for line, text in numbered_lines(file)]
    if not prompts:
        raise UserError(f"--prompts: {place} has no prompts. Write one on each line.")
    return prompts


def _prompt_in_record(text: str, place: Place, line: int) -> str:
    try:
        record = DECODER.decode(text)
    except (ValueError, RecursionError):
        record = None
    match record:
        case {"prompt": str(prompt)}:
            return prompt
    raise UserError(f'{place}, line {line}: this is not a JSON object such as {{"prompt": "Once upon a time"}}.')
