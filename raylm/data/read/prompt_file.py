"""Reads the file of `raylm generate --prompts`: a prompt on each line, or JSON Lines with the field "prompt"."""

import json

from raylm.data.read import listing
from raylm.data.read.decoding import UNDECODABLE, text_blocks
from raylm.data.read.inputs import Reading, Span
from raylm.data.read.records import UnreadableFile, split_text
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

    prompts = []
    blocks = text_blocks(Span(file), Reading(skip_bad=True), cr_ends_lines=True)
    try:
        for line, text in split_text(blocks, "\n"):
            text = text.lstrip("\ufeff")  # Files that were joined with `cat` keep their byte-order marks.
            if UNDECODABLE in text:
                raise UnreadableFile(line, "this is not UTF-8 text. Convert the file, as with `iconv -t utf-8`.")
            if text.strip():
                prompts.append(_prompt_in_record(text, line) if is_json else text)
    except UnreadableFile as error:
        raise UserError(f"{place}, line {error.line}: {error.problem}") from None
    if not prompts:
        raise UserError(f"--prompts: {place} has no prompts. Write one on each line.")
    return prompts


def _prompt_in_record(text: str, line: int) -> str:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        record = None
    match record:
        case {"prompt": str(prompt)}:
            return prompt
    raise UnreadableFile(line, 'this is not a JSON object such as {"prompt": "Once upon a time"}.')
