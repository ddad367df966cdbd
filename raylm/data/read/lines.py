"""Reading a small file that has one entry on each line, such as a task file or the prompts of `raylm generate`."""

from collections.abc import Iterator

from raylm.data.read.decoding import UNDECODABLE, text_blocks
from raylm.data.read.inputs import File, Reading, Span
from raylm.data.read.records import UnreadableFile, split_text
from raylm.errors import UserError


def numbered_lines(file: File) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. The file is UTF-8, unless a byte-order mark says otherwise."""
    # The errors of `text_blocks` and `split_text` advise settings under `data`, which do not apply to these files.
    blocks = text_blocks(Span(file), Reading(encoding="utf-8", skip_bad=True), cr_ends_lines=True)
    try:
        for line, text in split_text(blocks, "\n"):
            if UNDECODABLE in text or "\0" in text:  # UTF-16 without a mark decodes, but is full of NULs.
                raise UserError(
                    f"{file.place}, line {line}: this is not UTF-8 text. Convert the file, as with "
                    "`iconv -f cp1252 -t utf-8`."
                )
            text = text.lstrip("\ufeff")  # Files that were joined with `cat` keep their byte-order marks.
            if text.strip():
                yield line, text
    except UnreadableFile as error:
        raise UserError(f"{file.place}, line {error.line}: this line is too long.") from None
